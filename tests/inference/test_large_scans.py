from pathlib import Path

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.checkpoint.metadata import ModelCard
from crowd_yolo_mmdet.inference.preprocessing import TILE_SIZE, Window, WindowPlanner
from crowd_yolo_mmdet.ops import iou
from crowd_yolo_mmdet.ops.im_info import compute_im_scale

FIXED = {"scale": 1152, "max_size": 1152, "min_factor": 1.0, "max_factor": 1.0}
RANGE = {"scale": 512, "max_size": 512, "min_factor": 0.8, "max_factor": 2.0}
FORMAT_2_CAPPED = {"scale": 512, "max_size": 512, "max_factor": 0.5}
FORMAT_1 = {"scale": 512, "max_size": 512}


def plan_windows(card_fields, image, **options):
    return WindowPlanner(ModelCard(("knife",), (1,), **card_fields), **options).plan(image).windows


def make_frame(height, width, *rectangles, background=255):
    image = np.full((height, width, 3), background, np.uint8)
    for x1, y1, x2, y2 in rectangles:
        image[y1:y2, x1:x2] = 40
    return image


def paste_scans(scans, origins, height, width):
    frame = make_frame(height, width)
    for scan, (x, y) in zip(scans, origins, strict=True):
        frame[y : y + scan.shape[0], x : x + scan.shape[1]] = scan
    return frame


@pytest.mark.parametrize(
    ("card_fields", "factor"), [(FIXED, 1), (RANGE, 512 / 440), (FORMAT_2_CAPPED, 0.5), (FORMAT_1, 512 / 432)]
)
@pytest.mark.parametrize("shape", [(3000, 4000), (400, 6000), (6000, 600)])
@pytest.mark.parametrize("background", [255, 235])
def test_a_parcel_in_a_large_frame_gets_the_factor_that_it_gets_alone(card_fields, factor, shape, background):
    (window,) = plan_windows(card_fields, make_frame(*shape, (80, 40, 480, 320), background=background))
    assert window.factor == pytest.approx(factor)
    margins = np.subtract(window.bounds, (80, 40, 480, 320)) * [-1, -1, 1, 1]
    assert ((margins >= 16) & (margins <= 32)).all()


@pytest.mark.parametrize("card_fields", [FORMAT_1, FORMAT_2_CAPPED])
@pytest.mark.parametrize("shape", [(133, 112), (817, 1151), (954, 1225), (300, 1100)])
def test_earlier_formats_run_ordinary_scans_whole(card_fields, shape):
    factor = compute_im_scale(*shape, 512, 512, card_fields.get("max_factor"))
    assert plan_windows(card_fields, make_frame(*shape, (40, 40, 90, 90))) == [Window((0, 0, *shape[::-1]), factor)]


def test_a_large_scan_of_unknown_scale_is_run_at_two():
    factors = {window.factor for window in plan_windows(FORMAT_1, make_frame(3000, 4000, background=100))}
    assert factors == {512 / 4000, 0.7}


def test_explicit_sizes_keep_caffes_rule():
    image = make_frame(3000, 4000, (80, 40, 480, 320))
    assert plan_windows(RANGE, image, scales=[600], max_size=1000) == [Window((0, 0, 4000, 3000), 0.2)]
    assert plan_windows(RANGE, image, max_size=400) == [Window((0, 0, 4000, 3000), 0.1)]


def test_margins_are_cropped_but_thin_and_faint_objects_are_kept():
    image = make_frame(1000, 900, (210, 700, 600, 900))
    image[20:300, 500] = 215  # a streak from the detector array
    assert plan_windows(FIXED, image, skip_empty=True) == [Window((196, 688, 612, 912), 1)]
    assert plan_windows(FIXED, image) == [Window((0, 0, 900, 1000), 1)]
    image[100:140, 101] = 80  # a needle
    image[400:440, 800:840, 0] = 200
    bounds = {window.bounds for window in plan_windows(FIXED, image, skip_empty=True)}
    assert bounds == {(196, 688, 612, 912), (84, 88, 116, 152), (788, 388, 852, 452)}


def test_a_faint_scan_has_a_lower_contrast_threshold():
    image = make_frame(1000, 900)
    image[700:900, 210:600] = 235
    assert plan_windows(FIXED, image, skip_empty=True) == [Window((196, 688, 612, 912), 1)]


def test_cropping_keeps_the_detections(trained, copy_export):
    model = copy_export(min_factor=0.58, max_factor=0.58, scale=600, max_size=600)
    images = [np.pad(cv2.imread(str(path)), [(333, 0), (0, 0), (0, 0)], constant_values=255) for path in trained.images]
    whole, cropped = Detector(model)(images, score_thr=0.4), Detector(model, skip_empty=True)(images, score_thr=0.05)
    best_ious = np.concatenate([iou(a.boxes[:, None], b.boxes).max(1) for a, b in zip(whole, cropped, strict=True)])
    assert len(best_ious) >= 10 and np.mean(best_ious > 0.5) > 0.9 and best_ious.min() < 0.99


