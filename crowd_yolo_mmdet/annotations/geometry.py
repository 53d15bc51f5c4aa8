"""Conversions between boxes, rotated boxes and polygons, on plain floats."""

import math
from collections.abc import Sequence

type Box = tuple[float, float, float, float]  # x1, y1, x2, y2
type Polygon = list[float]  # x, y, x, y, ...

# Decimals kept of a derived pixel coordinate, so that floating-point error cannot move an overlap across a threshold.
PRECISION = 6


def cxcywh_to_xyxy(center_x: float, center_y: float, width: float, height: float) -> Box:
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2


def polygon_to_xyxy(polygon: Sequence[float]) -> Box:
    x_values, y_values = polygon[::2], polygon[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def rotate_box(box: Box, radians: float) -> Polygon:
    """Return the corners of `box` rotated about its center, from the x axis towards the y axis."""
    x1, y1, x2, y2 = box
    center_x, center_y = (x1 + x2) / 2, (y1 + y2) / 2
    cos, sin = math.cos(radians), math.sin(radians)
    polygon = []
    for x, y in ((x1, y1), (x2, y1), (x2, y2), (x1, y2)):
        offset_x, offset_y = x - center_x, y - center_y
        polygon += [center_x + offset_x * cos - offset_y * sin, center_y + offset_x * sin + offset_y * cos]
    return polygon


def apply_rotation(box: Box, degrees: float) -> tuple[Box, Polygon | None]:
    """Apply CVAT's `rotation` attribute. Returns the enclosing box, and the corners unless `degrees` is 0."""
    if not degrees:
        return box, None
    polygon = rotate_box(box, math.radians(degrees))
    return polygon_to_xyxy(polygon), polygon


def join_polygons(parts: Sequence[Polygon]) -> Polygon:
    """Join the parts of one object into one polygon, with zero-width bridges from the first part to the others."""
    first, *others = parts
    return [*first, *(value for part in others for value in (*first[:2], *part, *part[:2]))]
