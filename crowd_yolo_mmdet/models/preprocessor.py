"""Converts pixels from transmission to absorbance."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class AbsorbancePreprocessor(DetDataPreprocessor):
    """`DetDataPreprocessor` that first takes the logarithm of each pixel.

    Transmissions multiply, so their logarithms add: an object's edges keep their contrast over a dark background.

    Args:
        floor: added to each pixel before the logarithm, so that noise in the darkest regions is not amplified.
        mean, std: on a log scale that runs from 0 for black to 255 for white.

    All three are saved with the weights, so a config without this preprocessor refuses them.
    """

    floor: Tensor

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], floor: float = 40, non_blocking: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(mean=mean, std=std, non_blocking=non_blocking, **kwargs)
        if not 0 < floor < math.inf:
            raise ValueError(f"floor must be positive, not {floor}")
        unit = math.log(1 + 255 / floor) / 255  # folded into `mean` and `std`, which saves two operations per pixel
        self.register_buffer("floor", torch.tensor(float(floor)))
        self.register_buffer("mean", self.mean * unit + math.log(floor))
        self.register_buffer("std", self.std * unit)

    def to_log_scale(self, pixels: Tensor) -> Tensor:
        return (pixels + self.floor).log()

    def cast_data(self, data: Any) -> Any:
        """`forward` has moved the data already, and MMEngine would copy every sample even from the CPU to the CPU."""
        return data

    def forward(self, data: dict, training: bool = False) -> dict:
        images = data["inputs"]
        if not isinstance(images, Tensor) and len({image.shape for image in images}) == 1:
            images = torch.stack(list(images))  # one upload and one normalization for the batch
        data = {**data, "inputs": images}
        if self.device.type != "cpu":
            data = _to_device(data, self.device, self._non_blocking)
        # Photometric augmentation can leave pixels below zero.
        if isinstance(data["inputs"], Tensor):
            data["inputs"] = self.to_log_scale(data["inputs"].clamp(min=0))
        else:
            data["inputs"] = [self.to_log_scale(image.clamp(min=0)) for image in data["inputs"]]
        return super().forward(data, training)


def _to_device(data: dict, device: torch.device, non_blocking: bool) -> dict:
    def move_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [move_value(item) for item in value]
        return value.to(device, non_blocking=non_blocking) if hasattr(value, "to") else value

    return {key: move_value(value) for key, value in data.items()}
