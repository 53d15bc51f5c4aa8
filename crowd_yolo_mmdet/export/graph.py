"""The exported ONNX file: the traced network, then suppression in ONNX's operators, with the model card as metadata."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from ..checkpoint.metadata import ModelCard
from ..errors import InputError
from ..ops.orientation import CENTER_MATRIX, REACH_MATRIX
from ..ops.suppression import NMSConfig

OPSET = 17
METADATA_KEY = "crowd_yolo"
DENSE = ("dense_boxes", "dense_scores", "dense_stacked")
CORNER_EXTENTS = "dense_corner_extents"  # a fourth dense output, of models that predict orientation
_PREFIX = "suppress/"

# Each NMS pass takes the maximum of its survivors' scores and a (batch, class, anchor) table that starts at -1.
_PASS = """
    kept{n} = NonMaxSuppression({boxes}, by_class, per_class, iou{n}, score_threshold)
    kept_scores{n} = GatherND({scores}, kept{n})
    pass_table{n} = ScatterND(table0, kept{n}, kept_scores{n})
    table{n} = Max(table{previous}, pass_table{n})
"""
_STACKED_SCORES = """
    stacked = Unsqueeze(dense_stacked, one)
    stacked_scores = Mul(by_class, stacked)
"""
_DIAGONAL_BOXES = f"""
    diagonal_centers = MatMul(dense_boxes, center_matrix)
    reach = MatMul(dense_boxes, reach_matrix)
    diagonal_offsets = Mul(reach, {CORNER_EXTENTS})
    diagonal_boxes = Add(diagonal_centers, diagonal_offsets)
    diagonal_scores = Mul(by_class, diagonal_score_factor)
"""
_SUPPRESSION = """
suppress (float[batch, anchors, 4] dense_boxes, float[batch, anchors, classes] dense_scores,
          float[batch, anchors] dense_stacked, float[batch, anchors, 4] dense_corner_extents)
    => (float[batch, slots, 4] boxes, float[batch, slots] scores, int64[batch, slots] labels, int64[batch] count)
    <int64[1] per_class = {{{per_class}}}, int64[1] per_image = {{{per_image}}}, int64[1] one = {{1}},
     int64[1] two = {{2}}, int64[2] flat = {{0, -1}}, int64[3] corners = {{1, 1, 4}}, int64 no_label = {{-1}},
     float zero = {{0.0}}>
{{
    by_class = Transpose<perm = [0, 2, 1]>(dense_scores)
    size = Shape(by_class)
    table0 = ConstantOfShape<value = float[1] {{-1.0}}>(size)
    {passes}
    anchor_count = Gather(size, two)
    k = Min(per_class, anchor_count)
    class_best, class_rows = TopK(table{pass_count}, k)
    pooled = Reshape(class_best, flat)
    pooled_rows = Reshape(class_rows, flat)
    pool = Shape<start = 1>(pooled)
    slot_count = Min(per_image, pool)
    best, positions = TopK(pooled, slot_count)
    valid = Greater(best, score_threshold)
    rows = GatherElements<axis = 1>(pooled_rows, positions)
    row_column = Unsqueeze(rows, two)
    row_corners = Expand(row_column, corners)
    chosen = GatherElements<axis = 1>(dense_boxes, row_corners)
    valid_column = Unsqueeze(valid, two)
    boxes = Where(valid_column, chosen, zero)
    scores = Where(valid, best, zero)
    label = Div(positions, k)
    labels = Where(valid, label, no_label)
    ones = Cast<to = 7>(valid)
    count = ReduceSum<keepdims = 0>(ones, one)
}}
"""


def _build_nms_graph(config: NMSConfig, has_orientation: bool) -> onnx.GraphProto:
    """`postprocess_detections` in ONNX operators."""
    # ONNX keeps scores above its threshold, while we keep those that reach it.
    constants: dict[str, Any] = {"score_threshold": np.nextafter(np.float32(config.score_thr), np.float32(-1))}
    nodes, passes = "", [("dense_boxes", "by_class", config.iou_thr)]
    if config.stacked_iou is not None:
        nodes += _STACKED_SCORES
        passes.append(("dense_boxes", "stacked_scores", config.stacked_iou))
    if config.diagonal_iou is not None and has_orientation:
        nodes += _DIAGONAL_BOXES
        passes.append(("diagonal_boxes", "diagonal_scores", config.diagonal_iou))
        constants |= {"center_matrix": CENTER_MATRIX, "reach_matrix": REACH_MATRIX}
        constants["diagonal_score_factor"] = config.diagonal_score_factor
    for number, (boxes, scores, iou_thr) in enumerate(passes, 1):
        nodes += _PASS.format(n=number, previous=number - 1, boxes=boxes, scores=scores)
        constants[f"iou{number}"] = iou_thr
    limits = {"per_class": config.max_per_class, "per_image": config.max_per_img}
    text = _SUPPRESSION.format(passes=nodes, pass_count=len(passes), **limits)
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x, np.float32, ndmin=1), name) for name, x in constants.items()
    )
    return onnx.compose.add_prefix_graph(graph, _PREFIX, rename_inputs=False, rename_outputs=False)


def assemble_graph(dense: onnx.ModelProto, card: ModelCard, nms_config: NMSConfig) -> onnx.ModelProto:
    """The whole model, from a graph whose outputs are `DENSE`, and perhaps `CORNER_EXTENTS`."""
    has_orientation = any(output.name == CORNER_EXTENTS for output in dense.graph.output)
    tail = _build_nms_graph(nms_config, has_orientation)
    model = onnx.ModelProto()
    model.CopyFrom(dense)
    for index, node in enumerate(tail.node):
        node.name = f"{_PREFIX}{index}"
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
    metadata = {**card.to_dict(), "suppression": asdict(nms_config)}
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata, ensure_ascii=False)})
    onnx.checker.check_model(model)
    return model


def read_graph(path: str | Path) -> tuple[onnx.ModelProto, ModelCard, NMSConfig]:
    """Undo `assemble_graph` on a file. `Detector` needs every anchor's prediction, and our own NMS is the faster."""
    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
        metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY, "{}"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except Exception as error:  # protobuf's and json's
        raise InputError(f"{path}: not an ONNX model, or a damaged one") from error
    card = ModelCard.from_dict(metadata, path)
    graph = model.graph
    for entries in (graph.node, graph.initializer):
        for index in reversed(range(len(entries))):
            if entries[index].name.startswith(_PREFIX):
                del entries[index]
    del graph.output[:]
    has_orientation = any(CORNER_EXTENTS in node.output for node in graph.node)
    names = [*DENSE, CORNER_EXTENTS] if has_orientation else DENSE
    graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    return model, card, NMSConfig(**metadata["suppression"])
