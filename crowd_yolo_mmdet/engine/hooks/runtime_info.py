"""Logs training outputs without waiting for the device at every iteration."""

from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.device import get_device
from mmengine.hooks import LoggerHook, RuntimeInfoHook

from ..distributed import DEVICE_SYNC_INTERVAL


def is_logged(runner: Any, batch_idx: int) -> bool:
    """Whether a LoggerHook may write the scalars of this iteration."""
    return any(
        hook.every_n_inner_iters(batch_idx, hook.interval) or hook.end_of_epoch(runner.train_dataloader, batch_idx)
        for hook in runner.hooks
        if isinstance(hook, LoggerHook)
    )


@HOOKS.register_module()
class DeferredRuntimeInfoHook(RuntimeInfoHook):
    """`RuntimeInfoHook` that moves losses to the message hub in batches, and always before they are logged.

    Args:
        interval: The largest number of iterations in a batch. By default 1 on a CPU, and 20 on an accelerator.
    """

    def __init__(self, interval: int | None = None) -> None:
        self.interval = interval or (1 if get_device() == "cpu" else DEVICE_SYNC_INTERVAL)
        self._pending: list[dict] = []
        self._has_flushed = False

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        items = (outputs or {}).items()
        self._pending.append({key: value.detach() if torch.is_tensor(value) else value for key, value in items})
        if len(self._pending) >= self.interval or not self._has_flushed or is_logged(runner, batch_idx):
            self._flush_scalars(runner)

    def before_val(self, runner: Any) -> None:
        self._flush_scalars(runner)
        super().before_val(runner)

    def after_train(self, runner: Any) -> None:
        self._flush_scalars(runner)
        super().after_train(runner)

    def _flush_scalars(self, runner: Any) -> None:
        for outputs in self._pending:
            super().after_train_iter(runner, 0, outputs=outputs)
        self._pending.clear()
        self._has_flushed = True
