"""Files that earlier releases wrote, from `config.py` on synthetic parcels.

`found.json` holds that release's detections in `scan.png`.
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from crowd_yolo_mmdet import Detector, train_detector
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.apis.stored_layers import keep_stored_layers
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.cli import main

CONFIG = Path(__file__).with_name("config.py")
each_version = pytest.mark.parametrize("directory", sorted(CONFIG.parent.glob("version*")), ids=lambda path: path.name)
# What a later release might do to the built-in config.
CHANGED_LAYERS = {"model.neck.out_channels": [24] * 3, "model.bbox_head.in_channels": [24] * 3}
CHANGED_RECIPE = {
    "train_cfg.max_epochs": 50,
    "train_dataloader.batch_size": 4,
    "model.backbone.frozen": ("conv_stem",),
    "optim_wrapper.paramwise_cfg": {"_delete_": True, "custom_keys": {"neck": {"lr_mult": 2}}},
    "param_scheduler": [{"type": "CosineAnnealingLR"}],
}


@HOOKS.register_module(force=True)
class StateProbeHook(Hook):
    """Records the optimizer's state at each iteration, and can interrupt the run after some."""

    states: list

    def __init__(self, iteration_limit=None):
        self.iteration_limit = iteration_limit
        StateProbeHook.states = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if len(self.states) == self.iteration_limit:
            raise KeyboardInterrupt
        self.states.append(copy.deepcopy(runner.optim_wrapper.state_dict()))


def write_config(directory, options):
    """Save `config.py` with `options` as a config file, since explicit `cfg_options` override stored layers."""
    load_config(CONFIG, copy.deepcopy(options)).dump(directory / "changed.py")
    return directory / "changed.py"


def resume_run(config, data, work_dir, iteration_limit=None):
    options = {
        "custom_hooks": [{"type": "StateProbeHook", "iteration_limit": iteration_limit}],
        "default_hooks.resume.interval_seconds": 0,
    }
    return train_detector(config, data=data, work_dir=work_dir, resume=True, cfg_options=options)


def assert_state_restored(stored):
    restored = StateProbeHook.states[0]
    assert stored["state"] and restored["param_groups"] == stored["param_groups"]
    torch.testing.assert_close(restored["state"], stored["state"], rtol=0, atol=0)


@each_version
@pytest.mark.parametrize("name", ["model.pth", "model.onnx"])
def test_detections_equal_the_stored_ones(directory, name):
    expected = json.loads((directory / "found.json").read_text())
    actual = Detector(directory / name)(directory / "scan.png", score_thr=0.01)
    assert actual.names[:5] == expected["names"]
    np.testing.assert_allclose(actual.scores[:5], expected["scores"], atol=1e-4)
    np.testing.assert_allclose(actual.boxes[:5], expected["boxes"], atol=0.02)


@each_version
def test_a_changed_config_tests_the_stored_layers(directory, trained, tmp_path):
    config = write_config(tmp_path, CHANGED_LAYERS)
    paths = directory / "model.pth", tmp_path / "saved.pth"
    assert main(list(map(str, ["test", config, paths[0], "--data", trained.data, "--save", paths[1]]))) == 0
    expected, actual = (Detector(path, runtime="torch")(directory / "scan.png", score_thr=0.01) for path in paths)
    assert len(expected)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    assert Checkpoint.read(paths[1]).recipe_version == Checkpoint.read(paths[0]).recipe_version < 3


