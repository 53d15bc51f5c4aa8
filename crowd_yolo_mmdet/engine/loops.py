"""Training loops that compress or stretch a config's schedule to a duration, or to a number of passes over the data."""

import math
from bisect import bisect
from collections.abc import Iterator
from typing import Any

from mmdet.registry import LOOPS
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch import nn

from ..errors import InputError
from .distributed import is_sync_iteration, reduce_max
from .schedule import SCHEDULE_STATE_KEY, START_TIME_KEY, Schedule, TimeBudget, get_time, list_schedulers
from .validation import Validator

# A time budget reserves the last validation, with this margin, and then saving, plotting and exiting. Those depend on
# the machine's speed and on the size of the data set, as the start-up time does.
_VALIDATION_MARGIN = 1.2
_SHUTDOWN_SECONDS = 2
_SHUTDOWN_FRACTION_OF_STARTUP = 0.15


class _ScheduleHook(ParamSchedulerHook):
    """Steps the schedulers by the loop's position. As a hook, it also serves a subclass that overrides `run`."""

    def before_train(self, runner: Any) -> None:
        runner.train_loop.start_schedule()

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        runner.train_loop.advance_schedule()

    def after_train_epoch(self, runner: Any) -> None:
        loop = runner.train_loop
        if loop.schedule.is_finished:  # any epochs that are left would be empty, so this is the last
            loop._epoch = loop.max_epochs - 1


