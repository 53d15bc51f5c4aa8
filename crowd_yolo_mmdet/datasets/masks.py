"""Masks for detectors that train a mask branch beside their box head."""

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class AddInstanceMasks(BaseTransform):
    """Gives each instance the `mask` that `LoadAnnotations(with_mask=True)` reads: its polygon, or else its box.

    Args:
        with_seg: Also rasterize the masks into `gt_seg_map`, where 0 is background and class `c` is `c + 1`.
    """

    def __init__(self, with_seg: bool = False) -> None:
        self.with_seg = with_seg

    def transform(self, results: dict) -> dict:
        polygons = [_get_polygon(instance) for instance in results["instances"]]
        for instance, polygon in zip(results["instances"], polygons, strict=True):
            instance["mask"] = [polygon.ravel().tolist()]
        if self.with_seg:
            seg_map = np.zeros((results["height"], results["width"]), np.uint8)
            for instance, polygon in zip(results["instances"], polygons, strict=True):
                cv2.fillPoly(seg_map, [polygon.round().astype(np.int32)], (instance["bbox_label"] + 1,))
            results["gt_seg_map"] = seg_map
        return results


def _get_polygon(instance: dict) -> np.ndarray:
    """Return the instance's outline as (K, 2) vertices."""
    if instance.get("polygon") is not None:
        return np.asarray(instance["polygon"], np.float64).reshape(-1, 2)
    x1, y1, x2, y2 = instance["bbox"]
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], np.float64)
