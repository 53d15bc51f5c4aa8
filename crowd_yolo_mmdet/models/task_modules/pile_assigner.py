"""Task-aligned assignment that reserves one anchor for each box."""

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ...ops.orientation import get_diagonal_boxes
from ...ops.overlap import iou
from .anchor_grid import AnchorGrid
from .conflicts import resolve_anchor_conflicts
from .ground_truth import Assignment, BatchedGroundTruth

_MIN_QUALITY = 1e-12  # distinguishes a positive anchor from padding


@TASK_UTILS.register_module()
class PileAssigner:
    """Assigns each box the anchors that predict it best, with a target confidence that follows their IoU.

    This is task-aligned assignment (Feng et al., 2021) with two changes for crowded boxes. One anchor is reserved for
    each box, so that its neighbors cannot take them all. Where a box has an outline, the IoU of the diagonal boxes
    counts too, which separates tilted objects whose upright boxes coincide. It needs `SideBBoxCoder`.

    Args:
        topk: the number of anchors that a box requests.
        radius: they come from this many cells around its center, on every level.
        score_power, iou_power: the alignment metric is score**score_power * IoU**iou_power.
        diagonal_weight: the diagonal boxes' weight in the geometric mean that ranks the anchors.
    """

    def __init__(
        self,
        topk: int = 10,
        radius: int = 2,
        score_power: float = 0.5,
        iou_power: float = 4.0,
        diagonal_weight: float = 0.5,
    ) -> None:
        self.topk = topk
        self.radius = radius
        self.score_power = score_power
        self.iou_power = iou_power
        self.diagonal_weight = diagonal_weight

    def assign_batch(
        self, grid: AnchorGrid, gt: BatchedGroundTruth, boxes: Tensor, scores: Tensor, corner_extents: Tensor | None
    ) -> Assignment:
        """The predictions are (B, N, 4) `boxes`, (B, N, C) `scores` and, optionally, (B, N, 4) `corner_extents`."""
        candidates, valid = grid.get_center_candidates(gt.boxes, self.radius)
        batch_indices = gt.batch_indices[:, None]
        candidate_boxes = boxes[batch_indices, candidates]
        overlaps = affinity = iou(gt.boxes[:, None], candidate_boxes).clamp(0, 1).nan_to_num()
        if corner_extents is not None:
            predicted = get_diagonal_boxes(candidate_boxes, corner_extents[batch_indices, candidates])
            diagonal_overlaps = iou(get_diagonal_boxes(gt.boxes, gt.corner_extents)[:, None], predicted)
            mean = overlaps ** (1 - self.diagonal_weight) * diagonal_overlaps.clamp(0.01, 1) ** self.diagonal_weight
            affinity = torch.where(mean.isnan(), overlaps, mean)
        candidate_scores = scores[batch_indices, candidates, gt.labels[:, None]]
        alignment = (candidate_scores**self.score_power * affinity**self.iou_power).nan_to_num()
        alignment, ranks = torch.where(valid, alignment, -1).topk(min(self.topk, candidates.shape[1]))
        candidates, overlaps, affinity = (x.gather(1, ranks) for x in (candidates, overlaps, affinity))

        batch_candidates = batch_indices * len(grid.anchors) + candidates
        valid, anchor_count = alignment >= 0, scores.shape[0] * scores.shape[1]
        reserved = _reserve_anchors(batch_candidates, valid, affinity, anchor_count)
        positive_mask = resolve_anchor_conflicts(batch_candidates, valid, affinity + 2 * reserved, anchor_count)
        alignment = alignment * positive_mask
        best_overlap = (overlaps * positive_mask).amax(1, keepdim=True)
        quality = alignment / alignment.amax(1, keepdim=True).clamp(min=1e-30) * best_overlap
        quality = quality.clamp(min=_MIN_QUALITY) * positive_mask
        gt_indices = torch.arange(len(candidates), device=candidates.device)[:, None].expand_as(candidates)
        negative_mask = torch.ones_like(scores[..., 0], dtype=torch.bool)
        return Assignment(candidates.flatten(), gt_indices.flatten(), negative_mask, quality.flatten())


def _reserve_anchors(candidates: Tensor, available: Tensor, priority: Tensor, anchor_count: int) -> Tensor:
    """(T, K) bool: one distinct anchor for each box. `candidates` are sorted best first.

    In each round a box requests its best candidate that has not rejected it, and a free anchor accepts the request
    with the highest `priority`. Only the CPU stops early, since the test would make a GPU synchronize.
    """
    reserved = torch.zeros_like(available)
    for _ in range(candidates.shape[1]):
        requested = available & (available.cumsum(1) == 1)
        reserved = resolve_anchor_conflicts(candidates, requested, priority + 2 * reserved, anchor_count)
        if candidates.is_cpu and reserved.equal(requested):
            break
        available = available & (reserved == requested)
    return reserved
