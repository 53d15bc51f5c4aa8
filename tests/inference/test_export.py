from dataclasses import replace
from importlib.util import find_spec

import cv2
import numpy as np
import onnx
import pytest
import torch

from crowd_yolo_mmdet import Detector, export_onnx
from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.checkpoint.file import Checkpoint, to_serializable
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.export.graph import CORNER_EXTENTS, DENSE, _build_nms_graph, read_graph
from crowd_yolo_mmdet.export.network import DenseNetwork, load_network
from crowd_yolo_mmdet.export.quantize import quantize_graph
from crowd_yolo_mmdet.export.runtime import import_without_telemetry
from crowd_yolo_mmdet.export.trace import make_sample_inputs, trace_network
from crowd_yolo_mmdet.inference.backends.graph import GraphBackend
from crowd_yolo_mmdet.ops import iou
from crowd_yolo_mmdet.ops.im_info import resize
from crowd_yolo_mmdet.ops.suppression import NMSConfig, postprocess_detections


def run_export(*arguments):
    return main(["export", *map(str, arguments)])


def test_the_export_has_two_dynamic_inputs_and_carries_the_card(trained, exported):
    shapes = {
        tensor.name: [axis.dim_param or axis.dim_value for axis in tensor.type.tensor_type.shape.dim]
        for tensor in onnx.load(exported).graph.input
    }
    assert shapes == {"data": ["batch", 3, "height", "width"], "im_info": ["batch", 3]}
    card, detector = Checkpoint.read(trained.model).card, Detector(exported)
    assert detector.card == card and detector.score_thr == card.threshold and detector.network is None


def test_folding_batch_normalization_keeps_mobilenet_v4_outputs(trained, tmp_path, mmdet_scope):
    from mmdet.registry import MODELS

    description = to_serializable(load_config("crowd_yolov3_tiny", {"model.backbone.pretrained": False}).model)
    torch.manual_seed(0)
    model = MODELS.build(to_serializable(description)).eval()
    inputs = tuple(map(torch.from_numpy, make_sample_inputs(4, 128, 128)))
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:  # real statistics, so that activations neither vanish nor saturate
        norm.train().momentum = 1.0
        norm.weight.data.uniform_(0.5, 1.5)
        norm.bias.data.uniform_(-0.5, 0.5)
    with torch.no_grad():
        DenseNetwork(model)(*inputs)
        expected = DenseNetwork(model).eval()(*inputs)
    checkpoint = replace(Checkpoint.read(trained.model), weights=model.state_dict(), description=description)
    checkpoint.write(tmp_path / "model.pth")
    network = load_network(tmp_path / "model.pth")[0]
    assert len(norms) > 20 and not [key for key in network.state_dict() if ".bn." in key]
    assert expected[1][expected[1] >= 0].std() > 0.01
    torch.testing.assert_close(network(*inputs)[0], expected[0], atol=0.2, rtol=0)
    torch.testing.assert_close(network(*inputs)[1], expected[1], atol=2e-3, rtol=0)


def test_a_planted_box_is_returned_in_original_pixels(trained, tmp_path, run_whole_graph):
    # Every coarse cell gives the same score, so the first is kept. Its sides are set through the bias.
    checkpoint, planted = Checkpoint.read(trained.model), torch.tensor([10.0, 6, 90, 70])
    for key, weight in checkpoint.weights.items():
        if "convs_pred" in key:
            weight.fill_(0 if key.endswith("weight") else -30)
    half, origin = checkpoint.weights["bbox_head.anchor_sizes"][0, 0] / 2, torch.tensor([32.0, 32, 0, 0])
    bias = checkpoint.weights["bbox_head.convs_pred.0.bias"]
    bias[:4], bias[4:6] = ((planted - origin) / (torch.cat([16 - half, 16 + half]) - origin)).log(), 30
    checkpoint.card = replace(checkpoint.card, max_factor=None)
    checkpoint.write(tmp_path / "model.pth")
    export_onnx(tmp_path / "model.pth", tmp_path / "model.onnx")
    detectors = [
        Detector(tmp_path / name, runtime=runtime, scales=[256], max_size=256, half=False)
        for name, runtime in [("model.pth", "torch"), ("model.onnx", None)]
    ]
    for size in [(1920, 1080), (1571, 3775), (112, 133)]:
        image = cv2.resize(cv2.imread(str(trained.images[0])), size)
        graph_box = run_whole_graph(tmp_path / "model.onnx", image, (256, 256))[0][0]
        for box in (graph_box, *(detector(image).boxes[0] for detector in detectors)):
            np.testing.assert_allclose(box * 256 / max(size), planted, atol=0.05)


