"""The evaluation as an MMEngine metric, for any MMDetection detector."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from ..errors import InputError
from ..ops.overlap import crowd_flags
from ..records import AnnotatedImage, Detections
from .scoring import Evaluation, evaluate


@METRICS.register_module()
class CrowdMetric(BaseMetric):
    """COCO AP, the miss rates of all, crowded and sparse objects, and parcel-level alarm rates.

    The ground truth comes from the meta key `instances` if the pipeline packs it, and with it the label file's Crowd
    flags. Otherwise it is that of a `LoadAnnotations` after the resize, as in upstream test pipelines.

    Args:
        false_per_image: The false positives per image (FPPI) at which miss rates and `threshold` are computed.
        collect_device: How the results of several processes are gathered, "cpu" or "gpu".
        prefix: The prefix of each metric's name; "crowd" by default.
        threshold: A model's deployed threshold, at which the alarm rates and `deployed_miss` are computed.
        class_thresholds: Deployed thresholds by class name, which override `threshold` if that is given.

    Attributes:
        evaluation: The latest evaluation, on the main process.
    """

    default_prefix = "crowd"

    def __init__(
        self,
        false_per_image: float = 1.0,
        collect_device: str = "cpu",
        prefix: str | None = None,
        threshold: float | None = None,
        class_thresholds: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(collect_device=collect_device, prefix=prefix)
        self.false_per_image = false_per_image
        self.threshold = threshold
        self.class_thresholds = class_thresholds
        self.evaluation: Evaluation | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        classes = tuple(self.dataset_meta["classes"])
        for sample in data_samples:
            self.results.append((to_annotated_image(sample), _to_detections(sample["pred_instances"], classes)))

    def compute_metrics(self, results: list[tuple[AnnotatedImage, Detections]]) -> dict[str, float]:
        scans = [scan for scan, _ in results]
        detections = [each for _, each in results]
        classes = tuple(self.dataset_meta["classes"])
        directory = self.dataset_meta.get("clean_directory")
        in_split = [not directory or len(scan.boxes) > 0 or not scan.path.is_relative_to(directory) for scan in scans]
        evaluation = evaluate(scans, detections, classes, self.false_per_image, in_split=in_split)
        if self.threshold is not None:
            evaluation = evaluation.apply_threshold(self.threshold, self.class_thresholds)
        self.evaluation = evaluation
        return {**evaluation.compute_metrics(), "threshold": evaluation.threshold}


def find_crowd_metric(loop: Any) -> CrowdMetric | None:
    """The first `CrowdMetric` of a validation or test loop, which may be None."""
    metrics = () if loop is None else loop.evaluator.metrics
    return next((metric for metric in metrics if isinstance(metric, CrowdMetric)), None)


def to_annotated_image(sample: Mapping[str, Any]) -> AnnotatedImage:
    """The ground truth of a data sample, or of a data set's data info."""
    instances = _get_instances(sample)
    boxes = np.array([instance["bbox"] for instance in instances], np.float64).reshape(-1, 4)
    labels = np.array([instance["bbox_label"] for instance in instances], np.int64)
    ignored = np.array([instance.get("ignore_flag", False) for instance in instances], bool)
    flags = [instance.get("crowd") for instance in instances]
    if None in flags:
        computed_flags = crowd_flags(boxes, ignored)
        flags = [computed if stored is None else stored for stored, computed in zip(flags, computed_flags, strict=True)]
    height, width = map(int, sample["ori_shape"][:2] if "ori_shape" in sample else (sample["height"], sample["width"]))
    crowd = np.array(flags, bool)
    path = Path(sample["img_path"])
    return AnnotatedImage(path, width, height, boxes, labels, crowd, ignored, sample.get("img_id", 0))


def _get_instances(sample: Mapping[str, Any]) -> list[dict]:
    if "instances" in sample:
        return sample["instances"]
    if "bboxes" not in sample.get("gt_instances", {}):
        raise InputError(
            "CrowdMetric was given no ground truth: add 'instances' to the meta_keys of the test pipeline's "
            "PackDetInputs, or put LoadAnnotations after its resize"
        )
    return [
        {"bbox": box, "bbox_label": label, "ignore_flag": key == "ignored_instances"}
        for key in ("gt_instances", "ignored_instances")
        if sample.get(key)
        for box, label in zip(_to_array(sample[key]["bboxes"]), sample[key]["labels"].tolist(), strict=True)
    ]


def _to_array(values: Any, dtype: torch.dtype = torch.float32) -> np.ndarray:
    """Convert a tensor, or one of MMDetection's box types."""
    return getattr(values, "tensor", values).detach().to("cpu", dtype).numpy()


def _to_detections(predictions: Mapping[str, Any], classes: tuple[str, ...]) -> Detections:
    scores = _to_array(predictions["scores"])
    labels = _to_array(predictions["labels"], torch.int64)
    oriented_boxes = _to_array(predictions["oriented_boxes"]) if "oriented_boxes" in predictions else None
    detections = Detections(_to_array(predictions["bboxes"]), scores, labels, classes, oriented_boxes)
    return detections[np.argsort(-scores, kind="stable")]
