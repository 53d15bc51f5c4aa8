"""Keeping the runtimes usable in a forked child, which inherits their thread pools without the threads."""

import ctypes
import os
from collections.abc import Callable


def leak_object(value: object) -> None:
    """Keep `value` from ever being destroyed. A pool's destructor would wait forever for the parent's threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def register_child_hook(hook: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # not on Windows
        os.register_at_fork(after_in_child=hook)
