"""Greedy non-maximum suppression for NumPy arrays and for tensors on any device.

Boxes are `(x1, y1, x2, y2)` in continuous coordinates. A box is a candidate if its score is >= `score_thresh`, which a
NaN never is. It is dropped if its IoU with a kept box is > `iou_thresh`; a box without area has no overlap. Of equal
scores, the lower index goes first.
"""

import math
import sys

import numpy as np

from .overlap import Array, iou

# Loading the compiled kernel takes most of a second, so until a larger input has needed it, small ones use NumPy.
_MAX_BOXES_WITHOUT_KERNEL = 256
_KERNEL_MODULE = f"{__package__}.nms_kernel"


def per_class_nms(
    boxes: Array, scores: Array, max_boxes: int = 50, score_thresh: float = 0.5, iou_thresh: float = 0.5
) -> tuple[Array, Array, Array]:
    """Suppress within each class. One box may be kept in several classes.

    Args:
        boxes: (N, 4) or (1, N, 4).
        scores: (N, C) or (1, N, C).
        max_boxes: the most that one class keeps.

    Returns:
        (K, 4) boxes, (K,) scores and (K,) int64 labels, class by class and best first, of the same kind as the input.
    """
    return multiclass_nms(boxes, scores, max_boxes, score_thresh, iou_thresh)[:3]


def nms(
    boxes: Array, scores: Array, max_boxes: int = 50, score_thresh: float = -math.inf, iou_thresh: float = 0.5
) -> Array:
    """The single-class form: (N, 4) boxes and (N,) scores give the int64 indices of those kept, best first."""
    return multiclass_nms(boxes, scores[..., None], max_boxes, score_thresh, iou_thresh)[3]


def multiclass_nms(
    boxes: Array, scores: Array, max_boxes: int, score_thresh: float, iou_thresh: float
) -> tuple[Array, Array, Array, Array]:
    """As `per_class_nms`, followed by each kept box's index in the input."""
    if boxes.ndim == scores.ndim == 3 and len(boxes) == len(scores) == 1:
        boxes, scores = boxes[0], scores[0]
    if scores.ndim != 2 or boxes.shape != (len(scores), 4) or not scores.shape[1]:
        raise ValueError(
            f"expected one image's boxes (N, 4) and scores (N, C), not {tuple(boxes.shape)} and {tuple(scores.shape)}"
        )
    if max_boxes < 0 or not 0 <= iou_thresh <= 1:
        raise ValueError(f"expected max_boxes >= 0 and iou_thresh from 0 to 1, not {max_boxes} and {iou_thresh}")
    settings = int(min(max_boxes, len(boxes))), score_thresh, float(iou_thresh)
    if isinstance(boxes, np.ndarray):
        return _select_arrays(boxes, scores, *settings)
    select_rows = _select_on_cpu if boxes.device.type == "cpu" else select_with_torchvision
    labels, rows = select_rows(boxes.detach(), scores.detach(), *settings)
    return boxes[rows], scores[rows, labels], labels, rows


def _select_arrays(
    boxes: np.ndarray, scores: np.ndarray, max_boxes: int, score_thresh: float, iou_thresh: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    if len(boxes) <= _MAX_BOXES_WITHOUT_KERNEL and _KERNEL_MODULE not in sys.modules:
        labels, rows = _select_with_numpy(boxes, scores, max_boxes, score_thresh, iou_thresh)
        return boxes[rows], scores[rows, labels], labels, rows

    from .nms_kernel import multiclass_nms as kernel

    # The kernel is compiled for float32, which holds half precision exactly, and for float64.
    dtype = np.result_type(boxes, scores, np.float32)
    arrays = np.ascontiguousarray(boxes, dtype), np.ascontiguousarray(scores, dtype)
    kept_boxes, kept_scores, labels, rows = kernel(
        *arrays, max_boxes, _round_threshold(scores, score_thresh, dtype), iou_thresh
    )
    return kept_boxes.astype(boxes.dtype, copy=False), kept_scores.astype(scores.dtype, copy=False), labels, rows


def _select_with_numpy(
    boxes: np.ndarray, scores: np.ndarray, max_boxes: int, score_thresh: float, iou_thresh: float
) -> tuple[np.ndarray, np.ndarray]:
    """The labels and rows of the kept boxes."""
    exact_boxes = boxes.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_suppressed = iou(exact_boxes[:, None], exact_boxes) > iou_thresh
    kept = []
    for label, column in enumerate(scores.T):
        rows = np.flatnonzero(column >= _round_threshold(scores, score_thresh, np.dtype(np.float64)))
        rows = rows[np.argsort(-column[rows].astype(np.float64), kind="stable")]
        for _ in range(max_boxes):
            if not len(rows):
                break
            kept.append((label, rows[0]))
            rows = rows[1:][~is_suppressed[rows[0], rows[1:]]]
    labels, rows = np.array(kept, np.int64).reshape(-1, 2).T
    return labels, rows


def _round_threshold(scores: np.ndarray, score_thresh: float, dtype: np.dtype) -> np.floating:
    """The threshold as `scores >= score_thresh` reads it: rounded to the scores' own precision."""
    return dtype.type(scores.dtype.type(score_thresh) if scores.dtype.kind == "f" else score_thresh)


def _select_on_cpu(
    boxes: Array, scores: Array, max_boxes: int, score_thresh: float, iou_thresh: float
) -> tuple[Array, Array]:
    import torch

    if scores.dtype == torch.bfloat16:  # NumPy has no such type
        score_thresh = scores.new_tensor(score_thresh).item()
    arrays = [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in (boxes, scores)]
    labels, rows = _select_arrays(arrays[0], arrays[1], max_boxes, score_thresh, iou_thresh)[2:]
    return torch.from_numpy(labels), torch.from_numpy(rows)


def select_with_torchvision(
    boxes: Array, scores: Array, max_boxes: int, score_thresh: float, iou_thresh: float
) -> tuple[Array, Array]:
    """The labels and rows of the kept boxes, without leaving the tensors' device."""
    import torch
    import torchvision

    labels, rows = (scores >= score_thresh).T.nonzero(as_tuple=True)
    order = scores[rows, labels].argsort(descending=True, stable=True)
    labels, rows = labels[order], rows[order]
    # Ranks instead of scores break ties. Classes are separated by offsets, which need non-negative coordinates.
    ranks = -torch.arange(len(rows), dtype=torch.float64, device=rows.device)
    candidates = boxes[rows].double()
    candidates = candidates - candidates.nan_to_num(0, 0, 0).min() if len(rows) else candidates
    kept = torchvision.ops.batched_nms(candidates, ranks, labels, iou_thresh)
    labels, order = labels[kept].sort(stable=True)
    within_limit = torch.arange(len(kept), device=kept.device) - torch.searchsorted(labels, labels) < max_boxes
    return labels[within_limit], rows[kept[order]][within_limit]
