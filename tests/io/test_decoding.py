import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.images import read_image, read_image_size
from tests.io.image_samples import (
    add_channel,
    draw_scan,
    encode_opencv,
    encode_pillow,
    encode_tiff,
    to_depth,
    to_gray,
    to_pillow,
    write_file,
    zero_tail,
)

BGR = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
BGR[0, 0] = 255
GRAY = BGR[..., 0]
GRAY_BGR = np.dstack([GRAY] * 3)
SCAN = draw_scan()
SCAN_JPEG = encode_opencv(".jpg", SCAN)


def create_exif(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def create_png_header(width, height):
    data = encode_opencv(".png", BGR)
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize(("pixels", "expected"), [(BGR, BGR), (GRAY, GRAY_BGR)], ids=["color", "gray"])
def test_lossless_files(tmp_path, suffix, pixels, expected):
    image = read_image(write_file(tmp_path, encode_opencv(suffix, pixels), f"包裹 1{suffix.upper()}"))
    assert np.array_equal(image, expected)
    assert image.flags.c_contiguous and image.flags.writeable


@pytest.mark.parametrize(
    "data",
    [
        encode_opencv(".jpg", BGR),
        encode_opencv(".jpg", GRAY),
        encode_opencv(".jpg", BGR) + b"a scanner's trailer \xff\xda",
        encode_pillow(to_pillow(BGR), "JPEG", progressive=True),
        encode_pillow(to_pillow(BGR), "MPO", save_all=True, append_images=[to_pillow(BGR)]),
    ],
    ids=["color", "gray", "trailer", "progressive", "mpo"],
)
def test_jpeg_equals_opencv(tmp_path, data):
    path = write_file(tmp_path, data)
    assert np.array_equal(read_image(path), cv2.imread(str(path)))


@pytest.mark.parametrize(("mode", "format_name"), [("P", "PNG"), ("1", "PNG"), ("CMYK", "TIFF"), ("CMYK", "JPEG")])
def test_other_color_modes(tmp_path, mode, format_name):
    path = write_file(tmp_path, encode_pillow(to_pillow(BGR).convert(mode), format_name))
    with Image.open(path) as image:
        assert np.array_equal(read_image(path)[..., ::-1], image.convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize(("pixels", "expected"), [(BGR, BGR), (GRAY, GRAY_BGR)], ids=["color", "gray"])
def test_deep_images_equal_their_originals(tmp_path, suffix, bit_depth, pixels, expected):
    path = write_file(tmp_path, encode_opencv(suffix, to_depth(pixels, bit_depth)))
    with Image.open(path) as opened:
        in_memory = Image.open(io.BytesIO(path.read_bytes()))
        for source in (path, path.read_bytes(), opened, in_memory, to_depth(pixels, bit_depth)):
            assert np.array_equal(read_image(source, bit_depth), expected)


def test_a_dim_deep_image_is_not_stretched():
    assert read_image(np.full((2, 2), 1024, np.uint16), 12).max() == 64


@pytest.mark.parametrize(
    ("peak", "bit_depth", "cause"), [(4095, 16, "nearly black"), (4096, 12, "above white"), (0, 12, "nearly black")]
)
def test_wrong_bit_depth(tmp_path, peak, bit_depth, cause):
    path = write_file(tmp_path, encode_opencv(".png", np.full((4, 4), peak, np.uint16)))
    with pytest.raises(InputError, match=f"scan.img.*{cause}.*`bit_depth`"):
        read_image(path, bit_depth)


def test_transparent_parts_are_white(tmp_path):
    bgra = np.array([[[10, 20, 30, 255], [0, 0, 0, 0], [55, 55, 55, 51]]], np.uint8)
    expected = [[[10, 20, 30], [255, 255, 255], [215, 215, 215]]]
    for index, pixels in enumerate([bgra, to_depth(bgra, 16)]):
        assert read_image(pixels).tolist() == expected
        assert read_image(write_file(tmp_path, encode_opencv(".png", pixels), str(index))).tolist() == expected
    assert read_image(np.dstack([to_depth(bgra[..., :3], 12), to_depth(bgra[..., 3], 16)]), 12).tolist() == expected
    assert read_image(to_depth(bgra, 12), 12).tolist() == expected
    gray_alpha = Image.fromarray(np.uint8([[[0, 0], [9, 255]]]))
    assert read_image(gray_alpha)[0, :, 0].tolist() == [255, 9]
    palette = Image.fromarray(np.uint8([[0, 9]])).convert("P")
    assert read_image(encode_pillow(palette, "PNG", transparency=0))[0, :, 0].tolist() == [255, 9]


@pytest.mark.parametrize("value", range(1, 9))
@pytest.mark.parametrize(
    ("format_name", "is_deep"), [("JPEG", False), ("PNG", False), ("TIFF", False), ("PNG", True), ("TIFF", True)]
)
def test_exif_rotation(tmp_path, format_name, is_deep, value):
    image = Image.fromarray(to_depth(GRAY, 16) if is_deep else GRAY)
    path = write_file(tmp_path, encode_pillow(image, format_name, exif=create_exif(value)))
    reference = Image.fromarray(GRAY)
    reference.info["exif"] = create_exif(value).tobytes()
    expected = np.asarray(ImageOps.exif_transpose(reference))
    with Image.open(path) as opened:
        for source in (path, opened):
            assert np.abs(read_image(source)[..., 0] - expected.astype(int)).mean() < (
                10 if format_name == "JPEG" else 1e-9
            )
    assert read_image_size(path) == expected.shape[::-1]


BAD_FILES = {
    "empty": (b"", "empty"),
    "text": (b"<html>Not found</html>", "not a JPEG"),
    **{
        format_name: (encode_opencv(f".{format_name}", BGR)[:-200], "truncated")
        for format_name in ("jpg", "png", "bmp", "tif")
    },
    "deep png": (encode_opencv(".png", to_depth(BGR, 16))[:-200], "truncated"),
    "jpg padded with zeros": (encode_opencv(".jpg", BGR)[:-200] + bytes(200), "truncated"),
    "jpg with a whole thumbnail": (
        encode_pillow(to_pillow(BGR), "JPEG", comment=encode_opencv(".jpg", BGR))[:-200],
        "truncated",
    ),
    "pages": (encode_pillow(to_pillow(BGR), "TIFF", save_all=True, append_images=[to_pillow(BGR)]), "several pages"),
    "floats": (encode_opencv(".tif", GRAY.astype(np.float32)), "float32"),
    "deep negative": (encode_pillow(Image.fromarray(to_depth(GRAY, 16)), "TIFF", tiffinfo={262: 0}), "0 is white"),
    "large": (create_png_header(9_000, 9_000), "over the limit"),
    "huge": (create_png_header(100_000, 100_000), "over the limit"),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(tmp_path, case):
    data, cause = BAD_FILES[case]
    with pytest.raises(InputError, match=f"scan.img: .*{cause}"):
        read_image(write_file(tmp_path, data))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.jpg", "absent.jpg: the image is missing"),
        (".", "not a file"),
        (BGR / 255, "float64"),
        (BGR.astype(np.int64), "int64"),
        (BGR.transpose(2, 0, 1), "shape"),
        (BGR[:0], "not empty"),
        (None, "NoneType"),
    ],
)
def test_bad_sources(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)


def test_arrays_and_pillow_images():
    for source in (BGR, np.asfortranarray(BGR), to_pillow(BGR), to_depth(BGR, 16).astype(">u2")):
        image = read_image(source)
        assert np.array_equal(image, BGR) and image.flags.c_contiguous
    assert np.array_equal(read_image(GRAY[..., None]), GRAY_BGR)


def test_threads(tmp_path):
    paths = [write_file(tmp_path, encode_opencv(".png", BGR + index), str(index)) for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(image, BGR + index) for index, image in enumerate(pool.map(read_image, paths)))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from([".jpg", ".png", ".bmp", ".tif"]), st.integers(-200, 200), st.binary(min_size=1, max_size=2))
