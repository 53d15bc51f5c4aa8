"""The operators, called through `mmcv.ops`, against loops written from their definitions."""

import itertools
import math

import pytest
import torch

from crowd_yolo_mmdet.compat import mmcv_ops
from crowd_yolo_mmdet.errors import InputError

# isort: split
from mmcv import _ext, ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

pytestmark = pytest.mark.skipif(hasattr(_ext, "__file__"), reason="compiled mmcv is installed")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_input(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def iterate(*sizes):
    return itertools.product(*map(range, sizes))


def interpolate(features, y, x):
    """Return the bilinear sample of (C, H, W) `features` at one point, with zeros outside."""
    rows, columns = (
        (1 - (torch.arange(n) - at).abs()).clamp(min=0) for n, at in zip(features.shape[1:], (y, x), strict=True)
    )
    return features @ columns @ rows


def assert_same_values_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (actual, expected)))


def compute_iou(a, b, offset=0):
    width, height = (max(0, min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + offset) for k in (0, 1))
    areas = sum((box[2] - box[0] + offset) * (box[3] - box[1] + offset) for box in (a, b))
    return width * height / (areas - width * height)


def make_boxes(count):
    corners = torch.randint(0, 6, (count, 2)) * 2.0  # on a grid, so that some IoUs equal the threshold
    return torch.cat([corners, corners + torch.randint(2, 5, (count, 2)) * 2], 1), torch.rand(count)


@pytest.mark.parametrize(("offset", "kept"), [(0, [0, 1]), (1, [0])])
def test_nms_applies_the_offset(offset, kept):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2]])  # IoU 1/2, or 3/5 with an offset of 1
    assert ops.nms(boxes, torch.tensor([0.9, 0.8]), 0.55, offset)[1].tolist() == kept


def test_roi_align_averages_and_passes_gradcheck():
    ramp = torch.arange(8.0, dtype=torch.float64).expand(1, 1, 8, 8).clone().requires_grad_()
    rois = torch.tensor([[0, 2, 2, 10, 10]], dtype=torch.float64)
    assert ops.roi_align(ramp, rois, 2, 0.5, 2, "avg", True).flatten().tolist() == [1.5, 3.5, 1.5, 3.5]
    assert torch.autograd.gradcheck(lambda x: ops.roi_align(x, rois, 2, 0.5, 2, "avg", True), ramp)


def test_focal_loss_matches_mmdets_python_implementation():
    logits, labels = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 2, 3, 3, 1])
    expected = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], reduction="none")
    loss, gradient = torch.zeros(6, 3), torch.zeros(6, 3)
    mmcv_ops.sigmoid_focal_loss_forward(logits, labels, torch.zeros(0), loss, gamma=2.0, alpha=0.25)
    mmcv_ops.sigmoid_focal_loss_backward(logits, labels, torch.zeros(0), gradient, gamma=2.0, alpha=0.25)
    torch.testing.assert_close((loss, gradient), (expected, torch.autograd.grad(expected.sum(), logits)[0]))


