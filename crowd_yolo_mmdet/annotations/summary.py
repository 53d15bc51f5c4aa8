"""The statistics and diagnostics that `labels check` reports, as plain data."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..ops.im_info import compute_im_scale
from ..ops.nms import per_class_nms
from ..records import AnnotatedImage
from .diagnostics import DatasetError, Diagnostic, format_count
from .duplicates import find_cross_split_duplicates
from .label_set import LabelSet
from .reading import LabelSource, read_labels
from .verification import verify_images

SMALL_EDGE_LENGTH = 8  # pixels, after the resize
_EMPTY_FIELDS = {
    "boxes": np.zeros((0, 4)),
    "labels": np.zeros(0, int),
    "crowd": np.zeros(0, bool),
    "ignored": np.zeros(0, bool),
}


def create_failed_label_set(path: Path, error: InputError) -> LabelSet:
    """Return an empty label set whose diagnostics are the reasons why `path` could not be read."""
    diagnostics = error.diagnostics if isinstance(error, DatasetError) else [Diagnostic.from_error(path, error)]
    return LabelSet((path,), "", (), {}, list(diagnostics))


def check_labels(
    data: LabelSource, scale: int, max_size: int, nms_iou: float, bit_depth: int | None = None
) -> dict[str, Any]:
    """Read the labels, decode their images if there are any, and describe both."""
    label_set = read_labels(data)
    scans = label_set.scans
    if not scans or any(scan.path.exists() for scan in scans):
        image_check = verify_images(scans, bit_depth)
        image_diagnostics, bit_depth = image_check.diagnostics, image_check.bit_depth
        unreadable = {diagnostic.file for diagnostic in image_diagnostics if diagnostic.is_error}
    else:
        message = (
            f"no image was found, so only the labels were checked; training needs {format_count(len(scans), 'image')}"
        )
        image_diagnostics, bit_depth = [Diagnostic(label_set.paths[0], "", message, is_error=False)], bit_depth or 16
        unreadable = {scan.path for scan in scans}
    diagnostics = sorted([*label_set.diagnostics, *image_diagnostics], key=lambda diagnostic: diagnostic.is_error)
    labels, crowd = _concatenate_field(scans, "labels"), _concatenate_field(scans, "crowd")
    return {
        "format": label_set.format or None,
        **_count_instances(scans),
        "classes": _count_by_class(labels, label_set.classes),
        "crowded_by_class": _count_by_class(labels[crowd], label_set.classes),
        "splits": {name: _count_instances(split_scans) for name, split_scans in label_set.splits.items()},
        "sizes": _summarize_sizes(scans),
        "bit_depth": bit_depth,
        "small_after_resize": _count_small_boxes(scans, scale, max_size),
        "lost_to_nms": sum(_count_suppressed_boxes(scan, nms_iou) for scan in scans),
        "in_two_splits": find_cross_split_duplicates(label_set.splits, unreadable, bit_depth),
        "errors": sum(diagnostic.is_error for diagnostic in diagnostics),
        "problems": [
            {"file": str(entry.file), "place": entry.location, "message": entry.message, "is_error": entry.is_error}
            for entry in diagnostics
        ],
    }


def _count_by_class(labels: np.ndarray, classes: tuple[str, ...]) -> dict[str, int]:
    return dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True))


def _concatenate_field(scans: list[AnnotatedImage], field: str) -> np.ndarray:
    return np.concatenate([_EMPTY_FIELDS[field], *(getattr(scan, field) for scan in scans)])


def _count_instances(scans: list[AnnotatedImage]) -> dict[str, int]:
    return {
        "images": len(scans),
        "boxes": sum(len(scan.boxes) for scan in scans),
        "crowded": int(_concatenate_field(scans, "crowd").sum()),
        "ignored": int(_concatenate_field(scans, "ignored").sum()),
        "without_boxes": sum(not len(scan.boxes) for scan in scans),
    }


def _summarize_sizes(scans: list[AnnotatedImage]) -> dict[str, dict[str, float]]:
    """Return the minimum, median and maximum of each measure that has any values."""
    boxes = _concatenate_field(scans, "boxes")
    measures = {
        "image_width": np.array([scan.width for scan in scans]),
        "image_height": np.array([scan.height for scan in scans]),
        "box_width": boxes[:, 2] - boxes[:, 0],
        "box_height": boxes[:, 3] - boxes[:, 1],
        "boxes_per_image": np.array([len(scan.boxes) for scan in scans]),
    }
    return {
        name: dict(zip(("min", "median", "max"), np.percentile(values, (0, 50, 100)).round(1).tolist(), strict=True))
        for name, values in measures.items()
        if len(values)
    }


def _count_small_boxes(scans: list[AnnotatedImage], scale: int, max_size: int) -> int:
    """Count the objects with an edge under `SMALL_EDGE_LENGTH` pixels after the resize."""
    factors = [compute_im_scale(scan.height, scan.width, scale, max_size) for scan in scans]
    resized = _concatenate_field(scans, "boxes") * np.repeat(factors, [len(scan.boxes) for scan in scans])[:, None]
    boxes = resized[~_concatenate_field(scans, "ignored")]
    return int(((boxes[:, 2:] - boxes[:, :2]).min(1) < SMALL_EDGE_LENGTH).sum())


def _count_suppressed_boxes(scan: AnnotatedImage, nms_iou: float) -> int:
    """Count the objects that per-class NMS would suppress if each were predicted perfectly."""
    boxes, labels = scan.boxes[~scan.ignored], scan.labels[~scan.ignored]
    present = list(set(labels.tolist()))
    if len(present) == len(labels):
        return 0
    return len(boxes) - len(per_class_nms(boxes, labels[:, None] == present, len(boxes), iou_thresh=nms_iou)[0])
