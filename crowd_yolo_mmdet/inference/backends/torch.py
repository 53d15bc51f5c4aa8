"""Running the network in torch, on any device."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...checkpoint.metadata import ModelCard
from ...errors import InputError
from ...ops.im_info import pad
from . import Candidates


class TorchBackend:
    """The `Backend` for a `TwoInputNetwork`. It uploads uint8 images and downloads only the candidates."""

    name = "torch"
    concurrency = 2  # one call prepares its images while the other uses the device

    def __init__(self, network: nn.Module, card: ModelCard, device: str, batch_size: int, half: bool | None) -> None:
        try:
            self._device = torch.device(device)
            self._network = network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        except (RuntimeError, AssertionError) as error:  # a build without the device's support raises the latter
            raise InputError(f"`device` {device!r} cannot be used: {error}") from error
        self.batch_size = batch_size
        self._half = self._device.type == "cuda" if half is None else half
        self._pad_color = card.pad_colour
        self._device_lock = threading.Lock()

    @torch.inference_mode()
    def predict(
        self, images: Sequence[np.ndarray], im_info: np.ndarray, min_score: float, single_core: bool = False
    ) -> list[Candidates]:
        pixels = torch.from_numpy(np.stack([pad(image, self._pad_color) for image in images]))
        with self._device_lock:
            inputs = pixels.to(self._device).permute(0, 3, 1, 2).float(), torch.from_numpy(im_info).to(self._device)
            outputs = self._run_network(inputs, self._half)
            if self._half and not (outputs[0].isfinite().all() & outputs[1].isfinite().all()):  # float16 overflowed
                outputs = self._run_network(inputs, half=False)
            indices = (~(outputs[1] < min_score)).any(2).nonzero(as_tuple=True)
            image_indices = indices[0].cpu().numpy()
            candidates = [output[indices].float().cpu().numpy() for output in outputs]
        return [[array[image_indices == index] for array in candidates] for index in range(len(images))]

    def _run_network(self, inputs: Sequence[Tensor], half: bool) -> Sequence[Tensor]:
        """Autocast lowers only the convolutions: the head decodes in float32."""
        with torch.autocast(self._device.type, torch.float16, enabled=half):
            return self._network(*inputs)
