"""COCO JSON: one file for many images. Jinnan, CVAT, Label Studio and Roboflow write it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from ...records import xyxy_to_xywh
from .. import fields
from ..classes import RESERVED_NAMES
from ..diagnostics import AnnotationError, format_count
from ..discovery import layout
from ..discovery.filesystem import read_json
from ..geometry import Polygon, apply_rotation, join_polygons, polygon_to_xyxy
from ..raw import RawDataset, RawImageRecord, RawInstance
from .output import PIXEL_DECIMALS, OutputDataset, OutputFiles, get_subset_name, round_pixels

NAME = "COCO"
SUFFIX = ".json"

_OTHER_TASK_PREFIXES = ("captions", "person_keypoints", "panoptic", "stuff", "image_info", "labels_")

load_document = read_json


def matches_document(document: Any) -> bool:
    if not isinstance(document, dict) or len({"images", "annotations", "categories"} & document.keys()) < 2:
        return False
    annotations = document.get("annotations")
    first = annotations[0] if isinstance(annotations, list) and annotations else None
    return not (isinstance(first, dict) and "bbox" not in first and {"caption", "segments_info"} & first.keys())


def is_other_task(file: Path, siblings: Sequence[Path]) -> bool:
    """Whether `file` holds captions, keypoints or the like, beside the `instances` files of the official layout."""
    return file.name.lower().startswith(_OTHER_TASK_PREFIXES) and any(
        sibling.name.lower().startswith("instances") and sibling.suffix.lower() == SUFFIX for sibling in siblings
    )


def get_file_split(dataset: RawDataset, file: Path) -> str | None:
    return layout.find_split_word(file.stem) or dataset.source.get_split(file.parent)


def read_document(dataset: RawDataset, file: Path, document: dict) -> None:
    images, annotations, categories = (
        fields.parse_list(document.get(key), f'"{key}"') for key in ("images", "annotations", "categories")
    )
    names = _read_categories(dataset, file, categories, annotations)
    records = _read_images(dataset, file, images)
    has_only_masks = len(annotations) > 1 and all(map(_is_crowd_mask, annotations))
    mask_count = 0
    for index, annotation in enumerate(annotations):
        location = f"annotations[{index}]"
        try:
            image_id = _parse_id(fields.parse_mapping(annotation, "the annotation").get("image_id"), '"image_id"')
            category_id = _parse_id(annotation.get("category_id"), '"category_id"')
            if image_id not in records:
                raise AnnotationError(f"no image has the id {image_id!r}")
            if category_id not in names:
                raise AnnotationError(f"no category has the id {category_id!r}")
            if names[category_id] in RESERVED_NAMES:
                dataset.add_notice(file, location, f"the region {names[category_id]!r} is not an object and is skipped")
            elif record := records[image_id]:
                # CVAT, which also writes `attributes`, sets `iscrowd` to mean that the segmentation is a mask.
                is_object_mask = _is_crowd_mask(annotation) and (has_only_masks or "attributes" in annotation)
                record.instances.append(
                    _parse_instance(annotation, index, location, names[category_id], is_object_mask)
                )
                mask_count += is_object_mask
        except AnnotationError as error:
            dataset.add_error(file, location, str(error))
    if mask_count:
        message = f'"iscrowd" only marks the encoding of {format_count(mask_count, "mask")}; each counts as an object'
        dataset.add_notice(file, "", message)
    dataset.records += filter(None, records.values())


def _parse_id(value: Any, field: str) -> int | str:
    """1, 1.0 and "1" are the same id."""
    if type(value) is int:
        return value
    text = fields.parse_text(int(value) if isinstance(value, float) and value.is_integer() else value, field)
    return int(text) if text.isdecimal() and len(text) < 19 and str(int(text)) == text else text


def _is_crowd_mask(annotation: Any) -> bool:
    return (
        isinstance(annotation, dict)
        and isinstance(annotation.get("segmentation"), dict)
        and annotation.get("iscrowd") == 1
    )


def _read_categories(dataset: RawDataset, file: Path, categories: list, annotations: list) -> dict[int | str, str]:
    names: dict[int | str, str] = {}
    declared = dataset.declared_classes[file] = {}
    for index, category in enumerate(categories):
        with dataset.catch_errors(file, f"categories[{index}]"):
            category_id = _parse_id(fields.parse_mapping(category, "the category").get("id"), '"id"')
            name = fields.parse_class_name(category.get("name"), '"name"')
            if names.setdefault(category_id, name) != name:
                raise AnnotationError(f"the id {category_id!r} is given to both {names[category_id]!r} and {name!r}")
            if name not in RESERVED_NAMES and (index or not _is_placeholder(category, categories[1:], annotations)):
                declared.setdefault(name, category_id)
    return names


def _is_placeholder(first: dict, others: list, annotations: list) -> bool:
    """Whether the first category is an unused `background`, or Roboflow's parent of all the others."""
    is_parent = first.get("supercategory") == "none" and any(
        isinstance(other, dict) and other.get("supercategory") == first["name"] for other in others
    )
    return (is_parent or str(first["name"]).lower() == "background") and not any(
        isinstance(annotation, dict) and annotation.get("category_id") == first["id"] for annotation in annotations
    )


