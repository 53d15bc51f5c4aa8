"""Differentiable torch implementations of mmcv operators, with the signatures of mmcv's Python functions.

N is the batch size, C the channel count, H and W the size of a feature map, and R the number of regions.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn.modules.utils import _pair

type Pair = int | tuple[int, int]

_MAX_OFFSET = 3e4  # outside any feature map, and finite in float16


class SyncBatchNorm(torch.nn.SyncBatchNorm):
    """torch's layer with the arguments of `MMSyncBN`. Statistics are always weighted by batch size, as in mode "N"."""

    def __init__(self, *args: Any, group: Any = None, stats_mode: str = "default", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.process_group = group


def _reinterpret_maps(maps: Tensor, height: int, width: int) -> Tensor:
    """Return the leading elements of each of the (N, C, H, W) `maps` as (N, C, height, width).

    mmcv's kernel reads offsets that are larger than its output in this way. DyHead passes such offsets, so its
    published weights depend on it.
    """
    return maps.flatten(1)[:, : maps.shape[1] * height * width].unflatten(1, (-1, height, width))


def modulated_deform_conv2d(
    features: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    *_group_counts: int,
) -> Tensor:
    """Deformable convolution v2. torchvision infers both group counts from the shapes of `weight` and `offset`."""
    mask, bias = (None if tensor is None else tensor.type_as(offset) for tensor in (mask, bias))
    axes = zip(features.shape[2:], weight.shape[2:], _pair(stride), _pair(padding), _pair(dilation), strict=True)
    output_size = [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in axes]
    if mask is not None and list(offset.shape[2:]) != output_size:
        offset, mask = (_reinterpret_maps(maps, *output_size) for maps in (offset, mask))
    # torchvision's CPU kernel reads out of bounds at a NaN offset, which a diverging run produces.
    offset = offset.nan_to_num(_MAX_OFFSET).clamp(-_MAX_OFFSET, _MAX_OFFSET)
    return torchvision.ops.deform_conv2d(
        features.type_as(offset), offset, weight.type_as(offset), bias, stride, padding, dilation, mask
    )


def deform_conv2d(
    features: Tensor, offset: Tensor, weight: Tensor, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, *_: int
) -> Tensor:
    """Deformable convolution v1."""
    return modulated_deform_conv2d(features, offset, None, weight, None, stride, padding, dilation)


def masked_conv2d(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair = 0, stride: Pair = 1
) -> Tensor:
    """A convolution whose output is zero wherever the (1, H, W) `mask` is not positive."""
    return F.conv2d(features, weight, bias, stride, padding) * (mask > 0)


def carafe(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """Upsample by content-aware reassembly: each output pixel is a weighted sum of its source pixel's neighborhood.

    Args:
        features: (N, C, H, W).
        masks: (N, group_size * kernel_size**2, H * scale_factor, W * scale_factor) weights.
        kernel_size: The edge length of the neighborhood, which is zero-padded.
        group_size: The number of channel groups, each with its own weights.
        scale_factor: The upsampling factor.
    """
    batch_size, channels, height, width = features.shape
    patches = F.unfold(features, kernel_size, padding=kernel_size // 2)
    patches = patches.reshape(batch_size, group_size, -1, kernel_size**2, height, width)
    weights = masks.reshape(batch_size, group_size, kernel_size**2, height, scale_factor, width, scale_factor)
    output = torch.einsum("ngckhw,ngkhiwj->ngchiwj", patches, weights.type_as(patches))
    return output.reshape(batch_size, channels, height * scale_factor, width * scale_factor)


def deform_roi_pool(
    features: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Average RoIAlign in which each bin is shifted by `gamma * offset` times the size of its region.

    Args:
        features: (N, C, H, W).
        rois: (R, 5) batch index, x1, y1, x2, y2.
        offset: (R, 2, *output_size) x and y offsets, or None for no shift.
        output_size: The number of bins, as (rows, columns).
        spatial_scale: The factor from `rois` to feature map coordinates.
        sampling_ratio: Samples per bin along each axis; 0 means one per feature map pixel, rounded up.
        gamma: The scale of `offset`.
    """
    rows, columns = _pair(output_size)
    rois = rois.type_as(features)
    if offset is None:
        return torchvision.ops.roi_align(features, rois, (rows, columns), spatial_scale, sampling_ratio, aligned=True)
    # The last axis of each of these is (x, y).
    sizes = (rois[:, 3:] - rois[:, 1:3]) * spatial_scale
    bin_sizes = sizes / sizes.new_tensor([columns, rows])
    bin_starts = (rois[:, 1:3] * spatial_scale - 0.5)[:, None] + _make_grid(rows, columns, rois) * bin_sizes[:, None]
    bin_starts = bin_starts + gamma * sizes[:, None] * offset.flatten(2).transpose(1, 2)
    sample_counts = torch.full_like(sizes, sampling_ratio) if sampling_ratio > 0 else bin_sizes.ceil()

    output = features.new_zeros(len(rois), features.shape[1], rows * columns)
    groups, group_indices = torch.cat([rois[:, :1], sample_counts], 1).long().unique(dim=0, return_inverse=True)
    for group_index, (batch_index, x_count, y_count) in enumerate(groups.tolist()):
        if min(x_count, y_count) < 1:
            continue
        members = group_indices == group_index
        fractions = (_make_grid(y_count, x_count, rois) + 0.5) / rois.new_tensor([x_count, y_count])
        points = bin_starts[members, :, None] + fractions * bin_sizes[members, None, None]
        samples = _sample_bilinear(features[batch_index], points.flatten(0, 1))
        output[members] = samples.mean(2).unflatten(1, (-1, rows * columns)).transpose(0, 1).type_as(output)
    return output.unflatten(2, (rows, columns))


def _make_grid(rows: int, columns: int, like: Tensor) -> Tensor:
    """Return the (rows * columns, 2) x and y indices of a grid in row-major order."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(like)


def _sample_bilinear(features: Tensor, points: Tensor) -> Tensor:
    """Sample (C, H, W) `features` at (A, B, 2) x and y coordinates, with RoIAlign's rule at the border."""
    size = points.new_tensor(features.shape[:0:-1])
    grid = (2 * points + 1) / size - 1
    samples = F.grid_sample(features[None], grid[None].type_as(features), padding_mode="border", align_corners=False)
    return samples[0] * ((points >= -1) & (points <= size)).all(2)
