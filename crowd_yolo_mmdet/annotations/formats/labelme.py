"""LabelMe JSON: one file for each image. A shape that encloses an area counts as the box around it."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from ...io.files import atomic_write
from .. import fields
from ..classes import RESERVED_NAMES
from ..diagnostics import AnnotationError
from ..discovery.filesystem import read_json
from ..discovery.layout import get_pairing_key
from ..discovery.source import get_own_image_name
from ..geometry import PRECISION, cxcywh_to_xyxy, join_polygons, polygon_to_xyxy
from ..raw import RawDataset, RawImageRecord, RawInstance, check_box_count
from .output import OutputDataset, OutputFiles, OutputImage, encode_lines, get_subset_name, round_pixels

NAME = "LabelMe"
SUFFIX = ".json"

_POLYGON_SHAPES = ("polygon", "oriented_rectangle", "rotation")
_CLOSED_SHAPES = ("rectangle", *_POLYGON_SHAPES, "circle", "mask")
_OPEN_SHAPES = ("point", "points", "line", "linestrip")
# A shape is a polygon or a rectangle, never both. Where the labelled box differs from the polygon's bounds, this key
# holds the difference. LabelMe preserves unknown keys, and an offset stays valid when the polygon is edited.
_BOX_OFFSET_KEY = "box_offset"
_WRITTEN_VERSION = "5.0.1"

load_document = read_json


def matches_document(document: Any) -> bool:
    return isinstance(document, dict) and ("shapes" in document or "imagePath" in document)


def read_document(dataset: RawDataset, file: Path, document: dict) -> None:
    shapes = fields.parse_list(document.get("shapes"), '"shapes"')
    check_box_count(len(shapes))
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        location = f"shapes[{index}]"
        with dataset.catch_errors(file, location):
            shape_type = fields.parse_mapping(shape, "the shape").get("shape_type") or "polygon"
            name = fields.parse_class_name(shape.get("label"), '"label"')
            if shape_type in _OPEN_SHAPES:
                dataset.add_notice(file, location, f"the {shape_type} {name!r} encloses no area and is skipped")
            elif name in RESERVED_NAMES:
                dataset.add_notice(file, location, f"the region {name!r} is not an object and is skipped")
            else:
                instance = _parse_instance(shape, shape_type, index, location, name)
                # Polygons of one label and group are the visible parts of one object.
                is_part = shape_type == "polygon" and shape.get("group_id") is not None
                groups[(name, str(shape["group_id"])) if is_part else index].append(instance)
    size = fields.parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    instances = [_merge_parts(parts) for parts in groups.values()]
    dataset.records.append(RawImageRecord(file, _locate_image(dataset, file, document), size, instances))


def _parse_instance(shape: dict, shape_type: Any, index: int, location: str, name: str) -> RawInstance:
    if shape_type not in _CLOSED_SHAPES:
        raise AnnotationError(f'"shape_type" is {shape_type!r}, not one of {", ".join(_CLOSED_SHAPES + _OPEN_SHAPES)}')
    points = fields.parse_list(shape.get("points"), '"points"', 2 if shape_type == "circle" else None)
    values = fields.parse_points(points, '"points"')
    if shape_type == "circle":  # its center, and a point on it
        diameter = 2 * math.dist(values[:2], values[2:])
        box = cxcywh_to_xyxy(values[0], values[1], diameter, diameter)
    else:
        box = polygon_to_xyxy(values)
    if _BOX_OFFSET_KEY in shape:
        offset = fields.parse_coordinates(fields.parse_list(shape[_BOX_OFFSET_KEY], f'"{_BOX_OFFSET_KEY}"', 4))
        x1, y1, x2, y2 = (round(value + change, PRECISION) for value, change in zip(box, offset, strict=True))
        box = x1, y1, x2, y2
    attributes = {**fields.parse_mapping(shape.get("flags") or {}, '"flags"'), **shape}
    crowd, ignored = (fields.parse_flag(attributes.get(key), f'"{key}"') for key in ("crowd", "difficult"))
    polygon = values if shape_type in _POLYGON_SHAPES else None
    return RawInstance(index, location, name, box, crowd, bool(ignored), polygon)


def _merge_parts(parts: list[RawInstance]) -> RawInstance:
    first = parts[0]
    if len(parts) > 1:
        first.box = polygon_to_xyxy([value for part in parts for value in part.box])
        first.polygon = join_polygons([part.polygon for part in parts if part.polygon])
    return first


def is_embedded_image(path: Path) -> bool:
    return path.is_relative_to(_get_embedded_directory())


def _get_embedded_directory() -> Path:
    return user_cache_path("crowd_yolo_mmdet") / "embedded"


def _locate_image(dataset: RawDataset, file: Path, document: dict) -> Path:
    """Without the image file, decode the embedded copy into the user's cache: the input directory is never changed."""
    source = dataset.source
    written = str(document.get("imagePath") or "")
    if not document.get("imageData"):
        return source.locate_image(file, written)
    with suppress(AnnotationError):
        # A file of the same name in an unrelated directory may be another image; the embedded copy cannot be.
        image = source.find_image(file, written)
        is_paired = image is not None and get_pairing_key(image.parent) == get_pairing_key(file.parent)
        if image and (is_paired or image == source.find_exact_image(file, written)):
            return image
    try:
        data = base64.b64decode(document["imageData"])
    except ValueError, TypeError:
        raise AnnotationError('its image is missing, and "imageData" is not valid Base64') from None
    digest = hashlib.sha256(bytes(file) + data).hexdigest()
    image = _get_embedded_directory() / digest[:32] / get_own_image_name(file, written)
    try:
        if not image.exists():
            with atomic_write(image) as temporary_path:
                temporary_path.write_bytes(data)
    except OSError as error:
        raise AnnotationError(f"its embedded image cannot be extracted to {image}: {error.strerror}") from None
    source.external_images.add(image)
    return image


def get_image_directory(split: str, has_splits: bool) -> PurePosixPath:
    return PurePosixPath(get_subset_name(split) if has_splits else "")


def write_files(dataset: OutputDataset) -> OutputFiles:
    """Yield a JSON file beside each image, and the `labels.txt` that LabelMe takes as its list of classes."""
    yield "labels.txt", encode_lines(dataset.classes)
    for images in dataset.splits.values():
        for image in images:
            yield image.path.with_suffix(SUFFIX), encode_document(_build_document(image, dataset), image.crowd_flags)


def _build_document(image: OutputImage, dataset: OutputDataset) -> dict:
    shapes = []
    for label, box, ignored, polygon in image.iterate_instances():
        shape = {
            "label": dataset.classes[label],
            "points": round_pixels(box.reshape(2, 2) if polygon is None else polygon),
            "group_id": None,
            "shape_type": "rectangle" if polygon is None else "polygon",
            "flags": {"difficult": True} if ignored else {},
        }
        if polygon is not None and any(offset := round_pixels(box - np.r_[polygon.min(0), polygon.max(0)])):
            shape[_BOX_OFFSET_KEY] = offset
        shapes.append(shape)
    return {
        "version": _WRITTEN_VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": image.path.name,
        "imageData": None,
        "imageHeight": image.scan.height,
        "imageWidth": image.scan.width,
    }


def encode_document(document: dict, crowd_flags: Mapping[int, bool]) -> bytes:
    for index, crowd in crowd_flags.items():
        document["shapes"][index]["crowd"] = int(crowd)
    return json.dumps(document, ensure_ascii=False, indent=2).encode(errors="backslashreplace")
