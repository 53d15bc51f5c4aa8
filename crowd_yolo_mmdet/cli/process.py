"""Process-wide settings, which only the commands make."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import threading
from typing import NoReturn

_YOUNG_COLLECTION_THRESHOLD = 50_000  # allocations, instead of Python's 2,000
_FULL_COLLECTION_THRESHOLD = 500  # collections of the middle generation, instead of 10
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def reduce_garbage_collection() -> None:
    """Make the collector traverse torch's objects and a data set's boxes less often, which takes seconds in all."""
    gc.set_threshold(_YOUNG_COLLECTION_THRESHOLD, gc.get_threshold()[1], _FULL_COLLECTION_THRESHOLD)


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping large blocks after each iteration, only to fault every page in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)


def exit_process(status: int) -> NoReturn:
    """Exit in the interpreter's own order, but without tearing down torch's modules, which takes two seconds."""
    if "torch" not in sys.modules:
        sys.exit(status)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
