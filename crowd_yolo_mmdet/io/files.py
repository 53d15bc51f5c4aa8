"""Output files: checked before any work starts, and written atomically."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

from ..errors import InputError
from .discovery import has_image_suffix

_HEADER_BYTES = 4096


class OutputKind(Enum):
    """A kind of file that this package writes, with a pattern that matches the start of such a file."""

    RESULTS = "a list of detections", rb'\s*\[\s*(\]|\{(?=\s*"(image_id|category|bbox|score|file_name))(?=.*"score"))'
    VERDICTS = "a table of verdicts", rb'(\xef\xbb\xbf)?"?file_name"?,"?verdict'
    ONNX = "an ONNX model", rb"\x08.[\x12\x1a\x22\x28\x32\x3a]"
    CHECKPOINT = "a checkpoint", rb"PK\x03\x04.{26}[^/]*/data\.pkl"
    HTML = "an HTML page", rb"(?i)\s*<!doctype html"

    def __init__(self, description: str, pattern: bytes) -> None:
        self.description = description
        self.pattern = re.compile(pattern, re.DOTALL)


def check_output_file(path: str | Path, kind: OutputKind, inputs: Iterable[str | Path | None] = ()) -> None:
    """Raise InputError unless `path` is writable, and is new, empty or an existing regular file of the same `kind`.

    Args:
        inputs: files that must not be replaced whatever their kind: the command's inputs and its other outputs.
    """
    path = Path(path)
    if path.is_symlink():
        raise InputError(f"{path} is a link, which an output never replaces; give the name of a file to write")
    if path.exists() and not path.is_file():
        description = "a directory" if path.is_dir() else "a pipe or a device"
        raise InputError(f"{path} is {description}; give the name of a file to write")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not kind.pattern.match(file.read(_HEADER_BYTES)):
                raise InputError(f"{path} exists and is not {kind.description}, so it is not replaced")
    if has_image_suffix(path):
        raise InputError(f"{path} is the name of an image, but the output is {kind.description}")
    if any(other is not None and _is_same_file(path, Path(other)) for other in inputs):
        raise InputError(f"{path} is also an input or another output, so it is not replaced")
    check_output_directory(path.parent)


def check_output_directory(path: str | Path) -> None:
    """Raise InputError unless `path` is a writable directory or can be created as one."""
    path = Path(path).absolute()
    existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not existing.is_dir():
        raise InputError(f"{existing} is not a directory, so nothing can be written in it")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing}: the directory is not writable")


def _is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


@contextmanager
def atomic_write(path: str | Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block ends without an error.

    Args:
        durable: whether to wait until the data is on the disk, so that it also survives a power failure.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names no file
        raise
    finally:
        temporary.unlink(missing_ok=True)


def get_relative_names(paths: Sequence[Path]) -> list[str]:
    """Each path from the deepest common directory: the bare name, where they are all in one."""
    if not paths:
        return []
    absolute = [Path(os.path.normpath(path.absolute())) for path in paths]
    common_directory = os.path.commonpath([path.parent for path in absolute])
    return [path.relative_to(common_directory).as_posix() for path in absolute]
