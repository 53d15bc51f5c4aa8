"""Shows the progress of training."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from ...progress import ProgressBar
from ..loops import TimeBudgetLoop
from ..training_state import get_loss_buffers

_LOSS_WINDOW = 20


def _get_fraction(runner: Any, iteration: int) -> float:
    loop = runner.train_loop
    return loop.schedule.fraction if isinstance(loop, TimeBudgetLoop) else min(iteration / loop.max_iters, 1)


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows the fraction done, the time remaining, the loss and the latest AP50 in a `ProgressBar`."""

    priority = "VERY_LOW"

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._pipeline = None
        self._validation_status = ""

    def before_train(self, runner: Any) -> None:
        self._bar = ProgressBar("training", 1, _get_fraction(runner, runner.iter), runner.rank == 0).__enter__()

    def before_train_epoch(self, runner: Any) -> None:
        pipeline = getattr(runner.train_dataloader.dataset, "pipeline", None)
        if self._bar is not None and pipeline is not self._pipeline:  # another pipeline has another speed
            self._pipeline = pipeline
            self._bar.reset_speed()

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        losses = [buffer.mean(_LOSS_WINDOW) for buffer in get_loss_buffers(runner).values()]
        fields = [f"step {runner.iter + 1}", f"loss {sum(losses):.3f}" if losses else "", self._validation_status]
        self._show_progress(runner, runner.iter + 1, "  ".join(filter(None, fields)))

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._show_progress(runner, runner.iter, f"validating {batch_idx + 1}/{len(runner.val_dataloader)}")

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if metrics and "crowd/AP50" in metrics:
            self._validation_status = f"AP50 {metrics['crowd/AP50']:.1f}"

    def after_train(self, runner: Any) -> None:
        if self._bar is not None:
            self._bar.__exit__()
            self._bar = None

    after_train_error = after_train

    def _show_progress(self, runner: Any, iteration: int, status: str) -> None:
        if self._bar is not None:
            self._bar.show(
                _get_fraction(runner, iteration), status, getattr(runner.train_loop, "remaining_seconds", None)
            )
