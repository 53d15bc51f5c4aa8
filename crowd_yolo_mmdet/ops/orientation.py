"""An object's orientation, described by its diagonal box: its bounding box in axes rotated by 45 degrees.

The rotated axes are u = (x + y) / sqrt(2) and v = (y - x) / sqrt(2). The upright and the diagonal box together form
an octagon that fits a thin object closely at any angle, and each of them works with ordinary IoU and NMS.

The diagonal box is encoded as four corner extents, for its sides (u1, v1, u2, v2). Each is the side's distance from
the upright box's center, as a fraction of the distance of that box's own corner. So they lie between 0 and 1, are all
1 for an upright rectangle, and do not change under translation or scaling.
"""

import math

import numpy as np

from .overlap import Array

# With row vectors: diagonal box = box @ CENTER_MATRIX + (box @ REACH_MATRIX) * corner extents.
CENTER_MATRIX = np.array([[1, -1, 1, -1], [1, 1, 1, 1], [1, -1, 1, -1], [1, 1, 1, 1]], np.float32) / math.sqrt(8)
REACH_MATRIX = np.outer([-1, -1, 1, 1], [-1, -1, 1, 1]).astype(np.float32) / math.sqrt(8)
_ROTATION = np.array([[1, -1], [1, 1]], np.float32) / math.sqrt(2)


def _project_boxes(boxes: Array) -> tuple[Array, Array]:
    """The center and the signed reach of each box, for the four sides of its diagonal box."""
    matrices: Array = np.stack([CENTER_MATRIX, REACH_MATRIX])
    if not isinstance(boxes, np.ndarray):
        import torch

        matrices = torch.from_numpy(matrices).to(boxes.device, boxes.dtype, non_blocking=True)
        with torch.autocast(boxes.device.type, enabled=False):
            return boxes @ matrices[0], boxes @ matrices[1]
    return boxes @ matrices[0], boxes @ matrices[1]


def get_diagonal_boxes(boxes: Array, corner_extents: Array) -> Array:
    """(..., 4) upright boxes and their (..., 4) corner extents give (..., 4) boxes (u1, v1, u2, v2)."""
    center, reach = _project_boxes(boxes)
    return center + reach * corner_extents


def get_corner_extents(boxes: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """(N, 4) boxes and their (N, K, 2) outlines give (N, 4) float32 corner extents; NaN where an outline is NaN."""
    rotated = outlines @ _ROTATION
    center, reach = _project_boxes(boxes)
    with np.errstate(divide="ignore", invalid="ignore"):
        extents = (np.concatenate([rotated.min(1), rotated.max(1)], 1) - center) / reach
    return extents.clip(0, 1).astype(np.float32)


def get_oriented_boxes(boxes: np.ndarray, corner_extents: np.ndarray) -> np.ndarray:
    """The rotated rectangle that has these upright and diagonal boxes. It is exact for a rectangular object.

    Returns:
        (N, 5) float32 center x, center y, length, width, and the length's angle from the x axis towards the y axis,
        in degrees from -90 to 90.
    """
    diagonal = get_diagonal_boxes(boxes, corner_extents)
    size_x, size_y = (boxes[:, 2:] - boxes[:, :2]).T
    size_u, size_v = (diagonal[:, 2:] - diagonal[:, :2]).T
    # For a rectangle, these are (length**2 - width**2) times the cosine and the sine of twice the angle.
    cosine, sine = size_x**2 - size_y**2, size_u**2 - size_v**2
    # Near a square both vanish, so an upright one is assumed.
    angle = np.arctan2(sine, cosine) / 2
    spread = sum(abs(np.cos(angle + offset)) for offset in np.arange(4) * np.pi / 4)
    side_sum = (size_x + size_y + size_u + size_v) / spread
    side_difference = np.minimum(np.hypot(cosine, sine) / side_sum.clip(min=1e-6), 0.96 * side_sum)
    center = (boxes[:, :2] + boxes[:, 2:]) / 2
    sides = (side_sum + side_difference) / 2, (side_sum - side_difference) / 2
    return np.column_stack([center, *sides, np.degrees(angle)]).astype(np.float32)
