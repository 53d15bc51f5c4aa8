"""Detection of damaged files that a decoder would turn into pixels without an error."""

import re
import struct

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

# Real scans have black edges of up to about 3% of their height.
MIN_MISSING_FRACTION = 0.05

_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_SCAN_MARKER = b"\xff\xda"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JPEG_PADDING_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_JPEG_READ_AHEAD_BYTES = 16  # libjpeg does not count the bytes in its bit buffer as extraneous
_JPEG_ZERO_RUN = bytes(32)
_JPEG_STANDARD_AC_TABLE = bytes([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])  # code counts of T.81, table K.5
_WEBP_ZERO_RUN_BYTES = 256


class ImageError(Exception):
    """The cause of an unreadable image, without the name of its source."""


def decode_jpeg_strict(data: bytes) -> np.ndarray:
    """Decode to (H, W, 3) BGR, with every libjpeg warning as an error, except those that padding causes."""
    if _JPEG_ZERO_RUN in data:
        _check_jpeg_zero_run(*_split_jpeg(data))
    try:
        return simplejpeg.decode_jpeg(data, "BGR", strict=True)
    except ValueError as error:
        if not (warning := _JPEG_PADDING_WARNING.search(str(error))):
            raise
        header, payload = _split_jpeg(data)
        if warning[2] == "d9":
            extraneous_count = int(warning[1])
            run_length = len(payload) - len(payload.rstrip(payload[-1:]))
            # Corrupt data also ends early. Padding repeats one byte, and the decoder consumes none of it as pixels.
            is_run = run_length > 1 or payload.endswith(b"\0")
            if is_run and extraneous_count <= run_length <= extraneous_count + _JPEG_READ_AHEAD_BYTES:
                payload = payload[:-extraneous_count]
        unpadded = header + payload + _JPEG_END_MARKER
        if data.startswith(unpadded):
            raise
    return decode_jpeg_strict(unpadded)


def _check_jpeg_zero_run(header: bytes, payload: bytes) -> None:
    """Zeros always decode. Under the standard Huffman tables, which most encoders use, no real image produces many."""
    if _JPEG_STANDARD_AC_TABLE in header and _JPEG_ZERO_RUN in payload.rstrip(b"\0"):
        raise ImageError("the image is damaged: part of its data is overwritten with zeros")


def _split_jpeg(data: bytes) -> tuple[bytes, bytes]:
    """The header segments without any bytes between them, and what follows them up to the end marker."""
    segments = [data[:2]]
    offset = 2
    while not segments[-1].startswith(_JPEG_SCAN_MARKER) and (marker := _JPEG_MARKER.search(data, offset)):
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segments.append(data[marker.start() : offset])
    payload, end_marker, _ = data[offset:].partition(_JPEG_END_MARKER)
    if not end_marker:
        raise ImageError("the image is truncated")
    return b"".join(segments), payload


def check_zero_tail(image: Image.Image, data: bytes) -> None:
    """Raise ImageError if the pixel data of a preallocated BMP, TIFF or WebP file was only partly written.

    This examines bytes, because zeros decode as white in transparent, CMYK and some palette images.
    """
    start, end = _get_pixel_data_range(image, data)
    is_webp = image.format == "WEBP"
    min_length = max(_WEBP_ZERO_RUN_BYTES, 0 if is_webp else round((end - start) * MIN_MISSING_FRACTION))
    if end - start < min_length or data[end - 1] or data.count(0, end - min_length, end) < min_length:
        return
    written = data[start:end].rstrip(b"\0")
    tail_length = end - start - len(written)
    head_length = len(written) - len(written.lstrip(b"\0"))
    last_row = written[-max(1, (end - start) // image.height) :]
    # A background of zeros also lies at the opposite edge, or in most of the adjacent row.
    is_background = 2 * head_length >= tail_length or 2 * last_row.count(0) > len(last_row)
    if written and (is_webp or not is_background):
        raise ImageError(
            f"the file is incomplete: the last {tail_length / (end - start):.0%} of its pixel data is zeros"
        )


def _get_pixel_data_range(image: Image.Image, data: bytes) -> tuple[int, int]:
    """The offsets between which the pixels are stored, which exclude any padding at the end of the file."""
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        offsets = tags.get(ExifTags.Base.StripOffsets, ())
        byte_counts = tags.get(ExifTags.Base.StripByteCounts, ())
        if not offsets:  # Edge tiles are padded with zeros, so only the start of the last tile is certain to be pixels.
            offsets = tags.get(ExifTags.Base.TileOffsets, ())
            byte_counts = (1,) * len(offsets)
        start = min(offsets, default=0)
        end = max(map(sum, zip(offsets, byte_counts, strict=False)), default=len(data))
    elif image.format == "BMP":
        _, _, start, arguments = image.tile[0]  # type: ignore[attr-defined]
        end = start + arguments[1] * image.height if image.tile[0][0] == "raw" else len(data)  # type: ignore[attr-defined]
    else:
        start, end = 0, 8 + struct.unpack_from("<I", data, 4)[0]
    return start, min(end, len(data))
