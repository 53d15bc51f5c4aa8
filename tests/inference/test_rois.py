import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.inference.preprocessing import Window
from crowd_yolo_mmdet.inference.rois import assign_rois_to_windows, match_rois_to_predictions
from crowd_yolo_mmdet.ops import iou


@pytest.mark.parametrize("margin", [0, 1500])
def test_jittered_rois_are_classified_and_refined(trained, detector, margin):
    scans = load_split(trained.data, "val").scans
    padding = [(margin, 0), (margin, margin), (0, 0)]
    images = [np.pad(cv2.imread(str(scan.path)), padding, constant_values=255) for scan in scans]
    gt_boxes = np.concatenate([scan.boxes for scan in scans]) + margin
    gt_labels = np.concatenate([scan.labels for scan in scans])
    image_indices = np.repeat(range(len(scans)), [len(scan.boxes) for scan in scans])
    sizes = np.tile(gt_boxes[:, 2:] - gt_boxes[:, :2], 2)
    jittered = gt_boxes + sizes * np.random.default_rng(0).uniform(-0.25, 0.25, gt_boxes.shape)
    regions = detector(images, rois=np.c_[image_indices, jittered])
    assert regions.scores.shape == (len(gt_boxes), 5)
    assert iou(regions.boxes, gt_boxes).mean() > iou(jittered, gt_boxes).mean() + 0.04
    assert np.mean(regions.scores.argmax(1) == gt_labels) > 0.7


def test_a_roi_on_empty_background_keeps_its_box(trained, detector):
    image = np.pad(cv2.imread(str(trained.images[0])), [(0, 0), (3000, 0), (0, 0)], constant_values=255)
    regions = detector(image, rois=[[0, 10, 10, 60, 60]])
    assert regions.names == [None] and regions.boxes.tolist() == [[10, 10, 60, 60]]


def test_rois_may_be_empty_but_not_invalid(trained, detector):
    assert detector(trained.images[0], rois=[]).boxes.shape == (0, 4)
    with pytest.raises(InputError, match="roi 1"):
        detector(trained.images[0], rois=[[0, 1, 1, 9, 9], [1, 1, 1, 9, 9]])


def test_a_roi_takes_the_window_that_covers_it_at_the_best_scale():
    scales = [Window((0, 0, 500, 500), factor) for factor in (0.5, 1, 2)]
    assert assign_rois_to_windows(np.array([[0, 0, 448, 448], [0, 0, 100, 120]]), scales).tolist() == [0, 2]
    tiles = [Window((0, 0, 600, 99), 1, (0, 0, 500, 99)), Window((400, 0, 900, 99), 1, (500, 0, 900, 99))]
    rois = np.array([[410, 0, 450, 50], [550, 0, 590, 50], [0, 200, 50, 250]])
    assert assign_rois_to_windows(rois, tiles).tolist() == [0, 1, -1]


def test_rois_share_a_result_only_within_the_finest_cells():
    boxes, scores = np.array([[0.0, 0, 16, 16], [6, 6, 22, 22]]), np.array([[0.5], [0.5]])
    rois = np.array([[1.0, 1, 17, 17], [6, 6, 22, 22], [3.9, 3.9, 19.9, 19.9], [90, 90, 99, 99]])
    refined, roi_scores = match_rois_to_predictions(rois, 1, boxes, scores)
    halfway = [0.5, 0.5, 16.5, 16.5]
    assert refined.tolist() == [halfway, [6, 6, 22, 22], halfway, [90, 90, 99, 99]]
    assert roi_scores[:, 0].tolist() == [0.5, 0.5, 0.5, 0]
