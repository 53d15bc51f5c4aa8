import io

import cv2
import numpy as np
import pytest
from PIL import Image

from crowd_yolo_mmdet.annotations import load_clean_images, read_labels
from crowd_yolo_mmdet.annotations.duplicates import find_cross_split_duplicates

from .samples import write_files


def draw_scan(seed):
    random = np.random.default_rng(seed)
    pixels = np.full((301, 403, 3), 250, np.uint8)
    for _ in range(25):
        start, end = random.integers(40, 280, (2, 2)).tolist()
        cv2.line(pixels, start, end, random.integers(0, 230, 3).tolist(), int(random.integers(2, 20)))
    return pixels


def encode(pixels, image_format="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format, **options)
    return stream.getvalue()


def encode_with_orientation(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(np.rot90(pixels), "JPEG", exif=exif)


VARIANTS = {
    "identical": (encode, True),
    "bmp": (lambda pixels: encode(pixels, "BMP"), True),
    "low-quality jpeg": (lambda pixels: encode(pixels, "JPEG", quality=30), True),
    "half size": (lambda pixels: encode(cv2.resize(pixels, (201, 150), interpolation=cv2.INTER_AREA), "JPEG"), True),
    "stretched": (lambda pixels: encode(cv2.resize(pixels, (416, 416)), "JPEG"), True),
    "exif orientation": (encode_with_orientation, True),
    "one more object": (lambda pixels: encode(cv2.line(pixels, (330, 50), (342, 56), (150, 150, 150), 3)), False),
    "another scan": (lambda _: encode(draw_scan(9)), False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_copies_across_splits(tmp_path, variant):
    transform, is_copy = VARIANTS[variant]
    write_files(tmp_path / "train", {f"{seed}.png": encode(draw_scan(seed)) for seed in range(3)})
    write_files(tmp_path / "val", {"x.png": transform(draw_scan(1)), "y.png": encode(draw_scan(5))})
    splits = {split: load_clean_images(tmp_path / split) for split in ("train", "val")}
    expected = [{"train": str(tmp_path / "train/1.png"), "val": str(tmp_path / "val/x.png")}]
    assert find_cross_split_duplicates(splits, (), 16) == expected * is_copy


def test_staged_parcels_with_reused_objects_are_not_copies(shared):
    splits = read_labels(shared / "data/parcels/scans").splits
    assert find_cross_split_duplicates(splits, (), 16) == []
