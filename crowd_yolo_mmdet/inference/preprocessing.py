"""Choosing the windows of a scan that go through the network, and the resize factor of each.

An ordinary scan has one factor, by the model's resize rule. A scan is *oversized* if that rule would shrink its objects
below the trained scale: a strip of parcels, or a large frame. It is cut at empty gaps, and each region is resized as
if it were a scan of its own. Any region that exceeds the memory bound is then divided into overlapping tiles.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from numbers import Integral
from statistics import median_low

import numpy as np

from ..checkpoint.metadata import ModelCard
from ..errors import InputError
from ..ops.im_info import STRIDE, compute_im_scale, resize_by_factor
from ..ops.tiling import (
    BLOCK_SIZE,
    Rectangle,
    choose_tile_shape,
    compute_content_mask,
    expand_rectangle,
    find_content_bounds,
    grow_to_multiple,
    split_at_gaps,
    split_interval,
)

MAX_EDGE_LENGTH = 8192  # the limit on `scales` and `max_size`

# In resized pixels.
TILE_SIZE = 1536  # a tile has at most the area of this square
TILE_OVERLAP = 256  # an object up to this long is whole in the tile that holds its center
_SEAM_TOLERANCE = 16  # two tiles may disagree on a box's center, so both keep boxes this close to their seam
_MARGIN = 16  # the background kept around content
_CROP_MARGIN = 8  # the same in an ordinary scan, whose crop also grows over what would be padding
_MIN_GAP = 96  # cutting at a gap this wide saves more than another call to the network costs
_AREA_PER_CAP = 512 * 512  # a large scan gets the model's box caps once for each such area

_MIN_REGION_EXTENT = 128  # in original pixels: shorter content is part of its neighbour, not another parcel
_STRIP_ASPECT_RATIO = 4
_MEDIAN_FACTOR_TOLERANCE = 0.85  # no region's factor is below this fraction of the median in its scan
# A scan is oversized if Caffe's factor is below this fraction of the card's `min_factor` or, without one, `max_factor`.
# The latter is a quartile of the training scans' factors, so ordinary scans fall further below it.
_MIN_FACTOR_TOLERANCE = 0.8
_MAX_FACTOR_TOLERANCE = 0.6
# For a card with neither bound, which says nothing about the size of its training scans.
_UNBOUNDED_MAX_EDGE_LENGTH = 2048
_UNBOUNDED_MAX_FACTOR = 2.0
_UNBOUNDED_TYPICAL_FACTOR = 0.7


@dataclass(frozen=True)
class Window:
    """A rectangle of a scan that is resized by `factor` and goes through the network with its own `im_info`."""

    bounds: Rectangle
    factor: float
    # It reports only the boxes whose centers lie in this rectangle, in the scan's pixels. None means all boxes.
    core: tuple[float, float, float, float] | None = None

    def extract(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the resized pixels, which may be a view of `image`, and their `im_info`."""
        x1, y1, x2, y2 = self.bounds
        return resize_by_factor(image[y1:y2, x1:x2], self.factor)

    def owns(self, boxes: np.ndarray) -> np.ndarray:
        """(N,) whether each of the (N, 4) boxes, in the scan's pixels, has its center in the core."""
        if self.core is None:
            return np.ones(len(boxes), bool)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        return ((centers >= self.core[:2]) & (centers <= self.core[2:])).all(1)

    @property
    def resized_area(self) -> float:
        x1, y1, x2, y2 = self.bounds
        return (x2 - x1) * (y2 - y1) * self.factor**2


@dataclass(frozen=True)
class WindowPlan:
    windows: list[Window]  # at least one
    cap_multiplier: int = 1  # on the model's `max_per_class` and `max_per_img`


