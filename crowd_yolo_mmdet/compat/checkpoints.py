"""Loads checkpoints from files and URLs with `weights_only=True`, on every route that MMEngine has.

Besides weights, published checkpoints hold log buffers, NumPy arrays and the settings of their run, which torch's
`weights_only` loader rejects. Those few data types are allowed for the duration of one call.
"""

import argparse
import hashlib
import pickle
import re
import threading
from collections import OrderedDict
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse

import mmengine.runner.checkpoint
import mmengine.utils.dl_utils
import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner.checkpoint import CheckpointLoader

from ..errors import InputError
from .legacy_format import convert_to_zip, is_legacy_format

# torch keeps its allow-list in a global variable.
_ALLOW_LIST_LOCK = threading.Lock()
# Settings are stored in these dict subclasses. Each is loaded as an OrderedDict.
_DICT_SUBCLASSES = (
    "addict.addict.Dict",
    "easydict.EasyDict",
    "mmcv.utils.config.ConfigDict",
    "mmengine.config.config.ConfigDict",
    "yacs.config.CfgNode",
)
_URL = re.compile(r"[\w:-]+://")
_HASHED_FILE_NAME = re.compile(r"[-_][0-9a-f]{8,}\.")


def _get_buffer_statistic(owner: Any, name: str) -> Any:
    """Stand in for `getattr`, which a checkpoint uses only to name a log buffer's statistics."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r}")
    return getattr(owner, name)


def _get_safe_globals() -> list[Any]:
    rebuilders = {"_reconstruct": np.zeros(1).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    return [
        HistoryBuffer,
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhiIlLqefd"},
        *[(f, f"numpy.{core}.multiarray.{name}") for name, f in rebuilders.items() for core in ("core", "_core")],
        *[(OrderedDict, name) for name in _DICT_SUBCLASSES],
        (_get_buffer_statistic, "builtins.getattr"),
    ]


def _describe_failure(error: Exception) -> str:
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it holds Python objects that could run code ({match[1]})"
    return f"it is damaged, is in another format, or holds objects that could run code ({type(error).__name__})"


def load_from_local(filename: str | Path, map_location: Any = "cpu", source: object = None) -> Any:
    """Read a checkpoint file that holds only tensors and plain data. `source` replaces its name in errors."""
    path = Path(filename).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with path.open("rb") as file:
        try:
            content = convert_to_zip(file) if is_legacy_format(file) else path
            with _ALLOW_LIST_LOCK:
                already_safe = torch.serialization.get_safe_globals()
                with torch.serialization.safe_globals([x for x in _get_safe_globals() if x not in already_safe]):
                    checkpoint = torch.load(content, map_location, weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            cause = _describe_failure(error)
            raise InputError(f"{source or path}: not a checkpoint that can be read safely: {cause}") from error
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("meta"), dict):
        checkpoint["meta"].pop("config", None)  # `Runner.resume` would execute this text
    return checkpoint


def load_url(url: str, model_dir: str | None = None, map_location: Any = "cpu", progress: bool = True) -> Any:
    """Read a checkpoint through torch's download cache. Replaces `torch.hub.load_state_dict_from_url`."""
    directory = Path(model_dir or Path(torch.hub.get_dir(), "checkpoints"))
    name = PurePosixPath(urlparse(url).path).name
    path = directory / name
    if not path.is_file() and not _HASHED_FILE_NAME.search(name):
        # torch caches by file name alone, so two URLs that end in model.pth would share their weights.
        path = directory / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"
    if path.is_file():
        return load_from_local(path, map_location)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(url, str(path), progress=progress)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"could not download {url}: {error}. Without a network, save that file as {directory / name}"
        ) from error
    try:
        return load_from_local(path, map_location, source=url)
    except InputError:
        path.unlink(missing_ok=True)  # an error page or a partial download must not stay in the cache
        raise


def load(source: str | Path, map_location: Any = "cpu") -> Any:
    """Read a checkpoint from a file, or from any URL that MMEngine knows, such as `torchvision://resnet50`."""
    if not isinstance(source, str) or not _URL.match(source):
        return load_from_local(source, map_location)
    try:
        return CheckpointLoader._get_checkpoint_loader(source)(source, map_location)
    except KeyError as error:
        raise InputError(f"{source}: MMEngine's model zoo has no weights of this name") from error


def install() -> None:
    CheckpointLoader.register_scheme("", load_from_local, force=True)
    # The http, torchvision, open-mmlab and mmcls schemes all end here. The others use torch's default, `weights_only`.
    mmengine.runner.checkpoint.load_url = load_url
    mmengine.utils.dl_utils.load_url = load_url
