"""From JPEG file to boxes: `Detector` and its exports against `inference_detector`, and Ultralytics if installed."""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from harness import Row, time_interleaved

from crowd_yolo_mmdet import Detector, export_onnx
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.apis.configs import find_configs_by_type, load_config
from crowd_yolo_mmdet.checkpoint.file import Checkpoint

SCAN_COUNT = 60
YOLO_IMAGE_SIZE = 640  # its default
VARIANTS = ("model.pth", "float export", "int8 export")


def build_yolo26n(path: str | Path = "yolo26n.yaml") -> Any:
    """It is untrained, so it has no detections to postprocess."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    from ultralytics import YOLO

    return YOLO(path, "detect")


def export_yolo26n(scratch: Path, paths: list[str]) -> dict[str, Callable]:
    """Return YOLO26n's OpenVINO exports by name: float and int8, with static and dynamic shapes."""
    (scratch / "images").mkdir()
    for path in paths:
        (scratch / "images" / Path(path).name).symlink_to(path)
    (scratch / "data.yaml").write_text(f"path: {scratch}\ntrain: images\nval: images\nnc: 80\n")
    baselines = {}
    for int8, dynamic in product((False, True), repeat=2):
        name = f"YOLO26n {'int8' if int8 else 'float'}, {'dynamic' if dynamic else 'static'} shape"
        build_yolo26n().save(weights := scratch / f"yolo{len(baselines)}.pt")
        options = {"int8": True, "data": scratch / "data.yaml"} if int8 else {}
        with contextlib.redirect_stdout(io.StringIO()):
            exported = build_yolo26n(weights).export(
                format="openvino", imgsz=YOLO_IMAGE_SIZE, dynamic=dynamic, **options
            )
        baselines[name] = partial(build_yolo26n(exported), imgsz=YOLO_IMAGE_SIZE, verbose=False)
    return baselines


def build_upstream_detector(config: Path, model: Path, device: str) -> Callable:
    """MMDetection's `inference_detector` on the checkpoint, at the same size, with the pipeline built beforehand."""
    from mmdet.apis import inference_detector, init_detector
    from mmengine.dataset import Compose

    from crowd_yolo_mmdet.datasets import ImInfoResize

    cfg, checkpoint = load_config(config), Checkpoint.read(model)
    cfg.model = checkpoint.description
    for resize in find_configs_by_type(cfg.test_dataloader, ImInfoResize):
        resize.update(checkpoint.card.resize_rule()._asdict())
    detector = init_detector(cfg, str(model), device=device)
    return partial(inference_detector, detector, test_pipeline=Compose(cfg.test_dataloader.dataset.pipeline))


def call_on_each(function: Callable, paths: list[str]) -> Callable[[], list]:
    return lambda: [function(path) for path in paths]


def measure_beside_busy_process(name: str, detector: Detector, paths: list[str]) -> Iterator[Row]:
    """The ratio in each row is the fraction of its rate that `Detector` keeps."""
    jobs = {"one scan a call": call_on_each(detector, paths), "a list": partial(detector, paths)}
    idle_times = time_interleaved(*jobs.values(), repeats=3)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            busy_times = time_interleaved(*jobs.values(), repeats=3)
        finally:
            process.kill()
    for mode, idle, busy in zip(jobs, idle_times, busy_times, strict=True):
        task, note = f"{name}, {mode}, beside a busy process", f"keeps {idle / busy:.0%} of its rate"
        yield Row(task, busy / len(paths), "the same, alone", idle / len(paths), note)


def run_benchmark(data: Path, config: Path, models: list[Path], scratch: Path) -> Iterator[Row]:
    """Each model is named after its directory."""
    paths = [str(scan.path) for scan in load_split(data, "val").scans[:SCAN_COUNT]]
    baselines = export_yolo26n(scratch, paths) if find_spec("ultralytics") else {}
    functions: dict[Any, Callable] = dict(baselines)
    metrics = {}
    names = [model.parent.name for model in models]
    for name, model in zip(names, models, strict=True):
        files = model, scratch / "float.onnx", scratch / "int8.onnx"
        export_onnx(model, files[1])
        start = time.perf_counter()
        result = export_onnx(model, files[2], data=data, int8=True)
        yield Row(f"{name}: export to int8, with its AP before and after", time.perf_counter() - start)
        evaluations = result.checkpoint_evaluation, result.checkpoint_evaluation, result.export_evaluation
        for variant, file, evaluation in zip(VARIANTS, files, evaluations, strict=True):
            functions[name, variant] = Detector(file, device="cpu")
            metrics[name, variant] = evaluation.compute_metrics()
        functions[name, "upstream"] = build_upstream_detector(config, model, "cpu")
    jobs = {key: call_on_each(function, paths) for key, function in functions.items()}
    jobs |= {(name, "list"): partial(functions[name, VARIANTS[-1]], paths) for name in names}
    times = {
        key: seconds / len(paths)
        for key, seconds in zip(jobs, time_interleaved(*jobs.values(), settle=0.1), strict=True)
    }

    for name in names:
        for variant in VARIANTS:
            upstream, variant_metrics = ("inference_detector", times[name, "upstream"]), metrics[name, variant]
            note = f"AP50 {variant_metrics['AP50']:.1f}"
            yield Row(f"{name}: {variant}", times[name, variant], *upstream, note, ap=variant_metrics["AP"])
        yield Row(f"{name}: {VARIANTS[-1]}, each scan of a list", times[name, "list"])
        if baselines:
            baseline = min(baselines, key=times.get)
            seconds, variant = min((times[name, variant], variant) for variant in VARIANTS)
            others = ", ".join(f"{times[other] * 1000:.1f}" for other in baselines if other != baseline)
            yield Row(f"{name}: {variant}", seconds, baseline, times[baseline], f"its other exports: {others} ms")
    for variant in VARIANTS[1:]:
        yield from measure_beside_busy_process(f"{names[0]}: {variant}", functions[names[0], variant], paths)
