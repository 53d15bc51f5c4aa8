"""OPIXray and HiXray text: one file for each image. A line is `image class x1 y1 x2 y2`, in pixels."""

import re
from pathlib import Path

from .. import fields
from ..diagnostics import AnnotationError
from ..discovery.filesystem import read_lines
from ..raw import RawDataset, RawImageRecord, RawInstance, check_box_count

NAME = "OPIXray"

_FILE_NAME = r".{1,255}?\.[A-Za-z]{3,5}"  # may contain spaces
_LINE = re.compile(rf"({_FILE_NAME}\s+\S+|\S+\s+(?!(nan|inf)\b)[^\W\d]\S*)(\s+[^\W\d]\S*)*(\s+-?[\d.]+){{4}}")
_IMAGE_AND_CLASS = re.compile(rf"({_FILE_NAME}|\S+)\s+(.+)")


def matches_line(line: str) -> bool:
    return bool(_LINE.fullmatch(line))


def read_file(dataset: RawDataset, file: Path, image: Path | None) -> None:
    lines = [(number, line) for number, line in read_lines(file) if line[0] != "#"]
    check_box_count(len(lines))
    instances = []
    image_names: dict[str, None] = {}
    for number, line in lines:
        location = f"line {number}"
        with dataset.catch_errors(file, location):
            head, *corners = line.rsplit(maxsplit=4)
            match = _IMAGE_AND_CLASS.fullmatch(head)
            if not match or re.search(r"\s[\d.-]+$", match[2]):  # a fifth number would shift the coordinates
                raise AnnotationError(f"expected `image class x1 y1 x2 y2`, but found {len(line.split())} columns")
            x1, y1, x2, y2 = fields.parse_coordinates(corners)
            name = fields.parse_class_name(match[2], "the class")
            image_names[match[1]] = None
            instances.append(RawInstance(number - 1, location, name, (x1, y1, x2, y2)))
    if len(image_names) > 1:
        raise AnnotationError(f"it names several images, {list(image_names)[:2]}; each needs its own label file")
    image = image or dataset.source.locate_image(file, next(iter(image_names), ""))
    dataset.records.append(RawImageRecord(file, image, instances=instances))
