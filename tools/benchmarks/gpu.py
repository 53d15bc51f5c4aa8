"""Training and detection on a GPU, against MMDetection, and Ultralytics if installed. It is skipped without a GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from harness import Row, time_interleaved
from inference import SCAN_COUNT, YOLO_IMAGE_SIZE, build_upstream_detector, build_yolo26n
from training import UPSTREAM_CONFIG, build_training

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.annotations import load_split

BATCH = 16
STEPS = 10


def _make_darknet_steps(name: str, data: Path, amp: bool) -> Callable:
    from mmengine.dataset import pseudo_collate
    from mmengine.optim import AmpOptimWrapper

    model, optimizer, dataset = build_training(name, data)
    model.cuda()
    if amp:
        optimizer = AmpOptimWrapper(optimizer=optimizer.optimizer, clip_grad={"max_norm": 35})
    batch = pseudo_collate([dataset[index] for index in range(BATCH)])
    return lambda: [model.train_step(batch, optimizer)["loss"].item() for _ in range(STEPS)]


def run_benchmark(data: Path, config: Path, models: list[Path]) -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    variants = ("crowd_yolov3", False), (UPSTREAM_CONFIG, False), (UPSTREAM_CONFIG, True)
    ours, *upstream = (
        t / STEPS
        for t in time_interleaved(*(_make_darknet_steps(name, data, amp) for name, amp in variants), repeats=3)
    )
    for peer, seconds in zip(("upstream Darknet-53 config", "the same with `--amp`"), upstream, strict=True):
        yield Row(f"GPU: a step of `crowd_yolov3`, {BATCH} images", ours, peer, seconds)

    paths = [str(scan.path) for scan in load_split(data, "val").scans[:SCAN_COUNT]]
    baselines = {}
    if find_spec("ultralytics"):
        for kind, half in (("float32", False), ("float16", True)):
            baselines[f"YOLO26n in torch, {kind}"] = partial(
                build_yolo26n(), imgsz=YOLO_IMAGE_SIZE, device=0, half=half, verbose=False
            )
    for model in models:
        detector = Detector(model)
        peers = {"inference_detector": build_upstream_detector(config, model, "cuda"), **baselines}
        jobs = [lambda call=call: [call(path) for path in paths] for call in (detector, *peers.values())]
        ours, *others, list_seconds = (
            t / len(paths) for t in time_interleaved(*jobs, partial(detector, paths), repeats=3)
        )
        for peer, seconds in zip(peers, others, strict=True):
            yield Row(f"GPU: {model.parent.name}: model.pth", ours, peer, seconds)
        yield Row(f"GPU: {model.parent.name}: each scan of a list", list_seconds)
