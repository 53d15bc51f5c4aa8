from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crowd_yolo_mmdet.ops.overlap import intersection
from crowd_yolo_mmdet.ops.tiling import (
    BLOCK_SIZE,
    choose_tile_shape,
    compute_content_mask,
    split_at_gaps,
    split_interval,
)


@given(st.integers(0, 999), st.integers(1, 30_000), st.floats(0.1, 3))
def test_intervals_cover_the_range_with_the_overlap(start, length, factor):
    intervals = split_interval(start, start + length, 1536 / factor, 256 / factor, 32 / factor)
    assert (intervals[0][0], intervals[-1][1]) == (start, start + length)
    assert all(0 < stop - first <= 1536 / factor + 1 for first, stop in intervals)
    assert all(abs(first[1] - second[0] - 256 / factor) <= 1 for first, second in pairwise(intervals))
    assert len(intervals) == 1 or (len(intervals) - 1) * 1280 + 256 < length * factor + 1e-6


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_tiles_fit_the_area_limit_and_total_no_more_than_square_tiles(width, height):
    def get_edge_lengths(tile_shape):
        axes = (split_interval(0, *pair, 256, 32) for pair in zip((width, height), tile_shape, strict=True))
        return [np.diff(intervals) for intervals in axes]

    widths, heights = get_edge_lengths(choose_tile_shape(width, height, 1536**2, 256, 32))
    square_widths, square_heights = get_edge_lengths((1536, 1536))
    assert widths.max() * heights.max() <= 1536**2
    assert widths.sum() * heights.sum() <= square_widths.sum() * square_heights.sum()


def test_a_long_narrow_region_gets_long_tiles():
    tile_width, tile_height = choose_tile_shape(8000, 500, 1536**2, 256, 32)
    assert len(split_interval(0, 8000, tile_width, 256, 32)) == 2 and tile_height >= 500


@given(st.integers(0, 10_000), st.sampled_from([8, 40, 200]), st.sampled_from([16, np.inf]))
def test_regions_are_disjoint_and_hold_every_content_block(seed, min_gap, min_extent):
    mask = np.random.default_rng(seed).random((30, 40)) < 0.02
    regions = list(split_at_gaps(mask, (0, 0, 40 * BLOCK_SIZE - 3, 30 * BLOCK_SIZE), min_gap, min_extent))
    coverage = np.zeros(mask.shape, int)
    for content, _ in regions:
        x1, y1, x2, y2 = np.array(content) // BLOCK_SIZE
        coverage[y1:y2, x1:x2] += 1
    assert (coverage[mask] == 1).all()
    assert not any(intersection(np.array(a), np.array(b)) for (_, a), (_, b) in combinations(regions, 2))


@pytest.mark.parametrize(
    ("size", "level", "is_content"), [(8, 206, True), (8, 208, False), (2, 173, True), (2, 176, False)]
)
@pytest.mark.parametrize("channel", [0, 2])
def test_content_is_a_dark_block_or_a_darker_detail(size, level, is_content, channel):
    image = np.full((67, 69, 3), 255, np.uint8)
    image[:8, :8] = 0
    image[32 : 32 + size, 40 : 40 + size, channel] = level
    assert np.argwhere(compute_content_mask(image)).tolist() == [[0, 0], [4, 5]][: 1 + is_content]