@pytest.mark.parametrize("modulated", [False, True])
def test_deformable_convolution(modulated):
    options = {"stride": 2, "padding": 2, "dilation": 2, "groups": 2, "deform_groups": 2}
    layer = (ops.ModulatedDeformConv2d if modulated else ops.DeformConv2d)(4, 6, 3, **options).double()
    features, offset, mask = make_input(1, 4, 3, 5), make_input(1, 36, 2, 3), make_input(1, 18, 2, 3)
    expected = torch.zeros(1, 6, 2, 3, dtype=torch.float64)
    for group, row, column, tap in iterate(2, 2, 3, 9):
        dy, dx = offset[0, group * 18 + tap * 2 :, row, column][:2]
        y, x = 2 * row - 2 + 2 * (tap // 3) + dy, 2 * column - 2 + 2 * (tap % 3) + dx
        sample = interpolate(features[0, group * 2 : group * 2 + 2], y, x)
        sample = sample * mask[0, group * 9 + tap, row, column] if modulated else sample
        outputs = slice(group * 3, group * 3 + 3)
        expected[0, outputs, row, column] += layer.weight[outputs, :, tap // 3, tap % 3] @ sample
    inputs = (features, offset, mask) if modulated else (features, offset)
    if modulated:
        expected = expected + torch.nn.init.normal_(layer.bias)[:, None, None]
    assert_same_values_and_gradients(layer(*inputs), expected, (*inputs, *layer.parameters()))


def test_oversized_offsets_are_read_in_memory_order():
    layer = ops.ModulatedDeformConv2d(2, 2, 3, padding=1)
    features, offset, mask = torch.randn(2, 2, 2, 3), torch.randn(2, 18, 4, 6), torch.rand(2, 9, 4, 6)
    views = [maps.as_strided((*maps.shape[:2], 2, 3), (maps.stride(0), 6, 3, 1)) for maps in (offset, mask)]
    torch.testing.assert_close(layer(features, offset, mask), layer(features, *views))


def test_offsets_that_are_not_finite_sample_nothing():
    features = torch.randn(3, 2, 4, 4, requires_grad=True)
    offset = torch.tensor([math.nan, math.inf, -math.inf]).view(3, 1, 1, 1).repeat(1, 18, 4, 4).requires_grad_()
    output = ops.DeformConv2d(2, 2, 3, padding=1)(features, offset)
    output.sum().backward()
    assert not output.any() and not features.grad.any()


def test_the_cuda_route_of_deformable_attention():
    shapes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    value, weights = make_input(1, 16, 2, 3), make_input(1, 5, 2, 2, 2)
    locations = torch.rand(1, 5, 2, 2, 2, 2, dtype=torch.float64, requires_grad=True)
    expected = torch.zeros(1, 5, 2, 3, dtype=torch.float64)
    for query, head, level, point in iterate(5, 2, 2, 2):
        height, width = shapes[level].tolist()
        features = value[0, starts[level] :, head][: height * width].T.reshape(3, height, width)
        x, y = locations[0, query, head, level, point]
        sample = interpolate(features, y * height - 0.5, x * width - 0.5)
        expected[0, query, head] += weights[0, query, head, level, point] * sample
    function = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction
    actual = function.apply(value, shapes, starts, locations, weights, 64)
    assert_same_values_and_gradients(actual, expected.flatten(2), (value, locations, weights))


def test_carafe():
    features, masks = make_input(2, 4, 2, 3), make_input(2, 18, 4, 6)
    expected = torch.zeros(2, 4, 4, 6, dtype=torch.float64)
    for channel, row, column, tap in iterate(4, 4, 6, 9):
        y, x = row // 2 + tap // 3 - 1, column // 2 + tap % 3 - 1
        if 0 <= y < 2 and 0 <= x < 3:
            weight = masks[:, channel // 2 * 9 + tap, row, column]
            expected[:, channel, row, column] += weight * features[:, channel, y, x]
    assert_same_values_and_gradients(ops.CARAFE(3, 2, 2)(features, masks), expected, (features, masks))


def test_masked_convolution_is_zero_outside_the_mask():
    layer, features = ops.MaskedConv2d(2, 3, 3, padding=1), torch.randn(1, 2, 4, 5)
    mask = torch.rand(1, 4, 5) > 0.5
    masked = layer(features, mask)
    torch.testing.assert_close(masked[0][:, mask[0]], layer(features)[0][:, mask[0]])
    assert not masked[0][:, ~mask[0]].any()


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_deformable_roi_pooling(sampling_ratio):
    features, offset = make_input(2, 2, 6, 8), make_input(3, 2, 2, 3)
    rois = torch.tensor([[1, 1.3, 2.1, 15.2, 11.4], [0, 3.1, 4.2, 7.3, 6.9], [1, 9.4, 7.7, 21.1, 15.9]]).double()
    expected = torch.zeros(3, 2, 2, 3, dtype=torch.float64)
    for index, row, column in iterate(3, 2, 3):
        x1, y1, x2, y2 = rois[index, 1:] / 2 - 0.5
        x_count, y_count = (sampling_ratio or math.ceil(size) for size in ((x2 - x1) / 3, (y2 - y1) / 2))
        for i, j in iterate(y_count, x_count):
            x = x1 + (x2 - x1) * ((column + (j + 0.5) / x_count) / 3 + 0.1 * offset[index, 0, row, column])
            y = y1 + (y2 - y1) * ((row + (i + 0.5) / y_count) / 2 + 0.1 * offset[index, 1, row, column])
            if -1 <= x <= 8 and -1 <= y <= 6:
                sample = interpolate(features[int(rois[index, 0])], y.clamp(0, 5), x.clamp(0, 7))
                expected[index, :, row, column] += sample / (x_count * y_count)
    pool = ops.DeformRoIPool((2, 3), 0.5, sampling_ratio)
    assert_same_values_and_gradients(pool(features, rois, offset), expected, (features, offset))
    torch.testing.assert_close(pool(features, rois), pool(features, rois, offset * 0))


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize("offset", [0, 1])
def test_soft_nms(method, offset):
    boxes, scores = make_boxes(60)
    pending, expected = dict(enumerate(scores.tolist())), {}
    while pending:
        best = max(pending, key=pending.get)
        expected[best] = pending.pop(best)
        for index in list(pending):
            iou = compute_iou(boxes[best].tolist(), boxes[index].tolist(), offset)
            decays = {"naive": iou < 0.5, "linear": 1 - iou * (iou >= 0.5), "gaussian": math.exp(-iou * iou / 0.4)}
            pending[index] *= decays[method]
            if pending[index] < 0.1:
                del pending[index]
    detections, indices = ops.soft_nms(boxes, scores, 0.5, 0.4, 0.1, method, offset)
    assert indices.tolist() == list(expected)
    torch.testing.assert_close(detections, torch.column_stack([boxes[indices], torch.tensor(list(expected.values()))]))
    assert ops.soft_nms(boxes[:0], scores[:0])[0].shape == (0, 5)


def test_nms_match_groups_each_box_with_the_best_one_that_suppresses_it():
    boxes, scores = make_boxes(40)
    expected = []
    for index in scores.argsort(descending=True).tolist():
        overlapping = (group for group in expected if compute_iou(boxes[group[0]], boxes[index]) >= 0.5)
        if (group := next(overlapping, None)) is None:
            expected.append([index])
        else:
            group.append(index)
    assert [group.tolist() for group in ops.nms_match(torch.column_stack([boxes, scores]), 0.5)] == expected


def test_mmcvs_synchronized_batch_norm_runs_in_one_process():
    from mmcv.cnn import build_norm_layer
    from mmengine.model import revert_sync_batchnorm

    name, layer = build_norm_layer({"type": "MMSyncBN", "stats_mode": "N"}, 3)
    features = torch.randn(4, 3, 2, 2)
    expected = torch.nn.functional.batch_norm(features, None, None, training=True)
    torch.testing.assert_close(revert_sync_batchnorm(layer)(features), expected)
    assert name == "bn"


def test_an_operator_that_is_not_supplied_is_named():
    with pytest.raises(InputError, match="box_iou_rotated needs the compiled mmcv"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