@each_version
def test_fine_tuning_keeps_every_weight_and_the_resize(directory, trained, tmp_path):
    pipelines = {"train_dataloader.dataset.pipeline.2": 512, "val_dataloader.dataset.pipeline.1": 512}
    pipelines["test_dataloader.dataset.pipeline.1"] = 512
    fitted_size = {f"{path}.{key}": size for path, size in pipelines.items() for key in ("scale", "max_size")}
    config = write_config(tmp_path, CHANGED_LAYERS | fitted_size | {"input_size": {"object_size": 90}})
    options = {"optim_wrapper.optimizer.lr": 0, "model.bbox_head.loss_bbox.loss_weight": 7}
    result = train_detector(
        config, data=trained.data, work_dir=tmp_path, epochs=1, weights=directory / "model.pth", cfg_options=options
    )
    stored, tuned = Checkpoint.read(directory / "model.pth"), Checkpoint.read(result.model_path)
    assert stored.weights.keys() == tuned.weights.keys()
    assert all(stored.weights[key].equal(tuned.weights[key]) for key in stored.weights if key.endswith("weight"))
    assert (tuned.card.scale, tuned.card.max_size, tuned.recipe_version) == (256, 256, stored.recipe_version)
    assert tuned.description["bbox_head"]["loss_bbox"]["loss_weight"] == 7


@each_version
@pytest.mark.parametrize("changes", [{}, CHANGED_LAYERS | CHANGED_RECIPE], ids=["same", "changed"])
def test_a_run_resumes_with_its_optimizer_and_schedule(directory, trained, tmp_path, changes):
    stored = Checkpoint.read(shutil.copy(directory / "resume.pth", tmp_path)).training
    result = resume_run(write_config(tmp_path, changes), trained.data, tmp_path)
    assert_state_restored(stored["optimizer"])
    assert result.image_count == 200 * 8
    # The stored LinearLR takes the rate from 4e-3 at epoch 60 to a hundredth of that at epoch 199.
    rates = [state["param_groups"][0]["lr"] for state in StateProbeHook.states]
    expected = np.interp(np.arange(stored["epoch"] + 1, 200), [60, 199], [4e-3, 4e-5])
    assert rates == pytest.approx(expected.repeat(2 if changes else 1))


def test_the_parameter_groups_of_format_2_resume_twice_under_a_changed_config(trained, tmp_path):
    recipe = {
        "train_cfg.max_epochs": 8,
        "optim_wrapper.paramwise_cfg": {
            "_delete_": True,
            "custom_keys": {"backbone": {"lr_mult": 0.17}},
            "norm_decay_mult": 0,
            "bias_decay_mult": 0,
        },
        "param_scheduler": [
            {"type": "LinearLR", "start_factor": 0.05, "end": 2, "convert_to_iter_based": True},
            {"type": "LinearLR", "start_factor": 1, "end_factor": 0.01, "begin": 2, "end": 8},
        ],
    }
    with pytest.raises(KeyboardInterrupt):
        resume_run(write_config(tmp_path, recipe), trained.data, tmp_path, iteration_limit=2)
    path = tmp_path / "resume.pth"
    content = torch.load(path) | {"version": 2}
    del content["recipe_version"]
    torch.save(content, path)
    for _ in range(2):
        stored = Checkpoint.read(path).training["optimizer"]
        with pytest.raises(KeyboardInterrupt):
            resume_run(write_config(tmp_path, CHANGED_LAYERS | CHANGED_RECIPE), trained.data, tmp_path, 2)
        assert len(stored["param_groups"]) == 3
        assert_state_restored(stored)


def test_the_large_config_keeps_the_backbone_that_it_had_in_format_2():
    stored = Checkpoint.read(CONFIG.with_name("version2") / "model.pth")
    stored.description["backbone"]["name"] = "mobilenetv4_conv_small.e2400_r224_in1k"
    large = load_config("crowd_yolov3_large")
    keep_stored_layers(large, stored, "model.pth")
    assert large.model.backbone.name == stored.description["backbone"]["name"]
    assert (large.model.neck.out_channels, large.input_size.scale) == ([16] * 3, stored.card.scale)

    other = load_config("crowd_yolov3_large", {"model.backbone.name": "resnet18"})
    keep_stored_layers(other, stored, "model.pth")
    assert other.model.backbone.name == "resnet18"
