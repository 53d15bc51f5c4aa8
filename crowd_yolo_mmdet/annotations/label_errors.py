"""Likely errors in one scan's labels, from where a model's detections contradict them.

An inaccurate model disagrees with correct labels all the time, so no single detection is trusted. The evidence for a
class at a box is averaged over several rotated views of the scan, and a linear model turns it into log-odds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..ops.overlap import area, intersection, iou
from ..records import AnnotatedImage, Detections

MIN_CANDIDATE_SCORE = 0.02  # weak detections are evidence for a label, so the model's threshold is too high

_MIN_OBJECT_SCORE = 0.1
_MIN_ERROR_SCORE = 0.02
_SAME_OBJECT_IOU = 0.5
_LOOSE_IOU = 0.2  # below this, a detection is of another object
_EVIDENCE_IOU_RANGE = (0.3, 0.7)  # over which a detection's weight rises from 0 to 1

# Rounded coefficients of logistic regressions that separate planted errors from a model's own mistakes.
_MISSING_BIAS = 2.5
_MISSING_EVIDENCE_WEIGHT = 3.0
_MISSING_OVERLAP_WEIGHT = -3.0
_WRONG_CLASS_BIAS = -4.0
_OTHER_CLASS_WEIGHT = 1.5
_OWN_CLASS_WEIGHT = -2.0
_SIZE_WEIGHT = 2.5


@dataclass
class LabelError:
    kind: Literal["missing", "wrong_class", "loose_box"]
    score: float  # from 0 to 1; it orders the errors, and is not a calibrated probability
    box: np.ndarray  # (4,), what the model finds
    label: int
    evidence: float  # the model's mean score for that box and label
    gt_index: int | None = None  # the disputed label; None for a missing object


def compute_median_area(scans: Sequence[AnnotatedImage]) -> float | None:
    areas = np.concatenate([np.zeros(0), *(area(scan.boxes) for scan in scans)])
    return float(np.median(areas)) if len(areas) else None


def find_label_errors(scan: AnnotatedImage, views: Sequence[Detections], median_area: float | None) -> list[LabelError]:
    """The errors in descending score order.

    Args:
        views: the detections in each view, with the scan's coordinates and class indices.
        median_area: of the data set's boxes. Errors about larger objects rank higher.
    """
    gt_evidence = _measure_evidence(scan.boxes, views)
    errors = [
        *_find_wrong_classes(scan, gt_evidence, median_area),
        *_find_unlabelled_objects(scan, views, gt_evidence, median_area),
    ]
    kept: list[LabelError] = []
    for error in sorted(errors, key=lambda error: -error.score):
        if error.score >= _MIN_ERROR_SCORE and not any(_is_same_error(error, other) for other in kept):
            kept.append(error)
    return kept


def _find_wrong_classes(scan: AnnotatedImage, gt_evidence: np.ndarray, median_area: float | None) -> list[LabelError]:
    errors = []
    for index in np.flatnonzero(~scan.ignored).tolist():
        evidence, box = gt_evidence[index], scan.boxes[index]
        label = int(evidence.argmax())
        # In a pile, the evidence for another class can belong to a neighbor of that class.
        is_neighbor = ((scan.labels == label) & (iou(box, scan.boxes) >= _SAME_OBJECT_IOU)).any()
        if evidence[label] and not is_neighbor:
            other, own = np.log(evidence[[label, scan.labels[index]]] + MIN_CANDIDATE_SCORE)
            log_odds = _WRONG_CLASS_BIAS + _OTHER_CLASS_WEIGHT * other + _OWN_CLASS_WEIGHT * own
            score = _compute_score(log_odds, box, median_area)
            errors.append(LabelError("wrong_class", score, box, label, float(evidence[label]), index))
    return errors


def _find_unlabelled_objects(
    scan: AnnotatedImage, views: Sequence[Detections], gt_evidence: np.ndarray, median_area: float | None
) -> list[LabelError]:
    boxes = _fuse_boxes(views)
    errors = []
    for box, evidence in zip(boxes, _measure_evidence(boxes, views), strict=True):
        label = int(evidence.argmax())
        overlaps = iou(box, scan.boxes)
        coverage = intersection(box, scan.boxes) / area(box)
        same_class = scan.labels == label
        is_unconfirmed = gt_evidence[np.arange(len(overlaps)), scan.labels] < evidence[label] / 2
        is_labelled = (overlaps >= _SAME_OBJECT_IOU) & (same_class | is_unconfirmed)  # the latter is a wrong class
        if is_labelled.any() or (scan.ignored & (coverage >= 0.5)).any():
            continue
        log_odds = _MISSING_BIAS + _MISSING_EVIDENCE_WEIGHT * np.log(evidence[label] + MIN_CANDIDATE_SCORE)
        log_odds += _MISSING_OVERLAP_WEIGHT * coverage.max(initial=0)
        error = LabelError("missing", _compute_score(log_odds, box, median_area), box, label, float(evidence[label]))
        loose_overlaps = overlaps * (same_class & is_unconfirmed)
        if loose_overlaps.max(initial=0) >= _LOOSE_IOU:
            error.kind = "loose_box"
            error.gt_index = int(loose_overlaps.argmax())
            # The label that the box corrects does not explain it away.
            log_odds += _MISSING_OVERLAP_WEIGHT * (loose_overlaps.max() - coverage.max())
            error.score = _compute_score(log_odds, box, median_area)
        errors.append(error)
    return errors


def _compute_score(log_odds: float, box: np.ndarray, median_area: float | None) -> float:
    log_size_ratio = np.log(area(box) / (median_area or area(box))) / 2
    return float(1 / (1 + np.exp(-log_odds - _SIZE_WEIGHT * log_size_ratio.clip(-0.5, 1))))


def _measure_evidence(boxes: np.ndarray, views: Sequence[Detections]) -> np.ndarray:
    """(N, C): for each of N boxes and each class, the mean over the views of the best IoU-weighted score."""
    evidence = np.zeros((len(views), len(boxes), len(views[0].classes)))
    for view, view_evidence in zip(views, evidence, strict=True):
        weighted_scores = np.interp(iou(boxes[:, None], view.boxes), _EVIDENCE_IOU_RANGE, (0, 1)) * view.scores
        np.maximum.at(view_evidence.T, view.labels, weighted_scores.T)
    return evidence.mean(0)


def _fuse_boxes(views: Sequence[Detections]) -> np.ndarray:
    """(K, 4) score-weighted means of the clusters of overlapping detections, whatever their view and class."""
    boxes = np.concatenate([view.boxes for view in views], dtype=np.float64)
    scores = np.concatenate([view.scores for view in views])
    is_free = (scores >= _MIN_OBJECT_SCORE) & (area(boxes) > 0)
    fused = []
    for index in np.argsort(-scores):
        if is_free[index]:
            is_member = is_free & (iou(boxes[index], boxes) >= _SAME_OBJECT_IOU)
            fused.append(np.average(boxes[is_member], 0, scores[is_member] ** 2))
            is_free &= ~is_member
    return np.array(fused).reshape(-1, 4)


def _is_same_error(first: LabelError, second: LabelError) -> bool:
    is_same_label = first.gt_index is not None and first.gt_index == second.gt_index
    return is_same_label or bool(iou(first.box, second.box) >= _SAME_OBJECT_IOU)
