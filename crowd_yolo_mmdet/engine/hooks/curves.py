"""Records and plots a run's loss and validation curves."""

from numbers import Real
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook, LoggerHook

from ...visualization.curves import plot_training_curves
from ..schedule import get_time
from ..training_state import VALIDATION_HISTORY_KEY, get_loss_buffers
from ..work_dir import CURVES_FILE
from .checkpoint import get_output_directory

_PREFERRED_METRICS = ("crowd/AP50", "crowd/AP")
_MAX_METRIC_COUNT = 4


@HOOKS.register_module()
class TrainingCurvesHook(Hook):
    """Writes `curves.png` periodically and at the end. It also logs a run too short for `LoggerHook`'s interval.

    Args:
        interval_seconds: The time between two updates of the plot during training.
    """

    priority = "LOWEST"

    def __init__(self, interval_seconds: float = 300) -> None:
        self.interval_seconds = interval_seconds
        self._is_training = False

    def before_train(self, runner: Any) -> None:
        self._path = get_output_directory(runner) / CURVES_FILE
        self._plot_time = get_time()
        self._first_iteration = runner.iter
        self._is_training = True

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if get_time() - self._plot_time >= self.interval_seconds:
            self._plot_curves(runner, runner.iter + 1)

    def after_val_epoch(self, runner: Any, metrics: dict[str, Any] | None = None) -> None:
        scalars = {name: float(value) for name, value in (metrics or {}).items() if isinstance(value, Real)}
        history = runner.message_hub.get_info(VALIDATION_HISTORY_KEY, [])
        runner.message_hub.update_info(VALIDATION_HISTORY_KEY, [*history, (runner.iter, scalars)])

    def after_train(self, runner: Any) -> None:
        self._log_short_run(runner)
        self.after_train_error(runner)

    def after_train_error(self, runner: Any) -> None:
        if self._is_training:
            self._is_training = False
            self._plot_curves(runner, runner.iter)

    def _log_short_run(self, runner: Any) -> None:
        iteration_count = runner.iter - self._first_iteration
        for hook in runner.hooks:
            if isinstance(hook, LoggerHook) and 0 < iteration_count < min(hook.interval, len(runner.train_dataloader)):
                scalars, line = runner.log_processor.get_log_after_iter(runner, iteration_count - 1, "train")
                runner.logger.info(line)
                runner.visualizer.add_scalars(scalars | {"iter": runner.iter}, runner.iter, hook.json_log_path)

    def _plot_curves(self, runner: Any, iteration: int) -> None:
        self._plot_time = get_time()
        if runner.rank != 0:
            return
        losses = {name.removeprefix("train/"): buffer.data[0] for name, buffer in get_loss_buffers(runner).items()}
        history = runner.message_hub.get_info(VALIDATION_HISTORY_KEY, [])
        names = list(history[-1][1]) if history else []
        names = [name for name in _PREFERRED_METRICS if name in names] or names[:_MAX_METRIC_COUNT]
        metrics = {name: [(step, values[name]) for step, values in history if name in values] for name in names}
        try:
            plot_training_curves(self._path, iteration, losses, metrics)
        except OSError as error:  # a full disk must not hide the run's own result or error
            runner.logger.warning(f"{self._path} was not written: {error}")
