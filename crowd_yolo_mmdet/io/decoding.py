"""Files, encoded bytes and Pillow images to upright (H, W, 1, 3 or 4) arrays in OpenCV's channel order."""

import io
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from .integrity import ImageError, check_zero_tail, decode_jpeg_strict

type ImageSource = str | Path | bytes | bytearray | memoryview | np.ndarray | Image.Image

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 2**30
# The JPEG comment of every picture that this package draws starts with this.
PICTURE_SIGNATURE = b"crowd-yolo picture "

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_JPEG_FORMATS = ("JPEG", "MPO")  # an MPO is a JPEG followed by previews
_PIXELS_PER_CHUNK = 2**21
_TIFF_WHITE_IS_ZERO = 0
_TIFF_SEPARATE_PLANES = 2
_TIFF_PADDING_SAMPLE = (0,)
_TIFF_PREMULTIPLIED_ALPHA = (1,)
# For each EXIF orientation: whether to transpose, then the step along the rows and along the columns.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def decode_pixels(source: ImageSource) -> np.ndarray:
    """The uint8 or uint16 values of any source. An array is validated and not copied."""
    match source:
        case np.ndarray():
            pixels = source
        case str() | Path():
            pixels = _decode_bytes(_check_file(Path(source)).read_bytes())
        case bytes() | bytearray() | memoryview():
            pixels = _decode_bytes(bytes(source))
        case Image.Image():
            data = _get_encoded_bytes(source)
            pixels = _convert_pillow_image(source) if data is None else _decode_bytes(data)
        case _:
            raise ImageError(f"expected a path, bytes, a NumPy array or a Pillow image, not {type(source).__name__}")
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise ImageError(f"its values are {pixels.dtype.name}; they must be uint8 or uint16")
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise ImageError(f"its shape is {pixels.shape}; it must be (H, W) or (H, W, 1, 3 or 4), and not empty")
    _check_pixel_count(pixels.shape[1], pixels.shape[0])
    return np.atleast_3d(pixels)


def decode_size(source: Path | bytes) -> tuple[int, int]:
    """The upright (width, height), from the header alone."""
    with Image.open(
        io.BytesIO(source) if isinstance(source, bytes) else _check_file(source), formats=_FORMATS
    ) as image:
        _check_header(image)
        tags = _get_tiff_tags(image)
        width, height = (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]) if tags else image.size
        is_transposed, _, _ = _get_orientation(image)
        return (height, width) if is_transposed else (width, height)


