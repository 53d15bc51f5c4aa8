import math

import pytest
import torch
from mmdet.structures import DetDataSample

from crowd_yolo_mmdet.models import AbsorbancePreprocessor


@pytest.mark.parametrize("collate", [list, torch.stack])
def test_pixels_are_put_on_a_log_scale_and_then_normalised(collate):
    image = torch.tensor([0, 40, 120, 255], dtype=torch.uint8).expand(3, 1, 4)
    batch = {"inputs": collate([image]), "data_samples": [DetDataSample()]}
    actual = AbsorbancePreprocessor(floor=40, mean=[100] * 3, std=[2] * 3)(batch)["inputs"]
    expected = [0, 255 * math.log(2, 295 / 40), 255 * math.log(4, 295 / 40), 255]
    assert (actual[0, 0, 0] * 2 + 100).tolist() == pytest.approx(expected, abs=1e-3)
    assert batch["inputs"][0].equal(image)


def test_an_item_has_the_same_contrast_in_a_dark_pile():
    behind = torch.tensor([250.0, 60])
    to_log_scale = AbsorbancePreprocessor([0], [1], floor=1e-3).to_log_scale
    in_the_open, in_the_pile = (to_log_scale(behind) - to_log_scale(behind / 2)).tolist()
    assert in_the_pile == pytest.approx(in_the_open, rel=1e-3)


def test_pixels_that_an_augmentation_took_below_zero_are_black():
    batch = {"inputs": [torch.full((3, 1, 1), -60.0)], "data_samples": [DetDataSample()]}
    assert AbsorbancePreprocessor([0], [1])(batch)["inputs"].abs().max() < 1e-3
