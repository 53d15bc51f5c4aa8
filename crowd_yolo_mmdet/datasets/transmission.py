"""Augmentation from the physics of X-rays: transmissions multiply, and color tells the material."""

from collections import defaultdict, deque
from functools import cache, partial

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from numpy import random  # seeded by MMEngine, in each worker

from ..ops.overlap import iog
from .augmentation import ScalableAugmentation
from .instances import InstanceAnnotations

_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)[:, None, None]
_MARGIN = 5  # pixels around an object's box, over which its background fades out
_MIN_BACKGROUND = 90  # mean pixel value; a pasted object would be invisible on a darker region


def _apply_gamma(image: np.ndarray, *exponents: float) -> np.ndarray:
    """Raise transmissions to a power, which scales thickness: one exponent, or one for each channel."""
    return cv2.LUT(image, (255 * _LEVELS ** np.array(exponents, np.float32) + 0.5).astype(np.uint8))


@TRANSFORMS.register_module()
class VaryThickness(ScalableAugmentation):
    """Makes everything thicker or thinner, which raises its transmission to a power. Empty space stays white.

    Args:
        most: the greatest factor, either way.
        tint: the greatest further factor on each channel alone. Keep it small: color tells the material.
    """

    def __init__(self, most: float = 1.5, tint: float = 1.08) -> None:
        self.most = most
        self.tint = tint

    def transform(self, results: dict) -> dict:
        overall, *tints = (float(self.strength) * random.uniform(-1, 1, 4)).tolist()
        results["img"] = _apply_gamma(results["img"], *(self.most**overall * self.tint**tint for tint in tints))
        return results


@TRANSFORMS.register_module()
class OverlayCrops(ScalableAugmentation):
    """Multiplies an earlier crop into this one, like two stacked parcels. It follows the crop in the pipeline.

    Args:
        share: the fraction of crops that get a second one.
        thickness: the range of factors by which each is thinned first, so that the product does not saturate.
        memory: how many recent crops are cached to sample from.
    """

    def __init__(self, share: float = 0.25, thickness: tuple[float, float] = (0.5, 0.9), memory: int = 64) -> None:
        self.share = share
        self.thickness = thickness
        self._cache: deque = deque(maxlen=memory)

    def transform(self, results: dict) -> dict:
        image, instances = results["img"], InstanceAnnotations.from_results(results)
        if self._cache and random.random() < self.share * float(self.strength):
            other, other_instances = self._cache[random.randint(len(self._cache))]
            if other.shape == image.shape:
                below, above = (_apply_gamma(x, random.uniform(*self.thickness)) for x in (image, other))
                results["img"] = cv2.multiply(below, above, scale=1 / 255)
                instances.merge(other_instances).write_to(results)
        self._cache.append((image.copy(), instances))
        return results


@TRANSFORMS.register_module()
class OverlayItems(BaseTransform):
    """Pastes objects from earlier images into this one, by multiplying transmissions as a real overlap does.

    It follows the crop in the pipeline. Classes are sampled uniformly, which oversamples the rare ones.

    Args:
        items: the number of objects to paste is drawn from 0 to this.
        on_item: the fraction of them that are pasted onto an existing object.
        memory: how many recent objects of each class are cached to sample from.
    """

    def __init__(self, items: int = 2, on_item: float = 0.3, memory: int = 200) -> None:
        self.items = items
        self.on_item = on_item
        self._cache: dict[int, deque] = defaultdict(partial(deque, maxlen=memory))

    def transform(self, results: dict) -> dict:
        image, instances = results["img"], InstanceAnnotations.from_results(results)
        classes = list(self._cache)
        patches = _extract_patches(image, instances)
        for _ in range(random.randint(self.items + 1) if classes else 0):
            cached = self._cache[classes[random.randint(len(classes))]]
            patch, instance = cached[random.randint(len(cached))]
            origin = self._paste_patch(image, patch, instances.boxes[~instances.ignored])
            if origin is not None:
                instances = instances.merge(instance.translate_by(*origin))
        instances.write_to(results)
        for patch, instance in patches:
            self._cache[int(instance.labels[0])].append((patch, instance))
        return results

    def _paste_patch(self, image: np.ndarray, patch: np.ndarray, boxes: np.ndarray) -> tuple[int, int] | None:
        """Multiply `patch` into `image`. Returns its origin, or None if it does not fit or would be invisible."""
        height, width = patch.shape[:2]
        max_x, max_y = image.shape[1] - width, image.shape[0] - height
        if min(max_x, max_y) < 0:
            return None
        x_draw, y_draw, overlap_draw = random.random(3).tolist()
        x, y = int(x_draw * max_x), int(y_draw * max_y)
        if len(boxes) and overlap_draw < self.on_item:
            x1, y1, x2, y2 = boxes[random.randint(len(boxes))].tolist()
            x = int(min(max(x1 + x_draw * (x2 - x1) - width / 2, 0), max_x))
            y = int(min(max(y1 + y_draw * (y2 - y1) - height / 2, 0), max_y))
        region = image[y : y + height, x : x + width]
        if sum(cv2.mean(region)) < 3 * _MIN_BACKGROUND:
            return None
        region[:] = cv2.multiply(region, patch, scale=1 / 255)
        return x, y


def _extract_patches(image: np.ndarray, instances: InstanceAnnotations) -> list[tuple[np.ndarray, InstanceAnnotations]]:
    """Up to two isolated, untruncated objects: each one's transmission, and its annotation relative to that patch."""
    patches, boxes = [], instances.boxes
    for index in random.random(len(boxes)).argsort():
        x1, y1, x2, y2 = (round(x) + s * _MARGIN for x, s in zip(boxes[index].tolist(), (-1, -1, 1, 1), strict=True))
        is_complete = min(x1, y1, image.shape[1] - x2, image.shape[0] - y2) >= 0 and not instances.ignored[index]
        if is_complete and (len(boxes) == 1 or np.count_nonzero(iog(boxes, boxes[index]) >= 0.15) == 1):
            instance = instances.select_rows([index]).translate_by(-x1, -y1)._replace(crowd=np.zeros(1, bool))
            patches.append((_remove_background(image[y1:y2, x1:x2]), instance))
        if len(patches) == 2:
            break
    return patches


def _remove_background(patch: np.ndarray) -> np.ndarray:
    """The transmission of the object alone. The background is estimated from the brighter pixels of the border."""
    border = np.concatenate([patch[0], patch[-1], patch[:, 0], patch[:, -1]])
    background = np.maximum(np.sort(border, 0, kind="stable")[len(border) * 2 // 3], 64)
    absorbed = 255 - cv2.transform(patch, np.diag(255 / background))
    window = _get_edge_ramp(patch.shape[0])[:, None] * _get_edge_ramp(patch.shape[1])
    return 255 - cv2.multiply(absorbed, cv2.cvtColor(window, cv2.COLOR_GRAY2BGR), scale=_MARGIN**-2)


@cache
def _get_edge_ramp(length: int) -> np.ndarray:
    steps = np.arange(length)
    return np.minimum(steps, steps[::-1]).clip(max=_MARGIN).astype(np.uint8)
