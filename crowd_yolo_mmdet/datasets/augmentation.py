"""The base class of the transforms whose randomness a hook can scale during training."""

from mmcv.transforms import BaseTransform
from torch import Tensor


class ScalableAugmentation(BaseTransform):
    """A transform that multiplies its probabilities, and the logarithms of its random factors, by `strength`.

    Attributes:
        strength: from 0 to 1. `AugmentationRampHook` replaces it by a scalar in shared memory, so that the data
            loader's workers see each update.
    """

    strength: float | Tensor = 1.0
