"""The precision of training, which the optimizer wrapper alone decides."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.optim import OptimWrapper


def has_native_bf16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16. Where it only emulates it, float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@OPTIM_WRAPPERS.register_module()
class Bfloat16OptimWrapper(OptimWrapper):
    """Runs the forward pass under bfloat16 autocast, on a CPU too. That has float32's range, so needs no loss scaling.

    Args:
        enabled: By default the model's `bf16` attribute, or else whether the device supports bfloat16 natively.
    """

    def __init__(self, enabled: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.enabled = enabled

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        device = next(model.parameters()).device
        if self.enabled is None:
            requested = getattr(getattr(model, "module", model), "bf16", None)
            self.enabled = has_native_bf16(device) if requested is None else requested
        with super().optim_context(model), torch.autocast(device.type, torch.bfloat16, enabled=self.enabled):
            yield
