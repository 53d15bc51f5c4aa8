"""Post-training quantization of the traced network to 8 bits."""

import contextlib
import io
import logging
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from .partition import find_decoding_nodes, find_normalization_nodes
from .runtime import import_without_telemetry

MAX_CALIBRATION_SAMPLES = 128


def quantize_graph[Sample](
    dense: onnx.ModelProto, samples: Sequence[Sample], make_inputs: Callable[[Sample], dict[str, np.ndarray]]
) -> onnx.ModelProto:
    """Calibrate on evenly spaced `samples`, each of which `make_inputs` turns into the graph's inputs."""
    import_without_telemetry("onnxruntime")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF makes it search for CUDA
    nncf = import_without_telemetry("nncf")
    nncf.set_log_level(logging.ERROR)
    indices = np.unique(np.linspace(0, len(samples) - 1, MAX_CALIBRATION_SAMPLES).astype(int))
    # Pixels are to be rounded only once, and 8 bits cannot hold coordinates.
    float_nodes = [node.name for node in find_normalization_nodes(dense.graph) + find_decoding_nodes(dense.graph)]
    # Around a layer normalization, as in ConvNeXt, a few channels are far larger than the rest. NNCF's mode for
    # transformers leaves those tensors in float.
    has_layer_norm = any(node.op_type == "LayerNormalization" for node in dense.graph.node)
    with contextlib.redirect_stdout(io.StringIO()):  # its progress bars
        return nncf.quantize(
            dense,
            nncf.Dataset([samples[index] for index in indices], make_inputs),
            subset_size=len(indices),
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if has_layer_norm else None,
            fast_bias_correction=has_layer_norm,
            # 7-bit weights: with 8, sums saturate on CPUs without VNNI, and a file must give the same boxes anywhere.
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
            ignored_scope=nncf.Scope(names=float_nodes, validate=False),
        )
