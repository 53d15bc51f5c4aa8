"""Maps wall-clock time and real iterations to a position in a config's schedule."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

# Keys of the message hub: the `get_time()` at which the run's command began, and the state of a time-budgeted loop.
START_TIME_KEY = "start_time"
SCHEDULE_STATE_KEY = "schedule_state"


def get_time() -> float:
    """Read the clock that all time budgets use."""
    return monotonic()


class TimeBudget:
    """A limit in seconds, or None for no limit, on the time since `start_time` plus `previous_seconds`."""

    def __init__(self, seconds: float | None, start_time: float, previous_seconds: float = 0) -> None:
        self.seconds = seconds
        self._origin = start_time - previous_seconds

    @property
    def elapsed_seconds(self) -> float:
        return get_time() - self._origin

    @property
    def remaining_seconds(self) -> float:
        return float("inf") if self.seconds is None else self.seconds - self.elapsed_seconds


class Schedule:
    """A position, counted in the config's own iterations, and the parameter schedulers that follow it.

    One real iteration can be worth many of the config's, or a fraction of one.
    """

    def __init__(self, length: int, epoch_length: int) -> None:
        self.length = length
        self.epoch_length = epoch_length
        self.position = 0.0
        self._planned_position = 0.0
        self._planned_iterations = range(length)

    @property
    def fraction(self) -> float:
        return self.position / self.length

    @property
    def is_finished(self) -> bool:
        return self.position >= self.length

    def plan(self, iterations: range) -> None:
        """Spread the rest of the schedule evenly over these real iterations."""
        self._planned_position = self.position
        self._planned_iterations = iterations

    def advance(self, iteration: int, schedulers: Sequence[Any]) -> None:
        """Move to the position after the real iteration of this index, and step `schedulers` there."""
        previous = self.position
        completed = iteration + 1 - self._planned_iterations.start
        if completed >= len(self._planned_iterations):
            self.position = self.length
        else:
            remainder = self.length - self._planned_position
            self.position = self._planned_position + completed * remainder / len(self._planned_iterations)
        # Chained schedulers modify each other's values, so they are stepped in turn.
        for step in range(int(previous) + 1, int(self.position) + 1):
            for scheduler in schedulers:
                if scheduler._global_step < (step // self.epoch_length if scheduler.by_epoch else step):
                    scheduler.step()


def list_schedulers(runner: Any) -> list[Any]:
    """Return the runner's parameter schedulers. It keeps a dict of lists if there are several optimizers."""
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):
        return [scheduler for group in schedulers.values() for scheduler in group]
    return list(schedulers)