@pytest.mark.parametrize("passes", [{}, {"stacked_iou": 0.75}, {"diagonal_iou": 0.43, "diagonal_score_factor": 0.5}])
@pytest.mark.parametrize(("max_per_class", "max_per_img"), [(50, 100), (3, 7), (500, 2**31 - 1)])
def test_the_nms_graph_matches_postprocess_detections(passes, max_per_class, max_per_img):
    config = NMSConfig(0.25, 0.5, max_per_class=max_per_class, max_per_img=max_per_img, **passes)
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 12, (3, 300, 2))
    boxes = np.concatenate([corners, corners + rng.integers(3, 9, (3, 300, 2))], 2).astype("f4")
    scores = rng.integers(-2, 9, (3, 300, 4)).astype("f4") / 8  # ties, and scores exactly at the threshold
    scores[2] = 0
    dense = boxes, scores, rng.integers(0, 3, (3, 300)).astype("f4") / 2, rng.uniform(0.3, 1, (3, 300, 4)).astype("f4")
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(_build_nms_graph(config, True), ir_version=8, opset_imports=opsets)
    session = import_without_telemetry("onnxruntime").InferenceSession(model.SerializeToString())
    *outputs, counts = session.run(None, dict(zip([*DENSE, CORNER_EXTENTS], dense, strict=True)))
    for index, count in enumerate(counts):
        expected = postprocess_detections(config, *(array[index] for array in dense))
        for actual_array, expected_array in zip(outputs, expected[:3], strict=True):
            np.testing.assert_array_equal(actual_array[index, :count], expected_array)
    assert counts[0] and not counts[2] and (outputs[2][2] == -1).all()


def test_soft_nms_is_refused(trained, tmp_path, capsys):
    checkpoint = Checkpoint.read(trained.model)
    checkpoint.description["test_cfg"]["nms"]["type"] = "soft_nms"
    checkpoint.write(tmp_path / "soft.pth")
    assert run_export(tmp_path / "soft.pth", "--out", tmp_path / "soft.onnx") == 1
    assert "soft_nms" in capsys.readouterr().err and not (tmp_path / "soft.onnx").exists()


def test_the_output_replaces_only_another_export(trained, exported, tmp_path):
    (tmp_path / "checkpoint.onnx").write_bytes(trained.model.read_bytes())
    (tmp_path / "old.onnx").write_bytes(exported.read_bytes())
    (tmp_path / "link.onnx").symlink_to(tmp_path / "old.onnx")
    for name in ("checkpoint.onnx", "link.onnx", "model.pth"):
        with pytest.raises(InputError, match=name):
            export_onnx(trained.model, tmp_path / name)
    assert (tmp_path / "checkpoint.onnx").read_bytes() == trained.model.read_bytes()
    assert (tmp_path / "link.onnx").is_symlink()
    assert run_export(trained.model, "--out", tmp_path / "old.onnx") == 0


def test_int8_without_data_names_both_options(trained, tmp_path, capsys):
    assert run_export(trained.model, "--out", tmp_path / "model.onnx", "--int8") == 1
    assert "--int8 needs --data" in capsys.readouterr().err


