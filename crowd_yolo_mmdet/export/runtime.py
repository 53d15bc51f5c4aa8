"""Importing the deployment libraries, and running a graph in ONNX Runtime."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from ..errors import InputError

type GraphFunction = Callable[..., list[np.ndarray]]  # maps a graph's inputs to its outputs, both in the graph's order

_CUDA_PROVIDER = "CUDAExecutionProvider"
# An idle worker spins across the gap between two operators, and then sleeps. By default it would hold its core for
# much longer, against the scan's other stages and against other processes.
_SPIN_MICROSECONDS = 200


def import_without_telemetry(name: str) -> ModuleType:
    """Import ONNX Runtime, OpenVINO or NNCF with its usage reporting disabled."""
    if find_spec(name) is None:
        raise InputError(f'{name} is not installed. In the project\'s directory, run: pip install ".[deploy]"')
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module(name)


def has_cuda_provider() -> bool:
    return _CUDA_PROVIDER in import_without_telemetry("onnxruntime").get_available_providers()


def compile_onnxruntime(graph: bytes, thread_count: int = 1, use_cuda: bool = False) -> GraphFunction:
    """The result is thread-safe. With a `thread_count` of 1, it runs in the calling thread."""
    onnxruntime = import_without_telemetry("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, so they need not be logged too
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The list is explicit, because another bundled provider sends the work to a remote service.
    providers = [_CUDA_PROVIDER] * use_cuda + ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(graph, options, providers=providers)
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))
