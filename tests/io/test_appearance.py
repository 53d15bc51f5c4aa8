import json
import pickle

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.appearance import measure_statistics, summarize_appearance
from crowd_yolo_mmdet.io.images import read_image, read_scan
from tests.io.image_samples import draw_scan, encode_opencv, to_depth, to_gray

SCAN = draw_scan(99)
TRAINING_SCANS = [draw_scan(seed) for seed in range(10)]


def measure_appearance(images):
    return json.loads(json.dumps(summarize_appearance([measure_statistics(read_image(each)) for each in images])))


COLOR = measure_appearance(TRAINING_SCANS)


def paste_on_frame(image, height=3000, width=4000, top=0, left=900):
    frame = np.full((height, width, 3), 255, np.uint8)
    frame[top : top + image.shape[0], left : left + image.shape[1]] = np.atleast_3d(image)
    return frame


def fill_rows(rows, value):
    image = SCAN.copy()
    image[rows] = value
    return image


def create_faulty_frame(level):
    """Sensor noise, hot and dead pixels, and a dead detector row, but no object."""
    frame = np.random.default_rng(0).normal(level, 3, (400, 500, 1)).clip(0, 255).astype(np.uint8)
    frame[::37, ::41] = frame[203] = 255 - level
    return frame


NOT_SCANS = {
    "white": (np.full_like(SCAN, 255), "blank"),
    "black": (np.zeros_like(SCAN), "blank"),
    "gray": (np.full_like(SCAN, 128), "blank"),
    "blue": (np.full_like(SCAN, (255, 0, 0)), "blank"),
    "noisy white": (create_faulty_frame(250), "blank"),
    "noisy black": (create_faulty_frame(4), "blank"),
    "washed out": (255 - (255 - SCAN) // 16, "blank"),
    "one row": (SCAN[120:121], "at least 32 pixels"),
    "few columns": (SCAN[:, 100:131], "at least 32 pixels"),
    "one row repeated": (SCAN[120:121].repeat(240, 0), "every row"),
    "black tail": (fill_rows(np.s_[150:], 0), "incomplete"),
    "black head": (fill_rows(np.s_[:30], 0), "incomplete"),
    "black band": (fill_rows(np.s_[80:140], 0), "incomplete"),
    "gray tail": (fill_rows(np.s_[150:], 128), "incomplete"),
    "13 bits": (to_depth(SCAN, 13), "nearly black.*`bit_depth`"),
    "14 bits": (to_depth(SCAN, 14), "too dark.*`bit_depth`"),
    "8 bits in 16": (SCAN.astype(np.uint16), "nearly black"),
    "high bytes of 12 bits": (SCAN >> 4, "blank"),
    "inverted": (~SCAN, "inverted"),
}


@pytest.mark.parametrize("appearance", [None, COLOR], ids=["no statistics", "color"])
@pytest.mark.parametrize("case", NOT_SCANS)
def test_every_model_refuses(case, appearance):
    pixels, cause = NOT_SCANS[case]
    for source in (pixels, encode_opencv(".png", pixels)):
        with pytest.raises(InputError, match=cause):
            read_scan(source, 16, appearance)


UNLIKE_COLOR_SCANS = {
    "grayscale": (lambda: to_gray(SCAN), "grayscale"),
    "grayscale in an RGB JPEG": (lambda: encode_opencv(".jpg", np.dstack([to_gray(SCAN)] * 3)), "grayscale"),
    "grayscale on a frame": (lambda: paste_on_frame(to_gray(SCAN)), "grayscale"),
    "inverted grayscale": (lambda: ~to_gray(SCAN), "inverted"),
    "inverted on a frame": (lambda: paste_on_frame(~SCAN), "inverted"),
    "shifted colors": (lambda: np.vstack([SCAN[:100], cv2.subtract(SCAN[100:], (70, 40, 0, 0))]), "damaged"),
    "RGB order": (lambda: SCAN[..., ::-1], "swapped"),
    "RGB order on a frame": (lambda: paste_on_frame(SCAN[..., ::-1]), "swapped"),
    "15 bits": (lambda: to_depth(SCAN, 15), "too dark"),
}


@pytest.mark.parametrize("case", UNLIKE_COLOR_SCANS)
def test_stored_statistics_refuse_more(case):
    create_source, cause = UNLIKE_COLOR_SCANS[case]
    read_scan(create_source())
    with pytest.raises(InputError, match=cause):
        read_scan(create_source(), 16, COLOR)


@pytest.mark.parametrize(
    "convert",
    [to_gray, np.invert, lambda image: ~to_gray(image), lambda image: image // 5, lambda image: image[..., ::-1]],
    ids=["grayscale", "inverted", "inverted grayscale", "dark", "another palette"],
)
def test_a_model_reads_what_it_was_trained_on(convert):
    read_scan(convert(SCAN), 16, measure_appearance(map(convert, TRAINING_SCANS)))
    mixed = measure_appearance([*TRAINING_SCANS, *map(convert, TRAINING_SCANS)])
    read_scan(convert(SCAN), 16, mixed)
    read_scan(SCAN, 16, mixed)


@pytest.mark.parametrize(("convert", "cause"), [(to_gray, "is in color"), (np.invert, "background is white")])
def test_a_color_scan_on_white_is_refused_by_other_models(convert, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(SCAN, 16, measure_appearance(map(convert, TRAINING_SCANS)))


def test_one_odd_training_scan_does_not_disable_a_check():
    appearance = measure_appearance([*TRAINING_SCANS, to_gray(SCAN), np.zeros_like(SCAN)])
    with pytest.raises(InputError, match="grayscale"):
        read_scan(to_gray(SCAN), 16, appearance)


def test_margins_frames_and_crops_are_accepted():
    for image in (
        paste_on_frame(SCAN),
        paste_on_frame(SCAN[100:112, 100:112], top=1),  # between the sampled pixels
        paste_on_frame(SCAN, 240, 8000),
        SCAN[60:180, 60:240],
        fill_rows(np.s_[-6:], 0),
    ):
        assert np.array_equal(read_scan(image, 16, COLOR), image)
    read_scan(cv2.copyMakeBorder(SCAN, 40, 41, 0, 0, cv2.BORDER_CONSTANT))


def test_the_error_gives_the_cause_apart_and_can_be_pickled():
    with pytest.raises(InputError) as raised:
        read_scan(b"")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (str(error), error.cause) == ("the image given: the file is empty", "the file is empty")


@pytest.mark.parametrize("pattern", ["parcels/*/*/*.jpg", "baggage/*/images/*", "bccd/JPEGImages/*"])
def test_real_scans_are_accepted_alone_and_on_a_strip(shared, pattern):
    paths = sorted((shared / "data").glob(pattern))[::8]
    appearance = measure_appearance(paths[::4])
    for path in paths:
        read_scan(paste_on_frame(read_scan(path, 16, appearance), 1000, 2400), 16, appearance)