def test_a_damaged_file_gives_an_image_or_names_itself(tmp_path_factory, suffix, offset, noise):
    data = bytearray(encode_opencv(suffix, BGR))
    data[offset : offset + len(noise)] = noise
    path = write_file(tmp_path_factory.getbasetemp(), data)
    try:
        image = read_image(path)
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert image.dtype == np.uint8 and image.shape == (*read_image_size(path)[::-1], 3)


@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
def test_every_chroma_subsampling_equals_opencv(sampling):
    option = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    data = cv2.imencode(".jpg", SCAN[:237, :311], option)[1]
    assert np.array_equal(read_image(data.tobytes()), cv2.imdecode(data, cv2.IMREAD_COLOR))


@pytest.mark.parametrize("value", [b"\0", b"\xff", b" "])
@pytest.mark.parametrize("length", [1, 7, 9, 100, 50_000])
@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}], ids=str)
def test_padding_before_the_jpeg_end_marker_is_harmless(value, length, options):
    data = encode_pillow(to_pillow(SCAN), "JPEG", **options)
    assert np.array_equal(read_image(data[:-2] + value * length + data[-2:]), read_image(data))


def test_padding_between_jpeg_header_segments_is_harmless():
    padded = SCAN_JPEG.replace(b"\xff\xc0", b"\0\0\0\xff\xc0", 1).replace(b"\xff\xda", b"junk\xff\xda", 1)
    assert np.array_equal(read_image(padded), read_image(SCAN_JPEG))
    with pytest.raises(InputError, match="damaged"):
        read_image(padded[:3000] + padded[6000:])


