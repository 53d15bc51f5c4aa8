"""Opening a `model.pth` or an export in the backend that suits it. torch is imported only if it is needed."""

import ctypes
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..checkpoint.metadata import ModelCard
from ..errors import InputError
from ..export.graph import assemble_graph, read_graph
from ..ops.suppression import NMSConfig
from .backends import Backend
from .backends.graph import GRAPH_RUNTIMES, GraphBackend, is_quantized
from .graph_cache import compute_cache_key, read_cached_graph, write_cached_graph

if TYPE_CHECKING:
    from ..export.network import DenseNetwork

# A model with a module from any other package is not cached, because that plugin's code is not in the cache key.
_CACHEABLE_PACKAGES = {"crowd_yolo_mmdet", "mmcv", "mmdet", "mmengine", "timm", "torch"}


class LoadedModel(NamedTuple):
    backend: Backend
    card: ModelCard
    nms_config: NMSConfig
    get_network: Callable[[], DenseNetwork] | None  # None for an export
    is_quantized: bool = False


def load_model(
    path: str | Path, device: str | None, runtime: str | None, batch_size: int, half: bool | None
) -> LoadedModel:
    """For the arguments, see `Detector`."""
    if runtime not in (None, "torch", *GRAPH_RUNTIMES):
        raise InputError(f"`runtime` must be torch, {' or '.join(GRAPH_RUNTIMES)}, not {runtime!r}")
    if Path(path).suffix.lower() == ".onnx":
        if runtime == "torch" or device not in (None, "cpu"):
            raise InputError(f"{path}: to run in torch or on a chosen device, use the model.pth that it came from")
        dense, card, nms_config = read_graph(path)
        return LoadedModel(GraphBackend(dense, card, runtime, batch_size), card, nms_config, None, is_quantized(dense))

    device = device or _get_default_device()
    uses_graph = runtime in GRAPH_RUNTIMES or (runtime is None and str(device) == "cpu")
    content = _read_checkpoint(path) if uses_graph else b""
    if uses_graph and (cached := read_cached_graph(compute_cache_key(content))):
        dense, card, nms_config = cached
        backend = GraphBackend(dense, card, runtime, batch_size)
        return LoadedModel(backend, card, nms_config, partial(_load_network_from_bytes, content))

    from ..export.network import load_network
    from ..export.trace import trace_network
    from .backends.torch import TorchBackend

    network, card = load_network(path)
    nms_config = network.suppression
    if uses_graph:
        try:
            dense = trace_network(network)
        except InputError:
            if runtime is not None:  # otherwise a model that cannot be traced still runs, in torch
                raise
        else:
            packages = {type(module).__module__.partition(".")[0] for module in network.modules()}
            # A training run may have replaced the file since `content` was read.
            if packages <= _CACHEABLE_PACKAGES and _read_checkpoint(path) == content:
                write_cached_graph(
                    compute_cache_key(content), assemble_graph(dense, card, nms_config).SerializeToString()
                )
            return LoadedModel(GraphBackend(dense, card, runtime, batch_size), card, nms_config, lambda: network)
    return LoadedModel(TorchBackend(network, card, device, batch_size, half), card, nms_config, lambda: network)


def _read_checkpoint(path: str | Path) -> bytes:
    """Return the file's content, or nothing if it is unreadable: `load_network` then reports why."""
    with suppress(OSError):
        if (file := Path(path).expanduser()).is_file():
            return file.read_bytes()
    return b""


def _load_network_from_bytes(content: bytes) -> DenseNetwork:
    """The original file may have been replaced or deleted since it was opened."""
    from ..export.network import load_network

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pth")
        path.write_bytes(content)
        return load_network(path)[0]


def _get_default_device() -> str:
    """Without a CUDA or ROCm driver there is no GPU, which is known without importing torch."""
    if not Path("/dev/kfd").exists():
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
