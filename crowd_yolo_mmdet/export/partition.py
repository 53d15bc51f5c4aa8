"""Finding the three stages of a traced graph, normalization, convolutions and decoding, and extracting subgraphs."""

from collections.abc import Collection, Mapping, Sequence

import onnx

_PIXELWISE_OPERATORS = ("Add", "Sub", "Mul", "Log", "Gather")  # the Gather swaps channels


def find_dependencies(graph: onnx.GraphProto, sources: Collection[str]) -> dict[str, set[str]]:
    """Map each tensor that depends on any of the tensors `sources` to those that it depends on."""
    dependencies = {name: {name} for name in sources}
    for node in graph.node:
        if inherited := set().union(*(dependencies.get(name, ()) for name in node.input)):
            dependencies |= dict.fromkeys(node.output, inherited)
    return dependencies


def find_consumers(graph: onnx.GraphProto, tensor: str) -> list[onnx.NodeProto]:
    return [node for node in graph.node if tensor in node.input]


def find_normalization_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The unbranched chain from `data` in which each value depends on exactly one value of the image."""
    image_dependent, tensor = find_dependencies(graph, ["data"]).keys(), "data"
    chain: list[onnx.NodeProto] = []
    while True:
        node, *others = find_consumers(graph, tensor)
        if others or node.op_type not in _PIXELWISE_OPERATORS or image_dependent & set(node.input) != {tensor}:
            return chain
        chain.append(node)
        tensor = node.output[0]


def find_decoding_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that no convolution depends on."""
    required: set[str] = set()
    nodes = []
    for node in reversed(graph.node):
        if node.op_type == "Conv" or required.intersection(node.output):
            required.update(node.input)
        else:
            nodes.append(node)
    return nodes[::-1]


def find_prediction_maps(graph: onnx.GraphProto) -> list[str]:
    """The tensors that the convolutions pass to decoding, in the order of first use."""
    nodes = find_decoding_nodes(graph)
    produced = {name for node in nodes for name in node.output}
    available = find_dependencies(graph, ["data"]).keys() - produced
    return list(dict.fromkeys(name for node in nodes for name in node.input if name in available))


def extract_subgraph(
    model: onnx.ModelProto,
    inputs: Mapping[str, Sequence[int | None]],
    outputs: Sequence[str],
    input_type: int = onnx.TensorProto.FLOAT,
) -> onnx.ModelProto:
    """The part of `model` between `inputs`, given with their shapes, and `outputs`.

    Unlike `onnx.utils.Extractor`, it needs no shape inference, which would copy the weights twice more.
    """
    required, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if required.intersection(node.output).difference(inputs):
            nodes.append(node)
            required.update(node.input)
    subgraph = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    graph = subgraph.graph
    graph.name = "subgraph"
    graph.node.extend(reversed(nodes))
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in required)
    graph.input.extend(onnx.helper.make_tensor_value_info(name, input_type, shape) for name, shape in inputs.items())
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return subgraph
