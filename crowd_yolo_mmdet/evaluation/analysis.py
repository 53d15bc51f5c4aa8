"""Breakdowns of the errors at the deployed thresholds: by overlap, by class, by scan and by threshold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ops.binomial import compute_confidence_interval
from ..ops.overlap import iou, max_iog
from .matching import match_greedy
from .scoring import Evaluation

IOG_EDGES = (0.0, 0.2, 0.4, 0.6, 0.8)
_SWEPT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class ScanMasks(NamedTuple):
    """The outcome of one scan with N boxes and D detections."""

    is_detected: np.ndarray  # (N,)
    is_missed: np.ndarray  # (N,); an ignored box is neither
    is_false_positive: np.ndarray  # (D,)


@dataclass(frozen=True)
class OperatingPoint:
    """What one threshold gives. Rates are fractions, and None where the scans cannot measure them."""

    threshold: float
    false_alarm_rate: float | None  # of the clean scans
    false_alarm_interval: tuple[float, float] | None  # its 95% confidence interval
    background_alarm_rate: float | None  # of the scans with objects, counting only detections away from them
    parcel_detection_rate: float | None  # of the scans with objects
    miss_rate: float | None  # of the objects
    fppi: float


def sweep_thresholds(evaluation: Evaluation, extra_thresholds: Iterable[float] = ()) -> list[OperatingPoint]:
    """The operating points at a grid of thresholds and `extra_thresholds`. Per-class thresholds stay as they are."""
    background_scores = evaluation.background_scores[evaluation.has_objects]
    points = []
    for threshold in sorted({*_SWEPT_THRESHOLDS, *extra_thresholds}):
        deployed = evaluation.apply_threshold(threshold)
        alarms = deployed.get_alarms()
        false_alarms = alarms[evaluation.is_clean]
        interval = compute_confidence_interval(false_alarms.sum(), len(false_alarms)) if len(false_alarms) else None
        point = OperatingPoint(
            threshold=threshold,
            false_alarm_rate=_compute_rate(false_alarms),
            false_alarm_interval=interval,
            background_alarm_rate=_compute_rate((background_scores >= deployed.deployed_thresholds).any(1)),
            parcel_detection_rate=_compute_rate(alarms[evaluation.has_objects]),
            miss_rate=_compute_rate(deployed.get_deployed_missed()),
            fppi=deployed.get_deployed_fppi(),
        )
        points.append(point)
    return points


def _compute_rate(mask: np.ndarray) -> float | None:
    return float(mask.mean()) if len(mask) else None


def count_misses_by_iog(evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    """The objects missed and present in six bins of highest IoG: 0, then up to 0.2, 0.4, 0.6, 0.8 and 1."""
    iog = evaluation.gather_per_object(max_iog(scan.boxes, scan.ignored) for scan in evaluation.scans)
    bins = np.digitize(iog, IOG_EDGES, right=True)
    missed = evaluation.get_deployed_missed()
    return np.bincount(bins[missed], minlength=len(IOG_EDGES) + 1), np.bincount(bins, minlength=len(IOG_EDGES) + 1)


def get_scan_masks(evaluation: Evaluation, index: int) -> ScanMasks:
    scan = evaluation.scans[index]
    detections = evaluation.detections[index]
    matches = evaluation.matches[index]
    thresholds = evaluation.deployed_thresholds
    is_detected = matches.matched_scores >= thresholds[scan.labels]
    is_false_positive = matches.is_false_positive & (detections.scores >= thresholds[detections.labels])
    return ScanMasks(is_detected, ~is_detected & ~scan.ignored, is_false_positive)


def compute_confusion_matrix(evaluation: Evaluation) -> np.ndarray:
    """Counts of true class by predicted class. The last row and column are the background.

    An object that its own class missed is matched to an overlapping false positive of another class, if there is one.
    """
    background = len(evaluation.classes)
    counts = np.zeros((background + 1, background + 1), int)
    for index, (scan, detections) in enumerate(zip(evaluation.scans, evaluation.detections, strict=True)):
        is_detected, is_missed, is_false_positive = get_scan_masks(evaluation, index)
        unmatched = detections[is_false_positive]
        rows, columns = match_greedy(iou(unmatched.boxes[:, None], scan.boxes[is_missed]), unmatched.scores)
        predicted_labels = np.full(is_missed.sum(), background)
        predicted_labels[columns] = unmatched.labels[rows]
        np.add.at(counts, (scan.labels[is_detected], scan.labels[is_detected]), 1)
        np.add.at(counts, (scan.labels[is_missed], predicted_labels), 1)
        np.add.at(counts[background], np.delete(unmatched.labels, rows), 1)
    return counts


def select_worst_misses(evaluation: Evaluation, count: int) -> list[int]:
    """Up to `count` scans with a miss: the most misses first, and among equals the fewest objects detected."""
    sort_keys = {}
    for index in range(len(evaluation.scans)):
        masks = get_scan_masks(evaluation, index)
        if masks.is_missed.any():
            sort_keys[index] = (-int(masks.is_missed.sum()), int(masks.is_detected.sum()))
    return sorted(sort_keys, key=sort_keys.__getitem__)[:count]


def select_false_alarms(evaluation: Evaluation, count: int) -> list[int]:
    """Up to `count` scans with a false positive: clean scans first, and then by its highest score."""
    sort_keys = {}
    for index, detections in enumerate(evaluation.detections):
        scores = detections.scores[get_scan_masks(evaluation, index).is_false_positive]
        if len(scores):
            sort_keys[index] = (not evaluation.is_clean[index], -float(scores.max()))
    return sorted(sort_keys, key=sort_keys.__getitem__)[:count]


def select_by_density(evaluation: Evaluation, count: int) -> list[int]:
    """Up to `count` scans with objects, evenly spaced over the densities present. The detections are not used."""
    first_index: dict[tuple[int, int], int] = {}
    for index, scan in enumerate(evaluation.scans):
        if object_count := int((~scan.ignored).sum()):
            first_index.setdefault((object_count, int(scan.crowd[~scan.ignored].sum())), index)
    ordered = [first_index[density] for density in sorted(first_index)]
    return [ordered[round(position)] for position in np.linspace(0, len(ordered) - 1, min(count, len(ordered)))]
