"""Keeps training on a CPU fast beside other busy processes."""

import math
import os
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.device import get_device
from mmengine.hooks import Hook

from ...cpu_count import get_cpu_count

_SAMPLE_SECONDS = 0.5
# A core counts as taken once other processes use this fraction of it.
_TAKEN_FRACTION = 0.4


def _read_foreign_cpu_seconds() -> float:
    """Return the time that other processes have run on this process's CPUs, up to a constant."""
    names = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(value) for row in rows if row[0] in names for value in row[1:4])  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def measure_foreign_load(stop: threading.Event) -> float | None:
    """Return the number of cores that other processes use during one sample, or None once `stop` is set."""
    start_time = time.monotonic()
    start_seconds = _read_foreign_cpu_seconds()
    if stop.wait(_SAMPLE_SECONDS):
        return None
    return (_read_foreign_cpu_seconds() - start_seconds) / (time.monotonic() - start_time)


class SpinThrottle:
    """While it is enabled, OpenMP's threads sleep at a barrier instead of spinning for milliseconds.

    A spinning thread occupies the core that the thread it waits for needs. libgomp reads GOMP_SPINCOUNT only once, but
    it is documented to spin just 100 times while there are more OpenMP threads than CPUs. So this keeps idle thread
    pools alive. Unlike a change of the thread count, it has no effect on numerical results.
    """

    def __init__(self) -> None:
        self._release = threading.Event()
        self._owners: list[threading.Thread] = []

    def set_enabled(self, enabled: bool) -> None:
        if not enabled:
            self._release.set()
            while self._owners:
                self._owners.pop().join()
        elif not self._owners and (pool_size := torch.get_num_threads() - 1):
            self._release.clear()
            for _ in range(math.ceil(len(os.sched_getaffinity(0)) / pool_size)):
                self._owners.append(threading.Thread(target=self._own_pool, name="spin-throttle", daemon=True))
                self._owners[-1].start()

    def _own_pool(self) -> None:
        torch.ones(1 << 17)  # large enough for a parallel region, which gives this thread its pool
        self._release.wait()


@HOOKS.register_module()
class CpuTuningHook(Hook):
    """Caps torch's threads by the container's quota, and stops them from spinning while other processes need the cores.

    In a run of a set duration, whose result depends on the machine anyway, it also gives up the threads that have no
    core. It acts only when training on a CPU under Linux, and undoes its settings afterwards.
    """

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._free_core_count: int | None = None

    def before_train(self, runner: Any) -> None:
        initial_thread_count = torch.get_num_threads()
        if sys.platform != "linux" or get_device() != "cpu" or initial_thread_count == 1:
            return
        self._thread_count = min(initial_thread_count, get_cpu_count())
        torch.set_num_threads(self._thread_count)
        throttle = SpinThrottle()
        throttle.set_enabled(True)  # until the load is known
        stop = threading.Event()
        monitor = threading.Thread(target=self._monitor_load, args=[throttle, stop], name="cpu-monitor", daemon=True)
        monitor.start()
        self._cleanup.callback(torch.set_num_threads, initial_thread_count)
        self._cleanup.callback(throttle.set_enabled, False)
        self._cleanup.callback(monitor.join)
        self._cleanup.callback(stop.set)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._free_core_count is not None and getattr(runner.train_loop, "minutes", None) is not None:
            thread_count = max(1, min(self._thread_count, self._free_core_count))
            if thread_count != torch.get_num_threads():
                torch.set_num_threads(thread_count)

    def after_run(self, runner: Any) -> None:
        self._cleanup.close()

    after_train_error = after_run

    def _monitor_load(self, throttle: SpinThrottle, stop: threading.Event) -> None:
        while (load := measure_foreign_load(stop)) is not None:
            self._free_core_count = len(os.sched_getaffinity(0)) - math.floor(load + 1 - _TAKEN_FRACTION)
            throttle.set_enabled(self._free_core_count < self._thread_count)
