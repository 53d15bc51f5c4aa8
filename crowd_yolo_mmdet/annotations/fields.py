"""Parsers of single values in a label file. Each raises an AnnotationError that names the field and its value."""

import math
import reprlib
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .diagnostics import AnnotationError
from .geometry import Polygon

_FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}


def _create_error(field: str, value: Any, expected: str) -> AnnotationError:
    return AnnotationError(f"{field} is " + ("missing" if value is None else f"{reprlib.repr(value)}, not {expected}"))


def parse_number(value: Any, field: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except TypeError, ValueError, OverflowError:
        pass
    raise _create_error(field, value, "a finite number")


def parse_coordinates(values: Sequence[Any], field: str = "a coordinate") -> list[float]:
    """`parse_number` of each value, with a fast path for valid input."""
    try:
        numbers = list(map(float, values))
        if math.isfinite(sum(numbers)) and bool not in map(type, values):
            return numbers
    except TypeError, ValueError, OverflowError:
        pass
    return [parse_number(value, field) for value in values]


def parse_polygon(values: Any, field: str) -> Polygon:
    """Parse `x, y, x, y, ...`."""
    if not isinstance(values, list) or len(values) < 4 or len(values) % 2:
        raise _create_error(field, values, "two or more pairs of coordinates")
    return parse_coordinates(values)


def parse_points(points: Any, field: str) -> Polygon:
    """Parse `[x, y], [x, y], ...`."""
    values = [value for point in parse_list(points, field) for value in parse_list(point, "a point", 2)]
    return parse_polygon(values, field)


def parse_non_negative_int(value: Any, field: str) -> int:
    with suppress(AnnotationError):
        if (number := parse_number(value, field)) >= 0 and number.is_integer():
            return int(number)
    raise _create_error(field, value, "a non-negative integer")


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return (width, height), or None where the tool omitted either or wrote 0."""
    size = (
        parse_non_negative_int(width or 0, "the image's width"),
        parse_non_negative_int(height or 0, "the image's height"),
    )
    return size if all(size) else None


def parse_flag(value: Any, field: str) -> bool | None:
    """Return None if the flag is omitted."""
    text = "" if value is None else str(value).strip().lower()
    if text in ("", "unspecified"):
        return None
    if text not in _FLAGS:
        raise _create_error(field, value, "0 or 1")
    return _FLAGS[text]


def parse_text(value: Any, field: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise _create_error(field, value, "a name")
    return str(value)


def parse_class_name(value: Any, field: str) -> str:
    """Normalize whitespace and Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(parse_text(value, field).split()))


def parse_mapping(value: Any, field: str) -> dict:
    if not isinstance(value, dict):
        raise _create_error(field, value, "an object")
    return value


def parse_list(value: Any, field: str, length: int | None = None) -> list:
    if not isinstance(value, list) or length not in (None, len(value)):
        raise _create_error(field, value, f"a list of {length}" if length else "a list")
    return value
