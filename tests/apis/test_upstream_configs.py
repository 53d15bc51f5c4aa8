"""Upstream configs, data sets and metrics under the commands."""

import json
import re
import subprocess
import sys

import pytest

from crowd_yolo_mmdet.annotations import load_split, write_dataset
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.cli import main


def read_logged_metric(directory, key):
    log = "".join(path.read_text() for path in directory.glob("**/*.log"))
    return float(re.findall(rf"{key}: ([\d.]+)", log)[-1])


def test_a_sample_of_the_upstream_families_trains_and_validates(pytestconfig):
    command = [sys.executable, "tools/check_upstream_configs.py", "rtmdet", "yolox", "detr", "fast_rcnn"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    outcomes = [line.split()[0] for line in result.stdout.splitlines()[:4]]
    assert outcomes == ["ok", "ok", "ok", "refused"], result.stdout + result.stderr
    assert result.returncode == 1  # 3 of 4 is below the required fraction


@pytest.fixture
def coco_config(trained, tmp_path):
    """The `trained` fixture's config on upstream's CocoDataset, loading transforms and CocoMetric."""
    split = load_split(trained.data, "val")
    write_dataset(split.scans, split.classes, "coco", tmp_path / "coco")
    (ann_file,) = (tmp_path / "coco").rglob("*.json")
    file_name = json.loads(ann_file.read_text())["images"][0]["file_name"]
    image_directory = str(next((tmp_path / "coco").rglob(file_name))).removesuffix(file_name)
    cfg = load_config(trained.model.parent / trained.config.name)
    for stage in ("train", "val", "test"):
        loader = cfg[f"{stage}_dataloader"]
        loader.dataset = {
            "type": "CocoDataset",
            "ann_file": str(ann_file),
            "data_prefix": {"img": image_directory},
            "metainfo": {"classes": split.classes},
            "test_mode": stage != "train",
            "pipeline": [{"type": "LoadImageFromFile"}, *loader.dataset.pipeline[1:-1], {"type": "PackDetInputs"}],
        }
    cfg.val_evaluator = cfg.test_evaluator = {"type": "CocoMetric", "ann_file": str(ann_file)}
    cfg.dump(tmp_path / "config.py")
    return tmp_path / "config.py"


def test_without_data_a_config_trains_on_its_own_data_set(coco_config, trained, tmp_path):
    assert main(["train", str(coco_config), "--epochs", "1", "--work-dir", str(tmp_path / "run")]) == 0
    assert read_logged_metric(tmp_path / "run", "coco/bbox_mAP") >= 0
    assert Checkpoint.read(tmp_path / "run/model.pth").classes == Checkpoint.read(trained.model).classes


@pytest.mark.parametrize("with_data", [False, True])
def test_coco_metric_scores_the_data_that_is_tested(with_data, coco_config, trained, tmp_path):
    arguments = [coco_config, trained.model, "--work-dir", tmp_path / "run"]
    if with_data:
        arguments += ["--data", trained.data, "--cfg-options", "test_evaluator.ann_file=another_data_set.json"]
    assert main(["test", *map(str, arguments)]) == 0
    ap50 = read_logged_metric(tmp_path / "run", "crowd/AP50")
    assert ap50 > 50
    assert 100 * read_logged_metric(tmp_path / "run", "coco/bbox_mAP_50") == pytest.approx(ap50, abs=0.1)
