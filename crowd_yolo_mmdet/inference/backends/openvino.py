"""Running a graph in OpenVINO on the CPU."""

import os
from functools import cache, partial
from typing import Any

import numpy as np

from ...export.runtime import GraphFunction, import_without_telemetry
from .forking import leak_object, register_child_hook

# Each new input shape costs about 20 ms of kernel compilation and 4 MB. This capacity holds about 170 shapes.
_KERNEL_CACHE_CAPACITY = 7500
_WIDTH_BUCKET = 64
_MIN_BUCKETED_WIDTH = 384  # below this, the additional padding would be too large a fraction


def get_bucketed_width(padded_width: int) -> int:
    """Round a width up, so that a scanner's shapes fit in the kernel cache."""
    return padded_width if padded_width < _MIN_BUCKETED_WIDTH else padded_width + -padded_width % _WIDTH_BUCKET


@cache
def _get_core() -> tuple[Any, int]:
    """Return the one core, and the id of the process that created it.

    It is never freed: each core installs a signal stack, and freeing two out of order crashes the next signal.
    """
    core = import_without_telemetry("openvino").Core()
    register_child_hook(partial(leak_object, core))
    return core, os.getpid()


def is_core_inherited() -> bool:
    """Whether this process was forked from one that had started OpenVINO, which then cannot run in it."""
    return _get_core.cache_info().currsize > 0 and _get_core()[1] != os.getpid()


def compile_openvino(graph: bytes, thread_count: int = 1, stream_count: int = 1) -> GraphFunction:
    """The result is thread-safe. Up to `stream_count` calls run at once, each in `thread_count` threads."""
    core, _ = _get_core()
    properties = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default, bfloat16 where the CPU has it, moves boxes by whole pixels
        "ENABLE_CPU_PINNING": False,  # it would be set and reset in every call
        "PERFORMANCE_HINT": "LATENCY" if stream_count == 1 else "THROUGHPUT",
        "NUM_STREAMS": stream_count,
        "INFERENCE_NUM_THREADS": thread_count * stream_count,
        "CPU_RUNTIME_CACHE_CAPACITY": _KERNEL_CACHE_CAPACITY,
    }
    compiled = core.compile_model(core.read_model(graph), "CPU", properties)
    idle_requests: list[Any] = []

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        try:
            request = idle_requests.pop()
        except IndexError:
            request = compiled.create_infer_request()
        outputs = list(request.infer(inputs, share_inputs=True).values())
        idle_requests.append(request)
        return outputs

    return run
