"""DOTA text: one file for each image. A line is `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, in pixels."""

import re
from pathlib import Path

from .. import fields
from ..diagnostics import AnnotationError
from ..discovery.filesystem import read_lines
from ..geometry import polygon_to_xyxy
from ..raw import RawDataset, RawImageRecord, RawInstance, check_box_count

NAME = "DOTA"

_HEADER = re.compile(r"(imagesource|gsd|acquisition dates):")
_LINE = re.compile(r"(-?[\d.][\d.eE+-]*\s+){8}(?!(nan|inf)\b)\d*[^\W\d]")
_DIFFICULTIES = ("0", "1", "2")  # the DOTA development kit writes 2 for objects that a tile truncates


def matches_line(line: str) -> bool:
    return bool(_HEADER.match(line) or (_LINE.match(line) and not re.fullmatch(r"[\d\s.eE+-]+", line)))


def read_file(dataset: RawDataset, file: Path, image: Path | None) -> None:
    lines = [(number, line) for number, line in read_lines(file) if not _HEADER.match(line) and line[0] != "#"]
    check_box_count(len(lines))
    instances = []
    for number, line in lines:
        location = f"line {number}"
        with dataset.catch_errors(file, location):
            columns = line.split()
            if len(columns) < 9:
                raise AnnotationError(f"expected 8 coordinates and a class name, but found {len(columns)} columns")
            has_difficulty = len(columns) > 9 and columns[-1] in _DIFFICULTIES
            if len(columns) > 9 and not has_difficulty and re.fullmatch(r"[\d.-]+", columns[-1]):
                raise AnnotationError(f"the last column is {columns[-1]!r}, not a difficulty of 0, 1 or 2")
            ignored = has_difficulty and columns.pop() != "0"
            polygon = fields.parse_coordinates(columns[:8])
            name = fields.parse_class_name(" ".join(columns[8:]), "the class")
            instances.append(RawInstance(number - 1, location, name, polygon_to_xyxy(polygon), None, ignored, polygon))
    dataset.records.append(RawImageRecord(file, image or dataset.source.locate_image(file, ""), instances=instances))