def test_a_strip_is_cut_between_parcels_but_not_inside_one():
    parcels = [(x, 8, x + 496, 400) for x in range(8, 4000, 512)]
    image = make_frame(420, 4200, *parcels)
    image[:, 48:64] = 255  # detaches a flap of the first parcel
    windows = sorted(plan_windows(FIXED, image), key=lambda window: window.bounds)
    assert len(windows) == 8
    assert (iou(np.array([window.bounds for window in windows]), np.array(parcels)) > 0.88).all()


def test_parcels_that_touch_are_not_shrunk_as_one():
    parcels = [(x, 8, x + 400, 300) for x in (0, 400, 900, 1400, 1900)]
    factors = [window.factor for window in plan_windows(FORMAT_1, make_frame(320, 2400, *parcels))]
    assert len(factors) == 4 and min(factors) > 0.8 * max(factors)


def find_rectangles(images, im_info, min_score, single_core):
    """A perfect network for dark rectangles in any one channel. It sees only the part that is inside its window."""
    (image,), ((_, _, factor),) = images, im_info
    assert image.shape[0] * image.shape[1] <= (TILE_SIZE + 1) ** 2
    components = [cv2.connectedComponentsWithStats(np.uint8(image[..., channel] < 105))[2][1:] for channel in (0, 2)]
    x, y, width, height, _ = np.concatenate(components).T
    boxes = (np.c_[x, y, x + width, y + height] / factor).astype(np.float32)
    return [[boxes, np.float32([[0.9, 0, 0, 0, 0]]).repeat(len(boxes), 0), np.zeros(len(boxes), np.float32)]]


@pytest.mark.parametrize(("factor", "shape"), [(1, (3000, 4000)), (0.7, (2500, 5000)), (1.6, (500, 8000))])
def test_seams_neither_lose_nor_duplicate_objects_nor_merge_piles(copy_export, monkeypatch, factor, shape):
    detector = Detector(copy_export(min_factor=factor, max_factor=factor, appearance=None), score_thr=0.5)
    monkeypatch.setattr(detector._backend, "predict", find_rectangles)
    rng, pitch = np.random.default_rng(0), round(280 / factor)
    image, gt_boxes = make_frame(*shape, background=190), []  # no empty gap to cut at
    for y in range(0, shape[0] - pitch, pitch):
        for x in range(rng.integers(pitch), shape[1] - pitch, pitch):
            width, height = rng.integers(pitch // 6, pitch * 2 // 3, 2)
            for channel, offset in [(0, 0), (2, width * 0.42)]:  # a pile of two, at an IoU of 0.41
                x1 = x + int(offset) + 1
                image[y + 4 : y + 4 + height, x1 : x1 + width, channel] = 20
                gt_boxes.append([x1, y + 4, x1 + width, y + 4 + height])
    detections = detector(image)
    assert len(detections) == len(gt_boxes) > detector.suppression.max_per_class
    assert iou(np.array(gt_boxes)[:, None], detections.boxes).max(1).min() > 0.9


def test_empty_tiles_are_skipped():
    image = make_frame(5000, 5000)
    cv2.line(image, (0, 0), (5000, 5000), (0, 0, 0), 9)
    windows = plan_windows(FIXED, image)
    assert sum(window.resized_area for window in windows) < 0.4 * 5000**2
    centers = np.arange(5000.0)[:, None].repeat(4, 1)
    assert np.any([window.owns(centers) for window in windows], 0).all()


@pytest.mark.parametrize("layout", ["strip", "frame"])
def test_scans_in_a_strip_or_a_frame_give_their_own_detections(trained, detector, layout):
    scans = [cv2.imread(str(path)) for path in trained.images]
    if layout == "strip":
        offsets = np.cumsum([0, *(scan.shape[1] for scan in scans)])
        origins, shape = [(x, 0) for x in offsets[:-1]], (max(scan.shape[0] for scan in scans), offsets[-1])
    else:
        origins, shape = [(37 + index % 4 * 990, 411 + index // 4 * 1300) for index in range(len(scans))], (3000, 4000)
    actual = detector(paste_scans(scans, origins, *shape), score_thr=0.1)
    best_ious = []
    for expected, origin in zip(detector(scans, score_thr=0.5), origins, strict=True):
        overlaps = iou(expected.boxes[:, None] + np.tile(origin, 2), actual.boxes)
        best_ious += (overlaps * (expected.labels[:, None] == actual.labels)).max(1).tolist()
    assert len(best_ious) >= 15 and np.mean(np.greater(best_ious, 0.5)) > 0.8


@pytest.mark.parametrize("version", ["version1", "version2"])
@pytest.mark.parametrize("shape", [(3000, 4000), (131, 6000)])
def test_earlier_formats_find_a_scan_in_a_large_frame(version, shape):
    directory = Path(__file__).parents[1] / "stored" / version
    detector, scan = Detector(directory / "model.onnx"), cv2.imread(str(directory / "scan.png"))
    expected, actual = detector(scan), detector(paste_scans([scan], [(2000, 0)], *shape))
    assert iou(expected.boxes[0] + [2000, 0, 2000, 0], actual.boxes).max() > 0.5