class TimeBudgetLoop:
    """The part common to both loops. Without a limit they follow the schedule as MMEngine's loops do.

    `runner.iter` counts real iterations, and `runner.epoch` the schedule's epochs, so that a hook that acts at a given
    epoch does so at the same fraction of the run.

    Args:
        minutes: The duration of the run, including its last validation.
        epochs: Alternatively, the number of passes over the data.
        max_validation_fraction: The limit on the time that intermediate validations take, if the run is shortened or
            timed. It does not apply if early stopping, `save_best` or a plateau scheduler monitors them.
    """

    # Provided by MMEngine's loops.
    runner: Any
    dataloader: Any
    val_begin: int
    dynamic_intervals: list[int]
    dynamic_milestones: list[int]
    _epoch: int
    _iter: int
    _max_iters: int

    max_validation_fraction = 0.05

    def __init__(
        self,
        *args: Any,
        minutes: float | None = None,
        epochs: float | None = None,
        max_validation_fraction: float = max_validation_fraction,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.max_validation_fraction = max_validation_fraction
        self.set_limit(minutes, epochs)

    def set_limit(self, minutes: float | None, epochs: float | None) -> None:
        """Set the length of the run, before it starts."""
        if minutes is not None and epochs is not None:
            raise InputError("`minutes` and `epochs` both set the length of the run. Give only one")
        self.minutes = minutes
        self.epochs = epochs
        self.schedule = Schedule(self._max_iters, len(self.dataloader))
        self._start_time = self.runner.message_hub.get_info(START_TIME_KEY, get_time())
        self.runner.hooks[:] = [hook for hook in self.runner.hooks if not isinstance(hook, ParamSchedulerHook)]
        self.runner.register_hook(_ScheduleHook())

    def adopt_schedule(self, length: int, epoch_length: int) -> None:
        """Follow the schedule of a stored run instead of the config's."""
        self.schedule = Schedule(length, epoch_length)
        if isinstance(self, EpochBasedTrainLoop):
            self._max_epochs = math.ceil(length / epoch_length)

    @property
    def remaining_seconds(self) -> float | None:
        """The time until a timed run ends."""
        return None if self.minutes is None else max(self.budget.remaining_seconds, 0)

    def start_schedule(self) -> None:
        hub = self.runner.message_hub
        state = hub.get_info(SCHEDULE_STATE_KEY) or {"position": self._iter, "passes": self._epoch, "seconds": 0}
        self.schedule.position = min(state["position"], self.schedule.length)
        self._pass_count = state["passes"]
        self.budget = TimeBudget(self.minutes and 60 * self.minutes, self._start_time, state["seconds"])
        self.validator = Validator(self.runner, self.budget, self.max_validation_fraction)

        epoch_count = self.schedule.length / self.schedule.epoch_length
        pass_count = self.epochs or epoch_count
        self._limits_validation = self.minutes is not None or pass_count < epoch_count
        if len(self.dataloader) == self.schedule.epoch_length:
            self._plan_iterations(self._iter, pass_count * len(self.dataloader) - self._iter)
        else:  # the iterations so far had another batch size or data set
            self._plan_iterations(self._iter, pass_count * len(self.dataloader) * (1 - self.schedule.fraction))
        # Gradient accumulation shortens its last group if it knows the number of iterations.
        known_count = self._max_iters if self.minutes is None else -1
        self.runner.optim_wrapper.initialize_count_status(self.runner.model, self._iter, known_count)
        if self._limits_validation:
            self.validator.estimate_duration()
        self._shutdown_seconds = _SHUTDOWN_SECONDS + _SHUTDOWN_FRACTION_OF_STARTUP * (get_time() - self._start_time)
        self._first_iteration = self._iter
        self._restart_timer(self._iter)

    def advance_schedule(self) -> None:
        is_early = self._iter - self._first_iteration < 3  # the speed is not known yet
        if self.minutes is not None and (is_early or is_sync_iteration(self._iter)):
            self._plan_iterations(self._iter, 1 + self._estimate_remaining_iterations())
        self.schedule.advance(self._iter, list_schedulers(self.runner))
        state = {"position": self.schedule.position, "passes": self._pass_count, "seconds": self.budget.elapsed_seconds}
        self.runner.message_hub.update_info(SCHEDULE_STATE_KEY, state)

    def _plan_iterations(self, first_iteration: int, count: float) -> None:
        self._max_iters = first_iteration + max(math.ceil(round(count, 6)), 1)  # 0.07 * 100 exceeds 7
        self.schedule.plan(range(first_iteration, self._max_iters))
        self.runner.message_hub.update_info("max_iters", self._max_iters)

    def _restart_timer(self, iteration: int) -> None:
        self._timer_start = get_time()
        self._timer_iteration = iteration

    def _estimate_remaining_iterations(self) -> int:
        """Return how many more iterations fit in the budget at the recent speed of the slowest rank."""
        iteration_seconds = (get_time() - self._timer_start) / (self._iter + 1 - self._timer_iteration)
        self._restart_timer(self._iter + 1)
        reserve = _VALIDATION_MARGIN * self.validator.expected_seconds + self._shutdown_seconds
        count = max(self.budget.remaining_seconds - reserve, 0) / max(iteration_seconds, 1e-6)
        return int(-reduce_max(-count))

    def _generate_batches(self) -> Iterator[Any]:
        """Yield passes over the data without end, each in a new order."""
        while True:
            self._pass_count += 1
            for sampler in {self.dataloader.sampler, getattr(self.dataloader.batch_sampler, "sampler", None)}:
                if isinstance(sampler, InfiniteSampler):  # closing an iterator closes this generator for good
                    sampler.seed += self._pass_count
                    sampler.indices = sampler._indices_of_rank()
                elif sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(self._pass_count)
            batches = iter(self.dataloader)
            if (first_batch := next(batches, None)) is None:
                raise InputError("train_dataloader yields no batches")
            yield first_batch
            yield from batches

    def _validate_if_due(self, previous: int, current: int, unit_length: int) -> None:
        """Validate if `val_interval` has come round. The arguments are in its unit, of `unit_length` iterations."""
        self.val_interval = self.dynamic_intervals[bisect(self.dynamic_milestones, current + 1) - 1]
        if self.schedule.is_finished or current < self.val_begin:
            return
        if previous // self.val_interval == current // self.val_interval:
            return
        min_iteration_gap = min(self.val_interval * unit_length, len(self.dataloader))
        if not self._limits_validation or self.validator.is_affordable(min_iteration_gap):
            self.validator.validate()
            self._restart_timer(self._iter)


@LOOPS.register_module()
class TimeBudgetTrainLoop(TimeBudgetLoop, EpochBasedTrainLoop):
    """`EpochBasedTrainLoop` with the arguments of `TimeBudgetLoop`. It can resume in the middle of an epoch."""

    def run(self) -> nn.Module:
        self.runner.call_hook("before_train")
        while self._epoch < self._max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_if_due(self._epoch - 1, self._epoch, self.schedule.epoch_length)
        self.validator.validate()
        self.runner.call_hook("after_train")
        return self.runner.model

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        end = min((self._epoch + 1) * self.schedule.epoch_length, self.schedule.length)
        if self.schedule.position < end:
            self.runner.model.train()
        batches = self._generate_batches()  # a new iterator, because a hook may have switched the pipeline
        while self.schedule.position < end:
            # The index counts real iterations, so that LoggerHook's interval comes round in short epochs too.
            self.run_iter(self._iter % len(self.dataloader), next(batches))
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


@LOOPS.register_module()
class TimeBudgetIterTrainLoop(TimeBudgetLoop, IterBasedTrainLoop):
    """`IterBasedTrainLoop` with the arguments of `TimeBudgetLoop`."""

    def run(self) -> nn.Module:
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        self.dataloader_iterator = self._generate_batches()
        while not (self.schedule.is_finished or self.stop_training):
            previous = int(self.schedule.position)
            self.runner.model.train()
            self.run_iter(next(self.dataloader_iterator))
            self._validate_if_due(previous, int(self.schedule.position), 1)
        self.validator.validate()
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")
        return self.runner.model


def add_time_budget(loop_class: type) -> type | None:
    """Return a subclass of `loop_class` that has a time budget, or None unless it extends one of MMEngine's two loops.

    The methods that `loop_class` overrides take precedence, and their `super()` calls reach the budgeted loop.
    """
    for base, budgeted in ((EpochBasedTrainLoop, TimeBudgetTrainLoop), (IterBasedTrainLoop, TimeBudgetIterTrainLoop)):
        if loop_class is base:
            return budgeted
        if issubclass(loop_class, base):
            is_budgeted = issubclass(loop_class, TimeBudgetLoop)
            return loop_class if is_budgeted else type(loop_class.__name__, (loop_class, budgeted), {})
    return None
