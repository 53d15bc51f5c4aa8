from dataclasses import replace

import numpy as np
import pytest

from crowd_yolo_mmdet import Detector, export_onnx
from crowd_yolo_mmdet.export.metadata import write_onnx_card
from crowd_yolo_mmdet.export.runtime import compile_onnxruntime
from crowd_yolo_mmdet.ops.im_info import pad, resize, stack_images_nchw


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    export_onnx(trained.model, path)
    return path


@pytest.fixture(scope="session")
def detector(exported):
    return Detector(exported, score_thr=0.05)


@pytest.fixture
def copy_export(exported, detector, tmp_path):
    """Write the export with some fields of its card replaced."""

    def copy(**fields):
        write_onnx_card(exported, tmp_path / "copy.onnx", replace(detector.card, **fields))
        return tmp_path / "copy.onnx"

    return copy


@pytest.fixture(scope="session")
def assert_same_detections():
    def assert_same(actual, expected):
        assert len(expected) and actual.names == expected.names
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)

    return assert_same


@pytest.fixture(scope="session")
def run_whole_graph():
    """Run an export with its own NMS, as a program without this package would. Returns boxes, scores and labels."""

    def run(path, image, resize_rule):
        resized, im_info = resize(image, *resize_rule)
        *outputs, count = compile_onnxruntime(path.read_bytes())(stack_images_nchw([pad(resized)]), im_info[None])
        return [output[0, : count[0]] for output in outputs]

    return run
