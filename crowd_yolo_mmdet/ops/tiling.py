"""Dividing a scan into non-empty regions, and a region into overlapping tiles.

Rectangles are `(x1, y1, x2, y2)` in integer pixels, exclusive at the right and the bottom.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import cv2
import numpy as np

type Rectangle = tuple[int, int, int, int]

BLOCK_SIZE = 8  # the edge length, in pixels, that one element of a content mask covers
# A block has content if, in some channel, its mean or one of its 2x2 means is this far below the background level.
# The second test keeps thin objects such as needles. Most streaks of an empty belt fail both.
_BLOCK_CONTRAST = 48
_DETAIL_CONTRAST = 80
_FULL_CONTRAST = 192  # both are scaled down for a scan whose darkest block has less contrast than this
_MIN_BACKGROUND_LEVEL = 224


def _halve_image(image: np.ndarray) -> np.ndarray:
    """OpenCV vectorizes area interpolation only for a factor of exactly 2."""
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def compute_content_mask(image: np.ndarray, sensitivity: float = 1) -> np.ndarray:
    """Return a boolean mask of the blocks of an (H, W, 3) uint8 image that are not empty background.

    The background level is that of the brightest block, so the belt may be off-white. `sensitivity` divides the
    contrast that counts as content.
    """
    details = _halve_image(image)
    blocks = _halve_image(_halve_image(details))
    darkest = np.minimum(np.minimum(blocks[..., 0], blocks[..., 1]), blocks[..., 2])
    background = max(int(darkest.max()), _MIN_BACKGROUND_LEVEL)
    gain = min(1, (background - int(darkest.min())) / _FULL_CONTRAST) / sensitivity
    is_bright = cv2.inRange(details, np.full(3, background - gain * _DETAIL_CONTRAST), np.full(3, 255.0))
    return (darkest < background - gain * _BLOCK_CONTRAST) | (_halve_image(_halve_image(is_bright)) < 255)


def find_content_bounds(mask: np.ndarray, bounds: Rectangle) -> Rectangle | None:
    """Return the bounding rectangle of the content blocks that intersect `bounds`, or None if there are none."""
    left, top = bounds[0] // BLOCK_SIZE, bounds[1] // BLOCK_SIZE
    blocks = mask[top : math.ceil(bounds[3] / BLOCK_SIZE), left : math.ceil(bounds[2] / BLOCK_SIZE)]
    columns, rows = left + np.flatnonzero(blocks.any(0)), top + np.flatnonzero(blocks.any(1))
    if not len(rows):
        return None
    x1, y1, x2, y2 = (int(index) * BLOCK_SIZE for index in (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1))
    return x1, y1, x2, y2


def split_at_gaps(
    mask: np.ndarray, bounds: Rectangle, min_gap: float, min_extent: float = math.inf
) -> Iterator[tuple[Rectangle, Rectangle]]:
    """Recursive XY-cut: divide `bounds` along empty rows and columns.

    Args:
        min_gap: a gap of at least this many pixels is always cut.
        min_extent: a narrower gap is cut if the content on both sides is at least this many pixels long.

    Yields:
        Each region's content bounds, and its cell: a rectangle around it that intersects no other region's cell.
    """
    pending = [bounds]
    while pending:
        cell = pending.pop()
        content = find_content_bounds(mask, cell)
        if content is None:
            continue
        x1, y1, x2, y2 = (edge // BLOCK_SIZE for edge in content)
        blocks, (left, top, right, bottom) = mask[y1:y2, x1:x2], cell
        if cuts := _choose_cuts(blocks.any(0), x1, min_gap, min_extent):
            pending += [(start, top, stop, bottom) for start, stop in pairwise([left, *cuts, right])]
        elif cuts := _choose_cuts(blocks.any(1), y1, min_gap, min_extent):
            pending += [(left, start, right, stop) for start, stop in pairwise([top, *cuts, bottom])]
        else:
            yield content, cell


def _choose_cuts(has_content: np.ndarray, first_block: int, min_gap: float, min_extent: float) -> list[int]:
    """Return pixel coordinates, at block boundaries, in the gaps of a profile that starts and ends with content."""
    gaps = (np.flatnonzero(has_content[1:] != has_content[:-1]) + 1).reshape(-1, 2)
    cuts, region_start = [], 0
    for start, stop in gaps.tolist():
        shorter_extent = min(start - region_start, len(has_content) - stop)
        if (stop - start) * BLOCK_SIZE >= min_gap or shorter_extent * BLOCK_SIZE >= min_extent:
            cuts.append((first_block + (start + stop) // 2) * BLOCK_SIZE)
            region_start = stop
    return cuts


def expand_rectangle(rectangle: Rectangle, margin: float, bounds: Rectangle, step: float = 1) -> Rectangle:
    """Add `margin` on each side, round outwards to multiples of `step` from the corner of `bounds`, and clip."""
    left, top, right, bottom = bounds
    x1, y1, x2, y2 = rectangle
    return (
        max(left, left + round(math.floor((x1 - margin - left) / step) * step)),
        max(top, top + round(math.floor((y1 - margin - top) / step) * step)),
        min(right, left + round(math.ceil((x2 + margin - left) / step) * step)),
        min(bottom, top + round(math.ceil((y2 + margin - top) / step) * step)),
    )


def grow_to_multiple(rectangle: Rectangle, step: float, bounds: Rectangle) -> Rectangle:
    """Grow each edge length to the next multiple of `step`, evenly on both sides as far as `bounds` allows."""

    def grow_interval(start: int, stop: int, low: int, high: int) -> tuple[int, int]:
        length = min(math.floor(math.ceil((stop - start) / step) * step + 1e-6), high - low)
        start = min(max((start + stop - length) // 2, low), high - length)
        return start, start + length

    (x1, x2), (y1, y2) = (grow_interval(*rectangle[axis::2], *bounds[axis::2]) for axis in (0, 1))
    return x1, y1, x2, y2


def split_interval(start: int, stop: int, max_length: float, overlap: float, step: float) -> list[tuple[int, int]]:
    """Cover `[start, stop)` with the fewest intervals of about equal length, each at most `max_length`.

    Neighbours share `overlap`, and each starts a multiple of `step` after `start`. `max_length` and `overlap` must be
    multiples of `step`.
    """
    step_count = math.ceil((stop - start - overlap) / step)
    count = max(1, math.ceil(step_count / round((max_length - overlap) / step)))
    offsets = [step_count * index // count * step for index in range(count + 1)]
    return [(start + round(first), min(stop, start + round(last + overlap))) for first, last in pairwise(offsets)]


def choose_tile_shape(width: float, height: float, max_area: int, overlap: int, step: int) -> tuple[int, int]:
    """Return the maximum tile width and height, in multiples of `step`, for the grid with the least total area.

    No tile of that grid exceeds `max_area`, which must hold a square whose edge is `overlap + step`.
    """
    x_steps, y_steps = (max(1, math.ceil((length - overlap) / step)) for length in (width, height))
    grids = []
    for column_count in range(1, x_steps + 1):
        tile_width = math.ceil(x_steps / column_count) * step + overlap
        if (steps_per_row := (max_area // tile_width - overlap) // step) > 0:
            row_count = math.ceil(y_steps / steps_per_row)
            total_area = (width + (column_count - 1) * overlap) * (height + (row_count - 1) * overlap)
            grids.append((total_area, tile_width, steps_per_row * step + overlap))
    return min(grids)[1:]
