"""Turns one image's dense predictions into its detections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from .nms import multiclass_nms
from .orientation import get_diagonal_boxes, get_oriented_boxes
from .overlap import Array

SCORE_FLOOR = 0.001


@dataclass(frozen=True)
class NMSConfig:
    """Per-class NMS, with optional further passes that restore crowded boxes which the first pass suppresses.

    With `stacked_iou`, a pass at that higher threshold restores boxes with their score multiplied by their predicted
    probability of being stacked. With `diagonal_iou`, and a model that predicts orientation, a pass over the diagonal
    boxes restores boxes with their score multiplied by `diagonal_score_factor`.
    """

    score_thr: float = SCORE_FLOOR
    iou_thr: float = 0.5
    stacked_iou: float | None = None
    max_per_class: int = 50
    max_per_img: int = 100
    min_size: float = 0.0  # in original pixels; applied while decoding
    diagonal_iou: float | None = None
    diagonal_score_factor: float = 1.0

    @classmethod
    def from_test_cfg(cls, cfg: Mapping[str, Any] | None) -> NMSConfig:
        """Read MMDetection's keys. `nms_pre` and `conf_thr`, which only speed up the upstream head, are ignored."""
        cfg = cfg or {}
        nms = {"type": "nms", "iou_threshold": cls.iou_thr, **(cfg.get("nms") or {})}
        if nms["type"] != "nms" or nms.keys() - {"type", "iou_threshold", "_scope_"}:
            raise InputError(
                f"test_cfg.nms={nms} cannot be expressed: the head and its exported graph do per-class NMS, "
                "dict(type='nms', iou_threshold=...). To keep crowded boxes, set test_cfg.diagonal_iou or stacked_iou"
            )
        options = {key: cfg[key] for key in cls.__dataclass_fields__.keys() - {"iou_thr", "min_size"} if key in cfg}
        if options.get("max_per_img", 1) < 0:  # MMDetection's value for "no limit"
            options["max_per_img"] = 2**31 - 1
        return cls(iou_thr=nms["iou_threshold"], min_size=cfg.get("min_bbox_size", cls.min_size), **options)


def postprocess_detections(
    config: NMSConfig, boxes: Array, scores: Array, stacked: Array, corner_extents: Array | None = None
) -> tuple[Array, Array, Array, Array | None]:
    """Suppress duplicates among one image's predictions, which are all arrays or all tensors.

    Args:
        boxes: (N, 4).
        scores: (N, C).
        stacked: (N,) probabilities of being stacked.
        corner_extents: (N, 4), from a model that predicts orientation.

    Returns:
        (K, 4) boxes, (K,) scores and (K,) labels, best first, and (K, 5) oriented boxes or None.
    """

    def run_nms(pass_boxes: Array, iou_thr: float) -> list[np.ndarray]:
        kept = multiclass_nms(pass_boxes, scores, config.max_per_class, config.score_thr, iou_thr)
        return [_to_numpy(x) for x in kept[1:]]

    passes = [run_nms(boxes, config.iou_thr)]
    if config.stacked_iou is not None:
        kept_scores, labels, rows = run_nms(boxes, config.stacked_iou)
        passes.append([kept_scores * _to_numpy(stacked[rows]), labels, rows])
    if config.diagonal_iou is not None and corner_extents is not None:
        kept_scores, labels, rows = run_nms(get_diagonal_boxes(boxes, corner_extents), config.diagonal_iou)
        passes.append([kept_scores * config.diagonal_score_factor, labels, rows])
    kept_scores, labels, rows = map(np.concatenate, zip(*passes, strict=True))
    order = np.lexsort((rows, labels, -kept_scores))
    if len(passes) > 1:
        # A box that several passes keep takes its highest score.
        order = order[np.sort(np.unique((labels * len(boxes) + rows)[order], return_index=True)[1])]
        order = order[kept_scores[order] >= np.float32(config.score_thr)]
        order = order[_get_rank_in_class(labels[order]) < config.max_per_class]
    order = order[: config.max_per_img]
    kept_boxes, kept_scores, labels = boxes[rows[order]], kept_scores[order], labels[order]
    oriented_boxes = None
    if corner_extents is not None:
        oriented_boxes = get_oriented_boxes(_to_numpy(kept_boxes), _to_numpy(corner_extents[rows[order]]))
    if isinstance(boxes, np.ndarray):
        return kept_boxes, kept_scores, labels, oriented_boxes
    oriented_boxes = None if oriented_boxes is None else boxes.new_tensor(oriented_boxes)
    return kept_boxes, scores.new_tensor(kept_scores), scores.new_tensor(labels).long(), oriented_boxes


def _to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def _get_rank_in_class(labels: np.ndarray) -> np.ndarray:
    """The number of earlier entries with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
