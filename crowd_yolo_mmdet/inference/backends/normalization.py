"""The first stage of a graph as a lookup table, since each normalized value is a function of one byte."""

from collections.abc import Sequence

import cv2
import numpy as np
import onnx

from ...export.partition import extract_subgraph, find_consumers, find_normalization_nodes
from ...export.runtime import compile_onnxruntime

_IMAGE_SHAPE = (None, 3, None, None)


def _shift_to_uint8(values: np.ndarray) -> np.ndarray:
    """With a signed input, OpenVINO would run the first convolution in float32."""
    return np.asarray(values.astype(np.int16) + 128, np.uint8)


class Normalizer:
    """Pads and normalizes images. In an int8 graph it also quantizes them, so that no float image is made."""

    def __init__(self, dense: onnx.ModelProto, pad_color: Sequence[float]) -> None:
        normalized = ["data", *(node.output[0] for node in find_normalization_nodes(dense.graph))][-1]
        consumers = find_consumers(dense.graph, normalized)
        is_quantized = [node.op_type for node in consumers] == ["QuantizeLinear"]
        outputs = [normalized, *([consumers[0].output[0]] if is_quantized else [])]
        normalize = compile_onnxruntime(extract_subgraph(dense, {"data": _IMAGE_SHAPE}, outputs).SerializeToString())
        tables = [table[0] for table in normalize(np.tile(np.arange(256, dtype=np.float32), (1, 3, 1, 1)))]
        # For a pixel that holds its own channel indices, each output channel reveals the channel that it reads.
        indices = normalize(np.arange(3, dtype=np.float32).reshape(1, 3, 1, 1))[0][0]
        self._source_channels = np.abs(tables[0] - indices).argmin(2)[:, 0].tolist()
        self._tables = tables[-1]  # (3, 1, 256)
        self._is_shifted = self._tables.dtype == np.int8
        if self._is_shifted:
            self._tables = _shift_to_uint8(self._tables)
        self._pad_values = self._tables[range(3), 0, np.rint(pad_color).astype(int)[self._source_channels]]
        self._output_name = outputs[-1]

    def extract_next_stage(self, dense: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
        """The part of `dense` from this stage's result to `outputs`."""
        input_type = onnx.helper.np_dtype_to_tensor_dtype(self._tables.dtype)
        stage = extract_subgraph(dense, {self._output_name: _IMAGE_SHAPE}, outputs, input_type)
        if self._is_shifted:
            zero_points = {node.input[2] for node in find_consumers(stage.graph, self._output_name)}
            for tensor in stage.graph.initializer:
                if tensor.name in zero_points:
                    shifted = _shift_to_uint8(onnx.numpy_helper.to_array(tensor))
                    tensor.CopyFrom(onnx.numpy_helper.from_array(shifted, tensor.name))
        return stage

    def __call__(self, images: Sequence[np.ndarray], padded_shape: tuple[int, int]) -> np.ndarray:
        """Return (B, 3, *padded_shape) for (H, W, 3) uint8 images."""
        batch = np.empty((len(images), 3, *padded_shape), self._tables.dtype)
        for image, planes in zip(images, batch, strict=True):
            height, width = image.shape[:2]
            planes[:, height:] = planes[:, :height, width:] = self._pad_values[:, None, None]
            channels = cv2.split(image)
            for source, table, plane in zip(self._source_channels, self._tables, planes, strict=True):
                cv2.LUT(channels[source], table, plane[:height, :width])
        return batch
