from importlib.util import find_spec

import cv2
import numpy as np
import pytest
import torch

from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.checkpoint.metadata import ModelCard
from crowd_yolo_mmdet.export.network import load_network
from crowd_yolo_mmdet.export.trace import trace_network
from crowd_yolo_mmdet.inference.backends.graph import GraphBackend
from crowd_yolo_mmdet.inference.backends.torch import TorchBackend
from crowd_yolo_mmdet.ops.im_info import pad, resize, stack_images_nchw

RUNTIMES = ["onnxruntime", "openvino"] if find_spec("openvino") else ["onnxruntime"]
PER_CHANNEL = {"mean": [100, 130, 160], "std": [40, 60, 90]}
IM_INFO = np.float32([[60, 90, 0.5], [64, 80, 2]])


def make_images(max_value=255):
    rng = np.random.default_rng(0)
    return [rng.integers(0, max_value + 1, (int(height), int(width), 3), np.uint8) for height, width, _ in IM_INFO]


def run_network(network, images, im_info, pad_color=(255, 255, 255)):
    """Each image's outputs for every anchor."""
    data = stack_images_nchw([pad(image, pad_color) for image in images])
    return list(zip(*(x.numpy() for x in network(torch.from_numpy(data), torch.from_numpy(im_info))), strict=True))


def assert_same_outputs(actual, expected):
    for actual_outputs, expected_outputs in zip(actual, expected, strict=True):
        for actual_array, expected_array in zip(actual_outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual_array, expected_array, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("normalization", [{}, PER_CHANNEL, {**PER_CHANNEL, "bgr_to_rgb": True}])
def test_the_staged_graph_matches_the_network(trained, tmp_path, normalization):
    checkpoint = Checkpoint.read(trained.model)
    checkpoint.description["data_preprocessor"] = {"type": "DetDataPreprocessor", **normalization}
    checkpoint.weights = {key: value for key, value in checkpoint.weights.items() if "data_preprocessor" not in key}
    checkpoint.write(tmp_path / "model.pth")
    network, card = load_network(tmp_path / "model.pth")
    # Without a standard deviation to divide by, large values would saturate every score.
    images, pad_color = (make_images(), (10, 120, 250)) if normalization else (make_images(2), (0, 1, 2))
    card = ModelCard(card.classes, card.category_ids, pad_colour=pad_color)
    dense = trace_network(network)
    for runtime in RUNTIMES:
        backend = GraphBackend(dense, card, runtime, batch_size=2)
        for single_core in (False, True):
            actual = backend.predict(images, IM_INFO, 0, single_core)
            assert_same_outputs(actual, run_network(network, images, IM_INFO, pad_color))


@pytest.mark.parametrize("anchors_per_cell", [1, 3])
def test_only_candidates_are_returned_and_none_is_lost(trained, tmp_path, anchors_per_cell):
    checkpoint = Checkpoint.read(trained.model)
    if anchors_per_cell > 1:
        generator = checkpoint.description["bbox_head"]["anchor_generator"]
        generator["base_sizes"] = [list(level) * anchors_per_cell for level in generator["base_sizes"]]
        for key, weight in checkpoint.weights.items():
            if "convs_pred" in key or key.endswith("anchor_sizes"):
                checkpoint.weights[key] = torch.cat([weight, weight * 0.9, weight * 1.1], int("anchor" in key))
    checkpoint.write(tmp_path / "model.pth")
    network, card = load_network(tmp_path / "model.pth")
    image, im_info = resize(cv2.imread(str(trained.images[0])), *card.resize_rule())
    (dense,) = run_network(network, [image], im_info[None])
    best_scores = np.sort(dense[1].max(1))[::-1]
    for backend in (GraphBackend(trace_network(network), card, None, 1), TorchBackend(network, card, "cpu", 1, None)):
        for count in (1, 10, 40):
            min_score = float(best_scores[count - 1 : count + 1].mean())
            (candidates,) = backend.predict([image], im_info[None], min_score)
            assert len(candidates[0]) < len(best_scores) / 4
            actual, expected = ([x[each[1].max(1) >= min_score] for x in each] for each in (candidates, dense))
            assert len(actual[0]) == count
            assert_same_outputs([actual], [expected])
        assert not len(backend.predict([np.full_like(image, 255)], im_info[None], 0.9)[0][0])


def test_a_head_that_scores_differently_is_decoded_densely(trained):
    network, card = load_network(trained.model)
    decode = network.model.bbox_head.decode

    def decode_with_square_root(*arguments):
        boxes, scores, *extras = decode(*arguments)
        return boxes, scores.clamp(min=0).sqrt(), *extras

    network.model.bbox_head.decode = decode_with_square_root
    images = make_images()
    actual = GraphBackend(trace_network(network), card, None, 2).predict(images, IM_INFO, 0.3)
    assert_same_outputs(actual, run_network(network, images, IM_INFO))


def test_half_precision_is_close_and_falls_back_on_overflow(trained, tmp_path):
    def predict(path, half):  # one coarse cell, because float16 is very slow on most CPUs
        image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
        return TorchBackend(*load_network(path), "cpu", 1, half).predict([image], np.float32([[32, 32, 1]]), -1)[0]

    half, full = predict(trained.model, True), predict(trained.model, False)
    assert half[0].dtype == np.float32 and 0 < np.abs(half[0] - full[0]).max() < 1
    np.testing.assert_allclose(half[1], full[1], atol=0.01)

    checkpoint = Checkpoint.read(trained.model)  # the same function, with activations beyond float16's range
    for key, weight in checkpoint.weights.items():
        if "convs_bridge" in key and key.endswith(("bn.weight", "bn.bias")):
            weight *= 2.0**20
        elif "convs_pred" in key and key.endswith("weight"):
            weight /= 2.0**20
    checkpoint.write(tmp_path / "model.pth")
    assert_same_outputs([predict(tmp_path / "model.pth", True)], [full])