def iter_row_chunks(height: int, width: int) -> Iterator[slice]:
    """Slices of rows that bound the size of temporary arrays, whatever the size of the image."""
    step = max(1, _PIXELS_PER_CHUNK // max(1, width))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _decode_bytes(data: bytes) -> np.ndarray:
    _check_byte_count(len(data))
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_header(image)
    if image.format in _JPEG_FORMATS:
        pixels = decode_jpeg_strict(data)
        if image.mode != "CMYK":
            return _apply_orientation(pixels, _get_orientation(image))
    elif image.format == "PNG":
        Image.open(io.BytesIO(data)).verify()  # decoding ignores the checksums
    else:
        check_zero_tail(image, data)
    return _decode_high_bit_depth(image, data) if _is_high_bit_depth(image) else _convert_pillow_image(image)


def _decode_high_bit_depth(image: Image.Image, data: bytes) -> np.ndarray:
    """Pillow would keep only the high byte of each color value."""
    tags = _get_tiff_tags(image)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        raise ImageError("a deep TIFF in which 0 is white does not say which value is black; save it with 0 as black")
    extra_samples = tags.get(ExifTags.Base.ExtraSamples)
    if tags.get(ExifTags.Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES and len(image.getbands()) > 1:
        pixels = _apply_orientation(_decode_planar_tiff(data), _get_orientation(image))
    elif (decoded := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise ImageError("the image is truncated or damaged")
    else:  # OpenCV applies the orientation of a TIFF itself
        pixels = decoded if tags else _apply_orientation(decoded, _get_orientation(image))
    if image.mode == "CMYK" or (extra_samples == _TIFF_PREMULTIPLIED_ALPHA and np.ptp(pixels[..., 3])):
        raise ImageError("a deep TIFF in CMYK or with premultiplied alpha is not supported; save it as RGB")
    return pixels[..., :3] if extra_samples == _TIFF_PADDING_SAMPLE and pixels.ndim == 3 else pixels


def _decode_planar_tiff(data: bytes) -> np.ndarray:
    """OpenCV would read the planes as interleaved samples."""
    import tifffile

    planes = tifffile.imread(io.BytesIO(data), key=0)
    return np.dstack([*planes[2::-1], *planes[3:4]])


def _get_encoded_bytes(image: Image.Image) -> bytes | None:
    """The file of a Pillow image that has not been loaded, so that it is decoded and checked as a path would be."""
    is_loaded = image._im is not None  # Pillow has no public test that holds for WebP
    if is_loaded or image.format not in (*_FORMATS, *_JPEG_FORMATS):
        return None
    if image.tell() or getattr(image, "decoderconfig", None):  # the caller selected another frame or a draft size
        return None
    file = getattr(image, "fp", None)
    if isinstance(file, io.BytesIO):
        return file.getvalue()
    if filename := getattr(image, "filename", ""):
        return _check_file(Path(filename)).read_bytes()
    if file is None:
        raise ImageError("the Pillow image was closed before it was loaded")
    file.seek(0)
    return file.read(MAX_IMAGE_BYTES + 1)


def _convert_pillow_image(image: Image.Image) -> np.ndarray:
    _check_header(image)
    orientation = _get_orientation(image)
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.mode == "I" and pixels.size and pixels.min() >= 0 and pixels.max() < 2**16:
            pixels = pixels.astype(np.uint16)
    else:
        mode, conversion = ("RGBA", cv2.COLOR_RGBA2BGRA) if image.has_transparency_data else ("RGB", cv2.COLOR_RGB2BGR)
        image.load()
        width, height = image.size
        pixels = np.empty((height, width, len(mode)), np.uint8)
        for rows in iter_row_chunks(height, width):
            chunk = image.crop((0, rows.start, width, rows.stop))
            cv2.cvtColor(np.asarray(chunk if chunk.mode == mode else chunk.convert(mode)), conversion, pixels[rows])
    return pixels if image.format == "TIFF" else _apply_orientation(pixels, orientation)  # Pillow rotates a TIFF


def _check_file(path: Path) -> Path:
    try:
        status = path.stat()
    except FileNotFoundError:
        cause = f"it is a link to {path.readlink()}, which is missing" if path.is_symlink() else "the image is missing"
        raise ImageError(cause) from None
    if not stat.S_ISREG(status.st_mode):
        raise ImageError("not a file")
    _check_byte_count(status.st_size)
    return path


def _check_byte_count(byte_count: int) -> None:
    if not byte_count:
        raise ImageError("the file is empty")
    if byte_count > MAX_IMAGE_BYTES:
        raise ImageError(f"the file is over the limit of {MAX_IMAGE_BYTES // 2**20:,} MB")


def _check_header(image: Image.Image) -> None:
    _check_pixel_count(*image.size)
    if image.format in _JPEG_FORMATS:
        if image.info.get("comment", b"").startswith(PICTURE_SIGNATURE):
            raise ImageError("it is a picture with boxes that crowd-yolo drew, not a scan")
    elif getattr(image, "is_animated", False):
        raise ImageError("the file has several pages or frames; save each as an image of its own")


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")


def _get_tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _is_high_bit_depth(image: Image.Image) -> bool:
    if image.format == "PNG":
        return any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    return max(_get_tiff_tags(image).get(ExifTags.Base.BitsPerSample, (8,))) > 8


def _get_orientation(image: Image.Image) -> tuple[bool, int, int]:
    # Not `image.getexif()`, which decodes the whole of a PNG.
    return _ORIENTATIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1), (False, 1, 1))


def _apply_orientation(pixels: np.ndarray, orientation: tuple[bool, int, int]) -> np.ndarray:
    is_transposed, row_step, column_step = orientation
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]
