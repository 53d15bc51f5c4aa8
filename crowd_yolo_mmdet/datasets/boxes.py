"""A box type whose Crowd flags and outlines follow the boxes through any MMDetection transform."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes

from ..ops.overlap import CROWD_IOG, iog

OUTLINE_POINTS = 16
_ANGLES = np.linspace(0, 2 * np.pi, OUTLINE_POINTS, endpoint=False)
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])


def get_outlines(polygons: Sequence[np.ndarray | None]) -> np.ndarray:
    """Each polygon's extreme points in `OUTLINE_POINTS` directions, as (N, OUTLINE_POINTS, 2) float32.

    A row is NaN for a missing polygon, and for an upright rectangle, which is how some tools store a plain box.
    """
    outlines = np.full((len(polygons), OUTLINE_POINTS, 2), np.nan, np.float32)
    for outline, polygon in zip(outlines, polygons, strict=True):
        if polygon is not None:
            outline[:] = polygon[(polygon @ _DIRECTIONS).argmax(0)]
    at_corners = (outlines == outlines.min(1, keepdims=True)) | (outlines == outlines.max(1, keepdims=True))
    outlines[at_corners.all((1, 2))] = np.nan
    return outlines


def merge_crowd_flags(
    boxes: Sequence[np.ndarray], crowd: Sequence[np.ndarray], ignored: np.ndarray | None = None
) -> np.ndarray:
    """Concatenate the flags of several layers of one image. Boxes that overlap across layers become crowded."""
    layers = np.repeat(np.arange(len(boxes)), [len(layer) for layer in boxes])
    merged = np.concatenate(boxes)
    overlapping = (iog(merged[:, None], merged) > CROWD_IOG) & (layers[:, None] != layers)
    if ignored is not None:
        overlapping &= ~(ignored[:, None] | ignored)
    return np.concatenate(crowd) | overlapping.any(1)


class CrowdBoxes(HorizontalBoxes):
    """`HorizontalBoxes` with (N,) bool `crowd` and (N, OUTLINE_POINTS, 2) `outlines`.

    Upstream transforms filter and move boxes only through this interface. After an operation that is not overridden
    here, both fields are None, and the head computes the flags from the boxes.
    """

    crowd: np.ndarray | None = None
    outlines: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, boxes: Any, crowd: np.ndarray | None, outlines: np.ndarray | None) -> Self:
        result = cls(torch.as_tensor(boxes, dtype=torch.float32), clone=False)
        result.crowd = crowd
        result.outlines = outlines
        return result

    def __getitem__(self, index: Any) -> Self:
        selected = super().__getitem__(index)
        if self.crowd is not None and self.outlines is not None:
            rows = torch.arange(len(self))[index].reshape(-1).numpy()
            selected.crowd, selected.outlines = self.crowd[rows], self.outlines[rows]
        return selected

    def clone(self) -> Self:
        return self.from_arrays(self.tensor.clone(), self.crowd, self.outlines)  # the fields are never edited in place

    def __deepcopy__(self, memo: dict) -> Self:
        return self.clone()

    @classmethod
    def cat(cls, box_list: Sequence[Any], dim: int = 0) -> Self:
        merged = super().cat(box_list, dim)
        if all(getattr(boxes, "crowd", None) is not None for boxes in box_list):
            merged.crowd = merge_crowd_flags([b.numpy() for b in box_list], [b.crowd for b in box_list])
            merged.outlines = np.concatenate([boxes.outlines for boxes in box_list])
        return merged

    def _move_outlines(self, scale: Any = 1, offset: Any = 0) -> None:
        if self.outlines is not None:
            self.outlines = self.outlines * np.float32(scale) + np.float32(offset)

    def flip_(self, img_shape: tuple[int, int], direction: str = "horizontal") -> None:
        super().flip_(img_shape, direction)
        flipped = np.array([direction != "vertical", direction != "horizontal"])
        self._move_outlines(1 - 2 * flipped, flipped * img_shape[1::-1])

    def translate_(self, distances: tuple[float, float]) -> None:
        super().translate_(distances)
        self._move_outlines(offset=distances)

    def rescale_(self, scale_factor: tuple[float, float]) -> None:
        super().rescale_(scale_factor)
        self._move_outlines(scale=scale_factor)

    def project_(self, homography_matrix: Any) -> None:
        super().project_(homography_matrix)
        if self.outlines is not None:
            matrix = np.asarray(homography_matrix, np.float32)
            points = self.outlines @ matrix[:, :2].T + matrix[:, 2]
            self.outlines = points[..., :2] / points[..., 2:]

    def rotate_(self, center: tuple[float, float], angle: float) -> None:
        super().rotate_(center, angle)
        if self.outlines is not None:
            cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
            self.outlines = ((self.outlines - center) @ [[cosine, sine], [-sine, cosine]] + center).astype(np.float32)
