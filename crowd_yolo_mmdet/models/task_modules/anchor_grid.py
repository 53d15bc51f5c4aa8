"""The anchors of all feature levels, flattened."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_UNIT_STEPS = torch.tensor([[1.0, 0, 1, 0, 0], [0, 1, 0, 1, 0]])  # along x and y, for rows of (box, stride)


@dataclass
class Level:
    start: int  # index of its first anchor
    height: int
    width: int
    stride: int
    num_base_anchors: int

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width * self.num_base_anchors


@dataclass
class AnchorGrid:
    levels: list[Level]
    anchors: Tensor  # (N, 4)
    strides: Tensor  # (N, 1)

    @classmethod
    def from_feature_maps(
        cls, feature_maps: Sequence[Tensor], base_anchors: Sequence[Tensor], strides: Sequence[int]
    ) -> AnchorGrid:
        """Shift each level's (A, 4) `base_anchors` over its feature map.

        The result equals `grid_priors`, which exports to many more ONNX operators.
        """
        levels: list[Level] = []
        level_anchors = []
        for x, base, stride in zip(feature_maps, base_anchors, strides, strict=True):
            height, width = x.shape[2:]
            levels.append(Level(levels[-1].stop if levels else 0, height, width, stride, len(base)))
            base = F.pad(base.to(x.device, non_blocking=True), (0, 1), value=stride)
            x_step, y_step = (stride * _UNIT_STEPS).to(x.device, non_blocking=True)
            row = base + torch.arange(width, device=x.device).view(-1, 1, 1) * x_step
            level_anchors.append((row + torch.arange(height, device=x.device).view(-1, 1, 1, 1) * y_step).view(-1, 5))
        return cls(levels, *torch.cat(level_anchors).split([4, 1], 1))

    def get_center_candidates(self, boxes: Tensor, radius: int) -> tuple[Tensor, Tensor]:
        """On each level, the anchors within `radius` cells of each box's center.

        Returns their (T, K) indices, and whether each is valid: its cell exists, and along each axis either holds
        the center of the box or has its own center within the box.
        """
        steps = torch.arange(-radius, radius + 1, device=boxes.device)
        indices, valid = [], []
        for level in self.levels:
            low, high = boxes[:, :2, None] / level.stride, boxes[:, 2:, None] / level.stride
            last = torch.tensor([[level.width - 1], [level.height - 1]]).to(boxes.device, non_blocking=True)
            cells = ((low + high) / 2).long().clamp(min=0).minimum(last) + steps  # (T, x or y, step)
            in_range = (cells >= 0) & (cells <= last) & (cells + 0.5 > low) & (cells + 0.5 < high) | (steps == 0)
            cells = cells * in_range
            cell = (cells[:, 1, :, None] * level.width + cells[:, 0, None]).flatten(1)
            base_indices = torch.arange(level.num_base_anchors, device=boxes.device)
            indices.append((level.start + cell[..., None] * level.num_base_anchors + base_indices).flatten(1))
            valid.append(
                (in_range[:, 1, :, None] & in_range[:, 0, None]).flatten(1).repeat_interleave(level.num_base_anchors, 1)
            )
        return torch.cat(indices, 1), torch.cat(valid, 1)

    def get_inside_mask(self, boxes: Tensor) -> Tensor:
        """(T, N) whether an anchor's center lies in each box. A box smaller than a cell counts as a cell."""
        centers = (self.anchors[:, :2] + self.anchors[:, 2:]) / 2
        distance = (centers - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2).abs()
        return (2 * distance <= (boxes[:, None, 2:] - boxes[:, None, :2]).maximum(self.strides)).all(2)
