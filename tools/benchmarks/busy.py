"""The rate of training alone, and beside one busy process. Run it on two otherwise idle cores."""

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from harness import Row
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from crowd_yolo_mmdet import train_detector
from crowd_yolo_mmdet.cli.process import reuse_freed_memory

# Phases alternate, so that drift affects both alike. The start of each is untimed: caches fill, and threads adapt.
PHASES = ("warm-up", "alone", "busy", "alone", "busy")
PHASE_SECONDS = 12
SETTLE_SECONDS = 2


class MeasurementFinishedError(Exception):
    pass


@HOOKS.register_module()
class BusyPhaseHook(Hook):
    """Times whole iterations, loading included, and runs a busy process during the phases of that name."""

    iteration_seconds: dict[str, list[float]]

    def __init__(self) -> None:
        self.processes = ExitStack()

    def before_train(self, runner: Any) -> None:
        BusyPhaseHook.iteration_seconds = defaultdict(list)
        self.phases = iter(PHASES)
        self.start_phase()

    def start_phase(self) -> None:
        self.processes.close()
        if (phase := next(self.phases, None)) is None:
            raise MeasurementFinishedError
        if phase == "busy":
            process = self.processes.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            self.processes.callback(process.kill)
        self.phase = phase
        self.phase_start = self.iteration_start = time.perf_counter()

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        now = time.perf_counter()
        is_timed = self.iteration_start - self.phase_start > SETTLE_SECONDS
        if is_timed:
            self.iteration_seconds[self.phase].append(now - self.iteration_start)
        self.iteration_start = now
        if is_timed and now - self.phase_start > PHASE_SECONDS:
            self.start_phase()

    def after_train_error(self, runner: Any) -> None:
        self.processes.close()


def run_benchmark(data: Path, config: Path, scratch: Path) -> Iterator[Row]:
    """A timed run may give up threads. An untimed one keeps them all, so that its result is reproducible."""
    reuse_freed_memory()
    options = {"default_hooks.busy_phases": {"type": "BusyPhaseHook"}, "train_cfg.val_begin": 10**9}
    for name, minutes in (("--minutes", 600), ("--epochs", None)):
        with suppress(MeasurementFinishedError):
            train_detector(config, data=data, work_dir=scratch / name, minutes=minutes, cfg_options=options)
        alone, busy = (statistics.mean(BusyPhaseHook.iteration_seconds[phase]) for phase in ("alone", "busy"))
        task = f"A training iteration with `{name}`, beside a busy process"
        yield Row(task, busy, "the same, alone", alone, f"keeps {alone / busy:.0%} of its rate")
