"""Overlap between boxes `(x1, y1, x2, y2)` in continuous coordinates, for NumPy arrays and tensors alike.

Boxes lie along the last axis and the other axes broadcast: `iou(a[:, None], b)` is the matrix of all pairs.
"""

from typing import Any

import numpy as np

Array = Any  # a NumPy array or a tensor; naming the tensor type would import torch

CROWD_IOG = 0.6
_EPSILON = 1e-12
_CHUNK_ROWS = 512


def area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Array, b: Array) -> Array:
    width = a[..., 2].clip(max=b[..., 2]) - a[..., 0].clip(min=b[..., 0])
    height = a[..., 3].clip(max=b[..., 3]) - a[..., 1].clip(min=b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def iou(a: Array, b: Array) -> Array:
    """Intersection over union; 0 where a box has no area."""
    intersection_area = intersection(a, b)
    return intersection_area / (area(a) + area(b) - intersection_area).clip(min=_EPSILON)


def iog(a: Array, b: Array) -> Array:
    """Intersection over the area of the smaller box; 0 where a box has no area."""
    return intersection(a, b) / area(a).clip(max=area(b)).clip(min=_EPSILON)


def max_iog(boxes: np.ndarray, ignored: np.ndarray | None = None) -> np.ndarray:
    """Each of N boxes' highest IoG with another box, as (N,). Ignored boxes take no part and get 0."""
    boxes = np.asarray(boxes, np.float64).reshape(-1, 4)
    if ignored is not None:
        boxes = np.where(np.asarray(ignored, bool)[:, None], 0, boxes)
    highest = np.zeros(len(boxes))
    for start in range(0, len(boxes), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        overlaps = iog(boxes[rows, None], boxes)
        np.fill_diagonal(overlaps[:, rows], 0)
        highest[rows] = overlaps.max(1)
    return highest


def crowd_flags(boxes: np.ndarray, ignored: np.ndarray | None = None) -> np.ndarray:
    """The paper's Crowd flag of each box: its IoG with some other box, of any class, is above 0.6."""
    return max_iog(boxes, ignored) > CROWD_IOG
