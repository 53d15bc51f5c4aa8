"""Chooses and locks the directory of a training run, so that no run overwrites another."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError

MODEL_FILE = "model.pth"
RESUME_FILE = "resume.pth"
CURVES_FILE = "curves.png"


def holds_run(directory: Path) -> bool:
    return (directory / MODEL_FILE).exists() or (directory / RESUME_FILE).exists()


def _iter_default_directories(name: str) -> Iterator[Path]:
    return (Path("work_dirs", name if number == 1 else f"{name}-{number}") for number in count(1))


def find_latest_work_dir(name: str) -> Path:
    """Return the default directory of a config's latest run, even if that run was killed before its first save."""
    candidates = list(islice(_iter_default_directories(name), 1000))
    return next((directory for directory in reversed(candidates) if directory.is_dir()), candidates[0])


@contextmanager
def lock_work_dir(requested: Path | None, name: str, resuming: bool) -> Iterator[Path]:
    """Lock the `requested` directory, or else the first free one of work_dirs/NAME, NAME-2 and so on."""
    for directory in _iter_default_directories(name) if requested is None else [requested]:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            cause = "another run is training there. Choose another `work_dir`"
            continue
        try:
            if resuming or not holds_run(directory):
                for partial_file in directory.glob(".*.pth.*.partial"):  # of a save that was killed
                    partial_file.unlink()
                yield directory
                return
        finally:
            lock.release()
        cause = "holds another run's model. Choose another `work_dir`, or continue that run with `resume`"
    raise InputError(f"{requested}: {cause}")
