"""The two records that the package passes around: an image with its ground truth, and the detections in an image.

Boxes are `(x1, y1, x2, y2)` in continuous pixels of the upright original image.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .errors import InputError


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """(N, 4) corners as float64 `(x, y, width, height)`, COCO's box format."""
    boxes = boxes.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


@dataclass
class AnnotatedImage:
    """One image with its N labelled boxes."""

    path: Path
    width: int
    height: int
    boxes: np.ndarray  # (N, 4) float64
    labels: np.ndarray  # (N,) int64, indices into the class names
    crowd: np.ndarray  # (N,) bool, the paper's Crowd flag
    ignored: np.ndarray  # (N,) bool: COCO's `iscrowd`, VOC's `difficult`
    image_id: int | str = 0  # COCO's id, or else the image's index in its split
    # Each box's outline as (K, 2) float64 vertices, from a polygon or a rotated box; None where there is only the box.
    polygons: list[np.ndarray | None] | None = None


@dataclass
class Detections:
    """N detections in one image, best first."""

    boxes: np.ndarray  # (N, 4) float32
    scores: np.ndarray  # (N,) float32
    labels: np.ndarray  # (N,) int64, indices into `classes`
    classes: tuple[str, ...]
    # (N, 5) float32 center x, center y, length, width, and angle in degrees from the x axis towards the y axis, as in
    # OpenCV's `RotatedRect`. None if the model does not predict orientation.
    oriented_boxes: np.ndarray | None = None
    # Decodes the image again for `plot`, so that a list of results holds no decoded images.
    image_loader: Callable[[], np.ndarray] | None = field(default=None, repr=False, compare=False)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels.tolist()]

    @property
    def verdict(self) -> Literal["alarm", "clear"]:
        return "alarm" if len(self) else "clear"

    def to_dict(self) -> dict[str, Any]:
        """The `verdict`, and `detections` with `category`, `score`, `bbox` as in COCO, and any `oriented_box`."""
        rows = zip(self.names, self.scores.tolist(), xyxy_to_xywh(self.boxes).tolist(), strict=True)
        detections = [{"category": name, "score": score, "bbox": box} for name, score, box in rows]
        if self.oriented_boxes is not None:
            for detection, oriented_box in zip(detections, self.oriented_boxes.tolist(), strict=True):
                detection["oriented_box"] = oriented_box
        return {"verdict": self.verdict, "detections": detections}

    def plot(self, image: np.ndarray | None = None) -> np.ndarray:
        """A BGR copy of `image`, by default the image that was screened, with the detections drawn on it."""
        from .visualization.drawing import draw_detections

        if image is None:
            if self.image_loader is None:
                raise InputError("these detections do not refer to their image; pass it as `image`")
            image = self.image_loader()
        return draw_detections(image, self)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> Detections:
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            oriented_boxes=None if self.oriented_boxes is None else self.oriented_boxes[rows],
        )
