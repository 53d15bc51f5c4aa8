"""Images and encoded files for the tests of image reading."""

import io

import cv2
import numpy as np
import tifffile
from PIL import Image


def draw_scan(seed=0, height=240, width=320):
    """A BGR image like a color X-ray scan: a textured orange parcel with blue objects, on white."""
    rng = np.random.default_rng(seed)
    transmission = np.ones((height, width, 3))
    parcel = np.s_[height // 12 : -height // 8, width // 10 : -width // 12]
    transmission[parcel] = (0.6, 0.82, 0.97) * rng.uniform(0.92, 1, (*transmission[parcel].shape[:2], 1))
    for _ in range(6):
        top, left = rng.integers(height // 6, height * 2 // 3), rng.integers(width // 6, width * 2 // 3)
        transmission[top : top + height // 8, left : left + width // 6] *= (0.85, 0.5, 0.3)
    return np.rint(transmission * 255).astype(np.uint8)


def to_pillow(bgr):
    return Image.fromarray(np.ascontiguousarray(bgr[..., ::-1]))


def to_gray(bgr):
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)


def to_depth(pixels, bit_depth):
    return np.rint(pixels / 255 * (2**bit_depth - 1)).astype(np.uint16)


def add_channel(pixels, value):
    return np.dstack([pixels, np.full(pixels.shape[:2], value, pixels.dtype)])


def encode_opencv(suffix, pixels):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def encode_pillow(image, format_name, **options):
    stream = io.BytesIO()
    image.save(stream, format_name, **options)
    return stream.getvalue()


def encode_tiff(samples, planar=False, **options):
    """`samples` are (H, W, 3 or 4) in RGB order."""
    stream = io.BytesIO()
    data, layout = (samples.transpose(2, 0, 1), "separate") if planar else (samples, "contig")
    tifffile.imwrite(stream, data, photometric="rgb", planarconfig=layout, **options)
    return stream.getvalue()


def zero_tail(data, fraction=0.5):
    """A preallocated file whose last `fraction` was never written."""
    length = round(len(data) * fraction)
    return data[:-length] + bytes(length)


def write_file(directory, data, name="scan.img"):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(data)
    return directory / name
