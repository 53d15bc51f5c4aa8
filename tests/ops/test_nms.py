from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import crowd_yolo_mmdet.ops.nms_kernel  # noqa: F401 (once it is loaded, small inputs use it too)
from crowd_yolo_mmdet.ops import nms, per_class_nms
from crowd_yolo_mmdet.ops.nms import _select_with_numpy, select_with_torchvision
from crowd_yolo_mmdet.ops.orientation import get_corner_extents
from crowd_yolo_mmdet.ops.suppression import NMSConfig, postprocess_detections

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def compute_exact_iou(a, b):
    a, b = ([Fraction(float(x)) for x in box] for box in (a, b))
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return intersection and intersection / (
        (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    )


def run_reference_nms(boxes, scores, max_boxes, score_thresh, iou_thresh):
    """(label, row) pairs."""
    detections = []
    for label, column in enumerate(scores.T):
        kept = []
        for row in sorted(np.flatnonzero(column >= score_thresh), key=lambda row: -column[row]):
            if len(kept) < max_boxes and all(compute_exact_iou(boxes[row], boxes[k]) <= iou_thresh for k in kept):
                kept.append(row)
        detections += [(label, row) for row in kept]
    return detections


@st.composite
def generate_scenes(draw):
    """On a coarse grid, so that ties, empty boxes and overlaps exactly at the threshold are common."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    count, classes = draw(st.integers(0, 40)), draw(st.integers(1, 4))
    dtype, unit = draw(
        st.sampled_from([(np.float16, 1024), (np.float32, 1), (np.float32, 2.0**100), (np.float64, 0.25)])
    )
    corner = random.integers(-4, 4, (count, 2))
    boxes = np.c_[corner, corner + random.integers(0, 5, (count, 2))] * float(unit)
    scores = random.choice([np.nan, -np.inf, -1, -0.0, 0, 0.3, 0.5, 0.75, 1, np.inf], (count, classes))
    options = (
        draw(st.integers(0, 12)),
        draw(st.sampled_from([-2, 0, 0.3, 0.5])),
        draw(st.sampled_from([0, 0.25, 0.5, 1])),
    )
    return boxes.astype(dtype), scores.astype(dtype), options


@settings(max_examples=300)
@given(generate_scenes())
def test_agrees_with_exact_arithmetic(scene):
    boxes, scores, options = scene
    labels, rows = np.array(run_reference_nms(boxes, scores, *options), int).reshape(-1, 2).T
    outputs = per_class_nms(boxes, scores, *options)
    for actual, expected in zip(outputs, (boxes[rows], scores[rows, labels], labels), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(_select_with_numpy(boxes, scores, *options), (labels, rows))


@pytest.mark.parametrize("device", DEVICES)
@given(generate_scenes())
def test_the_gpu_algorithm_and_tensors_agree_with_it_too(device, scene):
    boxes, scores, options = scene
    expected = run_reference_nms(boxes, scores, *options)
    tensors = torch.from_numpy(boxes).to(device), torch.from_numpy(scores).to(device)
    assert list(zip(*(x.tolist() for x in select_with_torchvision(*tensors, *options)), strict=True)) == expected
    kept, _, labels = per_class_nms(*tensors, *options)
    assert (kept.dtype, kept.device) == (tensors[0].dtype, tensors[0].device)
    assert labels.tolist() == [label for label, _ in expected]


@pytest.mark.parametrize("spread", [1, 1e-6], ids=["spread", "bunched with an outlier"])
def test_agrees_with_torchvision_at_full_size(spread):
    random = np.random.default_rng(0)
    corner = random.uniform(0, 400, (10647, 2))
    boxes, scores = np.c_[corner, corner + random.uniform(5, 150, (10647, 2))], 0.5 + spread * random.random((10647, 3))
    scores[0] = 100
    labels, rows = select_with_torchvision(torch.tensor(boxes), torch.tensor(scores), 2000, 0.5, 0.45)
    kept, _, kept_labels = per_class_nms(boxes[None], scores[None], 2000, 0.5, 0.45)
    np.testing.assert_array_equal(kept, boxes[rows])
    np.testing.assert_array_equal(kept_labels, labels)


@pytest.mark.parametrize(("iou_thresh", "kept"), [(0.45, [0, 1]), (0.4499, [0])])
def test_only_an_overlap_above_the_threshold_suppresses(iou_thresh, kept):
    boxes = np.float32([[0, 0, 100, 10], [0, 0, 45, 10]])
    assert nms(boxes, np.float32([0.2, 0.1]), iou_thresh=iou_thresh).tolist() == kept


def test_bfloat16_and_gradients():
    boxes = torch.tensor([[0, 0, 8, 8], [0, 0, 8, 7], [9, 9, 12, 12]], dtype=torch.bfloat16, requires_grad=True)
    kept, scores, _ = per_class_nms(boxes, torch.tensor([[0.9], [0.8], [0.7]], dtype=torch.bfloat16), score_thresh=0.7)
    assert torch.equal(scores, torch.tensor([0.9, 0.7], dtype=torch.bfloat16))
    kept.sum().backward()
    assert boxes.grad.tolist() == [[1] * 4, [0] * 4, [1] * 4]


@pytest.mark.parametrize("shapes", [((2, 5, 4), (2, 5, 3)), ((5, 4), (6, 3)), ((5, 5), (5, 3)), ((5, 4), (5,))])
def test_wrong_shapes_are_named(shapes):
    with pytest.raises(ValueError, match="expected one image's"):
        per_class_nms(*map(np.zeros, shapes))


@pytest.mark.parametrize(("stacked", "scores"), [(1, [0.9, 0.8]), (0.5, [0.9, 0.4]), (0, [0.9])])
def test_a_stacked_box_is_restored_in_proportion(stacked, scores):
    boxes = np.float32([[0, 0, 100, 10], [0, 0, 60, 10], [0, 0, 95, 10]])  # IoU 0.6, and a plain duplicate
    detections = postprocess_detections(
        NMSConfig(stacked_iou=0.75), boxes, np.float32([[0.9], [0.8], [0.85]]), np.full(3, stacked, "f4")
    )
    np.testing.assert_allclose(detections[1], scores)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_the_diagonal_pass_keeps_crossed_objects_and_drops_duplicates(convert):
    rising = np.float32([[0, 10], [10, 0], [100, 90], [90, 100]])
    outlines = np.stack([rising, rising + 2, (100, 0) + rising * (-1, 1)]).astype(np.float32)
    boxes = np.c_[outlines.min(1), outlines.max(1)]
    dense = boxes, np.float32([[0.9], [0.85], [0.8]]), np.zeros(3, "f4"), get_corner_extents(boxes, outlines)
    config = NMSConfig(diagonal_iou=0.3, diagonal_score_factor=0.5)
    _, scores, _, oriented_boxes = postprocess_detections(config, *map(convert, dense))
    np.testing.assert_allclose(scores, [0.9, 0.4])
    np.testing.assert_allclose(oriented_boxes[:, 4], [45, -45], atol=1e-3)
    assert len(postprocess_detections(config, *map(convert, dense[:3]))[1]) == 1
