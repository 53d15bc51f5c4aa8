"""Caffe's resize rule and the `im_info` row, `[resized height, resized width, im_scale]`, that records it."""

from collections.abc import Sequence

import cv2
import numpy as np

from .overlap import Array

STRIDE = 32
WHITE = (255, 255, 255)  # the background of a transmission image


def compute_im_scale(
    height: int,
    width: int,
    target: int,
    max_size: int,
    max_factor: float | None = None,
    min_factor: float | None = None,
) -> float:
    """The factor that brings the short edge to `target`, unless the long edge would then exceed `max_size`.

    `max_factor` and `min_factor` bound it, so that objects keep their size in very small and very large scans.
    """
    scale = target / min(height, width)
    if round(scale * max(height, width)) > max_size:
        scale = max_size / max(height, width)
    return max(min(scale, max_factor or scale), min_factor or 0)


def resize(
    image: np.ndarray, target: int, max_size: int, max_factor: float | None = None, min_factor: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`resize_by_factor` with the factor that `compute_im_scale` gives."""
    height, width = image.shape[:2]
    return resize_by_factor(image, compute_im_scale(height, width, target, max_size, max_factor, min_factor))


def resize_by_factor(image: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Resize both axes bilinearly. Returns the image, not copied if `factor` is 1, and its `im_info`, (3,) float32."""
    if factor != 1:
        height, width = image.shape[:2]
        # The result keeps at least one row and one column.
        fx, fy = max(factor, 1 / width), max(factor, 1 / height)
        image = cv2.resize(image, None, fx=fx, fy=fy, interpolation=cv2.INTER_LINEAR)
    return image, np.array([*image.shape[:2], factor], np.float32)


def get_padded_shape(image: np.ndarray) -> tuple[int, int]:
    """The height and width of `image`, rounded up to multiples of 32."""
    height, width = image.shape[:2]
    return height + -height % STRIDE, width + -width % STRIDE


def pad(image: np.ndarray, color: Sequence[float] = WHITE) -> np.ndarray:
    """Pad below and to the right, to multiples of 32. The network's input thus depends on this image alone."""
    bottom, right = np.subtract(get_padded_shape(image), image.shape[:2]).tolist()
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=color)


def stack_images_nchw(images: Sequence[np.ndarray]) -> np.ndarray:
    """Equally sized (H, W, 3) images as the network's `data`: (B, 3, H, W) float32."""
    return np.array([cv2.split(image) for image in images], np.float32)


def clip_and_rescale_boxes(boxes: Array, size: Array, scale: Array, min_size: float) -> tuple[Array, Array]:
    """Clip decoded boxes to their image, and undo the resize.

    Args:
        boxes: (B, N, 4) tensor, in resized pixels.
        size: (B, 2) tensor, resized height and width: `im_info[:, :2]`.
        scale: (B, 1) tensor, `im_info[:, 2:]`; or (B, 4), a factor for each coordinate.
        min_size: in original pixels.

    Returns:
        (B, N, 4) boxes in original pixels, and (B, N) whether they have an area and no edge shorter than `min_size`.
    """
    limit = size[:, None, [1, 0, 1, 0]]
    boxes = boxes.clamp(min=0).minimum(limit) / scale[:, None]
    sizes = boxes[..., 2:] - boxes[..., :2]
    shortest = sizes[..., 0].minimum(sizes[..., 1])
    return boxes, (shortest >= min_size) & (shortest > 0)
