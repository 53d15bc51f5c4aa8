"""Pascal VOC XML: one file for each image. labelImg, roLabelImg, CVAT, Label Studio and Roboflow write it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ...errors import InputError
from .. import fields
from ..diagnostics import AnnotationError
from ..discovery.filesystem import read_xml
from ..geometry import Box, Polygon, apply_rotation, cxcywh_to_xyxy, polygon_to_xyxy, rotate_box
from ..raw import RawDataset, RawImageRecord, RawInstance, check_box_count
from .output import OutputDataset, OutputFiles, OutputImage, encode_lines, format_number, get_subset_name

NAME = "VOC"
SUFFIX = ".xml"

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_MAX_RADIANS = math.tau + 1e-3
_INVALID_XML_CHARACTER = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")

load_document = read_xml


def matches_document(document: Any) -> bool:
    return isinstance(document, Element) and (
        document.tag == "annotation" or document.find("object/bndbox") is not None
    )


def read_document(dataset: RawDataset, file: Path, document: Element) -> None:
    objects = list(document.iter("object"))
    check_box_count(len(objects))
    instances = []
    for index, element in enumerate(objects):
        location = f"object {index + 1}"
        if _is_empty(element):  # SIXray has these
            dataset.add_notice(file, location, "the object is empty and is skipped")
            continue
        with dataset.catch_errors(file, location):
            instances.append(_parse_instance(element, index, location))
    size = fields.parse_image_size(_get_text(document, "size/width"), _get_text(document, "size/height"))
    image = dataset.source.locate_image(file, _get_text(document, "filename") or "")
    dataset.records.append(RawImageRecord(file, image, size, instances))


def _is_empty(element: Element) -> bool:
    """Whether an object has neither a class nor coordinates."""
    nodes = (node for node in element if node.tag in ("name", "bndbox", "robndbox", "polygon"))
    return not any(text.strip() for node in nodes for text in node.itertext())


def _get_text(parent: Element, path: str) -> str | None:
    element = parent.find(path)
    if element is None:
        return None
    return "".join([element.text or "", *(comment.tail or "" for comment in element)]).strip()


def _parse_numbers(parent: Element, tags: tuple[str, ...]) -> list[float]:
    return [fields.parse_number(_get_text(parent, tag), f"<{tag}>") for tag in tags]


def _parse_instance(element: Element, index: int, location: str) -> RawInstance:
    name = fields.parse_class_name(_get_text(element, "name"), "<name>")
    attributes = {_get_text(node, "name"): _get_text(node, "value") for node in element.iter("attribute")}  # CVAT's
    box, polygon = _parse_geometry(element, fields.parse_number(attributes.get("rotation") or 0, "the rotation"))
    crowd = fields.parse_flag(_get_text(element, "crowd") or attributes.get("crowd"), "<crowd>")
    ignored = fields.parse_flag(_get_text(element, "difficult"), "<difficult>")
    return RawInstance(index, location, name, box, crowd, bool(ignored), polygon)


def _parse_geometry(element: Element, degrees: float) -> tuple[Box, Polygon | None]:
    polygon = _parse_outline(element)
    bndbox = element.find("bndbox")
    if bndbox is None:
        if polygon is None:
            raise AnnotationError("<bndbox> is missing")
        return polygon_to_xyxy(polygon), polygon
    x1, y1, x2, y2 = _parse_numbers(bndbox, _CORNER_TAGS)
    box, corners = apply_rotation((x1, y1, x2, y2), degrees)
    return box, corners or polygon


def _parse_outline(element: Element) -> Polygon | None:
    """Parse roLabelImg's `<robndbox>`, or Roboflow's `<polygon>`."""
    if (robndbox := element.find("robndbox")) is not None:
        *center_and_size, radians = _parse_numbers(robndbox, ("cx", "cy", "w", "h", "angle"))
        if abs(radians) > _MAX_RADIANS:
            raise AnnotationError(f"<angle> is {radians:g}, but it must be in radians, from -2π to 2π")
        return rotate_box(cxcywh_to_xyxy(*center_and_size), radians)
    if (polygon := element.find("polygon")) is not None and polygon.find("x3") is not None:
        vertex_count = sum(str(node.tag).startswith("x") for node in polygon)
        return _parse_numbers(polygon, tuple(f"{axis}{number + 1}" for number in range(vertex_count) for axis in "xy"))
    return None


def get_image_directory(split: str, has_splits: bool) -> PurePosixPath:
    return PurePosixPath("JPEGImages")


def write_files(dataset: OutputDataset) -> OutputFiles:
    """Yield the files of the VOC 2007 layout, with the `labelmap.txt` that CVAT needs for custom classes."""
    for name in dataset.classes:
        if _INVALID_XML_CHARACTER.search(name):
            raise InputError(f"the class name {name!r} has a character that XML does not allow")
    yield "classes.txt", encode_lines(dataset.classes)
    label_map = [f"{name}:::" for name in dataset.classes]
    yield "labelmap.txt", encode_lines(["# label:color_rgb:parts:actions", *label_map])
    for split, images in dataset.splits.items():
        yield f"ImageSets/Main/{get_subset_name(split)}.txt", encode_lines([image.path.stem for image in images])
        for image in images:
            document = _build_document(image, dataset)
            yield f"Annotations/{image.path.stem}.xml", encode_document(document, image.crowd_flags)


def _add_children(parent: Element, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)


def _build_document(image: OutputImage, dataset: OutputDataset) -> Element:
    document = Element("annotation")
    _add_children(document, folder=image.path.parent, filename=image.path.name)
    _add_children(SubElement(document, "size"), width=image.scan.width, height=image.scan.height, depth=3)
    _add_children(document, segmented=0)
    for label, box, ignored, _ in image.iterate_instances():
        element = SubElement(document, "object")
        _add_children(element, name=dataset.classes[label], pose="Unspecified", truncated=0, difficult=int(ignored))
        _add_children(SubElement(element, "bndbox"), **dict(zip(_CORNER_TAGS, map(format_number, box), strict=True)))
    ElementTree.indent(document, "\t")
    return document


def encode_document(document: Element, crowd_flags: Mapping[int, bool]) -> bytes:
    for index, element in enumerate(list(document.iter("object"))):
        if _is_empty(element):
            continue
        crowd = element.find("crowd")
        if crowd is None:
            last = element[-1]
            crowd = SubElement(element, "crowd")
            crowd.tail, last.tail = last.tail, element.text  # keeps the indentation
        crowd.text = str(int(crowd_flags.get(index, False)))
    return ElementTree.tostring(document, "utf-8") + b"\n"
