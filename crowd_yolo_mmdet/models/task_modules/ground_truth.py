"""The ground truth of a batch, and its assignment to anchors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops.overlap import crowd_flags


def concatenate_boxes(batch: Sequence[InstanceData | None], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (T, 4) float32 boxes of all images, and the (T,) index of each one's image."""
    boxes = [get_box_tensor(instances.bboxes).reshape(-1, 4) for instances in batch if instances]
    counts = torch.tensor([len(instances or ()) for instances in batch], dtype=torch.long)
    batch_indices = torch.repeat_interleave(counts).to(device, non_blocking=True)
    return torch.cat([torch.zeros(0, 4, device=device), *boxes]).float(), batch_indices


@dataclass
class BatchedGroundTruth:
    """The boxes of all images, concatenated in batch order."""

    boxes: Tensor  # (T, 4)
    labels: Tensor  # (T,)
    crowd: Tensor  # (T,) bool
    corner_extents: Tensor  # (T, 4), see `ops.orientation`; NaN for a box without an outline
    batch_indices: Tensor  # (T,)
    box_counts: list[int]  # per image

    @classmethod
    def from_instances(cls, batch: Sequence[InstanceData]) -> BatchedGroundTruth:
        """Crowd flags that the pipeline did not supply are computed from the boxes."""
        device, box_counts = batch[0].labels.device, [len(instances) for instances in batch]
        boxes, batch_indices = concatenate_boxes(batch, device)
        crowd, corner_extents = [], []
        for instances, image_boxes in zip(batch, boxes.split(box_counts), strict=True):
            if "crowd" in instances:
                crowd.append(instances.crowd.bool())
            else:
                crowd.append(torch.from_numpy(crowd_flags(image_boxes.cpu().numpy())).to(device))
            has_outlines = "corner_extents" in instances
            corner_extents.append(instances.corner_extents if has_outlines else torch.full_like(image_boxes, torch.nan))
        labels = torch.cat([instances.labels for instances in batch]).long()
        return cls(boxes, labels, torch.cat(crowd), torch.cat(corner_extents), batch_indices, box_counts)


@dataclass
class Assignment:
    """Pairs of a box and an anchor."""

    pos_anchor_indices: Tensor  # (P,) within the image
    pos_gt_indices: Tensor  # (P,) into the BatchedGroundTruth
    negative_mask: Tensor  # (B, N) bool: anchors trained towards zero confidence, unless they are positive
    # (P,) target confidences, if they are not all 1. A pair with 0 is padding: it keeps P independent of the
    # predictions, which would otherwise need a device synchronization.
    quality: Tensor | None = None
