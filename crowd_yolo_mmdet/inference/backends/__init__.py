"""Ways to run the network, behind one interface: `GraphBackend` (ONNX Runtime, OpenVINO) and `TorchBackend`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

# For K anchors: (K, 4) boxes in unresized pixels, (K, C) scores, and the network's other per-anchor outputs.
type Candidates = Sequence[np.ndarray]


class Backend(Protocol):
    """All methods are thread-safe."""

    name: str
    concurrency: int  # the number of simultaneous calls that saturates the device
    batch_size: int  # the number of images worth passing in one call

    def predict(
        self, images: Sequence[np.ndarray], im_info: np.ndarray, min_score: float, single_core: bool = False
    ) -> list[Candidates]:
        """Run the network on resized, unpadded (H, W, 3) uint8 images that have the same padded shape.

        Args:
            im_info: (B, 3) float32.
            min_score: the result holds, in anchor order, at least the anchors with a score that is >= this or NaN.
            single_core: use one CPU core, because `concurrency` calls are running.
        """
        ...
