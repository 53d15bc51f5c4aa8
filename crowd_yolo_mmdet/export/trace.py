"""Tracing the two-input network into ONNX."""

import io
import warnings

import numpy as np
import onnx
import torch

from ..errors import InputError
from .graph import OPSET
from .network import DenseNetwork
from .runtime import compile_onnxruntime


def make_sample_inputs(batch_size: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `data` made of random color blocks, and `im_info` rows that all differ."""
    blocks = np.random.default_rng(0).uniform(0, 255, (batch_size, 3, height // 16, width // 16))
    im_info = [(height - 3 - row, width - 9 * row, 0.7 + row) for row in range(batch_size)]
    return blocks.astype(np.float32).repeat(16, 2).repeat(16, 3), np.array(im_info, np.float32)


def trace_network(network: DenseNetwork) -> onnx.ModelProto:
    """Return a graph with dynamic batch size, height and width, verified against the network at another shape."""
    dynamic_axes = {"data": {0: "batch", 2: "height", 3: "width"}, "im_info": {0: "batch"}}
    dynamic_axes |= {name: {0: "batch", 1: "anchors"} for name in network.output_names}
    buffer = io.BytesIO()
    test_inputs = make_sample_inputs(2, 160, 128)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network,
                tuple(map(torch.from_numpy, make_sample_inputs(1, 64, 96))),
                buffer,  # type: ignore[arg-type]
                input_names=["data", "im_info"],
                output_names=network.output_names,
                dynamic_axes=dynamic_axes,
                opset_version=OPSET,
                dynamo=False,  # the TorchScript exporter takes a second, where the newer one takes many
            )
        boxes, scores, *_ = compile_onnxruntime(buffer.getvalue())(*test_inputs)
    except Exception as error:  # the exporter and the runtime raise types of their own
        raise InputError(f"this model cannot be expressed in ONNX: {error}") from error
    expected_boxes, expected_scores, *_ = (x.numpy() for x in network(*map(torch.from_numpy, test_inputs)))
    boxes_match = boxes.shape == expected_boxes.shape and np.allclose(boxes, expected_boxes, atol=0.25)
    if not boxes_match or not np.isclose(scores, expected_scores, atol=2e-3).mean() > 0.999:
        raise InputError("the traced graph does not give this model's results, perhaps because it fixes an image size")
    return onnx.load_model_from_string(buffer.getvalue())
