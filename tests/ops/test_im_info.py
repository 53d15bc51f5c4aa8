import numpy as np
import pytest
import torch

from crowd_yolo_mmdet.ops import crowd_flags
from crowd_yolo_mmdet.ops.im_info import clip_and_rescale_boxes, pad, resize


@pytest.mark.parametrize(
    ("shape", "rule", "im_info"),
    [
        ((1080, 1920), (600, 1000), (562, 1000, 0.520833)),
        ((375, 500), (600, 1000), (600, 800, 1.6)),
        ((133, 112), (416, 416), (416, 350, 3.127820)),
        ((1, 5000), (416, 416), (1, 416, 0.0832)),
    ],
)
def test_caffes_rule(shape, rule, im_info):
    image, actual = resize(np.zeros((*shape, 3), np.uint8), *rule)
    np.testing.assert_allclose(actual, im_info, rtol=1e-5)
    assert image.shape[:2] == im_info[:2]


def test_one_factor_applies_to_both_axes():
    ramp = np.arange(133, dtype=np.float32)[None].repeat(300, 0)
    image, (_, _, scale) = resize(ramp, 416, 416)
    assert image[0, 180] == pytest.approx(180.5 / scale - 0.5, abs=1e-3)


def test_padding_is_white():
    padded = pad(np.zeros((33, 64, 3), np.uint8))
    assert padded.shape == (64, 64, 3)
    assert (padded[33:] == 255).all() and not padded[:33].any()


def test_boxes_are_clipped_to_their_own_image_and_min_size_is_in_original_pixels():
    boxes = torch.tensor([[-5, -5, 500, 500], [0, 0, 8, 20], [0, 0, 7.9, 20], [150, 0, 160, 20]]).expand(2, 4, 4)
    im_info = torch.tensor([[50, 100, 0.5], [200, 200, 2]])
    original, kept = clip_and_rescale_boxes(boxes, im_info[:, :2], im_info[:, 2:], min_size=16)
    assert original[:, 0].tolist() == [[0, 0, 200, 100], [0, 0, 100, 100]]
    assert kept.tolist() == [[True, True, False, False], [True, False, False, False]]


@pytest.mark.parametrize(
    ("other", "ignored", "flags"),
    [
        ([4, 0, 100, 100], False, [False, False]),  # exactly 0.6 of the smaller box
        ([3.9, 0, 100, 100], False, [True, True]),
        ([0, 0, 100, 100], True, [False, False]),
        ([5, 5, 5, 5], False, [False, False]),
    ],
)
def test_crowd_flags(other, ignored, flags):
    assert crowd_flags(np.array([[0, 0, 10, 10], other]), np.array([False, ignored])).tolist() == flags
