"""YOLOv3's assignment, with a bipartite matching that leaves no box without an anchor."""

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor

from ...ops.overlap import area, iou
from .anchor_grid import AnchorGrid
from .conflicts import resolve_anchor_conflicts
from .ground_truth import Assignment, BatchedGroundTruth

_CHUNK_ROWS = 128


def match_one_to_one(candidate_indices: Tensor, metric: Tensor) -> Tensor:
    """Match each box to a distinct candidate: as many boxes as possible, then the highest total `metric`.

    Args:
        candidate_indices: (T, K) anchors, numbered across the batch.
        metric: (T, K), from 0 to 1.

    Returns:
        (T, K) bool, true once in each row, unless more boxes share the candidates than there are candidates.
    """
    indices, values = candidate_indices.cpu().numpy(), metric.cpu().numpy()
    # The solver is quadratic in its row count, so a large batch is split where no candidate is shared.
    prefix_max = np.maximum.accumulate(indices.max(1))
    suffix_min = np.minimum.accumulate(indices.min(1)[::-1])[::-1]
    splits = np.flatnonzero(prefix_max[:-1] < suffix_min[1:]) + 1
    splits = splits[np.diff(splits // _CHUNK_ROWS, prepend=0) > 0]
    chunks = map(_match_chunk, np.split(indices, splits), np.split(values, splits), strict=True)
    return torch.from_numpy(np.concatenate(list(chunks))).to(metric.device)


def _match_chunk(indices: np.ndarray, metric: np.ndarray) -> np.ndarray:
    rows, ranks = np.nonzero(metric >= 0)
    anchors, columns = np.unique(indices[rows, ranks], return_inverse=True)
    # Integer costs avoid rounding ties. Each box gets a high-cost dummy column, so a full matching always exists.
    costs = np.r_[1001 - np.round(1000 * metric[rows, ranks]), np.full(len(indices), 1e5)]
    gt_indices = np.arange(len(indices))
    graph = csr_matrix((costs, (np.r_[rows, gt_indices], np.r_[columns, len(anchors) + gt_indices])))
    matched = np.r_[anchors, np.full(len(indices), -1)][min_weight_full_bipartite_matching(graph)[1]]
    return indices == matched[:, None]


@TASK_UTILS.register_module()
class UniqueAnchorAssigner:
    """Assigns each box the best available anchor of the cells that contain its center.

    YOLOv3's coder reaches a box only from those cells. Boxes that prefer the same anchor are matched to distinct ones.

    Args:
        pos_iou_thr: further anchors of those cells are positive above this IoU.
        neg_iou_thr: an anchor whose IoU with any box is above this is not trained as background.
    """

    def __init__(self, pos_iou_thr: float = 0.5, neg_iou_thr: float = 0.5) -> None:
        self.pos_iou_thr = pos_iou_thr
        self.neg_iou_thr = neg_iou_thr

    def assign_batch(self, grid: AnchorGrid, gt: BatchedGroundTruth) -> Assignment:
        candidates, _ = grid.get_center_candidates(gt.boxes, radius=0)
        overlaps = iou(gt.boxes[:, None], grid.anchors[candidates])
        batch_candidates = gt.batch_indices[:, None] * len(grid.anchors) + candidates
        matched = match_one_to_one(batch_candidates, overlaps)
        requested = matched | (overlaps > self.pos_iou_thr)
        anchor_count = len(gt.box_counts) * len(grid.anchors)
        positive_mask = resolve_anchor_conflicts(batch_candidates, requested, overlaps + 2 * matched, anchor_count)
        rows, ranks = positive_mask.nonzero(as_tuple=True)
        return Assignment(candidates[rows, ranks], rows, ~self._get_overlap_mask(grid, gt))

    def _get_overlap_mask(self, grid: AnchorGrid, gt: BatchedGroundTruth) -> Tensor:
        """(B, N) whether an anchor's IoU with some box is above `neg_iou_thr`."""
        mask = grid.anchors.new_zeros(len(gt.box_counts), len(grid.anchors), dtype=torch.bool)
        for level in grid.levels:
            anchors = grid.anchors[level.start : level.stop].reshape(level.height, level.width, -1, 4)
            # IoU > t means intersection > t / (1 + t) of the summed areas, and the intersection is separable.
            min_area = (area(gt.boxes)[:, None] + area(anchors[0, 0])) * self.neg_iou_thr / (1 + self.neg_iou_thr)
            widths = _intersect_intervals(gt.boxes[:, 0::2], anchors[0, :, :, 0::2])
            heights = _intersect_intervals(gt.boxes[:, 1::2], anchors[:, 0, :, 1::2])
            box, row, base = (heights * widths.amax(1, keepdim=True) > min_area[:, None]).nonzero(as_tuple=True)
            exceeds = heights[box, row, base, None] * widths[box, :, base] > min_area[box, base, None]
            pair, column = exceeds.nonzero(as_tuple=True)
            indices = level.start + (row[pair] * level.width + column) * level.num_base_anchors + base[pair]
            mask[gt.batch_indices[box[pair]], indices] = True
        return mask


def _intersect_intervals(intervals: Tensor, others: Tensor) -> Tensor:
    """(T, 2) intervals against (cells, base anchors, 2) ones give (T, cells, base anchors) lengths."""
    intervals = intervals[:, None, None]
    return (intervals[..., 1].minimum(others[..., 1]) - intervals[..., 0].maximum(others[..., 0])).clamp_(min=0)
