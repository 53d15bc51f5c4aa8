"""Converts between a runner's state and the files `model.pth` and `resume.pth`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import HistoryBuffer
from mmengine.model import is_model_wrapper
from mmengine.runner import EpochBasedTrainLoop
from torch import nn

from ..checkpoint.file import Checkpoint, load_state_dict_strict, to_serializable
from ..checkpoint.migrations import VERSION
from ..errors import InputError
from .loops import TimeBudgetLoop
from .model_card import get_model_card
from .schedule import SCHEDULE_STATE_KEY, list_schedulers

# Keys of the message hub.
IMAGE_COUNT_KEY = "images_seen"
OPTIONS_KEY = "run_options"  # what `train_detector` remembers when it resumes
VALIDATION_HISTORY_KEY = "validation_history"
# The prefixes of the other keys that are restored: the bookkeeping of MMEngine's CheckpointHook.
_RESTORED_INFO = (VALIDATION_HISTORY_KEY, "best_score", "best_ckpt", "keep_ckpt_ids", "last_ckpt")


class DivergenceError(InputError):
    def __init__(self, iteration: int) -> None:
        super().__init__(
            f"training diverged at iteration {iteration}: the loss or the weights are NaN or infinite, and were not "
            "saved. Lower the learning rate (optim_wrapper.optimizer.lr in `cfg_options`), or train without `amp`"
        )


def unwrap_model(runner: Any) -> nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def get_loss_buffers(runner: Any) -> dict[str, HistoryBuffer]:
    """Return the history of the total training loss by name, or of each term if the model logs no total."""
    scalars = runner.message_hub.log_scalars
    if "train/loss" in scalars:
        return {"train/loss": scalars["train/loss"]}
    return {name: buffer for name, buffer in scalars.items() if name.startswith("train/") and "loss" in name}


def _get_schedule_lengths(runner: Any) -> tuple[int, int]:
    """Return the number of iterations in the whole schedule, and in one epoch."""
    loop = runner.train_loop
    if isinstance(loop, TimeBudgetLoop):
        return loop.schedule.length, loop.schedule.epoch_length
    return loop.max_iters, len(loop.dataloader)


def save_checkpoint(runner: Any, path: Path, resumable: bool) -> None:
    """Write the model and its card atomically. Call it between iterations, on the main process."""
    content = {"meta": {}, "state_dict": unwrap_model(runner).state_dict()}
    runner.call_hook("before_save_checkpoint", checkpoint=content)  # EMAHook substitutes its averaged weights
    weights = to_serializable(content.pop("state_dict"))
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise DivergenceError(runner.iter)
    card = get_model_card(runner)
    assert card is not None
    checkpoint = Checkpoint(weights, card, to_serializable(runner.cfg.get("model")), card.classes)
    training = _capture_training_state(runner, content) if resumable else None
    replace(checkpoint, training=training, recipe_version=runner.cfg.get("recipe_version", VERSION)).write(path)


def _capture_training_state(runner: Any, hook_state: dict) -> dict:
    hub = runner.message_hub
    length, epoch_length = _get_schedule_lengths(runner)
    return {
        "optimizer": runner.optim_wrapper.state_dict(),
        "schedulers": [scheduler.state_dict() for scheduler in list_schedulers(runner)],
        "hooks": hook_state,
        **hub.get_info(SCHEDULE_STATE_KEY, {"position": runner.iter, "passes": runner.epoch + 1, "seconds": 0}),
        "length": length,
        "epoch_length": epoch_length,
        "epoch": runner.epoch,
        "iter": runner.iter,
        "images_seen": hub.get_info(IMAGE_COUNT_KEY, 0),
        "notes": hub.get_info(OPTIONS_KEY, {}),
        "info": {key: value for key, value in hub.runtime_info.items() if key.startswith(_RESTORED_INFO)},
        "losses": {name: torch.tensor(buffer.data[0]) for name, buffer in get_loss_buffers(runner).items()},
    }


def restore_training_state(runner: Any, checkpoint: Checkpoint, source: object) -> None:
    """Continue the run in `checkpoint`. The runner's loop, optimizer and schedulers must have been built."""
    state = checkpoint.training
    assert state is not None
    loop = runner.train_loop
    stored_lengths = state["length"], state["epoch_length"]
    current_lengths = _get_schedule_lengths(runner)
    if checkpoint.recipe_version < VERSION and isinstance(loop, TimeBudgetLoop):
        loop.adopt_schedule(*stored_lengths)  # the built-in configs have changed since
    elif stored_lengths != current_lengths:
        raise InputError(
            f"{source}: that run had {stored_lengths[0]} iterations with {stored_lengths[1]} per epoch, and this one "
            f"has {current_lengths[0]} with {current_lengths[1]}. Resume it with the same config and data, or start a "
            "new run from it with `weights`"
        )
    content = {"state_dict": checkpoint.weights, **state["hooks"]}
    runner.call_hook("after_load_checkpoint", checkpoint=content)
    load_state_dict_strict(unwrap_model(runner), content["state_dict"], source)
    try:
        runner.optim_wrapper.load_state_dict(dict(state["optimizer"]))
        for scheduler, stored in zip(list_schedulers(runner), state["schedulers"], strict=True):
            scheduler.load_state_dict(stored)
    except ValueError as error:
        raise InputError(
            f"{source}: that run had other parameter groups or schedulers ({error}). Resume it with the same config, "
            "or start a new run from it with `weights`"
        ) from error

    loop._iter = state["iter"]
    if isinstance(loop, EpochBasedTrainLoop):
        loop._epoch = state["epoch"]
        if not isinstance(loop, TimeBudgetLoop):  # which can only repeat the interrupted epoch
            loop._iter = loop._epoch * len(loop.dataloader)
    runner.optim_wrapper.initialize_count_status(runner.model, loop.iter, loop.max_iters)
    hub = runner.message_hub
    hub.update_info(SCHEDULE_STATE_KEY, {key: state[key] for key in ("position", "passes", "seconds")})
    hub.update_info_dict({IMAGE_COUNT_KEY: state["images_seen"], **state.get("info", {})})
    for name, values in state.get("losses", {}).items():
        hub.log_scalars[name] = HistoryBuffer(values.tolist(), [1] * len(values))
    runner.set_randomness(runner.seed + loop.iter, diff_rank_seed=True, deterministic=runner.deterministic)
    runner._has_loaded = True
