"""Loading, resizing and packing, with `im_info` and the Crowd flags."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import BaseBoxes, HorizontalBoxes
from torch.utils.data import get_worker_info

from ..io.images import read_image
from ..ops.im_info import pad, resize
from ..ops.orientation import get_corner_extents
from .boxes import CrowdBoxes, get_outlines
from .instances import InstanceAnnotations


@TRANSFORMS.register_module()
class LoadScan(BaseTransform):
    """Replaces `LoadImageFromFile`, with the decoder that `Detector` uses.

    Args:
        keep_mb: memory for caching decoded images, shared between the data loader's workers.
        to_float32: convert the image to float32, as in `LoadImageFromFile`.
    """

    def __init__(self, keep_mb: int = 0, to_float32: bool = False) -> None:
        self.keep_mb = keep_mb
        self.to_float32 = to_float32
        self._cache: dict[str, np.ndarray] = {}
        self._cached_bytes = 0

    def transform(self, results: dict) -> dict:
        path = results["img_path"]
        image = self._cache.get(path)
        if image is None:
            image = read_image(path, results.get("bit_depth", 16))
            workers = getattr(get_worker_info(), "num_workers", 1)
            if (self._cached_bytes + image.nbytes) * workers <= self.keep_mb * 2**20:
                self._cache[path] = image
                self._cached_bytes += image.nbytes
        results["img"] = image.astype(np.float32 if self.to_float32 else np.uint8, copy=path in self._cache)
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results


@TRANSFORMS.register_module()
class LoadCrowdAnnotations(LoadAnnotations):
    """`LoadAnnotations` that also loads outlines and Crowd flags. It computes the flags if the data set has none."""

    def transform(self, results: dict) -> dict:
        results = super().transform(results)
        instances = results.get("instances", [])
        if all("crowd" in instance for instance in instances):
            crowd = np.array([instance["crowd"] for instance in instances], bool)
        else:
            crowd = InstanceAnnotations.from_results(results).crowd
        outlines = get_outlines([instance.get("polygon") for instance in instances])
        boxes = results["gt_bboxes"]
        results["gt_bboxes"] = CrowdBoxes.from_arrays(getattr(boxes, "tensor", boxes), crowd, outlines)
        return results


@TRANSFORMS.register_module()
class ImInfoResize(BaseTransform):
    """Resizes by Caffe's rule, records `im_info`, and pads with white to a multiple of 32.

    Args:
        scale: the short side's length,
        max_size: unless the long side would then be longer than this,
        max_factor: or the factor greater than this,
        min_factor: or smaller than this.
    """

    def __init__(
        self, scale: int = 416, max_size: int = 416, max_factor: float | None = None, min_factor: float | None = None
    ) -> None:
        self.scale = scale
        self.max_size = max_size
        self.max_factor = max_factor
        self.min_factor = min_factor

    def transform(self, results: dict) -> dict:
        image, im_info = resize(results["img"], self.scale, self.max_size, self.max_factor, self.min_factor)
        factor = float(im_info[2])
        results.update(img=pad(image), im_info=im_info, img_shape=image.shape[:2], scale_factor=(factor, factor))
        if isinstance(results.get("gt_bboxes"), BaseBoxes):
            results["gt_bboxes"].rescale_((factor, factor))
        elif "gt_bboxes" in results:
            results["gt_bboxes"] = results["gt_bboxes"] * factor
        return results


@TRANSFORMS.register_module()
class PackCrowdInputs(PackDetInputs):
    """`PackDetInputs` that also packs `im_info`, `instances`, and `gt_instances.crowd` and `.corner_extents`."""

    def __init__(self, meta_keys: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.meta_keys: tuple[str, ...] = (*self.meta_keys, "im_info", "instances", *meta_keys)

    def transform(self, results: dict) -> dict:
        if getattr(results.get("gt_bboxes"), "crowd", None) is None:
            return super().transform(results)
        # Packing the image and the boxes with NumPy is faster than the upstream permuting and indexing in torch.
        sample = super().transform({k: v for k, v in results.items() if k not in ("img", "gt_bboxes")})["data_samples"]
        boxes, _, ignored, crowd, outlines = InstanceAnnotations.from_results(results)
        for instances, rows in ((sample.gt_instances, ~ignored), (sample.ignored_instances, ignored)):
            instances.set_field(HorizontalBoxes(torch.from_numpy(boxes[rows]), clone=False), "bboxes")
        sample.gt_instances.set_field(torch.from_numpy(crowd[~ignored]), "crowd")
        corner_extents = get_corner_extents(boxes[~ignored], outlines[~ignored])
        sample.gt_instances.set_field(torch.from_numpy(corner_extents), "corner_extents")
        return {"inputs": torch.from_numpy(np.array(cv2.split(results["img"]))), "data_samples": sample}
