"""On a GPU, against the same work on the CPU. The other tests also use a GPU where there is one."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("name", ["crowd_yolov3", "crowd_yolov3_fast"])
def test_cuda_losses_and_gradients_match_cpu(name, mmdet_scope):
    from mmdet.registry import MODELS
    from mmengine.structures import InstanceData

    torch.manual_seed(0)
    model = load_config(name).model
    head = MODELS.build({**model.bbox_head, "train_cfg": model.train_cfg})
    maps = [torch.randn(3, head.num_base_priors * head.num_attrib, size, size) for size in (8, 16, 32)]
    corners = [torch.rand(count, 2) * 120 for count in (40, 0, 3)]
    boxes = [torch.cat([corner, corner + 8 + torch.rand_like(corner) * 100], 1) for corner in corners]
    batch = [InstanceData(bboxes=b, labels=torch.arange(len(b)) % 5) for b in boxes]

    def compute_on(device):
        outputs = [x.to(device, copy=True).requires_grad_() for x in maps]
        losses = copy.deepcopy(head).to(device).loss_by_feat(outputs, [x.to(device) for x in batch], [{}] * 3)
        sum(map(sum, losses.values())).backward()
        return losses, [x.grad for x in outputs]

    torch.testing.assert_close(compute_on("cuda"), compute_on("cpu"), check_device=False, rtol=1e-4, atol=1e-5)


def test_cuda_detections_match_cpu(trained, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    gpu, cpu = (
        Detector(trained.model, device=device, half=False, score_thr=0.1)(trained.images) for device in ("cuda", "cpu")
    )
    assert sum(map(len, cpu)) > len(cpu)
    for actual, expected in zip(gpu, cpu, strict=True):
        assert actual.names == expected.names
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize(
    "options", [["--amp"], ["--amp", "--cfg-options", "model.bf16=False"], ["--cfg-options", "model.bf16=False"]],
    ids=["amp over bfloat16", "float16", "float32"],
)  # fmt: skip
def test_it_learns_in_each_precision(trained, tmp_path, options):
    assert main(["train", str(trained.config), "--data", str(trained.data), "--work-dir", str(tmp_path), *options]) == 0
    retrained, expected = (
        Detector(path, score_thr=0.3)(trained.images) for path in (tmp_path / "model.pth", trained.model)
    )
    common_count = sum(len({*a.names} & {*b.names}) for a, b in zip(retrained, expected, strict=True))
    assert common_count > 0.7 * sum(len({*actual.names}) for actual in expected)


def test_a_model_from_a_gpu_runs_without_one(trained):
    program = "import sys, crowd_yolo_mmdet as c; print(c.Detector(sys.argv[1])(sys.argv[2], score_thr=0.3).names)"
    command = [sys.executable, "-c", program, trained.model, trained.images[0]]
    printed = subprocess.check_output(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, text=True)
    assert printed.strip() == str(Detector(trained.model, half=False)(trained.images[0], score_thr=0.3).names) != "[]"
