import json
import sys

import pytest
import torch

from crowd_yolo_mmdet.checkpoint.file import Checkpoint, load_state_dict_strict
from crowd_yolo_mmdet.checkpoint.migrations import VERSION
from crowd_yolo_mmdet.datasets.synthetic import CLASSES
from crowd_yolo_mmdet.errors import InputError


def test_the_model_file_is_plain_data(trained):
    stored = torch.load(trained.model, weights_only=True)
    assert (stored["version"], stored["classes"], stored["scale"]) == (VERSION, list(CLASSES), 256)
    assert torch.equal(torch.tensor(stored["anchors"]), stored["state_dict"]["bbox_head.anchor_sizes"])
    assert stored["anchors"] != [[[112, 112]], [[56, 56]], [[28, 28]]]
    assert 0 < stored["threshold"] < 1
    assert json.loads(json.dumps(stored["model"]))["neck"]["type"] == "NASFPNYOLOV3Neck"


def test_a_description_cannot_import_modules_or_fetch_weights(trained):
    stored = Checkpoint.read(trained.model)
    stored.description["backbone"].update(pretrained=True)
    stored.description["neck"]["init_cfg"] = {"type": "Pretrained", "checkpoint": "absent.pth"}
    assert stored.build("model")[0].neck.init_cfg is None
    stored.description["neck"]["type"] = "this.Neck"
    with pytest.raises(InputError, match="not a registered component"):
        stored.build("model")
    assert "this" not in sys.modules
    stored.description["neck"] = {"type": "CameraMotionCompensation", "warp_mode": "print()"}
    with pytest.raises(InputError, match="not a component of a YOLOv3"):
        stored.build("model")


def test_another_head_needs_its_config(trained):
    stored = Checkpoint.read(trained.model)
    stored.description["bbox_head"]["type"] = "YOLOV3Head"
    with pytest.raises(InputError, match="only models with CrowdWeightedYOLOV3Head, or a subclass"):
        stored.build("model")


def test_strict_loading_takes_an_mmdetection_2_checkpoint_but_no_other_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    stored = {f"module.0.{name}": torch.full([2], 7.0) for name in ("weight", "bias", "running_mean", "running_var")}
    torch.save({"state_dict": stored | {"ema_0_weight": torch.zeros(2)}}, tmp_path / "old.pth")
    weights = Checkpoint.read(tmp_path / "old.pth").weights
    load_state_dict_strict(model, weights, "old.pth")
    assert model[0].bias.tolist() == [7, 7]
    for changed, message in [
        (weights | {"0.bias": torch.zeros(3)}, r"0.bias \(\(3,\) in the file, \(2,\) in the model"),
        (weights | {"1.bias": torch.zeros(2)}, "1.bias .* absent in the model"),
        ({"0.weight": weights["0.weight"]}, "3 weights differ, such as 0.bias .absent in the file"),
    ]:
        with pytest.raises(InputError, match=message):
            load_state_dict_strict(model, changed, "old.pth")


def test_a_newer_format_is_refused(trained, tmp_path):
    torch.save({**torch.load(trained.model, weights_only=True), "version": VERSION + 1}, tmp_path / "new.pth")
    with pytest.raises(InputError, match=f"version {VERSION + 1}"):
        Checkpoint.read(tmp_path / "new.pth")
