"""Traced graphs of checkpoints, kept in the user's cache directory so that reopening one needs no torch.

The cache is optional: an entry that is missing, damaged or unwritable only costs another trace.
"""

import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

import onnx
import platformdirs

from .. import __version__
from ..checkpoint.metadata import ModelCard
from ..errors import InputError
from ..export.graph import read_graph
from ..io.files import atomic_write
from ..ops.suppression import NMSConfig

MAX_ENTRIES = 8
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_TRACED_PACKAGES = ("checkpoint", "export", "models", "ops")  # the code that a traced graph depends on


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("crowd_yolo_mmdet") / "graphs"


def compute_cache_key(checkpoint: bytes) -> str:
    """Hash the checkpoint's content, and the source code, which may change within a version in an editable install."""
    digest = hashlib.sha256(checkpoint)
    digest.update(__version__.encode())
    for package in _TRACED_PACKAGES:
        for source in sorted((_PACKAGE_DIRECTORY / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _get_entry_name(key: str, graph: bytes) -> str:
    """The name holds a checksum of the graph, because damaged weights would still parse."""
    return f"{key}-{zlib.crc32(graph):08x}.onnx"


def read_cached_graph(key: str) -> tuple[onnx.ModelProto, ModelCard, NMSConfig] | None:
    """Return what `read_graph` does, or None if there is no intact entry."""
    for path in get_cache_directory().glob(f"{key}-*.onnx"):
        with suppress(OSError, InputError):
            if path.name == _get_entry_name(key, path.read_bytes()):
                with suppress(OSError):
                    os.utime(path)  # eviction is least recently used first
                return read_graph(path)
    return None


def write_cached_graph(key: str, graph: bytes) -> None:
    directory = get_cache_directory()
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the weights may be confidential
        with atomic_write(directory / _get_entry_name(key, graph), durable=False) as temporary_path:
            temporary_path.write_bytes(graph)
        for path in sorted(directory.glob("*.onnx"), key=lambda path: path.stat().st_mtime_ns)[:-MAX_ENTRIES]:
            path.unlink()
