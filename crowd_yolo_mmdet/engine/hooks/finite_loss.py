"""Stops a run that has diverged."""

from typing import Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from ..distributed import DEVICE_SYNC_INTERVAL, is_sync_iteration, reduce_max
from ..training_state import DivergenceError, get_loss_buffers


@HOOKS.register_module()
class FiniteLossHook(Hook):
    """Raises if a recent loss is NaN or infinite. It reads the logged values, so it never waits for the device."""

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not is_sync_iteration(runner.iter):
            return
        recent = [buffer.data[0][-2 * DEVICE_SYNC_INTERVAL :] for buffer in get_loss_buffers(runner).values()]
        if reduce_max(not all(np.isfinite(losses).all() for losses in recent)):
            raise DivergenceError(runner.iter + 1)
