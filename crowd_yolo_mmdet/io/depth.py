"""Conversion of decoded pixels of any bit depth and channel count to 8-bit BGR."""

import cv2
import numpy as np

from .decoding import iter_row_chunks
from .integrity import ImageError

_INFERRED_BIT_DEPTHS = (10, 12, 14, 16)
_SAMPLE_EDGE_LENGTH = 64
_PEAK_PERCENTILE = 98  # above one hot row or column of the sample
_MIN_PEAK_FRACTION = 1 / 8
_MIN_OPACITY = 0.75


def measure_peak(pixels: np.ndarray) -> int | None:
    """The highest value of a 16-bit image apart from hot pixels; None for an 8-bit image."""
    if pixels.itemsize == 1:
        return None
    row_step, column_step = (max(1, length // _SAMPLE_EDGE_LENGTH) for length in pixels.shape[:2])
    sample = pixels[::row_step, ::column_step, :3].max(2)
    return int(np.percentile(sample, _PEAK_PERCENTILE, method="higher"))


def infer_bit_depth(peaks: list[int]) -> int:
    """The smallest of 10, 12, 14 and 16 that holds the peaks of a set of 16-bit images; 16 if there are none."""
    return next(depth for depth in _INFERRED_BIT_DEPTHS if max(peaks, default=2**16 - 1) < 2**depth)


def find_depth_error(peak: int | None, bit_depth: int) -> str | None:
    """Why an image with the given `measure_peak` cannot be read at `bit_depth`, or None if it can."""
    white = 2**bit_depth - 1
    if peak is None or white * _MIN_PEAK_FRACTION < peak <= white:
        return None
    effect = "is above white" if peak > white else "would be nearly black"
    return (
        f"its peak value, {peak}, {effect} at {bit_depth} bits, where white is {white}; "
        f"set `bit_depth` to the scanner's ({max(8, peak.bit_length())} would hold this image)"
    )


def convert_to_bgr(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """(H, W, 1, 3 or 4) values as contiguous (H, W, 3) uint8, composited on white. Hot pixels are clipped."""
    height, width, channel_count = pixels.shape
    if pixels.itemsize == 1 and channel_count == 3:
        return np.ascontiguousarray(pixels)
    white = 255 if pixels.itemsize == 1 else 2**bit_depth - 1
    opaque = _get_opaque_alpha(pixels, white) if channel_count == 4 else white
    image = np.empty((height, width, 3), np.uint8)
    for rows in iter_row_chunks(height, width):
        chunk = np.ascontiguousarray(pixels[rows], pixels.dtype.newbyteorder("="))
        conversion = {1: cv2.COLOR_GRAY2BGR, 4: cv2.COLOR_BGRA2BGR}.get(channel_count)
        color = chunk if conversion is None else cv2.cvtColor(chunk, conversion)
        if pixels.itemsize == 2:
            color = cv2.convertScaleAbs(color, alpha=255 / white)
        if channel_count == 4 and chunk[..., 3].min() < opaque:
            alpha = cv2.cvtColor(cv2.convertScaleAbs(chunk[..., 3], alpha=255 / opaque), cv2.COLOR_GRAY2BGR)
            color = cv2.bitwise_not(cv2.multiply(cv2.bitwise_not(color), alpha, scale=1 / 255))
        image[rows] = color
    return image


def _get_opaque_alpha(pixels: np.ndarray, white: int) -> int:
    """The alpha value that means opaque: that of white, or else the highest that the container holds."""
    max_alpha = int(pixels[..., 3].max())
    opaque = white if max_alpha <= white else 2**16 - 1
    if max_alpha < opaque * _MIN_OPACITY:
        raise ImageError(
            f"it is transparent throughout: its highest alpha value is {max_alpha} of {opaque}; "
            "if the fourth channel is padding, remove it"
        )
    return opaque
