"""Running an ONNX graph in three stages: a lookup table, the convolutions in the chosen runtime, and decoding."""

import threading
import weakref
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import onnx

from ...checkpoint.metadata import ModelCard
from ...cpu_count import get_cpu_count
from ...export.partition import find_prediction_maps
from ...export.runtime import GraphFunction, compile_onnxruntime, has_cuda_provider
from ...ops.im_info import get_padded_shape
from . import Candidates
from .decoding import create_decoder
from .forking import leak_object, register_child_hook
from .normalization import Normalizer
from .openvino import compile_openvino, get_bucketed_width, is_core_inherited

GRAPH_RUNTIMES = ("openvino", "onnxruntime")
_PROBE_SHAPE = (64, 96)

_backends: weakref.WeakSet[GraphBackend] = weakref.WeakSet()


def is_quantized(dense: onnx.ModelProto) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in dense.graph.node)


def choose_runtime(dense: onnx.ModelProto) -> str:
    """With dynamic shapes, ONNX Runtime is the faster in float32, and OpenVINO in int8."""
    return "openvino" if is_quantized(dense) and find_spec("openvino") else "onnxruntime"


class GraphBackend:
    """The `Backend` for a graph whose outputs are the dense predictions."""

    def __init__(self, dense: onnx.ModelProto, card: ModelCard, runtime: str | None, batch_size: int) -> None:
        self.name = "onnxruntime" if is_core_inherited() else runtime or choose_runtime(dense)
        self._use_cuda = self.name == "onnxruntime" and has_cuda_provider()
        # More padding changes scores slightly, so float models, and formats 1 and 2, keep their exact shapes.
        self._uses_buckets = self.name == "openvino" and is_quantized(dense) and card.min_factor is not None
        self._core_count = get_cpu_count()
        self.concurrency = 2 if self._use_cuda else self._core_count
        self.batch_size = batch_size if self._use_cuda else 1

        self._normalize = Normalizer(dense, card.pad_colour)
        map_names = find_prediction_maps(dense.graph)
        self._convolutions = self._normalize.extract_next_stage(dense, map_names).SerializeToString()
        self._compiled: dict[int, GraphFunction] = {}  # by thread count
        self._compile_lock = threading.Lock()
        probe = self._normalize([np.zeros((*_PROBE_SHAPE, 3), np.uint8)], _PROBE_SHAPE)
        maps = self._get_compiled(self._core_count)(probe)
        self._decode = create_decoder(dense, map_names, [x.shape[1:] for x in maps])
        _backends.add(self)

    def predict(
        self, images: Sequence[np.ndarray], im_info: np.ndarray, min_score: float, single_core: bool = False
    ) -> list[Candidates]:
        convolve = self._get_compiled(1 if single_core and not self._use_cuda else self._core_count)
        height, width = get_padded_shape(images[0])
        maps = convolve(self._normalize(images, (height, get_bucketed_width(width) if self._uses_buckets else width)))
        return [self._decode([x[index] for x in maps], row, min_score) for index, row in enumerate(im_info)]

    def _get_compiled(self, thread_count: int) -> GraphFunction:
        with self._compile_lock:
            if thread_count not in self._compiled:
                self._compiled[thread_count] = (
                    compile_openvino(self._convolutions, thread_count, self._core_count // thread_count)
                    if self.name == "openvino"
                    else compile_onnxruntime(self._convolutions, thread_count, self._use_cuda)
                )
            return self._compiled[thread_count]

    def _reset_after_fork(self) -> None:
        leak_object(self._compiled)
        self._compiled, self._compile_lock = {}, threading.Lock()
        self.name, self._use_cuda = "onnxruntime", False  # neither OpenVINO nor CUDA can restart in a forked child


def _reset_backends_after_fork() -> None:
    for backend in _backends:
        backend._reset_after_fork()


register_child_hook(_reset_backends_after_fork)
