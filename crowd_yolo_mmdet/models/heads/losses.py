"""The head's two losses: YOLOv3's, level by level, and a task-aligned one with soft targets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.overlap import iou
from ..task_modules.anchor_grid import AnchorGrid
from ..task_modules.ground_truth import Assignment, BatchedGroundTruth

if TYPE_CHECKING:
    from .head import CrowdWeightedYOLOV3Head

# Two boxes of one class that overlap by more than this are "stacked": ordinary NMS would keep only one.
STACKED_IOU = 0.45


class LossTerm(NamedTuple):
    prediction: Tensor
    target: Tensor
    weight: Tensor


def compute_yolo_losses(
    head: CrowdWeightedYOLOV3Head, raw: Tensor, grid: AnchorGrid, gt: BatchedGroundTruth, assignment: Assignment
) -> dict[str, list[Tensor]]:
    """One value per level for each loss. With `reduction="mean"`, each is divided by the level's output count."""
    confidence, positive_terms = _build_terms(head, raw, grid, gt, assignment)
    losses: dict[str, list[Tensor]] = {name: [] for name in ("loss_conf", *positive_terms)}
    for level in grid.levels:
        anchor_count = len(raw) * (level.stop - level.start)
        level_confidence = [x[:, level.start : level.stop].flatten(1) for x in confidence]
        losses["loss_conf"].append(_apply_loss(head.loss_conf, level_confidence, anchor_count))
        anchor_indices = assignment.pos_anchor_indices
        rows = ((anchor_indices >= level.start) & (anchor_indices < level.stop)).nonzero()[:, 0]
        for name, term in positive_terms.items():
            output_count = anchor_count * term.prediction.shape[1]
            losses[name].append(_apply_loss(getattr(head, name), [x[rows] for x in term], output_count))
    return losses


def compute_aligned_losses(
    head: CrowdWeightedYOLOV3Head, raw: Tensor, grid: AnchorGrid, gt: BatchedGroundTruth, assignment: Assignment
) -> dict[str, list[Tensor]]:
    """One value for each loss. With `reduction="mean"`, each is divided by the sum of the target confidences."""
    assert assignment.quality is not None
    confidence, positive_terms = _build_terms(head, raw, grid, gt, assignment)
    terms = {"loss_conf": [x.flatten(1) for x in confidence], **positive_terms}
    quality_sum = assignment.quality.sum().clamp(min=1)
    return {name: [_apply_loss(getattr(head, name), term, quality_sum)] for name, term in terms.items()}


def _build_terms(
    head: CrowdWeightedYOLOV3Head, raw: Tensor, grid: AnchorGrid, gt: BatchedGroundTruth, assignment: Assignment
) -> tuple[LossTerm, dict[str, LossTerm]]:
    """The (B, N, ...) confidence term, and the (P, ...) terms of the positive anchors by their loss's name."""
    gt_indices, anchor_indices = assignment.pos_gt_indices, assignment.pos_anchor_indices
    positions = gt.batch_indices[gt_indices], anchor_indices
    quality = raw.new_ones(len(gt_indices), 1) if assignment.quality is None else assignment.quality[:, None]
    alpha = torch.where(gt.crowd[gt_indices, None], head.crowd_weight, 1.0)
    position_weight = quality * alpha
    one_hot = gt.labels[gt_indices, None] == torch.arange(head.num_classes, device=raw.device)
    class_targets = one_hot * (1.0 - head.one_hot_smoother) + head.one_hot_smoother / head.num_classes

    outputs = head.split_outputs(raw)
    logits = compute_joint_logits(outputs.objectness, outputs.classes) if head.joint_scores else outputs.objectness
    # Accumulation lets padding pairs, which add zero, share an anchor with a positive one.
    positive_targets = quality * class_targets if head.joint_scores else quality
    targets = torch.zeros_like(logits).index_put_(positions, positive_targets, accumulate=True)
    weights = torch.zeros_like(outputs.objectness).index_put_(positions, alpha * (quality > 0), accumulate=True)
    weights = torch.where(weights > 0, weights, assignment.negative_mask[..., None])
    confidence = LossTerm(logits, targets, weights.expand_as(logits))

    positives, gt_boxes = head.split_outputs(raw[positions]), gt.boxes[gt_indices]
    anchors, strides = grid.anchors[anchor_indices], grid.strides[anchor_indices]
    terms = {}
    if not head.joint_scores:
        terms["loss_cls"] = LossTerm(positives.classes, class_targets, quality)
    if head.loss_bbox:
        boxes = head.decode_boxes(positives.deltas, anchors, strides)
        terms["loss_bbox"] = LossTerm(boxes, gt_boxes, position_weight[:, 0])
    else:
        encoded = head.bbox_coder.encode(anchors, gt_boxes, strides[:, 0])
        terms["loss_xy"] = LossTerm(positives.deltas[:, :2], encoded[:, :2], position_weight)
        terms["loss_wh"] = LossTerm(positives.deltas[:, 2:], encoded[:, 2:], position_weight)
    if positives.stacked is not None:
        terms["loss_stacked"] = LossTerm(positives.stacked, get_stacked_mask(gt)[gt_indices, None].float(), quality)
    if positives.corner_extents is not None:
        extents = gt.corner_extents[gt_indices]
        weight = position_weight * extents.isfinite()
        terms["loss_orientation"] = LossTerm(positives.corner_extents.sigmoid(), extents.nan_to_num(), weight)
    return confidence, terms


def _apply_loss(loss: nn.Module, term: Sequence[Tensor], divisor: Tensor | int) -> Tensor:
    prediction, target, weight = term
    return loss(prediction, target, weight=weight, avg_factor=divisor if loss.reduction == "mean" else None)


def compute_joint_logits(a: Tensor, b: Tensor) -> Tensor:
    """The logit of sigmoid(a) * sigmoid(b), without forming a probability that could round to 0 or 1."""
    return a + b - torch.logaddexp(F.softplus(a), b)


def get_stacked_mask(gt: BatchedGroundTruth) -> Tensor:
    """(T,) whether a box overlaps another of its class and image by more than `STACKED_IOU`."""
    column_major = gt.boxes.T.contiguous().T  # contiguous coordinates vectorize
    return torch.cat([
        ((iou(boxes[:, None], boxes) > STACKED_IOU) & (labels[:, None] == labels)).sum(1) > 1
        for boxes, labels in zip(column_major.split(gt.box_counts), gt.labels.split(gt.box_counts), strict=True)
    ])  # fmt: skip
