"""An image's annotations as plain arrays, for the transforms that move or add instances."""

from typing import NamedTuple

import numpy as np
from mmdet.structures.bbox import get_box_tensor

from ..ops.overlap import crowd_flags
from .boxes import CrowdBoxes, get_outlines, merge_crowd_flags


class InstanceAnnotations(NamedTuple):
    boxes: np.ndarray  # (N, 4)
    labels: np.ndarray  # (N,)
    ignored: np.ndarray  # (N,) bool
    crowd: np.ndarray  # (N,) bool
    outlines: np.ndarray  # (N, OUTLINE_POINTS, 2); NaN where unknown

    @classmethod
    def from_results(cls, results: dict) -> InstanceAnnotations:
        """Read a pipeline's `results`. Missing Crowd flags are computed."""
        source = results["gt_bboxes"]
        boxes = source if isinstance(source, np.ndarray) else get_box_tensor(source).numpy()
        ignored = results["gt_ignore_flags"].astype(bool)
        if getattr(source, "crowd", None) is not None:
            return cls(boxes, results["gt_bboxes_labels"], ignored, source.crowd, source.outlines)
        outlines = get_outlines([None] * len(boxes))
        return cls(boxes, results["gt_bboxes_labels"], ignored, crowd_flags(boxes, ignored), outlines)

    def write_to(self, results: dict) -> None:
        results["gt_bboxes"] = CrowdBoxes.from_arrays(self.boxes, self.crowd, self.outlines)
        results["gt_bboxes_labels"] = self.labels
        results["gt_ignore_flags"] = self.ignored

    def select_rows(self, rows: np.ndarray | list[int]) -> InstanceAnnotations:
        return InstanceAnnotations(*(field[rows] for field in self))

    def translate_by(self, x: float, y: float) -> InstanceAnnotations:
        offset = np.array([x, y, x, y], np.float32)
        return self._replace(boxes=self.boxes + offset, outlines=self.outlines + offset[:2])

    def merge(self, other: InstanceAnnotations) -> InstanceAnnotations:
        """Both layers' instances. Those that now overlap become crowded."""
        merged = InstanceAnnotations(*map(np.concatenate, zip(self, other, strict=True)))
        crowd = merge_crowd_flags([self.boxes, other.boxes], [self.crowd, other.crowd], merged.ignored)
        return merged._replace(crowd=crowd)
