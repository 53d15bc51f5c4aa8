"""Training speed: the paper's model against MMDetection's Darknet-53 config, and where a step's time goes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from harness import Row, run_in_subprocess, time_function, time_interleaved

from crowd_yolo_mmdet.apis.adapt import adapt_config
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.cli.process import reuse_freed_memory

UPSTREAM_CONFIG = "mmdet::yolo/yolov3_d53_8xb8-ms-416-273e_coco.py"
DARKNET_BATCH = 8


def build_training(name: str, data: Path) -> tuple[Any, Any, Any]:
    """A config's model, with untrained weights; its optimizer; and our training set for that config."""
    from mmdet.registry import DATASETS, MODELS
    from mmengine.hub import get_config
    from mmengine.logging import MMLogger
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import init_default_scope

    MMLogger.get_current_instance().setLevel("ERROR")
    init_default_scope("mmdet")
    ours = load_config("crowd_yolov3" if name == UPSTREAM_CONFIG else name)
    classes = adapt_config(ours, "train", data=data).card.classes
    cfg = get_config(name) if name == UPSTREAM_CONFIG else ours
    cfg.model.bbox_head.num_classes = len(classes)
    model = MODELS.build(cfg.model)
    dataset = DATASETS.build(ours.train_dataloader.dataset)
    return model.train(), build_optim_wrapper(model, cfg.optim_wrapper), dataset


def _time_darknet_step(name: str, data: Path) -> float:
    """Both get the same 416-pixel batches, already loaded."""
    from mmengine.dataset import pseudo_collate

    if name != UPSTREAM_CONFIG:
        reuse_freed_memory()  # as `crowd-yolo train` does
    np.random.seed(0)
    model, optimizer, dataset = build_training(name, data)
    batch = pseudo_collate([dataset[index] for index in range(DARKNET_BATCH)])
    return time_function(lambda: model.train_step(batch, optimizer), repeats=3) / DARKNET_BATCH


def _time_step_phases(data: Path) -> Row:
    """From the median step, with the scans already decoded, as they are after the first epoch."""
    from mmdet.models.utils import unpack_gt_instances
    from mmengine.dataset import pseudo_collate

    from crowd_yolo_mmdet.models.task_modules.ground_truth import BatchedGroundTruth

    cfg = load_config("crowd_yolov3_fast")
    reuse_freed_memory()
    cv2.setNumThreads(cfg.env_cfg.mp_cfg.opencv_num_threads)  # as the runner does
    model, optimizer, dataset = build_training("crowd_yolov3_fast", data)
    model.init_weights()
    model.train()
    size = cfg.train_dataloader.batch_size

    def load_batch() -> dict:
        return pseudo_collate([dataset[index] for index in range(size)])

    batch = load_batch()
    prepared = model.data_preprocessor(batch, training=True)
    maps = [x.detach().requires_grad_() for x in model(prepared["inputs"])[0]]
    boxes, ignored, metas = unpack_gt_instances(prepared["data_samples"])
    raw, grid = model.bbox_head.flatten_predictions(maps)
    loading, assignment, both, step = time_interleaved(
        load_batch,
        lambda: model.bbox_head.assign(raw.detach(), grid, BatchedGroundTruth.from_instances(boxes)),
        lambda: model.parse_losses(model.bbox_head.loss_by_feat(maps, boxes, metas, ignored))[0].backward(),
        lambda: model.train_step(batch, optimizer),
        repeats=15,
    )
    total = loading + step
    durations = {
        "loading": loading,
        "assignment": assignment,
        "loss": both - assignment,
        "network": step - both,
    }
    note = ", ".join(f"{name} {seconds / total:.1%}" for name, seconds in durations.items())
    return Row(f"An epoch of `crowd_yolov3_fast`, {len(dataset):,} crops", total * len(dataset) / size, note=note)


def _time_crowded_loss(name: str, data: Path, count: int) -> Row:
    from mmengine.structures import InstanceData

    reuse_freed_memory()  # for both: page faults would otherwise take an erratic half of the upstream head's time
    torch.manual_seed(0)
    corners = torch.rand(8, count, 2) * 320
    boxes = torch.cat([corners, corners + 8 + torch.rand(8, count, 2) * 88], 2)
    batch = [InstanceData(bboxes=b, labels=torch.zeros(count, dtype=torch.long)) for b in boxes]

    def make_job(model: Any) -> Any:
        head = model.bbox_head
        edge_lengths = [416 // stride for stride in head.featmap_strides]
        maps = [torch.randn(8, head.num_base_priors * head.num_attrib, n, n, requires_grad=True) for n in edge_lengths]
        return lambda: model.parse_losses(head.loss_by_feat(maps, batch, [{}] * 8))[0].backward()

    ours, upstream = time_interleaved(
        make_job(build_training(name, data)[0]), make_job(build_training(UPSTREAM_CONFIG, data)[0]), repeats=9
    )
    return Row(f"Assignment and loss of `{name}`, 8 images of {count} boxes", ours, "YOLOV3Head", upstream)


def _time_validation(data: Path, config: Path, model: Path) -> Row:
    from crowd_yolo_mmdet.checkpoint.file import Checkpoint
    from crowd_yolo_mmdet.engine.runner import CrowdRunner

    reuse_freed_memory()
    cfg, stored = load_config(config), Checkpoint.read(model)
    adapt_config(cfg, "test", data=data, split="val", checkpoint=stored)
    with tempfile.TemporaryDirectory() as cfg.work_dir:
        runner = CrowdRunner.from_cfg(cfg)
        runner.model.load_state_dict(stored.weights)
        return Row(f"A validation, {len(runner.test_dataloader.dataset)} scans", time_function(runner.test, repeats=3))


def run_benchmark(data: Path, config: Path, models: list[Path]) -> Iterator[Row]:
    ours, upstream = (run_in_subprocess(_time_darknet_step, name, data) for name in ("crowd_yolov3", UPSTREAM_CONFIG))
    yield Row("Training `crowd_yolov3`, for each image", ours, "upstream Darknet-53 config", upstream)
    yield run_in_subprocess(_time_step_phases, data)
    if models:
        yield run_in_subprocess(_time_validation, data, config, models[0])
    for name in ("crowd_yolov3", "crowd_yolov3_fast"):
        for count in (30, 300):
            yield run_in_subprocess(_time_crowded_loss, name, data, count)
