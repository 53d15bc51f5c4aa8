"""Patches of MMDetection 3.3.0 itself: its inferencer, metrics and a few model components."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from wrapt import register_post_import_hook, wrap_function_wrapper

_DEFAULT_COCO_ITEMS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


def _init_pipeline(wrapped: Callable, inferencer: Any, args: tuple, kwargs: dict) -> Callable:
    """Accept a test pipeline that starts with another loader than `LoadImageFromFile`, and read files through it."""
    from mmcv.transforms import LoadImageFromFile
    from mmdet.datasets.transforms import LoadImageFromNDArray
    from mmengine.dataset import Compose

    (cfg,) = (*args, *kwargs.values())
    dataset = cfg.test_dataloader.dataset
    if any(transform["type"] in ("LoadImageFromFile", LoadImageFromFile) for transform in dataset.pipeline):
        return wrapped(cfg)
    load_file, *transforms = Compose(dataset.pipeline).transforms
    load_array = LoadImageFromNDArray(to_float32=dataset.pipeline[0].get("to_float32", False))
    defaults = {"bit_depth": dataset["bit_depth"]} if "bit_depth" in dataset else {}

    def load_input(source: str | np.ndarray | dict) -> dict:
        if not isinstance(source, dict):
            source = {"img": source} if isinstance(source, np.ndarray) else {"img_path": source}
        return load_array(source) if "img" in source else load_file(defaults | source)

    return Compose([load_input, *transforms])


def _compute_coco_metrics(wrapped: Callable, metric: Any, args: tuple, kwargs: dict) -> dict[str, float]:
    """Report a box AP of 0 without detections. Upstream omits the keys, and hooks that monitor one then fail."""
    values = wrapped(*args, **kwargs)
    if not values and not metric.format_only and "bbox" in metric.metrics:
        return {f"bbox_{item}": 0.0 for item in metric.metric_items or _DEFAULT_COCO_ITEMS}
    return values


def convert_rgb_to_lab(image: np.ndarray) -> np.ndarray:
    """Convert an (H, W, 3) uint8 RGB image to CIELAB, as `skimage.color.rgb2lab` does."""
    return cv2.cvtColor(image.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)


def _replace_scikit_image(module: Any) -> None:
    """BoxInst needs scikit-image for this one function."""
    module.skimage = module.skimage or SimpleNamespace(color=SimpleNamespace(rgb2lab=convert_rgb_to_lab))


def _init_ssd_head(wrapped: Callable, head: Any, args: tuple, kwargs: dict) -> None:
    """Define `loss_cls`, which `SSDHead` does not use but its base class reads in every prediction."""
    wrapped(*args, **kwargs)
    head.loss_cls = None


def _paste_mask(wrapped: Callable, _: None, args: tuple, kwargs: dict) -> tuple:
    """Paste onto the whole image if a box lies outside it. The CPU path would crop the image to a negative size."""
    boxes, height, width = args[1:4]
    is_outside = (boxes[:, 2:] < 0).any() or (boxes[:, 0] > width).any() or (boxes[:, 1] > height).any()
    return wrapped(*args[:4], skip_empty=False) if is_outside else wrapped(*args, **kwargs)


def _create_ragged_array(values: Any, dtype: Any = None) -> np.ndarray:
    """`np.array` as before NumPy 1.24, which put arrays of different shapes in an object array."""
    if len({np.shape(value) for value in values}) > 1:
        return np.fromiter(values, object)
    return np.array(values, dtype)


def _allow_ragged_arrays(module: Any) -> None:
    """`eval_recalls` makes one array of the IoU matrices of all images, whose shapes differ."""
    module.np = SimpleNamespace(**vars(np) | {"array": _create_ragged_array})


def _wrap_on_import(module_name: str, function_name: str, wrapper: Callable) -> None:
    register_post_import_hook(lambda module: wrap_function_wrapper(module, function_name, wrapper), module_name)


def install() -> None:
    _wrap_on_import("mmdet.apis.det_inferencer", "DetInferencer._init_pipeline", _init_pipeline)
    _wrap_on_import("mmdet.evaluation.metrics.coco_metric", "CocoMetric.compute_metrics", _compute_coco_metrics)
    _wrap_on_import("mmdet.models.dense_heads.ssd_head", "SSDHead.__init__", _init_ssd_head)
    _wrap_on_import("mmdet.models.roi_heads.mask_heads.fcn_mask_head", "_do_paste_mask", _paste_mask)
    register_post_import_hook(_allow_ragged_arrays, "mmdet.evaluation.functional.recall")
    register_post_import_hook(_replace_scikit_image, "mmdet.models.data_preprocessors.data_preprocessor")