def _read_images(dataset: RawDataset, file: Path, images: list) -> dict[int | str, RawImageRecord | None]:
    """Return the records by image id; None for an image whose entry has an error."""
    source = dataset.source
    split = get_file_split(dataset, file)
    records: dict[int | str, RawImageRecord | None] = {}
    for index, entry in enumerate(images):
        location = f"images[{index}]"
        with dataset.catch_errors(file, location):
            image_id = _parse_id(fields.parse_mapping(entry, "the image").get("id"), '"id"')
            if image_id in records:
                raise AnnotationError(f"the id {image_id!r} is given to two images")
            records[image_id] = None
            written = fields.parse_text(entry.get("file_name"), '"file_name"')
            image = (
                source.find_exact_image(file, written)
                or source.image_index.find(written, file, split)
                or layout.join_path(file.parent, written)
            )
            size = fields.parse_image_size(entry.get("width"), entry.get("height"))
            records[image_id] = RawImageRecord(file, image, size, location=location, image_id=image_id)
    return records


def _parse_instance(annotation: dict, index: int, location: str, name: str, is_object_mask: bool) -> RawInstance:
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}
    try:
        polygon = _parse_outline(annotation)
    except AnnotationError:
        if not annotation.get("bbox"):
            raise
        polygon = None  # detection needs only the box
    if polygon and not annotation.get("bbox"):
        box = polygon_to_xyxy(polygon)
    else:
        values = fields.parse_list(annotation.get("bbox"), '"bbox"', 4)
        x, y, width, height = fields.parse_coordinates(values, 'a coordinate in "bbox"')
        degrees = fields.parse_number(attributes.get("rotation") or 0, "the rotation")
        box, corners = apply_rotation((x, y, x + width, y + height), degrees)
        polygon = corners or polygon
    crowd = fields.parse_flag(annotation.get("crowd", attributes.get("crowd")), '"crowd"')
    is_crowd_region = fields.parse_flag(annotation.get("iscrowd"), '"iscrowd"') and not is_object_mask
    ignored = is_crowd_region or fields.parse_flag(annotation.get("ignore"), '"ignore"')
    return RawInstance(index, location, name, box, crowd, bool(ignored), polygon)


def _parse_outline(annotation: dict) -> Polygon | None:
    segmentation = annotation.get("segmentation")
    if segmentation and isinstance(segmentation, list):
        parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
        if polygons := [fields.parse_polygon(part, "a polygon") for part in parts if part]:
            return join_polygons(polygons)
    corners = annotation.get("minAreaRect")  # Jinnan's rotated box
    return fields.parse_points(corners, '"minAreaRect"') if corners else None


def get_image_directory(split: str, has_splits: bool) -> PurePosixPath:
    return PurePosixPath("images", get_subset_name(split) if has_splits else "")


def write_files(dataset: OutputDataset) -> OutputFiles:
    """Yield one `instances` file for each split, in CVAT's layout. All ids start at 1."""
    categories = [{"id": label + 1, "name": name, "supercategory": ""} for label, name in enumerate(dataset.classes)]
    for split, images in dataset.splits.items():
        entries: list[dict] = []
        annotations: list[dict] = []
        for image_id, image in enumerate(images, 1):
            scan = image.scan
            entries.append({"id": image_id, "file_name": image.path.name, "width": scan.width, "height": scan.height})
            for label, box, ignored, polygon in image.iterate_instances():
                bbox = round_pixels(xyxy_to_xywh(box[None])[0])
                area = bbox[2] * bbox[3] if polygon is None else cv2.contourArea(polygon.astype(np.float32))
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": label + 1,
                        "bbox": bbox,
                        "area": round(area, PIXEL_DECIMALS),
                        "segmentation": [] if polygon is None else [round_pixels(polygon.ravel())],
                        "iscrowd": int(ignored),
                    }
                )
        document = {"info": {}, "licenses": [], "categories": categories, "images": entries, "annotations": annotations}
        flags = dict(enumerate(flag for image in images for flag in image.scan.crowd.tolist()))
        yield f"annotations/instances_{get_subset_name(split)}.json", encode_document(document, flags)


def encode_document(document: dict, crowd_flags: Mapping[int, bool]) -> bytes:
    for index, annotation in enumerate(document["annotations"]):
        annotation["crowd"] = int(crowd_flags.get(index, False))
    return json.dumps(document).encode()
