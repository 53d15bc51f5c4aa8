"""Timing and printing, shared by the benchmarks."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))


@dataclass
class Row:
    """Our seconds for a task, and a peer's from the same run."""

    task: str
    ours: float
    peer_name: str = ""
    peer: float | None = None
    note: str = ""
    ap: float | None = None  # of the model that was timed

    def to_markdown(self) -> str:
        comparison = (
            f"{self.peer_name} | {_format_duration(self.peer)} | {self.peer / self.ours:.1f}x" if self.peer else " | | "
        )
        note = self.note if self.ap is None else f"AP {self.ap:.1f}, {self.note}"
        return f"| {self.task} | {_format_duration(self.ours)} | {comparison} | {note} |"


def _format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a new process, because the allocator's settings and the peak memory persist."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_interleaved(
    *functions: Callable[[], object], repeats: int = 5, warm: bool = True, settle: float = 0
) -> list[float]:
    """Each function's median seconds. Runs are interleaved, so that varying machine load affects all alike.

    Before each run, a function runs untimed for `settle` seconds, while the last one's idle threads stop spinning.
    """
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(repeats + warm):
        for function, samples in zip(functions, times, strict=True):
            settled = time.perf_counter() + settle
            while time.perf_counter() < settled:
                function()
            started = time.perf_counter()
            function()
            samples.append(time.perf_counter() - started)
    return [statistics.median(samples[warm:]) for samples in times]


def time_function(function: Callable[[], object], repeats: int = 5, warm: bool = True) -> float:
    return time_interleaved(function, repeats=repeats, warm=warm)[0]
