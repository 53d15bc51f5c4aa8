import json

import numpy as np
import pytest

from crowd_yolo_mmdet.annotations import load_and_verify_splits, load_clean_images, verify_images
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.images import read_scan
from tests.io.image_samples import add_channel, draw_scan, encode_opencv, to_depth, to_gray, write_file, zero_tail

SCAN = draw_scan()
PNG = encode_opencv(".png", SCAN)


def write_coco(directory, files):
    """One box in each of `files`, which maps names to their bytes, or to None for a missing one."""
    content = {
        "images": [{"id": index, "file_name": name, "width": 320, "height": 240} for index, name in enumerate(files)],
        "annotations": [{"id": i, "image_id": i, "category_id": 1, "bbox": [9, 9, 50, 50]} for i in range(len(files))],
        "categories": [{"id": 1, "name": "knife"}],
    }
    for name, data in (files | {"labels.json": json.dumps(content).encode()}).items():
        if data is not None:
            write_file(directory, data, name)
    return directory


def test_labels_check_names_every_scan_that_detection_would_leave_unread(tmp_path, capsys):
    jpeg = encode_opencv(".jpg", SCAN)
    errors = {
        "cut.jpg": (jpeg[:2000] + jpeg[5000:], "damaged"),
        "tail.bmp": (zero_tail(encode_opencv(".bmp", SCAN)), "incomplete"),
        "white.png": (encode_opencv(".png", np.full_like(SCAN, 255)), "blank"),
        "tinted.png": (encode_opencv(".png", np.full_like(SCAN, (200, 250, 255))), "blank"),
        "alpha.png": (encode_opencv(".png", add_channel(SCAN, 0)), "transparent"),
        "13 bits.png": (encode_opencv(".png", to_depth(SCAN, 13)), "too dark"),
        "transposed.png": (encode_opencv(".png", SCAN.swapaxes(0, 1)), "EXIF rotation"),
        "absent.png": (None, "missing"),
    }
    notices = {
        "gray.png": (encode_opencv(".png", to_gray(SCAN)), "grayscale"),
        "inverted.png": (encode_opencv(".png", ~SCAN), "inverted"),
    }
    intact = {f"{index}.png": PNG for index in range(40)} | {"IM0001": jpeg}
    write_coco(tmp_path, intact | {name: data for name, (data, _) in (errors | notices).items()})
    assert main(["labels", "check", str(tmp_path), "--json"]) == 1
    reported = {each["file"]: each for each in json.loads(capsys.readouterr().out)["problems"]}
    for name, (_, cause) in (errors | notices).items():
        diagnostic = reported.pop(str(tmp_path / name))
        assert cause in diagnostic["message"] and diagnostic["is_error"] == (name in errors)
    assert not reported


@pytest.mark.parametrize(
    ("depths", "given", "expected", "refused"),
    [
        ([], None, 16, []),
        ([10], None, 10, []),
        ([12, 12], None, 12, []),
        ([14], None, 14, []),
        ([12, 16], None, 16, ["0.png"]),
        ([12, 16], 12, 12, ["1.png"]),
    ],
)
def test_the_bit_depth_holds_every_image_apart_from_hot_pixels(tmp_path, depths, given, expected, refused):
    write_file(tmp_path, PNG, "plain.png")
    for index, depth in enumerate(depths):
        pixels = to_depth(SCAN, depth)
        pixels[0, 0] = 65535
        write_file(tmp_path, encode_opencv(".png", pixels), f"{index}.png")
    check = verify_images(load_clean_images(tmp_path), given)
    assert (check.bit_depth, [each.file.name for each in check.diagnostics]) == (expected, refused)


def test_splits_come_with_the_depth_and_appearance_of_their_scans(tmp_path):
    data = write_coco(tmp_path / "data", {f"{index}.png": PNG for index in range(10)})
    write_file(tmp_path, encode_opencv(".png", to_depth(SCAN, 12)), "clean/a.png")
    verified = load_and_verify_splits(data, ["train", "val"], clean=tmp_path / "clean")
    assert ([len(split.scans) for split in verified.splits.values()], verified.bit_depth) == ([9, 1], 12)
    appearance = json.loads(json.dumps(verified.appearance))
    read_scan(draw_scan(1), 16, appearance)
    other = write_coco(tmp_path / "other", {"a.png": encode_opencv(".png", to_gray(SCAN))})
    with pytest.raises(InputError, match=r"a\.png: the image is grayscale"):
        load_and_verify_splits(other, ["all"], appearance=appearance)


def test_errors_in_labels_images_and_clean_scans_are_raised_together(tmp_path):
    data = write_coco(tmp_path / "data", {"a.png": PNG, "b.png": PNG[:100]})
    write_file(tmp_path, b"", "clean/empty.png")
    (tmp_path / "clean/link.png").symlink_to(data / "a.png")
    with pytest.raises(InputError) as raised:
        load_and_verify_splits(data, ["all"], ["scissors"], tmp_path / "clean")
    for expected in (
        "'knife'",
        "b.png: the image is truncated",
        "empty.png: the file is empty",
        "link.png: it is given",
    ):
        assert expected in str(raised.value)


def test_clean_scans(tmp_path):
    with pytest.raises(InputError, match="needs a directory"):
        load_clean_images(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no images"):
        load_clean_images(tmp_path)
    write_file(tmp_path, PNG, "day 1/IM0001")
    (scan,) = load_clean_images(tmp_path)
    assert (scan.width, scan.height, scan.boxes.shape) == (320, 240, (0, 4))