@pytest.mark.skipif(not find_spec("nncf"), reason="the deploy extra is not installed")
def test_int8_keeps_the_detections_and_the_calibration_target(trained, detector, tmp_path, capsys, run_whole_graph):
    checkpoint, path = Checkpoint.read(trained.model), tmp_path / "int8.onnx"
    target = {"threshold": 0.999, "false_per_image": 0.5, "calibration": {"method": "false_per_image"}}
    target["min_factor"] = checkpoint.card.min_factor or 0.5
    replace(checkpoint, card=replace(checkpoint.card, **target)).write(tmp_path / "model.pth")
    assert run_export(tmp_path / "model.pth", "--out", path, "--int8", "--data", trained.data) == 0
    assert capsys.readouterr().out.count("AP50") == 2
    assert sum(node.op_type == "QuantizeLinear" for node in onnx.load(path).graph.node) > 10

    quantized = Detector(path, score_thr=0.1, skip_empty=False)
    card = quantized.card
    assert (card.calibration["method"], card.false_per_image) == ("false_per_image", 0.5) and card.threshold < 0.9
    best_ious = []
    for expected, actual in zip(detector(trained.images, score_thr=0.4), quantized(trained.images), strict=True):
        same_class = expected.labels[:, None] == actual.labels
        best_ious += (iou(expected.boxes[:, None], actual.boxes) * same_class).max(1, initial=0).tolist()
    assert len(best_ious) >= 15 and np.mean(np.greater(best_ious, 0.7)) > 0.9

    # The lookup table that replaces the first QuantizeLinear gives what the whole graph gives.
    _, graph_scores, _ = run_whole_graph(path, cv2.imread(str(trained.images[0])), card.resize_rule())
    staged = Detector(path, runtime="onnxruntime", skip_empty=False, score_thr=0.1)(trained.images[0])
    np.testing.assert_allclose(staged.scores[:3], graph_scores[:3], atol=0.02)

    # In OpenVINO this width is padded from 416 to 448, which must not move the boxes or let them leave the image.
    pixels, im_info = resize(cv2.imread(str(trained.images[0])), *card.resize_rule())
    pixels = np.pad(pixels, [(0, 0), (400 - pixels.shape[1], 0), (0, 0)], constant_values=255)
    dense, im_info = read_graph(path)[0], np.float32([[*pixels.shape[:2], 1]])
    bucketed, exact = (
        GraphBackend(dense, card, runtime, 1).predict([pixels], im_info, 0)[0]
        for runtime in ("openvino", "onnxruntime")
    )
    assert len(bucketed[0]) / len(exact[0]) == pytest.approx(448 / 416) and bucketed[0][:, 2].max() <= 400
    assert iou(exact[0][exact[1].max(1).argmax()], bucketed[0][bucketed[1].max(1) > 0.2]).max() > 0.8


@pytest.mark.skipif(not find_spec("nncf"), reason="the deploy extra is not installed")
def test_int8_leaves_the_inputs_of_layer_normalization_in_float(mmdet_scope):
    from mmdet.registry import MODELS

    options = {"model.backbone.name": "test_convnext", "model.neck.in_channels": [48, 48, 32]}
    network = DenseNetwork(MODELS.build(load_config("crowd_yolov3_large", options).model)).eval().requires_grad_(False)
    inputs = dict(zip(("data", "im_info"), make_sample_inputs(1, 64, 64), strict=True))
    nodes = quantize_graph(trace_network(network), [inputs], dict).graph.node
    producers = {name: node for node in nodes for name in node.output}

    def find_input_operator(node):
        source = producers[node.input[0]]
        return find_input_operator(source) if source.op_type == "Transpose" else source.op_type

    norm_inputs = {find_input_operator(node) for node in nodes if node.op_type == "LayerNormalization"}
    assert norm_inputs and "DequantizeLinear" not in norm_inputs
    assert "DequantizeLinear" in {find_input_operator(node) for node in nodes if node.op_type == "Conv"}
