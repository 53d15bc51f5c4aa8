import os
from collections import Counter

import numpy as np
import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.discovery import find_images, get_image_suffix
from crowd_yolo_mmdet.io.images import read_image
from crowd_yolo_mmdet.visualization.writer import PictureWriter
from tests.io.image_samples import draw_scan, encode_opencv, write_file

SCAN = draw_scan()
JPEG = encode_opencv(".jpg", SCAN)


def test_every_possible_scan_is_found_and_the_rest_are_counted(tmp_path):
    expected = {
        ".hidden": JPEG,
        "1.2.840.113": bytes(128) + b"DICM",
        "IM0001": JPEG,
        "IM0002": b"",
        "a/b/2.Tiff": b"",
        "a/z.dicos": b"text",
        "b.JPG": b"<html>Not found</html>",
        "misnamed.txt": JPEG,
        "sensor.raw": np.arange(600, dtype=np.uint16).tobytes(),
    }
    other_files = {
        "._b.JPG": b"\0\5",
        "Thumbs.db": b"\0",
        "README": "BM 包裹\n".encode(),
        "b.txt": b"",
        ".DS_Store": b"\0",
    }
    for name, data in (expected | other_files | {"__MACOSX/x.jpg": JPEG, ".cache/y.jpg": JPEG}).items():
        write_file(tmp_path, data, name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    links = ["x_dangling", "x_dangling.png", "x_self"]
    for name, target in zip(links, ["absent", "absent", "x_self"], strict=True):
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "y_pipe")
    picture = PictureWriter(tmp_path).save("b.png", SCAN)

    skipped = Counter()
    paths = find_images([tmp_path / "missing.txt", picture, str(tmp_path)], skipped)
    assert paths == [tmp_path / name for name in ["missing.txt", *expected, *links, "y_pipe"]]
    assert skipped == {
        "files that are not images": 5,
        "hidden or system directories": 2,
        "pictures that crowd-yolo drew": 2,
    }
    causes = {picture.name: "crowd-yolo drew", "x_dangling": "link to absent", "x_self": "link", "y_pipe": "not a file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / name)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif", ".webp", ".ppm"])
def test_the_suffix_follows_from_the_content(suffix):
    assert get_image_suffix(encode_opencv(suffix, SCAN)) == suffix
