"""Hooks that write a run's checkpoints."""

from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import broadcast_object_list
from mmengine.hooks import CheckpointHook, Hook

from ...checkpoint.file import Checkpoint
from ..distributed import is_sync_iteration, reduce_max
from ..interrupts import DeferredInterrupt, shield_workers
from ..model_card import ensure_model_card
from ..schedule import get_time
from ..training_state import IMAGE_COUNT_KEY, restore_training_state, save_checkpoint
from ..work_dir import MODEL_FILE, RESUME_FILE, holds_run

_OUTPUT_DIRECTORY_KEY = "output_directory"


def get_output_directory(runner: Any) -> Path:
    """Return `work_dir`, or the run's log directory if `work_dir` held another run's files at the first call.

    MMDetection's train.py reuses a directory without asking.
    """
    hub = runner.message_hub
    if hub.get_info(_OUTPUT_DIRECTORY_KEY) is None:
        work_dir = Path(runner.work_dir)
        is_taken = (work_dir / MODEL_FILE).exists() if runner._resume else holds_run(work_dir)
        directories = [Path(runner.log_dir) if is_taken else work_dir]
        broadcast_object_list(directories)
        hub.update_info(_OUTPUT_DIRECTORY_KEY, directories[0], resumed=False)
    return hub.get_info(_OUTPUT_DIRECTORY_KEY)


def _count_images(data_batch: Any) -> int:
    inputs = data_batch.get("inputs", ()) if isinstance(data_batch, dict) else data_batch
    if isinstance(inputs, dict):  # semi-supervised detectors have a list for each branch
        inputs = next(iter(inputs.values()), ())
    return len(inputs)


@HOOKS.register_module()
class ResumeHook(Hook):
    """Writes `resume.pth` periodically, before each validation, and on SIGINT or SIGTERM, which then end the run.

    If the config sets `resume` and the runner has loaded no other checkpoint, the run continues from that file.

    Args:
        interval_seconds: The time between two periodic saves.
    """

    priority = "HIGHEST"  # other hooks must see the restored state, and EMAHook swaps the weights for validation

    def __init__(self, interval_seconds: float = 45) -> None:
        self.interval_seconds = interval_seconds
        self._interrupt = DeferredInterrupt()
        self._is_training = False

    def before_train(self, runner: Any) -> None:
        ensure_model_card(runner)
        self._path = get_output_directory(runner) / RESUME_FILE
        if runner._resume and not runner._has_loaded and self._path.exists():
            restore_training_state(runner, Checkpoint.read(self._path), self._path)
        for loop in filter(None, (runner.train_loop, runner.val_loop)):
            shield_workers(loop.dataloader)
        self._save_time = get_time()
        self._saved_iteration = runner.iter
        self._is_training = True
        self._interrupt.install()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if is_sync_iteration(runner.iter):
            self._stop_if_interrupted(runner)
        if get_time() - self._save_time >= self.interval_seconds:
            self._save_checkpoint(runner)
        image_count = runner.message_hub.get_info(IMAGE_COUNT_KEY, 0) + _count_images(data_batch) * runner.world_size
        runner.message_hub.update_info(IMAGE_COUNT_KEY, image_count)

    def before_val(self, runner: Any) -> None:
        if self._is_training:
            self._save_checkpoint(runner)
            if not runner.distributed:  # nothing is left to save, and no rank to agree with
                self._interrupt.immediate_error = self._create_interrupt()
            self._stop_if_interrupted(runner)

    def before_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self._is_training and is_sync_iteration(batch_idx):
            self._stop_if_interrupted(runner)

    def after_val(self, runner: Any) -> None:
        self._interrupt.immediate_error = None

    def after_train_error(self, runner: Any) -> None:
        self._is_training = False
        self._interrupt.uninstall()

    def after_run(self, runner: Any) -> None:
        self.after_train_error(runner)

    def _save_checkpoint(self, runner: Any) -> None:
        if runner.rank == 0 and runner.iter != self._saved_iteration:
            save_checkpoint(runner, self._path, resumable=True)
        self._save_time = get_time()
        self._saved_iteration = runner.iter

    def _stop_if_interrupted(self, runner: Any) -> None:
        if reduce_max(self._interrupt.is_requested):
            self._save_checkpoint(runner)
            raise self._create_interrupt()

    def _create_interrupt(self) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Saved to {self._path}. Continue with `resume`." if self._path.exists() else "")


@HOOKS.register_module()
class ModelFileHook(Hook):
    """Writes `model.pth` at the end of training, and deletes the `resume.pth` that it supersedes."""

    priority = "VERY_LOW"

    def before_train(self, runner: Any) -> None:
        ensure_model_card(runner)
        self._directory = get_output_directory(runner)

    def after_train(self, runner: Any) -> None:
        if runner.rank == 0:
            save_checkpoint(runner, self._directory / MODEL_FILE, resumable=False)
            (self._directory / RESUME_FILE).unlink(missing_ok=True)
            runner.logger.info(f"The model is saved to {self._directory / MODEL_FILE}")


@HOOKS.register_module()
class SparseCheckpointHook(CheckpointHook):
    """`CheckpointHook` for a compressed schedule: at least `interval` real passes separate its periodic saves."""

    _saved_iteration = 0

    def every_n_epochs(self, runner: Any, n: int, start: int = 0) -> bool:
        is_spaced = runner.iter - self._saved_iteration >= n * len(runner.train_dataloader)
        is_due = is_spaced and super().every_n_epochs(runner, n, start)
        if is_due:
            self._saved_iteration = runner.iter
        return is_due