class WindowPlanner:
    """Plans the windows of each scan for one model. For the arguments, see `Detector`."""

    def __init__(
        self,
        card: ModelCard,
        scales: Sequence[int] | None = None,
        max_size: int | None = None,
        skip_empty: bool = False,
    ) -> None:
        if scales is not None and not (len(scales) and all(map(_is_valid_edge_length, scales))):
            raise InputError(f"`scales` must be one or more integers from 1 to {MAX_EDGE_LENGTH}, not {scales!r}")
        if max_size is not None and not _is_valid_edge_length(max_size):
            raise InputError(f"`max_size` must be an integer from 1 to {MAX_EDGE_LENGTH}, not {max_size!r}")
        self._card = card
        self._is_explicit = scales is not None or max_size is not None
        self._rules = [card.resize_rule(scale, max_size) for scale in ([None] if scales is None else scales)]
        self._skip_empty = skip_empty and not self._is_explicit
        self._has_constant_factor = card.max_factor is not None and card.min_factor in (None, card.max_factor)
        self._is_unbounded = card.min_factor is None and card.max_factor is None
        self._unbounded_max_edge_length = max(_UNBOUNDED_MAX_EDGE_LENGTH, 2 * card.max_size)
        self._tile_size = max(TILE_SIZE, math.ceil(card.max_size / STRIDE) * STRIDE)

    def plan(self, image: np.ndarray) -> WindowPlan:
        height, width = image.shape[:2]
        whole = (0, 0, width, height)
        is_oversized = not self._is_explicit and self._is_oversized(height, width)
        factors = dict.fromkeys(compute_im_scale(height, width, *rule) for rule in self._rules)
        regions = [Window(whole, factor) for factor in factors]
        is_large = is_oversized or any(map(self._needs_tiles, regions))
        if not (is_large or self._skip_empty) or min(height, width) < BLOCK_SIZE:
            return WindowPlan(regions)

        # Where a region's size sets its factor, it must include the parcel's faint packaging.
        size_sets_factor = is_oversized and not self._has_constant_factor
        mask = compute_content_mask(image, sensitivity=3 if size_sets_factor else 1)
        factor = regions[0].factor
        if is_oversized:
            regions = list(self._split_oversized(mask, whole))
        elif self._skip_empty:
            regions = [
                Window(
                    grow_to_multiple(expand_rectangle(content, _CROP_MARGIN / factor, cell), STRIDE / factor, cell),
                    factor,
                )
                for content, cell in split_at_gaps(mask, whole, _MIN_GAP / factor)
            ]
        windows = [tile for region in regions for tile in self._split_into_tiles(region, mask)]
        if not windows:
            return WindowPlan([Window((0, 0, min(width, self._tile_size), min(height, self._tile_size)), factor)])
        if not is_large:
            return WindowPlan(windows)
        area_count = sum(max(1, round(window.resized_area / _AREA_PER_CAP)) for window in windows)
        return WindowPlan(windows, area_count)

    def _is_oversized(self, height: int, width: int) -> bool:
        card = self._card
        factor = compute_im_scale(height, width, card.scale, card.max_size)
        if card.min_factor:
            return factor < _MIN_FACTOR_TOLERANCE * card.min_factor
        if card.max_factor:
            return factor < _MAX_FACTOR_TOLERANCE * card.max_factor
        if _is_strip(height, width):
            return factor < 1
        return max(height, width) > self._unbounded_max_edge_length

    def _split_oversized(self, mask: np.ndarray, whole: Rectangle) -> Iterator[Window]:
        reference_factor = self._card.min_factor or self._card.max_factor or 1
        regions = [
            expand_rectangle(content, _MARGIN / reference_factor, cell)
            for content, cell in split_at_gaps(mask, whole, _MIN_GAP / reference_factor, _MIN_REGION_EXTENT)
        ]
        shapes = [(y2 - y1, x2 - x1) for x1, y1, x2, y2 in regions]
        # Parcels that touch form one region, whose size gives too small a factor. The other regions bound it.
        parcel_factors = [self._get_region_factor(*shape) for shape in shapes if min(shape) >= _MIN_REGION_EXTENT]
        lower_bound = _MEDIAN_FACTOR_TOLERANCE * median_low(parcel_factors or [0])
        for bounds, shape in zip(regions, shapes, strict=True):
            factor = max(self._get_region_factor(*shape), lower_bound)
            yield Window(bounds, factor)
            if self._is_unbounded and factor < self._card.max_size / self._unbounded_max_edge_length:
                # The region is either one parcel at a high resolution or many that touch. Both are tried.
                yield Window(bounds, _UNBOUNDED_TYPICAL_FACTOR)

    def _get_region_factor(self, height: int, width: int) -> float:
        card = self._card
        if _is_strip(height, width):  # its length depends on the number of parcels, not on their size
            height = width = min(height, width)
        upper_bound = card.max_factor or card.min_factor or _UNBOUNDED_MAX_FACTOR
        lower_bound = card.min_factor or card.max_factor
        return compute_im_scale(height, width, card.scale, card.max_size, upper_bound, lower_bound)

    def _needs_tiles(self, region: Window) -> bool:
        return region.resized_area > self._tile_size**2

    def _split_into_tiles(self, region: Window, mask: np.ndarray) -> Iterator[Window]:
        """Yield the region itself if it is small enough, or else its non-empty tiles without their empty margins."""
        if not self._needs_tiles(region):
            yield region
            return
        (x1, y1, x2, y2), factor = region.bounds, region.factor
        tile_width, tile_height = choose_tile_shape(
            (x2 - x1) * factor, (y2 - y1) * factor, self._tile_size**2, TILE_OVERLAP, STRIDE
        )
        columns, rows = _split_axis(x1, x2, tile_width, factor), _split_axis(y1, y2, tile_height, factor)
        for (top, bottom, core_top, core_bottom), (left, right, core_left, core_right) in product(rows, columns):
            tile = (left, top, right, bottom)
            if content := find_content_bounds(mask, tile):
                bounds = expand_rectangle(content, _MARGIN / factor, tile, STRIDE / factor)
                yield Window(bounds, factor, (core_left, core_top, core_right, core_bottom))


def _split_axis(start: int, stop: int, tile_length: int, factor: float) -> list[tuple[int, int, float, float]]:
    """Return each tile's start and stop, and those of its core. A seam is in the middle of an overlap."""
    intervals = split_interval(start, stop, tile_length / factor, TILE_OVERLAP / factor, STRIDE / factor)
    seams = [-math.inf, *((first[1] + second[0]) / 2 for first, second in pairwise(intervals)), math.inf]
    tolerance = _SEAM_TOLERANCE / factor
    return [
        (*interval, low - tolerance, high + tolerance)
        for interval, (low, high) in zip(intervals, pairwise(seams), strict=True)
    ]


def _is_strip(height: int, width: int) -> bool:
    return max(height, width) > _STRIP_ASPECT_RATIO * min(height, width)


def _is_valid_edge_length(length: object) -> bool:
    return isinstance(length, Integral) and 1 <= int(length) <= MAX_EDGE_LENGTH
