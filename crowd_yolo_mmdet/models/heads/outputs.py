"""The channels of an anchor's raw prediction."""

from typing import NamedTuple

from torch import Tensor


class HeadOutputs(NamedTuple):
    """Views of the last axis of the raw outputs, in channel order. All but `deltas` are logits."""

    deltas: Tensor  # (..., 4), for the box coder
    objectness: Tensor  # (..., 1)
    classes: Tensor  # (..., C)
    stacked: Tensor | None  # (..., 1)
    corner_extents: Tensor | None  # (..., 4)

    def get_scores(self) -> Tensor:
        """(..., C) objectness times class probability."""
        return self.objectness.sigmoid() * self.classes.sigmoid()
