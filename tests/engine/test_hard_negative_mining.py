"""`HardNegativeMiningHook`, and the transforms that turn its records into crops."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import TRANSFORMS

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.datasets import ItemCrop
from crowd_yolo_mmdet.datasets.crop import TARGET_BOX_KEY
from crowd_yolo_mmdet.datasets.hard_negatives import SampleHardNegative
from crowd_yolo_mmdet.engine.hooks import HardNegativeMiningHook

CLEAN_INFOS = [{"img_path": name, "instances": []} for name in "abc"]


def make_boxes(*x_values):
    return torch.tensor([[x, 0.0, x + 10, 10] for x in x_values]).reshape(-1, 4)


def compute_draw_frequencies(transform, info):
    np.random.seed(0)
    samples = [transform(dict(info)) for _ in range(2000)]
    counts = Counter((sample["img_path"], sample.get(TARGET_BOX_KEY, [None])[0]) for sample in samples)
    return {key: count / len(samples) for key, count in counts.items()}


def test_clean_scans_are_replaced_in_proportion_to_the_squared_score():
    transform = SampleHardNegative(CLEAN_INFOS, probability=0.6)
    assert compute_draw_frequencies(transform, CLEAN_INFOS[2]) == {("c", None): 1}
    transform.record_false_positives(0, make_boxes(1, 2), torch.tensor([0.4, 0.8]))
    transform.record_false_positives(1, make_boxes(3), torch.tensor([0.4]))
    expected = {("a", 1): 0.1, ("a", 2): 0.4, ("b", 3): 0.1, ("c", None): 0.4}
    assert compute_draw_frequencies(transform, CLEAN_INFOS[2]) == pytest.approx(expected, abs=0.03)
    labelled_info = {"img_path": "d", "instances": [{"bbox": [0, 0, 5, 5]}]}
    assert compute_draw_frequencies(transform, labelled_info) == {("d", None): 1}


def test_mining_a_scan_again_replaces_its_records_by_the_best_scoring():
    transform = SampleHardNegative(CLEAN_INFOS, probability=1)
    transform.record_false_positives(0, make_boxes(*range(6)), torch.tensor([0.3, 0.5, 0.5, 0.3, 0.5, 0.5]))
    assert set(compute_draw_frequencies(transform, CLEAN_INFOS[2])) == {("a", x) for x in (1, 2, 4, 5)}
    transform.record_false_positives(0, make_boxes(), torch.zeros(0))
    assert compute_draw_frequencies(transform, CLEAN_INFOS[2]) == {("c", None): 1}


def test_crop_contains_the_whole_target_box_under_every_flip():
    np.random.seed(0)
    image = np.full((400, 600, 3), 128, np.uint8)
    image[60:100, 440:500] = 0
    crop = ItemCrop(64, 200, 300, zoom=(1, 1), stretch=1)
    for _ in range(40):
        sample = {
            "img": image,
            "gt_bboxes": np.zeros((0, 4), np.float32),
            "gt_bboxes_labels": np.zeros(0, np.int64),
            "gt_ignore_flags": np.zeros(0, bool),
            TARGET_BOX_KEY: np.float32([440, 60, 500, 100]),
        }
        assert (crop(sample)["img"][..., 0] < 64).sum() == pytest.approx(20 * 30, rel=0.1)


@TRANSFORMS.register_module()
class CopyTargetBox:
    def __call__(self, results):
        return {**results, "target_box": results.get(TARGET_BOX_KEY)}


@pytest.mark.parametrize("worker_count", [0, 1])
def test_crops_follow_the_detections_on_clean_training_scans(trained, train_briefly, tmp_path, worker_count):
    clean_directory = tmp_path / "clean"
    clean_directory.mkdir()
    for path in trained.images:  # these hold objects, so the model detects something in them
        shutil.copy(path, clean_directory / f"look_alike_{path.name}")
    samples = []

    def record_samples(module, inputs):
        if type(module).__name__ == "AbsorbancePreprocessor" and inputs[1]:
            samples.extend(inputs[0]["data_samples"])

    *load, crop, pack = load_config(trained.config).train_dataloader.dataset.pipeline
    pipeline = [*load, {"type": "CopyTargetBox"}, crop, {**pack, "meta_keys": ["target_box"]}]
    options = {
        "train_dataloader.num_workers": worker_count,
        "train_dataloader.persistent_workers": True,
        "train_dataloader.dataset.pipeline": pipeline,
        "train_cfg.max_epochs": 4,
        "optim_wrapper.optimizer.lr": 0,
        "model.backbone.norm_eval": True,
        "model.neck.norm_cfg": {"type": "BN", "momentum": 0},
        "model.bbox_head.norm_cfg": {"type": "BN", "momentum": 0},
        "default_hooks.hard_negative_mining": {"probability": 1, "crops_per_scan": 1},
        "custom_hooks": [],  # LastPhaseHook would restart the workers
    }
    with torch.nn.modules.module.register_module_forward_pre_hook(record_samples):
        train_briefly(options, clean=clean_directory, weights=trained.model)

    targeted = [sample for sample in samples if sample.target_box is not None]
    assert any(Path(sample.img_path).parent == clean_directory for sample in targeted)
    detector = Detector(trained.model)
    for sample in targeted:
        assert len(sample.gt_instances) == 0
        expected_boxes = detector(sample.img_path, score_thr=0.001).boxes[:4]
        assert abs(expected_boxes - sample.target_box).max(1).min() < 1


@pytest.mark.parametrize("arguments", [{"probability": 1.5}, {"crops_per_scan": 0}])
def test_arguments_are_checked(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        HardNegativeMiningHook(**arguments)
