"""Merging the candidates of a scan's windows into its detections, with one NMS over the whole scan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..ops.suppression import NMSConfig, postprocess_detections
from ..records import Detections
from .backends import Candidates
from .preprocessing import Window, WindowPlan


def translate_candidates(candidates: Candidates, window: Window) -> Candidates:
    """Move boxes from a window's coordinates to its scan's. The other outputs do not depend on position."""
    boxes, scores, *extras = candidates
    if np.isnan(scores).any() or np.isnan(boxes).any():  # a NaN is below every threshold, so it would read as clear
        raise FloatingPointError("the network's outputs are NaN")
    return [boxes + np.array(window.bounds[:2] * 2, np.float32), scores, *extras]


def merge_candidates(
    plan: WindowPlan,
    window_candidates: Sequence[Candidates],
    nms_config: NMSConfig,
    thresholds: np.ndarray,
    classes: tuple[str, ...],
) -> Detections:
    """Suppress the candidates of each of `plan.windows`, and apply the (C,) score `thresholds`."""
    owned = []
    for window, candidates in zip(plan.windows, window_candidates, strict=True):
        candidates = translate_candidates(candidates, window)
        if window.core is not None:
            is_owned = window.owns(candidates[0])
            candidates = [array[is_owned] for array in candidates]
        owned.append(candidates)
    boxes, scores, *extras = map(np.concatenate, zip(*owned, strict=True))
    scores[scores < thresholds] = -1  # before NMS, so that these do not count against the caps
    nms_config = replace(
        nms_config,
        score_thr=float(thresholds.min()),
        max_per_class=nms_config.max_per_class * plan.cap_multiplier,
        max_per_img=nms_config.max_per_img * plan.cap_multiplier,
    )
    boxes, scores, labels, oriented_boxes = postprocess_detections(nms_config, boxes, scores, *extras)
    detections = Detections(boxes, scores, labels, classes, oriented_boxes)
    return detections[scores >= thresholds[labels]]  # NMS lowers the scores of the boxes that it restores
