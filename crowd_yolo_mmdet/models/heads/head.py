"""YOLOv3's head with the crowd-weighted loss and `im_info` inference."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from mmdet.models import YOLOV3Head
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.model import bias_init_with_prob
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops.im_info import clip_and_rescale_boxes
from ...ops.suppression import NMSConfig, postprocess_detections
from ..task_modules.anchor_grid import AnchorGrid
from ..task_modules.coder import SideBBoxCoder
from ..task_modules.ground_truth import Assignment, BatchedGroundTruth, concatenate_boxes
from ..task_modules.pile_assigner import PileAssigner
from .losses import compute_aligned_losses, compute_yolo_losses
from .outputs import HeadOutputs

# The orientation output is used once this fraction of the boxes trained on has had an outline.
_MIN_OUTLINED_FRACTION = 0.25


@MODELS.register_module()
class CrowdWeightedYOLOV3Head(YOLOV3Head):
    """Takes `YOLOV3Head`'s arguments. Its anchors are saved with its weights, and replace the config's on loading.

    Args:
        crowd_weight: the paper's alpha. It multiplies the position and confidence losses of crowded boxes.
        loss_bbox: an IoU loss on the decoded box, instead of `loss_xy` and `loss_wh`.
        loss_stacked: if given, each anchor also predicts whether its box is stacked on another of its class, for
            `test_cfg.stacked_iou`.
        loss_orientation: if given, each anchor also predicts its object's corner extents (see `ops.orientation`),
            for oriented boxes and `test_cfg.diagonal_iou`. A model trained on upright boxes alone ignores them.
        joint_scores: `loss_conf` trains each class's final score, objectness times class probability, on every
            anchor, and `loss_cls` is unused. Each class then learns its own background.
    """

    def __init__(
        self,
        *args: Any,
        crowd_weight: float = 1.10,
        loss_bbox: dict | None = None,
        loss_stacked: dict | None = None,
        loss_orientation: dict | None = None,
        joint_scores: bool = False,
        **kwargs: Any,
    ) -> None:
        self._optional_output_sizes = 0 if loss_stacked is None else 1, 0 if loss_orientation is None else 4
        super().__init__(*args, **kwargs)
        if not self.train_cfg:
            self.assigner = TASK_UTILS.build({"type": "mmdet.UniqueAnchorAssigner"})
        if not crowd_weight > 0:
            raise ValueError(f"crowd_weight must be positive, not {crowd_weight}")
        if isinstance(self.bbox_coder, SideBBoxCoder):
            if loss_bbox is None:
                raise ValueError("SideBBoxCoder needs loss_bbox, such as dict(type='GIoULoss')")
        elif isinstance(self.assigner, PileAssigner):
            raise ValueError("PileAssigner needs bbox_coder=dict(type='SideBBoxCoder')")
        self.crowd_weight = crowd_weight
        self.joint_scores = joint_scores
        self.loss_bbox = loss_bbox and MODELS.build(loss_bbox)
        self.loss_stacked = loss_stacked and MODELS.build(loss_stacked)
        self.loss_orientation = loss_orientation and MODELS.build(loss_orientation)
        self.register_buffer("anchor_sizes", torch.tensor(self.prior_generator.base_sizes, dtype=torch.float32))
        if self.loss_orientation:
            self.register_buffer("outlined_box_count", torch.tensor(0))
            self.register_buffer("trained_box_count", torch.tensor(0))

    @property
    def _output_sizes(self) -> tuple[int, ...]:
        return 4, 1, self.num_classes, *self._optional_output_sizes

    @property
    def num_attrib(self) -> int:
        """The number of outputs per anchor."""
        return sum(self._output_sizes)

    @property
    def class_channels(self) -> slice:
        """The class logits among an anchor's outputs."""
        return slice(*list(accumulate(self._output_sizes))[1:3])

    @property
    def predicts_orientation(self) -> bool:
        """Whether the head has an orientation output that the training data has supervised."""
        if not self.loss_orientation:
            return False
        return bool(self.outlined_box_count > _MIN_OUTLINED_FRACTION * self.trained_box_count)

    def split_outputs(self, raw: Tensor) -> HeadOutputs:
        """Name the channels of (..., num_attrib) raw outputs."""
        spans = zip(self._output_sizes, accumulate(self._output_sizes), strict=True)
        views: list[Any] = [raw[..., stop - size : stop] if size else None for size, stop in spans]
        return HeadOutputs(*views)

    def init_weights(self) -> None:
        super().init_weights()
        for conv in self.convs_pred:
            bias = self.split_outputs(conv.bias.data.view(self.num_base_priors, -1))
            if self.joint_scores:  # with objectness at 0.95, class probabilities determine the early scores
                bias.objectness.fill_(bias_init_with_prob(0.95))
                bias.classes.fill_(bias_init_with_prob(0.0025))
            else:  # classes are trained on positive anchors only, so they start from a uniform prior
                bias.classes.fill_(bias_init_with_prob(1 / (self.num_classes + 1)))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.prior_generator.base_sizes = [list(map(tuple, level)) for level in self.anchor_sizes.tolist()]
        self.prior_generator.base_anchors = self.prior_generator.gen_base_anchors()

    def flatten_predictions(self, pred_maps: Sequence[Tensor]) -> tuple[Tensor, AnchorGrid]:
        """Return the (B, N, num_attrib) raw outputs in float32, and their anchors."""
        raw = [x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.num_attrib) for x in pred_maps]
        grid = AnchorGrid.from_feature_maps(pred_maps, self.prior_generator.base_anchors, self.featmap_strides)
        return torch.cat(raw, 1).float(), grid

    def decode_boxes(self, deltas: Tensor, anchors: Tensor, strides: Tensor) -> Tensor:
        if not isinstance(self.bbox_coder, SideBBoxCoder):
            deltas = torch.cat([deltas[..., :2].sigmoid(), deltas[..., 2:]], -1)
        return self.bbox_coder.decode(anchors, deltas, strides)

    def decode(self, pred_maps: Sequence[Tensor], size: Tensor, scale: Tensor, min_size: float) -> tuple[Tensor, ...]:
        """Every anchor's prediction, before NMS. For the arguments, see `ops.im_info.clip_and_rescale_boxes`.

        Returns:
            (B, N, 4) boxes in original pixels; (B, N, C) scores, -1 for boxes that are too small or lie wholly in the
            padding; (B, N) probabilities of being stacked, zeros if the head does not predict them; and, only if
            `predicts_orientation`, (B, N, 4) corner extents.
        """
        raw, grid = self.flatten_predictions(pred_maps)
        boxes = self.decode_boxes(self.split_outputs(raw).deltas, grid.anchors, grid.strides)
        boxes, valid = clip_and_rescale_boxes(boxes, size, scale, min_size)
        probs = self.split_outputs(raw.sigmoid())  # one sigmoid over contiguous memory is faster than four on slices
        scores = torch.where(valid[..., None], probs.objectness * probs.classes, -1.0)
        stacked = (probs.objectness * 0 if probs.stacked is None else probs.stacked)[..., 0]
        if probs.corner_extents is not None and self.predicts_orientation:
            return boxes, scores, stacked, probs.corner_extents
        return boxes, scores, stacked

    def predict_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        batch_img_metas: list[dict],
        cfg: dict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        nms_config = NMSConfig.from_test_cfg(self.test_cfg if cfg is None else cfg)
        resize_info = torch.tensor([_get_resize_info(meta) for meta in batch_img_metas], device=pred_maps[0].device)
        size, scale = resize_info[:, :2], resize_info[:, 2:].repeat(1, 2)
        dense = self.decode([x.detach() for x in pred_maps], size, scale, nms_config.min_size)
        results = []
        for factors, boxes, scores, *extras in zip(scale, *dense, strict=True):
            oriented_boxes = None
            if with_nms:
                boxes, scores, labels, oriented_boxes = postprocess_detections(nms_config, boxes, scores, *extras)
            else:
                rows, labels = (scores >= nms_config.score_thr).nonzero(as_tuple=True)
                boxes, scores = boxes[rows], scores[rows, labels]
            results.append(InstanceData(bboxes=boxes if rescale else boxes * factors, scores=scores, labels=labels))
            if rescale and oriented_boxes is not None:
                results[-1].oriented_boxes = oriented_boxes
        return results

    def loss_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: list[InstanceData | None] | None = None,
    ) -> dict[str, list[Tensor]]:
        raw, grid = self.flatten_predictions(pred_maps)
        gt = BatchedGroundTruth.from_instances(batch_gt_instances)
        assignment = self.assign(raw.detach(), grid, gt)
        ignored_boxes, batch_indices = concatenate_boxes(batch_gt_instances_ignore or (), raw.device)
        if len(ignored_boxes):
            inside = grid.get_inside_mask(ignored_boxes).float()
            assignment.negative_mask &= raw.new_zeros(raw.shape[:2]).index_add_(0, batch_indices, inside) == 0
        if self.loss_orientation:
            self.outlined_box_count += gt.corner_extents[:, 0].isfinite().sum()
            self.trained_box_count += len(gt.boxes)
        compute_losses = compute_yolo_losses if assignment.quality is None else compute_aligned_losses
        return compute_losses(self, raw, grid, gt, assignment)

    def assign(self, raw: Tensor, grid: AnchorGrid, gt: BatchedGroundTruth) -> Assignment:
        """Assign anchors for the (B, N, num_attrib) raw outputs."""
        if isinstance(self.assigner, PileAssigner):
            outputs = self.split_outputs(raw)
            boxes = self.decode_boxes(outputs.deltas, grid.anchors, grid.strides)
            corner_extents = None if outputs.corner_extents is None else outputs.corner_extents.sigmoid()
            return self.assigner.assign_batch(grid, gt, boxes, outputs.get_scores(), corner_extents)
        negative_mask = raw.new_ones(raw.shape[:2], dtype=torch.bool)
        if not len(gt.boxes):
            return Assignment(gt.batch_indices, gt.batch_indices, negative_mask)
        if hasattr(self.assigner, "assign_batch"):
            return self.assigner.assign_batch(grid, gt)
        # MMDetection's assigners take one image at a time.
        anchor_indices, gt_indices = [], []
        for batch_index, image_negatives in enumerate(negative_mask):
            rows = (gt.batch_indices == batch_index).nonzero()[:, 0]
            instances = InstanceData(bboxes=gt.boxes[rows], labels=gt.labels[rows])
            responsible = torch.zeros_like(image_negatives)
            responsible[grid.get_center_candidates(instances.bboxes, radius=0)[0]] = True
            priors = InstanceData(priors=grid.anchors, responsible_flags=responsible)
            sampled = self.sampler.sample(self.assigner.assign(priors, instances), priors, instances)
            image_negatives.fill_(False)[sampled.neg_inds] = True
            anchor_indices.append(sampled.pos_inds)
            gt_indices.append(rows[sampled.pos_assigned_gt_inds])
        return Assignment(torch.cat(anchor_indices), torch.cat(gt_indices), negative_mask)


def _get_resize_info(meta: dict) -> list[float]:
    """Resized height and width, and the x and y factors: from `im_info`, or from an upstream pipeline's keys."""
    if "im_info" in meta:
        height, width, scale = map(float, meta["im_info"])
        return [height, width, scale, scale]
    return [*map(float, meta["img_shape"][:2]), *map(float, meta.get("scale_factor", (1, 1))[:2])]
