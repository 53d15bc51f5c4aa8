"""Keeps some depthwise convolutions out of bfloat16 on a CPU.

With a stride, or a kernel larger than 3x3, oneDNN has only reference code for their bfloat16 gradients. It is 3 to 100
times as slow as float32, and would take most of a MobileNet's training step.
"""

from typing import Any

import torch
from torch import Tensor, nn


class Float32Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or x.dtype != torch.bfloat16:
            return super().forward(x)
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float()).to(x.dtype)


def use_float32_depthwise(model: nn.Module) -> None:
    conv: Any
    for conv in model.modules():
        depthwise = type(conv) is nn.Conv2d and conv.groups == conv.in_channels > 1
        if depthwise and (max(conv.stride) > 1 or max(conv.kernel_size) > 3):
            conv.__class__ = Float32Conv2d