THIRD = len(SCAN_JPEG) // 3
RGBA = add_channel(SCAN[..., ::-1], 255)
DAMAGED_FILES = {
    "jpeg without its middle": SCAN_JPEG[:THIRD] + SCAN_JPEG[2 * THIRD :],
    "jpeg with a repeated block": SCAN_JPEG[: 2 * THIRD] + SCAN_JPEG[THIRD:],
    "jpeg with overwritten bytes": SCAN_JPEG[:THIRD] + bytes(range(200)) * 5 + SCAN_JPEG[THIRD + 1000 :],
    "jpeg with a zero block": SCAN_JPEG[:THIRD] + bytes(4096) + SCAN_JPEG[THIRD + 4096 :],
    "jpeg with a few zeros": SCAN_JPEG[:THIRD] + bytes(32) + SCAN_JPEG[THIRD + 32 :],
    "jpeg cut and closed": SCAN_JPEG[:THIRD] + SCAN_JPEG[-2:],
    "jpeg cut, padded and closed": SCAN_JPEG[:THIRD] + bytes(200_000) + SCAN_JPEG[-2:],
    "jpeg": zero_tail(SCAN_JPEG),
    "png": zero_tail(encode_opencv(".png", SCAN), 0.1),
    "deep png": zero_tail(encode_opencv(".png", to_depth(SCAN, 16))),
    "webp": zero_tail(encode_pillow(to_pillow(SCAN), "WEBP")),
    "lossless webp": zero_tail(encode_pillow(to_pillow(SCAN), "WEBP", lossless=True)),
    "bmp": zero_tail(encode_opencv(".bmp", SCAN), 0.1),
    "gray bmp": zero_tail(encode_opencv(".bmp", to_gray(SCAN))),
    "bgra bmp": zero_tail(encode_opencv(".bmp", add_channel(SCAN, 255))),
    "palette bmp": zero_tail(encode_pillow(to_pillow(SCAN).quantize(), "BMP")),
    "tiff": zero_tail(encode_pillow(to_pillow(SCAN), "TIFF"), 0.9),
    "cmyk tiff": zero_tail(encode_pillow(to_pillow(SCAN).convert("CMYK"), "TIFF")),
    "rgba tiff": zero_tail(encode_tiff(RGBA, extrasamples=["unassalpha"])),
    "planar tiff": zero_tail(encode_tiff(RGBA[..., :3], planar=True), 0.2),
    "tiled tiff": zero_tail(encode_tiff(RGBA[..., :3], tile=(128, 128))),
    "deflate tiff": zero_tail(encode_tiff(RGBA[..., :3], compression="zlib")),
    "deep tiff": zero_tail(encode_tiff(to_depth(RGBA[..., :3], 16))),
}


