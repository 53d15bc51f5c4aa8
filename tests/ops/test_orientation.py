import cv2
import numpy as np
import pytest
import torch

from crowd_yolo_mmdet.ops.orientation import get_corner_extents, get_diagonal_boxes, get_oriented_boxes


@pytest.mark.parametrize("angle", [-89, -45, -22.5, 0, 10, 45, 67.5, 80])
@pytest.mark.parametrize("size", [(100, 20), (30, 25)])
def test_a_rotated_rectangle_is_recovered_exactly(angle, size):
    outline = cv2.boxPoints(((300, 200), size, angle))[None]
    boxes = np.c_[outline.min(1), outline.max(1)]
    oriented_boxes = get_oriented_boxes(boxes, get_corner_extents(boxes, outline))
    np.testing.assert_allclose(oriented_boxes, [[300, 200, *size, angle]], atol=0.02)


def test_the_diagonal_box_bounds_the_rotated_outline():
    outlines = np.random.default_rng(0).uniform(0, 100, (20, 5, 2))
    boxes = np.c_[outlines.min(1), outlines.max(1)]
    rotated = np.stack([outlines.sum(2), outlines[..., 1] - outlines[..., 0]], 2) / 2**0.5
    expected, extents = np.c_[rotated.min(1), rotated.max(1)], get_corner_extents(boxes, outlines)
    np.testing.assert_allclose(get_diagonal_boxes(boxes, extents), expected, atol=1e-3)
    np.testing.assert_allclose(get_diagonal_boxes(torch.tensor(boxes), torch.tensor(extents)), expected, atol=1e-3)


def test_a_missing_outline_gives_nan():
    assert np.isnan(get_corner_extents(np.float32([[0, 0, 9, 9]]), np.full((1, 4, 2), np.nan))).all()
