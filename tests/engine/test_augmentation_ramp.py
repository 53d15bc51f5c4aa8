"""`AugmentationRampHook`, and the transforms that it scales."""

import numpy as np
import pytest
import torch
from mmdet.registry import TRANSFORMS

from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.datasets import ItemCrop, OverlayCrops, VaryThickness
from crowd_yolo_mmdet.datasets.augmentation import ScalableAugmentation
from crowd_yolo_mmdet.engine.hooks import AugmentationRampHook


def make_sample():
    return {
        "img": np.full((200, 200, 3), 128, np.uint8),
        "gt_bboxes": np.float32([[80, 80, 120, 120]]),
        "gt_bboxes_labels": np.zeros(1, np.int64),
        "gt_ignore_flags": np.zeros(1, bool),
    }


def draw_samples(transform, strength):
    np.random.seed(0)
    transform.strength = strength
    return [transform(make_sample()) for _ in range(400)]


@pytest.mark.parametrize(("strength", "max_factor"), [(0, 1), (0.5, 2**0.5), (1, 2)])
def test_strength_scales_the_logarithms_of_zoom_and_thickness(strength, max_factor):
    crops = draw_samples(ItemCrop(192, 200, 200, zoom=(0.5, 2), stretch=1), strength)
    zooms = [sample["gt_bboxes"].widths.item() / 40 for sample in crops]
    images = draw_samples(VaryThickness(most=2, tint=1), strength)
    exponents = [np.log(sample["img"].mean() / 255) / np.log(128 / 255) for sample in images]
    for factors in (zooms, exponents):
        assert [min(factors), max(factors)] == pytest.approx([1 / max_factor, max_factor], rel=0.03)


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_strength_scales_the_probabilities_of_tilts_and_overlays(strength):
    crops = draw_samples(ItemCrop(192, 200, 200, zoom=(1, 1), stretch=1, tilt=40), strength)
    tilted_fraction = np.mean([abs(sample["gt_bboxes"].widths.item() - 40) > 1e-3 for sample in crops])
    overlaid_fraction = np.mean([len(sample["gt_bboxes"]) - 1 for sample in draw_samples(OverlayCrops(0.5), strength)])
    assert [tilted_fraction, overlaid_fraction] == pytest.approx([strength / 2] * 2, abs=0.06)


@TRANSFORMS.register_module()
class RecordStrength(ScalableAugmentation):
    def transform(self, results):
        results["data_samples"].set_metainfo({"strength": float(self.strength)})
        return results


@pytest.mark.parametrize("worker_count", [0, 1])
def test_strength_follows_the_passes_over_the_data_in_persistent_workers_too(trained, train_briefly, worker_count):
    strengths = []

    def record_strength(module, inputs):
        if type(module).__name__ == "AbsorbancePreprocessor" and inputs[1]:
            strengths.append(inputs[0]["data_samples"][0].strength)

    pipeline = load_config(trained.config).train_dataloader.dataset.pipeline
    options = {
        "train_dataloader.num_workers": worker_count,
        "train_dataloader.persistent_workers": True,
        "train_dataloader.dataset.pipeline": [*pipeline, {"type": "RecordStrength"}],
        "train_cfg.max_epochs": 6,
        "default_hooks.augmentation_ramp": {"type": "AugmentationRampHook", "pass_count": 4},
    }
    with torch.nn.modules.module.register_module_forward_pre_hook(record_strength):
        train_briefly(options)
    assert strengths == [0, 0.25, 0.5, 0.75, 1, 1]


def test_pass_count_must_be_positive():
    with pytest.raises(ValueError, match="pass_count"):
        AugmentationRampHook(0)