@pytest.mark.parametrize("case", DAMAGED_FILES)
def test_damaged_files_are_refused_from_every_source(tmp_path, case):
    data = DAMAGED_FILES[case]
    for source in (write_file(tmp_path, data), data, Image.open(io.BytesIO(data))):
        with pytest.raises(InputError, match=r"damaged|incomplete|truncated"):
            read_image(source)


@pytest.mark.parametrize("format_name", ["BMP", "TIFF", "PNG", "WEBP"])
def test_black_margins_and_padding_after_the_file_are_not_a_zero_tail(format_name):
    letterboxed = cv2.copyMakeBorder(SCAN, 40, 41, 0, 0, cv2.BORDER_CONSTANT)
    black_edges = cv2.copyMakeBorder(SCAN, 6, 0, 0, 6, cv2.BORDER_CONSTANT)
    for image in (SCAN, letterboxed, black_edges, black_edges[::-1]):
        data = encode_pillow(to_pillow(image), format_name, lossless=True)
        assert np.array_equal(read_image(data + bytes(len(data))), image)


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("padding", [None, 0, 77])
def test_tiff_layouts_equal_the_original(bit_depth, planar, compression, padding):
    samples = BGR[..., ::-1] if bit_depth == 8 else to_depth(BGR[..., ::-1], bit_depth)
    options = {}
    if padding is not None:
        samples = add_channel(samples, padding)
        options["extrasamples"] = ["unspecified"]
        if planar and compression is None:  # Pillow cannot parse this header
            with pytest.raises(InputError, match="unsupported"):
                read_image(encode_tiff(samples, planar, **options), bit_depth)
            return
    assert np.array_equal(read_image(encode_tiff(samples, planar, compression=compression, **options), bit_depth), BGR)


@pytest.mark.parametrize("alpha", [0, 1, 128])
def test_an_image_that_is_transparent_throughout_is_refused(alpha):
    pixels = add_channel(BGR, alpha)
    for source in (pixels, encode_opencv(".png", pixels), encode_opencv(".png", to_depth(pixels, 16))):
        with pytest.raises(InputError, match="transparent throughout"):
            read_image(source)


def test_hot_pixels_neither_hide_a_wrong_depth_nor_refuse_the_right_one():
    pixels = to_depth(SCAN, 12)
    pixels[0, 0] = pixels[:, 5] = 65535  # a pixel and a detector column, both in the white margin
    assert np.array_equal(read_image(pixels, 12), SCAN)
    with pytest.raises(InputError, match="4095, would be nearly black at 16 bits"):
        read_image(pixels, 16)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_largest_rgba_png_decodes_in_bounded_memory(tmp_path):
    row = b"\0" + bytes([10, 20, 30, 255, 55, 55, 55, 51]) * 5000
    compressor = zlib.compressobj(1)
    payload = b"".join([*(compressor.compress(row) for _ in range(8000)), compressor.flush()])
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 10_000, 8000, 8, 6, 0, 0, 0), b"IDAT" + payload, b"IEND"]
    data = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    path = write_file(tmp_path, b"\x89PNG\r\n\x1a\n" + data)
    code = (
        "import sys; from crowd_yolo_mmdet.io.images import read_image\n"
        "assert read_image(sys.argv[1])[-1, -2:].tolist() == [[30, 20, 10], [215, 215, 215]]\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, path])) < 850_000  # kilobytes


def test_running_out_of_memory_fails_one_image(monkeypatch):
    def raise_memory_error(*args):
        raise MemoryError

    monkeypatch.setattr(Image.Image, "crop", raise_memory_error)
    with pytest.raises(InputError, match="not enough memory"):
        read_image(encode_opencv(".png", BGR))
