"""Cropping that suits X-ray scans: empty space is white, and there is no "up"."""

from collections import Counter

import cv2
import numpy as np
from mmdet.registry import TRANSFORMS
from numpy import random  # seeded by MMEngine, in each worker

from ..ops.im_info import WHITE, compute_im_scale
from ..ops.overlap import area
from .augmentation import ScalableAugmentation
from .instances import InstanceAnnotations

# Without an outline, an object is assumed to be the ball of this norm's dual: between an ellipse (2) and its box (1).
_SHAPE_NORM = 1.7
_BACKGROUND_SAMPLE_COUNT = 256
# The key under which an earlier transform can give a box, in the scan's pixels, that the crop is to contain.
TARGET_BOX_KEY = "crop_target"


@TRANSFORMS.register_module()
class ItemCrop(ScalableAugmentation):
    """Crops a square at about the test-time scale, randomly rotated and mirrored, in one affine warp.

    Most of a scan is background, so small crops around objects give more supervision per pixel than whole scans.

    Args:
        size: the crop's edge length.
        scale, max_size, max_factor, min_factor: as in the test pipeline's `ImInfoResize`.
        zoom: the range of factors on that scale.
        stretch: the greatest ratio between the two axes' factors.
        near_item: the fraction of crops that contain a sampled object, of rare classes more often. The others are
            placed uniformly.
        min_visible: an object with less than this fraction of its box in the crop is ignored.
        tilt: every second crop is also rotated by up to this many degrees. The box of an object with an outline stays
            exact; that of any other becomes an estimate.
        dense_background: the crops that are not placed on an object contain a dark pixel instead, since false alarms
            come from dense material and most of a scan is nearly empty.
    """

    def __init__(
        self,
        size: int,
        scale: int = 416,
        max_size: int = 416,
        zoom: tuple[float, float] = (0.75, 1.33),
        stretch: float = 1.15,
        near_item: float = 0.8,
        min_visible: float = 0.5,
        max_factor: float | None = None,
        tilt: float = 0,
        min_factor: float | None = None,
        dense_background: bool = False,
    ) -> None:
        self.size = size
        self.resize_rule = scale, max_size, max_factor, min_factor
        self.zoom = zoom
        self.stretch = stretch
        self.near_item = near_item
        self.min_visible = min_visible
        self.tilt = tilt
        self.dense_background = dense_background
        self._class_counts: Counter[int] = Counter()

    def transform(self, results: dict) -> dict:
        image, instances = results["img"], InstanceAnnotations.from_results(results)
        height, width = image.shape[:2]
        linear = self._sample_linear_map(compute_im_scale(height, width, *self.resize_rule))

        warped = _warp_boxes(np.concatenate([instances.boxes, [[0, 0, width, height]]]), linear)
        boxes, frame = warped[:-1], warped[-1]
        outlines = (instances.outlines @ linear.T).astype(np.float32)
        if linear.all():  # tilted
            outline_boxes = np.concatenate([outlines.min(1), outlines.max(1)], 1)
            boxes = np.where(np.isnan(outline_boxes), boxes, outline_boxes)
        target = self._sample_object(boxes[~instances.ignored], instances.labels[~instances.ignored].tolist())
        if TARGET_BOX_KEY in results:
            target = _warp_boxes(results.pop(TARGET_BOX_KEY), linear)[0]
        elif target is None:
            target = np.tile(_sample_dark_point(image) @ linear.T, 2) if self.dense_background else frame
        x, y = self._sample_origin(frame, target)
        # OpenCV locates a pixel at its center; boxes measure from its corner.
        matrix = np.array(
            [[a, b, (a + b - 1) / 2 - start] for (a, b), start in zip(linear.tolist(), (x, y), strict=True)]
        )
        results["img"] = cv2.warpAffine(image, matrix, (self.size, self.size), borderValue=WHITE)
        results["img_shape"] = (self.size, self.size)
        results.pop("instances", None)  # they describe the whole scan

        instances = instances._replace(boxes=boxes, outlines=outlines).translate_by(-x, -y)
        clipped = instances.boxes.clip(0, self.size)
        visible_area = area(clipped)
        ignored = instances.ignored | (visible_area < self.min_visible * area(instances.boxes))
        instances._replace(boxes=clipped, ignored=ignored).select_rows(visible_area > 0).write_to(results)
        return results

    def _sample_linear_map(self, factor: float) -> np.ndarray:
        """A 2x2 matrix that zooms, stretches, mirrors, transposes and perhaps tilts."""
        zoom, stretch, flip_x, flip_y, transpose, tilts, angle = random.random(7).tolist()
        strength = float(self.strength)
        factor *= (self.zoom[0] * (self.zoom[1] / self.zoom[0]) ** zoom) ** strength
        stretch_factor = self.stretch ** (strength * (stretch - 0.5))
        x = factor * stretch_factor * (-1 if flip_x < 0.5 else 1)
        y = factor / stretch_factor * (-1 if flip_y < 0.5 else 1)
        linear = np.array([[0, y], [x, 0]] if transpose < 0.5 else [[x, 0], [0, y]])
        if self.tilt and tilts < 0.5 * strength:
            return cv2.getRotationMatrix2D((0, 0), self.tilt * (2 * angle - 1), 1)[:, :2] @ linear
        return linear

    def _sample_object(self, boxes: np.ndarray, labels: list[int]) -> np.ndarray | None:
        """The box that the crop is to contain, or None for a background crop."""
        self._class_counts.update(labels)
        near_draw, object_draw = random.random(2).tolist()
        if not labels or near_draw >= self.near_item:
            return None
        return boxes[choose_index([self._class_counts[label] ** -0.5 for label in labels], object_draw)]

    def _sample_origin(self, frame: np.ndarray, target: np.ndarray) -> list[float]:
        """The top left corner of a crop at the box `target`, in the warped image whose bounds are `frame`."""
        origin = []
        for axis, position in enumerate(random.random(2).tolist()):
            # The crop lies inside a larger region, and contains a smaller one.
            low, high = sorted((frame[axis], frame[axis + 2] - self.size))
            start = target[axis] + position * (target[axis + 2] - self.size - target[axis])
            origin.append(min(max(start, low), high))
        return origin


def _warp_boxes(boxes: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """The (N, 4) bounds, after the 2x2 map `linear`, of the shapes that are assumed to fill `boxes`."""
    halves = boxes.reshape(-1, 2, 2) / 2
    centers = (halves[:, 1] + halves[:, 0]) @ linear.T
    reach = ((halves[:, 1] - halves[:, 0]) ** _SHAPE_NORM @ abs(linear.T) ** _SHAPE_NORM) ** (1 / _SHAPE_NORM)
    return np.concatenate([centers - reach, centers + reach], 1)


def _sample_dark_point(image: np.ndarray) -> np.ndarray:
    """The (x, y) of a random pixel, with a probability that rises with the fourth power of its darkness."""
    points = random.randint(0, image.shape[1::-1], (_BACKGROUND_SAMPLE_COUNT, 2))
    darkness = 256.0 - image[points[:, 1], points[:, 0]].reshape(len(points), -1).mean(1)
    return points[choose_index(darkness**4, random.random())]


def choose_index(weights: np.ndarray | list[float], draw: float) -> int:
    """Map `draw`, uniform from 0 to 1, to an index with a probability in proportion to its weight."""
    cumulative_weights = np.cumsum(weights)
    return int(cumulative_weights.searchsorted(draw * cumulative_weights[-1]))
