"""Whole commands, start-up included, with their peak memory. Linux only."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import ROOT, Row

from crowd_yolo_mmdet.annotations import Split, load_split
from crowd_yolo_mmdet.checkpoint.file import Checkpoint

# Run in a new interpreter, because a child of this large process would inherit its peak.
_MEASURE_CHILD = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
_READ = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"


def _time_python(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    command = [sys.executable, "-c", _MEASURE_CHILD, sys.executable, *map(str, arguments)]
    seconds, peak = subprocess.check_output(command, cwd=ROOT).split()
    return float(seconds), float(peak)


def _time_command(task: str, *arguments: object, peer_name: str = "", peer: float | None = None) -> Row:
    seconds, peak = _time_python("-m", "crowd_yolo_mmdet", *arguments)
    return Row(task, seconds, peer_name, peer, f"{peak:.0f} MB")


def _write_labels(path: Path, boxes: int) -> None:
    corners = np.random.default_rng(0).uniform(5, 300, (boxes, 4)).round(1).tolist()
    content = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 640} for i in range(boxes // 8)],
        "annotations": [
            {"id": i, "image_id": i // 8, "category_id": i % 5, "bbox": box} for i, box in enumerate(corners)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(5)],
    }
    path.parent.mkdir()
    path.write_text(json.dumps(content))


def _repeat_split(split: Split, times: int, root: Path) -> Path:
    """A data set whose validation split holds each of these scans several times."""
    (directory := root / "val").mkdir(parents=True)
    images, annotations = [], []
    for index, scan in enumerate(split.scans * times):
        (link := directory / f"{index}{scan.path.suffix}").symlink_to(scan.path.resolve())
        images.append({"id": index, "file_name": link.name, "width": scan.width, "height": scan.height})
        for (x1, y1, x2, y2), label in zip(scan.boxes.tolist(), scan.labels.tolist(), strict=True):
            annotations.append({"image_id": index, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": index, "name": name} for index, name in enumerate(split.classes)]
    (directory / "labels.json").write_text(
        json.dumps(dict(images=images, annotations=annotations, categories=categories))
    )
    return root


def run_benchmark(data: Path, config: Path, models: list[Path], scratch: Path) -> Iterator[Row]:
    import mmdet

    model, upstream_tools = models[0], Path(mmdet.__file__).parent / ".mim/tools"
    upstream_help = _time_python(upstream_tools / "train.py", "--help")[0]
    yield _time_command("`train --help`", "train", "--help", peer_name="MMDetection's train.py", peer=upstream_help)
    for boxes in (20_000, 200_000):
        _write_labels(labels := scratch / f"labels{boxes}/labels.json", boxes)
        if boxes == 20_000:  # once untimed, in case NMS is yet to be compiled
            _time_python("-m", "crowd_yolo_mmdet", "labels", "check", labels)
        peer = {"peer_name": "pycocotools, which only reads", "peer": _time_python("-c", _READ, labels)[0]}
        yield _time_command(f"`labels check`, {boxes:,} boxes", "labels", "check", labels, **peer)

    split = load_split(data, "val")
    paths = [scan.path.resolve() for scan in split.scans]
    stored = Checkpoint.read(model)
    options = [f"model.bbox_head.num_classes={len(stored.classes)}"]
    options += [f"test_dataloader.dataset.pipeline.1.{k}={v}" for k, v in stored.card.resize_rule()._asdict().items()]
    for root, count in ((data, len(paths)), (_repeat_split(split, 3, scratch / "repeated"), 3 * len(paths))):
        arguments = "--work-dir", scratch, "--cfg-options", *options, f"test_dataloader.dataset.data_root={root}"
        upstream_test = _time_python(upstream_tools / "test.py", config, model, *arguments)[0]
        peer = {"peer_name": "MMDetection's test.py, with our metric", "peer": upstream_test}
        yield _time_command(f"`test`, {count:,} scans", "test", config, model, "--data", root, **peer)
    yield _time_command(
        f"`test --report`, {len(paths)} scans", "test", config, model, "--data", data, "--report", scratch / "report"
    )
    yield _time_command("`export`", "export", model, "--out", graph := scratch / "model.onnx")
    _time_python("-m", "crowd_yolo_mmdet", "detect", model, paths[0])  # fills the graph cache
    yield _time_command("`detect`, a `model.pth` opened before, one scan", "detect", model, paths[0])
    yield _time_command("`detect`, float export, one scan", "detect", graph, paths[0])
    for count in (500, 5000):
        (directory := scratch / f"scans{count}").mkdir()
        for index in range(count):
            (directory / f"{index}{paths[index % len(paths)].suffix}").symlink_to(paths[index % len(paths)])
        yield _time_command(
            f"`detect`, float export, {count:,} scans", "detect", graph, directory, "--out", scratch / f"{count}.json"
        )
