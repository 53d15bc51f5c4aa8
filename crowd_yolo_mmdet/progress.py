"""Progress: a bar on a terminal's standard error, and otherwise an occasional log record."""

import logging
from datetime import timedelta
from time import monotonic
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

logger = logging.getLogger(__name__)

_FIRST_LOG_SECONDS = 5
_LOG_INTERVAL_SECONDS = 30


class ProgressBar:
    """A context manager. It is silent unless the package's INFO logs are enabled, as they are in the commands.

    The time remaining is estimated from the speed over the last 30 seconds.
    """

    def __init__(self, title: str, total: float, done: float = 0, visible: bool = True) -> None:
        self.title = title
        self.total = total
        self.visible = visible and logger.isEnabledFor(logging.INFO)
        console = Console(stderr=True)
        columns = TextColumn(title), BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        is_drawn = self.visible and console.is_terminal
        self._bar = Progress(*columns, console=console, refresh_per_second=2, disable=not is_drawn, get_time=monotonic)
        self._bar.add_task("", total=total, completed=done)  # type: ignore[arg-type]
        self._task = self._bar.tasks[0]

    def __enter__(self) -> Self:
        self._next_log_time = monotonic() + _FIRST_LOG_SECONDS
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def reset_speed(self) -> None:
        """Forget the speed so far, because the work has changed."""
        self._bar.reset(self._task.id, completed=self._task.completed)  # type: ignore[arg-type]

    def show(self, done: float, status: str = "", remaining_seconds: float | None = None) -> None:
        """Update the bar. `remaining_seconds` replaces the estimate."""
        self._bar.update(self._task.id, completed=done)
        if remaining_seconds is None:
            remaining_seconds = self._task.time_remaining
        remaining = "" if remaining_seconds is None else f"{timedelta(seconds=round(min(remaining_seconds, 1e8)))} left"
        text = f"{remaining}  {status}".strip()
        self._bar.update(self._task.id, description=text)
        if self.visible and self._bar.disable and monotonic() >= self._next_log_time:
            self._next_log_time = monotonic() + _LOG_INTERVAL_SECONDS
            logger.info(f"{self.title} {done / self.total:4.0%}  {text}")
