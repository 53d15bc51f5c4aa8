"""Replaces `mmcv._ext`, the compiled operators that the mmcv-lite wheel lacks. Compiled mmcv is left as it is.

The functions here have the signatures of the compiled ones, which write into the tensors that they are given. Operators
with several gradients are instead replaced in `mmcv.ops` by those of `operators`, so that autograd derives them.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from wrapt import register_post_import_hook

from ..errors import InputError

EXTENSION_NAME = "mmcv._ext"
# For each module of `mmcv.ops`, the function in it that `operators` replaces.
_REPLACED_FUNCTIONS = {
    "carafe": "carafe",
    "deform_conv": "deform_conv2d",
    "deform_roi_pool": "deform_roi_pool",
    "masked_conv": "masked_conv2d",
    "modulated_deform_conv": "modulated_deform_conv2d",
}
_SOFT_NMS_LINEAR = 1
_SOFT_NMS_GAUSSIAN = 2


class MissingOperatorError(InputError, NotImplementedError):
    """The model needs an operator that only compiled mmcv has."""


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    import torchvision

    boxes = boxes.float() + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def _compute_iou(box: np.ndarray, boxes: np.ndarray, offset: int = 0) -> np.ndarray:
    """Return the IoU of one (4,) box with (N, 4) boxes, where an edge length is `x2 - x1 + offset`."""
    intersections = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2]) + offset).clip(min=0).prod(1)
    unions = (box[2:] - box[:2] + offset).prod() + (boxes[:, 2:] - boxes[:, :2] + offset).prod(1) - intersections
    return np.divide(intersections, unions, out=np.zeros_like(unions), where=unions > 0)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Return the indices of the kept boxes, best first, and write those boxes with decayed scores into `dets`."""
    all_boxes = boxes.detach().float().numpy()
    remaining_scores = scores.detach().float().numpy()
    remaining = np.arange(len(all_boxes))
    kept: list[int] = []
    kept_scores: list[float] = []
    while len(remaining):
        best = remaining_scores.argmax()
        kept.append(int(remaining[best]))
        kept_scores.append(float(remaining_scores[best]))
        ious = _compute_iou(all_boxes[remaining[best]], all_boxes[remaining], offset)
        if method == _SOFT_NMS_GAUSSIAN:
            decay = np.exp(-(ious**2) / sigma)
        else:
            decay = np.where(ious >= iou_threshold, (1 - ious) * (method == _SOFT_NMS_LINEAR), 1)
        remaining_scores = remaining_scores * decay
        survivors = remaining_scores >= min_score
        survivors[best] = False
        remaining, remaining_scores = remaining[survivors], remaining_scores[survivors]
    indices = torch.tensor(kept, dtype=torch.long)
    dets[: len(kept)] = torch.column_stack([boxes[indices], boxes.new_tensor(kept_scores)])
    return indices


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Group (N, 5) scored boxes: each group is a box that NMS keeps, followed by those that it suppresses."""
    boxes = dets[:, :4].float().numpy()
    remaining = dets[:, 4].argsort(descending=True, stable=True).numpy()
    groups = []
    while len(remaining):
        matched = _compute_iou(boxes[remaining[0]], boxes[remaining]) >= iou_threshold
        matched[0] = True
        groups.append(remaining[matched].tolist())
        remaining = remaining[~matched]
    return groups


def _roi_align(
    features: Tensor, rois: Tensor, aligned_height: int, aligned_width: int, pool_mode: int, **options: Any
) -> Tensor:
    import torchvision

    if pool_mode != 1:
        raise MissingOperatorError("roi_align with pool_mode='max' needs the compiled mmcv package")
    return torchvision.ops.roi_align(features, rois.to(features.dtype), (aligned_height, aligned_width), **options)


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **options: Any) -> None:
    output.copy_(_roi_align(features, rois, **options))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, _argmax_y: Tensor, _argmax_x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    # Average pooling is linear, so its gradient is the same at any input.
    grad_input.copy_(_compute_gradient(lambda x: _roi_align(x, rois, **options), grad_input, grad_output))


def _focal_loss(logits: Tensor, labels: Tensor, class_weight: Tensor, gamma: float, alpha: float) -> Tensor:
    import torchvision

    one_hot = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits, one_hot.to(logits.dtype), alpha, gamma)
    return loss * class_weight[labels, None] if class_weight.numel() else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **options: float
) -> None:
    output.copy_(_focal_loss(logits, labels, weight, **options))


def sigmoid_focal_loss_backward(logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, **options: float) -> None:
    grad.copy_(_compute_gradient(lambda x: _focal_loss(x, labels, weight, **options), logits, torch.ones_like(logits)))


def _compute_gradient(function: Callable[[Tensor], Tensor], inputs: Tensor, grad_output: Tensor) -> Tensor:
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        return torch.autograd.grad(function(inputs), inputs, grad_output)[0]


def _get_missing_operator(name: str) -> Callable[..., None]:
    """Return a function that fails when it is called: `mmcv.ops` looks up every operator on import."""
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_error(*_args: Any, **_kwargs: Any) -> None:
        raise MissingOperatorError(f"the operator {name} needs the compiled mmcv package; mmcv-lite is installed")

    return raise_error


def _replace_function(module: ModuleType) -> None:
    from . import operators

    name = _REPLACED_FUNCTIONS[module.__name__.rpartition(".")[2]]
    setattr(module, name, getattr(operators, name))


def _replace_deformable_attention(module: Any) -> None:
    """Use on CUDA the torch implementation that mmcv uses on a CPU."""

    def apply(value: Tensor, shapes: Tensor, _starts: Tensor, locations: Tensor, weights: Tensor, _step: int) -> Tensor:
        return module.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)

    module.MultiScaleDeformableAttnFunction = SimpleNamespace(apply=apply)


def _replace_sync_batch_norm(module: Any) -> None:
    from .operators import SyncBatchNorm

    module.MODELS.register_module("MMSyncBN", force=True, module=SyncBatchNorm)


def install() -> None:
    if find_spec(EXTENSION_NAME) is not None:
        return
    extension = module_from_spec(ModuleSpec(EXTENSION_NAME, None))
    supplied = (
        nms,
        nms_match,
        softnms,
        roi_align_forward,
        roi_align_backward,
        sigmoid_focal_loss_forward,
        sigmoid_focal_loss_backward,
    )
    vars(extension).update({function.__name__: function for function in supplied}, __getattr__=_get_missing_operator)
    sys.modules[EXTENSION_NAME] = extension
    for name in _REPLACED_FUNCTIONS:
        register_post_import_hook(_replace_function, f"mmcv.ops.{name}")
    register_post_import_hook(_replace_sync_batch_norm, "mmcv.ops.sync_bn")
    register_post_import_hook(_replace_deformable_attention, "mmcv.ops.multi_scale_deform_attn")
