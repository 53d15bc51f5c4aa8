"""A box encoding with which many cells can predict the same box."""

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor


@TASK_UTILS.register_module()
class SideBBoxCoder:
    """Each side moves on its own, and zeros give the anchor itself.

    YOLOv3's coder keeps a box's center inside the predicting cell. This one reaches every box that touches the cell,
    because each side is measured from the cell's opposite edge. It is trained through the head's `loss_bbox`.
    """

    def decode(self, anchors: Tensor, deltas: Tensor, stride: Tensor) -> Tensor:
        """(N, 4) anchors, (..., N, 4) raw outputs and (N, 1) strides give (..., N, 4) boxes."""
        center = (anchors[:, :2] + anchors[:, 2:]) / 2
        origin = torch.cat([center + stride / 2, center - stride / 2], -1)
        return origin + (anchors - origin) * deltas.clamp(max=6).exp()
