"""Defers SIGINT and SIGTERM to a point where the training state can be saved."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Launchers forward a signal that the process group has already received, so a quick repeat is no second request.
_REPEAT_SECONDS = 3


class DeferredInterrupt:
    """Records signals instead of raising. Only a later, second Ctrl-C raises KeyboardInterrupt at once.

    Python delivers signals to the main thread alone, so on another thread this does nothing.

    Attributes:
        immediate_error: While it is set, any signal raises it at once.
    """

    def __init__(self) -> None:
        self.immediate_error: BaseException | None = None
        self._pid = os.getpid()
        self._request_time: float | None = None
        self._previous_handlers: dict[int, Any] = {}

    @property
    def is_requested(self) -> bool:
        return self._request_time is not None

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            _restore_sigterm_in_children()
            self._previous_handlers = {number: signal.signal(number, self) for number in _SIGNALS}

    def uninstall(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def __call__(self, number: int, _: object) -> None:
        if self._request_time is None:
            self._request_time = time.monotonic()
            if self.immediate_error is not None and os.getpid() == self._pid:
                raise self.immediate_error
        elif number == signal.SIGINT and time.monotonic() - self._request_time > _REPEAT_SECONDS:
            raise KeyboardInterrupt


@functools.cache
def _restore_sigterm_in_children() -> None:
    """Let SIGTERM end forked processes again, or `multiprocessing.Pool.terminate` would wait for ever.

    It is blocked across the fork, since Python discards a signal that reaches the child before its hooks have run.
    """
    if not hasattr(os, "register_at_fork"):
        return
    masks = threading.local()

    def block() -> None:
        masks.previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.previous)

    def reset_and_unblock() -> None:
        if isinstance(signal.getsignal(signal.SIGTERM), DeferredInterrupt):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset_and_unblock)


def _exit_on_parent_sigterm(parent_pid: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent_pid:
        pass
    os._exit(0)


class _WorkerInitializer:
    def __init__(self, initialize: Callable[[int], None] | None) -> None:
        self.initialize = initialize

    def __call__(self, worker_id: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):  # SIGTERM cannot simply be ignored: the parent stops its workers with it
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_exit_on_parent_sigterm, args=[os.getppid()], daemon=True).start()
        if self.initialize is not None:
            self.initialize(worker_id)


def shield_workers(dataloader: Any) -> None:
    """Make the loader's future workers survive signals sent to the whole process group.

    Otherwise torch raises in the main process as soon as a worker dies, possibly in the middle of an iteration.
    """
    if not isinstance(dataloader.worker_init_fn, _WorkerInitializer):
        dataloader.worker_init_fn = _WorkerInitializer(dataloader.worker_init_fn)
