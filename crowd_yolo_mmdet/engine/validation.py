"""Decides which of a schedule's validations a run with a time budget can afford."""

import itertools
from typing import Any

import torch
from mmengine.hooks import EarlyStoppingHook

from .distributed import reduce_max
from .schedule import TimeBudget, get_time, list_schedulers


def _is_validation_monitored(runner: Any) -> bool:
    """Whether early stopping, `save_best` or a plateau scheduler acts on the validation metrics."""
    hooks = (isinstance(hook, EarlyStoppingHook) or getattr(hook, "save_best", None) for hook in runner.hooks)
    return any(hooks) or any(getattr(scheduler, "need_val_args", False) for scheduler in list_schedulers(runner))


class Validator:
    """Runs and times the runner's validation loop, if it has one.

    Neither running nor estimating changes torch's random state, so a seeded run does not depend on their timing.

    Attributes:
        expected_seconds: The duration of one validation, estimated until it has been measured.
    """

    def __init__(self, runner: Any, budget: TimeBudget, max_time_fraction: float) -> None:
        self.runner = runner
        self.budget = budget
        self.max_time_fraction = max_time_fraction
        self.expected_seconds = 0.0
        self._total_seconds = 0.0
        self._start_iteration = runner.iter
        self._last_iteration: int | None = None

    @torch.no_grad()
    def estimate_duration(self) -> None:
        """Time a second batch. The first one includes costs that do not recur, such as compilation."""
        if self.runner.val_loop is None:
            return
        loader = self.runner.val_loop.dataloader
        times = [get_time()]
        self.runner.model.eval()
        with torch.random.fork_rng(devices=[]):
            for batch in itertools.islice(itertools.chain(loader, loader), 2):
                self.runner.model.val_step(batch)
                times.append(get_time())
        if len(times) > 1:
            self.expected_seconds = (times[-1] - times[-2]) * len(loader)

    def is_affordable(self, min_iteration_gap: int) -> bool:
        """Whether to run an intermediate validation. All ranks must call this, and get the same answer.

        Monitored metrics are computed at least `min_iteration_gap` iterations apart, whatever fraction of the time that
        takes. Others may take up to `max_time_fraction` of it.
        """
        if _is_validation_monitored(self.runner):
            is_allowed = self.runner.iter - (self._last_iteration or self._start_iteration) >= min_iteration_gap
        else:
            allowance = self.max_time_fraction * self.budget.elapsed_seconds
            is_allowed = self._total_seconds + self.expected_seconds <= allowance
        leaves_time = self.budget.remaining_seconds > 3 * self.expected_seconds  # for training, and the last one
        return not reduce_max(not (is_allowed and leaves_time))

    def validate(self) -> None:
        """Validate the current weights, unless that has been done."""
        if self.runner.val_loop is None or self._last_iteration == self.runner.iter:
            return
        start_time = get_time()
        with torch.random.fork_rng(devices=[]):
            self.runner.val_loop.run()
        self.expected_seconds = get_time() - start_time
        self._total_seconds += self.expected_seconds
        self._last_iteration = self.runner.iter
