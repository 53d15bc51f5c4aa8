"""MMDetection's own entry points on a run's config and model.pth, and the patches of its bugs."""

import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from crowd_yolo_mmdet import compat
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.apis.configs import get_upstream_config_directory
from crowd_yolo_mmdet.compat.mmdet_patches import convert_rgb_to_lab

pytestmark = pytest.mark.usefixtures("mmdet_scope")


@pytest.fixture
def run_config(trained):
    return trained.model.parent / trained.config.name


def test_mmdetections_test_script_starts_and_scores_a_run(trained, run_config, tmp_path, pytestconfig):
    # `addsitedir` processes the .pth file as the interpreter does once the package is installed.
    startup = f"import site; site.addsitedir({str(Path(compat.__file__).with_name('autoload'))!r})"
    launch = f"{startup}; import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    script = get_upstream_config_directory().parent / "tools/test.py"
    options = ["--work-dir", tmp_path, "--cfg-options", f"test_dataloader.dataset.data_root={trained.data}"]
    command = [sys.executable, "-c", launch, script, run_config, trained.model, *options]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"crowd/AP50: ([\d.]+)", result.stdout)[1]) > 50


def test_det_inferencer_finds_the_objects_in_files_and_arrays(trained, run_config, tmp_path):
    from mmdet.apis import DetInferencer

    split = load_split(trained.data, "val")
    scans = [scan for scan in split.scans if len(scan.boxes)]
    inferencer = DetInferencer(str(run_config), str(trained.model), device="cpu", show_progress=False)
    assert inferencer.model.dataset_meta["classes"] == split.classes
    from_files = inferencer([str(scan.path) for scan in scans], batch_size=2)["predictions"]
    matches = []
    for scan, prediction in zip(scans, from_files, strict=True):
        ious = box_iou(torch.tensor(prediction["bboxes"][:1]), torch.tensor(scan.boxes))[0]
        matches.append(ious.max() > 0.5 and scan.labels[ious.argmax()] == prediction["labels"][0])
    assert np.mean(matches) > 0.7

    (from_array,) = inferencer(cv2.imread(scans[0].path), out_dir=str(tmp_path))["predictions"]
    np.testing.assert_allclose(from_array["bboxes"][0], from_files[0]["bboxes"][0], atol=1)
    assert list(tmp_path.glob("vis/*.jpg"))


def test_coco_metric_reports_zero_without_detections():
    from mmdet.evaluation import CocoMetric

    metric = CocoMetric()
    metric.dataset_meta = {"classes": ("knife",)}
    nothing = {"bboxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0, dtype=torch.long)}
    instances = [{"bbox": [0, 0, 5, 5], "bbox_label": 0}]
    metric.process({}, [{"img_id": 0, "ori_shape": (9, 9), "instances": instances, "pred_instances": nothing}])
    assert metric.evaluate(1)["coco/bbox_mAP"] == 0


def test_the_lab_conversion_gives_the_cie_values_of_srgb_colors():
    image = np.array([[[255, 0, 0], [0, 0, 255], [119, 119, 119]]], np.uint8)
    expected = [[[53.24, 80.09, 67.20], [32.30, 79.19, -107.86], [50.03, 0, 0]]]
    np.testing.assert_allclose(convert_rgb_to_lab(image), expected, atol=0.3)


def test_proposal_recall_takes_images_with_different_box_counts():
    from mmdet.evaluation import eval_recalls

    boxes = np.array([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    assert eval_recalls([boxes, boxes[:1]], [boxes[1:], boxes], [1, 2], 0.5).ravel().tolist() == [2 / 3, 2 / 3]


def test_ssd_head_predicts():
    from mmdet.models import SSDHead
    from mmengine import ConfigDict

    anchors = {"type": "AnchorGenerator", "strides": [8], "scales": [2], "ratios": [1]}
    test_cfg = ConfigDict(score_thr=0, nms={"type": "nms", "iou_threshold": 0.5}, max_per_img=3)
    head = SSDHead(num_classes=2, in_channels=[4], anchor_generator=anchors, test_cfg=test_cfg)
    outputs = head([torch.zeros(1, 4, 4, 4)])
    assert len(head.predict_by_feat(*outputs, batch_img_metas=[{"img_shape": (32, 32)}])[0]) == 3


def test_the_mask_of_a_box_outside_the_image_is_empty():
    from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

    for box in ([2.0, 30, 6, 40], [-30.0, 2, -20, 6]):
        mask, _ = _do_paste_mask(torch.ones(1, 1, 4, 4), torch.tensor([box]), 10, 12, skip_empty=True)
        assert mask.shape == (1, 10, 12) and not mask.any()
