"""CrowdMetric against MMDetection's CocoMetric on the same samples, from `process` to the metrics."""

import contextlib
import io
import math
from functools import partial

import numpy as np
import torch
from harness import Row, time_interleaved
from mmdet.registry import METRICS
from mmengine.logging import MMLogger

import crowd_yolo_mmdet.evaluation.metric  # noqa: F401

CLASSES = tuple(f"class {label}" for label in range(10))
EDGE_LENGTH = 640
OBJECTS = 6  # in each scan
DETECTIONS = 100


def _create_sample(index: int, rng: np.random.Generator) -> dict:
    """A scan whose objects each have a few jittered detections, among false positives with lower scores."""
    corners = rng.uniform(0, EDGE_LENGTH - 160, (DETECTIONS, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 160, (DETECTIONS, 2))])
    labels = rng.integers(len(CLASSES), size=DETECTIONS)
    scores = rng.uniform(0.03, 0.7, DETECTIONS) ** 2
    instances = [{"bbox": boxes[i].tolist(), "bbox_label": int(labels[i]), "ignore_flag": 0} for i in range(OBJECTS)]
    jittered = np.arange(3 * OBJECTS)
    boxes[jittered] = boxes[jittered % OBJECTS] + rng.uniform(-9, 9, (len(jittered), 4))
    labels[jittered] = labels[jittered % OBJECTS]
    scores[jittered] *= 2
    return {
        "img_id": index,
        "img_path": f"{index}.jpg",
        "ori_shape": (EDGE_LENGTH, EDGE_LENGTH),
        "instances": instances,
        "pred_instances": {
            "bboxes": torch.tensor(boxes, dtype=torch.float32),
            "scores": torch.tensor(scores, dtype=torch.float32),
            "labels": torch.tensor(labels),
        },
    }


def _run_metric(metric_type: str, samples: list[dict], metrics: dict[str, float]) -> None:
    metric = METRICS.build({"type": metric_type})
    metric.dataset_meta = {"classes": CLASSES}
    with contextlib.redirect_stdout(io.StringIO()):
        metric.process({}, samples)
        metrics.update(metric.evaluate(len(samples)))


def run_benchmark() -> list[Row]:
    MMLogger.get_current_instance().setLevel("ERROR")
    rows = []
    for count in (10_000, 100_000):
        rng = np.random.default_rng(0)
        samples = [_create_sample(index, rng) for index in range(count // DETECTIONS)]
        metrics: dict[str, float] = {}
        ours, baseline = time_interleaved(
            *(partial(_run_metric, name, samples, metrics) for name in ("CrowdMetric", "CocoMetric")), repeats=3
        )
        if not math.isclose(metrics["crowd/AP"], 100 * metrics["coco/bbox_mAP"], abs_tol=0.06):
            raise RuntimeError(f"the two metrics disagree: {metrics}")
        rows.append(Row(f"Metric, {count:,} detections", ours, "CocoMetric", baseline))
    return rows
