"""The last stage of a graph, which turns prediction maps into boxes and scores.

It consists of many small operators, for each of which OpenVINO pays at every change of shape, so it always runs in
ONNX Runtime.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from ...export.partition import extract_subgraph, find_dependencies
from ...export.runtime import compile_onnxruntime
from . import Candidates

_OBJECTNESS = 4  # the channel after an anchor's box; the classes follow it
_LOGIT_TOLERANCE = 0.01  # covers the error of the runtime's sigmoid
_MIN_FILTERED_SCORE = 1e-4  # below this, that error is no longer small
_MAP_SHAPE = (None, None, None, None)


class DenseDecoder:
    """Decodes every anchor. It works for any head."""

    def __init__(self, dense: onnx.ModelProto, map_names: Sequence[str]) -> None:
        inputs = {**dict.fromkeys(map_names, _MAP_SHAPE), "im_info": (None, 3)}
        outputs = [tensor.name for tensor in dense.graph.output]
        self._decode = compile_onnxruntime(extract_subgraph(dense, inputs, outputs).SerializeToString())

    def __call__(self, maps: Sequence[np.ndarray], im_info: np.ndarray, min_score: float) -> Candidates:
        """Decode one image's (channels, height, width) maps."""
        return [output[0] for output in self._decode(*(x[None] for x in maps), im_info[None])]


class SparseDecoder:
    """Decodes only the anchors whose logits allow a score of `min_score`.

    A score is objectness times class probability, so neither factor is below it. The anchors that pass go through the
    graph's own operators, from the point where these have concatenated the levels' outputs and their anchor grids.
    """

    def __init__(self, dense: onnx.ModelProto, map_names: Sequence[str], class_count: int) -> None:
        """Raises ValueError if the graph does not have exactly those two concatenations."""
        dependencies = find_dependencies(dense.graph, map_names)
        concatenations = [
            node
            for node in dense.graph.node
            if node.op_type == "Concat" and [dependencies.get(name) for name in node.input] == [{x} for x in map_names]
        ]
        grid, raw = (node.output[0] for node in sorted(concatenations, key=lambda node: node.attribute[0].i))
        inputs = {raw: (1, None, None), grid: (None, 5), "im_info": (1, 3)}
        outputs = [tensor.name for tensor in dense.graph.output]
        self._decode = compile_onnxruntime(extract_subgraph(dense, inputs, outputs).SerializeToString())
        self._class_count = class_count

        make_grid = extract_subgraph(dense, dict.fromkeys(map_names, _MAP_SHAPE), [grid]).SerializeToString()
        (first_cells,) = compile_onnxruntime(make_grid)(*[np.zeros((1, 1, 1, 1), np.float32)] * len(map_names))
        self._base_anchors = first_cells.reshape(len(map_names), -1, 5)  # (levels, anchors a cell, xyxy and stride)

    def __call__(self, maps: Sequence[np.ndarray], im_info: np.ndarray, min_score: float) -> Candidates:
        """Decode one image's (channels, height, width) maps."""
        score = min(min_score, 0.99)
        min_logit = math.log(score / (1 - score)) - _LOGIT_TOLERANCE if score >= _MIN_FILTERED_SCORE else -math.inf
        raw, grid = [], []
        for level_map, base_anchors in zip(maps, self._base_anchors, strict=True):
            logits = level_map.reshape(len(base_anchors), -1, *level_map.shape[1:])
            best_class = logits[:, _OBJECTNESS + 1 : _OBJECTNESS + 1 + self._class_count].max(1)
            is_rejected = np.minimum(logits[:, _OBJECTNESS], best_class) < min_logit  # a NaN is not rejected
            rows, columns, shapes = np.nonzero(~is_rejected.transpose(1, 2, 0))
            anchors = base_anchors[shapes]
            anchors[:, 0:4:2] += columns[:, None] * anchors[:, 4:]
            anchors[:, 1:4:2] += rows[:, None] * anchors[:, 4:]
            raw.append(logits[shapes, :, rows, columns])
            grid.append(anchors)
        return [output[0] for output in self._decode(np.concatenate(raw)[None], np.concatenate(grid), im_info[None])]


def create_decoder(
    dense: onnx.ModelProto, map_names: Sequence[str], map_shapes: Sequence[tuple[int, ...]]
) -> SparseDecoder | DenseDecoder:
    """Return the sparse decoder if it agrees with the dense one on random maps; a head's subclass may differ."""
    rng = np.random.default_rng(0)
    maps = [rng.normal(0, 2, shape).astype(np.float32) for shape in map_shapes]
    im_info, min_score = np.array([4096, 4096, 1], np.float32), 0.6
    dense_decoder = DenseDecoder(dense, map_names)
    expected = dense_decoder(maps, im_info, min_score)
    try:
        sparse_decoder = SparseDecoder(dense, map_names, class_count=expected[1].shape[1])
        actual = sparse_decoder(maps, im_info, min_score)
    except Exception:  # the runtime raises types of its own for a graph of another structure
        return dense_decoder
    actual, expected = ([x[(each[1] >= min_score).any(1)] for x in each] for each in (actual, expected))
    agrees = all(a.shape == b.shape and np.allclose(a, b, atol=1e-3) for a, b in zip(actual, expected, strict=True))
    return sparse_decoder if agrees else dense_decoder
