"""The one image loader: training, testing and detection all decode a scan here."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from ..errors import InputError
from .appearance import ImageStatistics, find_appearance_error, find_content_error, measure_statistics
from .decoding import MAX_IMAGE_BYTES, MAX_PIXELS, ImageSource, decode_pixels, decode_size
from .depth import convert_to_bgr, find_depth_error, infer_bit_depth, measure_peak
from .integrity import ImageError

__all__ = [
    "MAX_IMAGE_BYTES",
    "MAX_PIXELS",
    "ImageInspection",
    "ImageSource",
    "UnreadableImageError",
    "get_source_name",
    "inspect_image",
    "read_image",
    "read_image_size",
    "read_scan",
]

# What Pillow, OpenCV, simplejpeg and tifffile raise for a malformed file.
_DECODER_ERRORS = (
    *(OSError, SyntaxError, ValueError, TypeError, LookupError, EOFError, ArithmeticError, ImportError),
    *(NotImplementedError, struct.error, zlib.error, cv2.error),
)


class UnreadableImageError(InputError):
    """An image that cannot be decoded, or is not a scan. The message is its name and then the `cause`."""

    def __init__(self, name: object, cause: str) -> None:
        super().__init__(str(name), cause)
        self.cause = cause

    def __str__(self) -> str:
        return ": ".join(self.args)


class ImageInspection(NamedTuple):
    size: tuple[int, int]  # upright width and height
    peak: int | None  # see `measure_peak`
    bit_depth: int  # at which `statistics` were measured
    statistics: ImageStatistics


def read_image(source: ImageSource, bit_depth: int = 16) -> np.ndarray:
    """Decode to an upright, contiguous (H, W, 3) uint8 BGR array. Transparent parts are white.

    Args:
        source: a file; its bytes; a Pillow image; or a uint8 or uint16 array in OpenCV's order: gray, BGR or BGRA.
            An array that is already in the returned form is not copied.
        bit_depth: in an image of more than 8 bits, the value `2**bit_depth - 1` is white.
    """
    if not 8 <= bit_depth <= 16:
        raise InputError(f"`bit_depth` must be from 8 to 16, not {bit_depth}")
    with _wrap_decode_errors(source):
        pixels = decode_pixels(source)
        if cause := find_depth_error(measure_peak(pixels), bit_depth):
            raise ImageError(cause)
        return convert_to_bgr(pixels, bit_depth)


def read_scan(source: ImageSource, bit_depth: int = 16, appearance: Mapping[str, Any] | None = None) -> np.ndarray:
    """`read_image` for screening: it also refuses an image in which a model would find nothing for the wrong reason.

    Args:
        appearance: that of the model's card, which is None for a model that stores none.
    """
    image = read_image(source, bit_depth)
    statistics = measure_statistics(image)
    height, width = image.shape[:2]
    if cause := find_content_error(width, height, statistics) or find_appearance_error(statistics, appearance):
        raise UnreadableImageError(get_source_name(source), cause)
    return image


def inspect_image(path: Path, bit_depth: int | None = None) -> ImageInspection:
    """Decode a file and measure it, at `bit_depth` or else at the depth that this file alone suggests."""
    with _wrap_decode_errors(path):
        pixels = decode_pixels(path)
        peak = measure_peak(pixels)
        bit_depth = bit_depth or infer_bit_depth([] if peak is None else [peak])
        statistics = measure_statistics(convert_to_bgr(pixels, bit_depth))
    return ImageInspection((pixels.shape[1], pixels.shape[0]), peak, bit_depth, statistics)


def read_image_size(source: Path | bytes) -> tuple[int, int]:
    """The upright (width, height) of a file or of its bytes, from the header alone."""
    with _wrap_decode_errors(source):
        return decode_size(source)


@contextmanager
def _wrap_decode_errors(source: object) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        cause = str(error)
    except UnidentifiedImageError:
        cause = "not a JPEG, PNG, BMP, TIFF or WebP image, or its header is truncated, damaged or unsupported"
    except Image.DecompressionBombError:
        cause = f"the image is over the limit of {MAX_PIXELS:,} pixels"
    except MemoryError:
        cause = "there is not enough memory to decode the image"
    except _DECODER_ERRORS as error:
        if getattr(error, "code", None) == cv2.Error.StsNoMem:
            cause = "there is not enough memory to decode the image"
        elif reason := getattr(error, "strerror", None):
            cause = f"the image cannot be read: {reason}"
        else:
            cause = f"the image is truncated, damaged or of an unsupported variant ({error})"
    else:
        return
    raise UnreadableImageError(get_source_name(source), cause)


def get_source_name(source: object) -> object:
    """What an error message calls an image: its path, if it has one."""
    return source if isinstance(source, str | Path) else getattr(source, "filename", "") or "the image given"
