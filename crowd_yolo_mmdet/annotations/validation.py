"""The one validator: a record of any format becomes an AnnotatedImage, and every correction is reported."""

import math
from collections.abc import Mapping

import numpy as np

from ..errors import InputError
from ..io.decoding import MAX_PIXELS
from ..io.images import read_image_size
from ..ops.overlap import crowd_flags, iou, max_iog
from ..records import AnnotatedImage
from .diagnostics import AnnotationError, Diagnostic
from .geometry import PRECISION, Box, polygon_to_xyxy
from .raw import RawDataset, RawImageRecord, RawInstance, check_box_count

_EDGE_TOLERANCE = 1  # pixels by which a box may cross the image's edge without a notice
_SAME_BOX_IOU = 0.95


def validate_record(
    dataset: RawDataset, record: RawImageRecord, class_indices: Mapping[str, int]
) -> AnnotatedImage | None:
    """Return the record's image, or None if it has an error as a whole. Drops invalid `record.instances`."""
    try:
        size = _get_size(dataset, record)
        check_box_count(len(record.instances))
    except AnnotationError as error:
        dataset.add_error(record.file, record.location, str(error))
        return None
    if size is None:
        return None
    instances, rows = [], []
    for instance in record.instances:
        try:
            if box := _validate_box(dataset, record, instance, *size):
                instances.append(instance)
                rows.append(box)
        except AnnotationError as error:
            dataset.add_error(record.file, instance.location, str(error))
    record.instances = instances
    boxes = np.array(rows, np.float64).reshape(-1, 4)
    ignored = np.array([instance.ignored for instance in instances], bool)
    crowd = crowd_flags(boxes, ignored) if len(boxes) > 1 else np.zeros(len(boxes), bool)
    _report_duplicate_boxes(dataset, record, boxes, np.flatnonzero(crowd))
    for index, instance in enumerate(instances):
        if instance.crowd is not None:
            crowd[index] = instance.crowd
    if record.is_normalized:
        _report_isolated_flags(dataset, record, boxes, crowd)
    polygons = [_validate_polygon(dataset, record, instance, size) for instance in instances]
    return AnnotatedImage(
        record.image,
        *size,
        boxes=boxes,
        labels=np.array([class_indices[instance.name] for instance in instances], np.int64),
        crowd=crowd,
        ignored=ignored,
        image_id=record.image_id or 0,
        polygons=polygons if any(polygon is not None for polygon in polygons) else None,
    )


def _get_size(dataset: RawDataset, record: RawImageRecord) -> tuple[int, int] | None:
    if record.size is None:
        try:
            return read_image_size(record.image)
        except InputError as error:
            dataset.file_splits.setdefault(record.image, record.splits)
            dataset.diagnostics.append(Diagnostic.from_error(record.image, error))
            if record.has_label_file and not record.is_normalized:
                raise AnnotationError("it gives no size for its image, which cannot be read") from None
            return None
    width, height = record.size
    if width * height > MAX_PIXELS:
        raise AnnotationError(f"{width:g}×{height:g} is over the limit of {MAX_PIXELS:,} pixels")
    return record.size


def _validate_box(
    dataset: RawDataset, record: RawImageRecord, instance: RawInstance, width: int, height: int
) -> Box | None:
    """Return the box in pixels, with ordered corners and clipped to the image; None if it has no area."""
    x1, y1, x2, y2 = instance.box
    if record.is_normalized:
        x1, y1, x2, y2 = (round(value, PRECISION) for value in (x1 * width, y1 * height, x2 * width, y2 * height))
    x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    clipped = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    overhang = max(-x1, -y1, x2 - width, y2 - height)

    def describe_box() -> str:
        return f"the box ({x1:g}, {y1:g}, {x2:g}, {y2:g})"

    if not (x2 >= 0 and y2 >= 0 and x1 <= width and y1 <= height and math.isfinite(overhang)):
        raise AnnotationError(f"{describe_box()} lies outside the {width}×{height} image")
    if clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
        dataset.add_notice(record.file, instance.location, f"{describe_box()} has no area in the image and is skipped")
        return None
    if not record.is_normalized and x2 <= 1 and y2 <= 1 and (x2 - x1) * (y2 - y1) < 1:
        raise AnnotationError(f"{describe_box()} looks like fractions of the image's size; this format takes pixels")
    if overhang > _EDGE_TOLERANCE:
        dataset.add_notice(record.file, instance.location, f"{describe_box()} is clipped to the {width}×{height} image")
    return clipped


def _validate_polygon(
    dataset: RawDataset, record: RawImageRecord, instance: RawInstance, size: tuple[int, int]
) -> np.ndarray | None:
    """Return the polygon as (K, 2) pixels. It is not clipped, which would change a rotated box's angle."""
    if instance.polygon is None or len(instance.polygon) < 6:
        return None
    x1, y1, x2, y2 = instance.box
    left, top, right, bottom = polygon_to_xyxy(instance.polygon)
    if not (min(x1, x2) <= (left + right) / 2 <= max(x1, x2) and min(y1, y2) <= (top + bottom) / 2 <= max(y1, y2)):
        dataset.add_notice(record.file, instance.location, "the polygon does not match its box; only the box is used")
        return None
    vertices = np.array(instance.polygon).reshape(-1, 2)
    return vertices * size if record.is_normalized else vertices


def _report_duplicate_boxes(
    dataset: RawDataset, record: RawImageRecord, boxes: np.ndarray, crowded_indices: np.ndarray
) -> None:
    """Report a box that repeats an earlier one exactly, or almost exactly under another class."""
    if len(crowded_indices) < 2:
        return
    candidates = boxes[crowded_indices].astype(np.float32)
    overlaps = np.tril(iou(candidates[:, None], candidates), -1)
    for row in np.flatnonzero(overlaps.max(1) >= _SAME_BOX_IOU):
        instance = record.instances[crowded_indices[row]]
        other = record.instances[crowded_indices[overlaps[row].argmax()]]
        if instance.name != other.name:
            message = f"one box has two classes: {instance.name!r} here and {other.name!r} in {other.location}"
            dataset.add_notice(record.file, instance.location, f"{message}; both are kept")
        elif instance.box == other.box:
            message = f"the box repeats {other.location}; both are kept, and count as crowded"
            dataset.add_notice(record.file, instance.location, message)


def _report_isolated_flags(dataset: RawDataset, record: RawImageRecord, boxes: np.ndarray, crowd: np.ndarray) -> None:
    """YOLO's last column has no name, so a 1 on a box that overlaps nothing may be a track id or a confidence."""
    if any(instance.crowd for instance in record.instances):
        for index in np.flatnonzero(crowd & (max_iog(boxes) == 0)):
            message = (
                "the last column is read as a Crowd flag of 1, but the box overlaps no other; "
                "remove the column if it is a track id or a confidence"
            )
            dataset.add_notice(record.file, record.instances[index].location, message)
