"""MMEngine's Runner, as the package's APIs use it."""

import itertools
import logging
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine import Config
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from ..checkpoint.file import Checkpoint
from ..errors import InputError
from .finetune import transfer_weights
from .interrupts import shield_workers
from .loops import TimeBudgetLoop, add_time_budget
from .model_card import get_model_card
from .training_state import restore_training_state, unwrap_model

_runner_numbers = itertools.count(1)


class _CachedTextConfig(Config):
    """Formats its text again only after a change. That takes 0.4 s, and the Runner asks four times as it starts."""

    @property
    def pretty_text(self) -> str:
        content = repr(self._cfg_dict)
        if self.__dict__.get("_formatted_content") != content:
            self.__dict__.update(_formatted_text=super().pretty_text, _formatted_content=content)
        return self.__dict__["_formatted_text"]


class CrowdRunner(Runner):
    """Logs to its file alone, runs on several CPU processes, and shares no state with the process's earlier runners.

    Attributes:
        minutes: With `epochs`, the limit to give the config's training loop; see `TimeBudgetLoop`.
        initial_checkpoint: A checkpoint and its name in messages, to resume if the config sets `resume`, and otherwise
            to fine-tune. It stands in for `load_from`, since MMEngine executes config text from a resumed file.
    """

    minutes: float | None = None
    epochs: float | None = None
    initial_checkpoint: tuple[Checkpoint, object] | None = None

    def __init__(self, *args: Any, experiment_name: str | None = None, **kwargs: Any) -> None:
        # MMEngine keeps one global logger and message hub for each name, to which it adds only the time in seconds.
        name = experiment_name or Path(getattr(kwargs.get("cfg"), "filename", None) or "run").stem
        super().__init__(*args, experiment_name=f"{name}_{next(_runner_numbers)}", **kwargs)

    @property
    def unwrapped_model(self) -> nn.Module:
        return unwrap_model(self)

    def setup_env(self, env_cfg: dict) -> None:
        object.__setattr__(self.cfg, "__class__", _CachedTextConfig)  # the runner's own copy
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.ERROR)
        return logger

    def dump_config(self) -> None:
        source = self.cfg.filename and Path(self.cfg.filename).resolve()
        if not source or source != Path(self.work_dir, Path(self.cfg.filename).name).resolve():  # never the user's file
            super().dump_config()

    def build_visualizer(self, visualizer: Any = None) -> Any:
        if isinstance(visualizer, dict):  # an earlier one of the same name would write to its own run's directory
            visualizer = {**visualizer, "name": self.experiment_name}
        return super().build_visualizer(visualizer)

    @staticmethod
    def build_dataloader(*args: Any, **kwargs: Any) -> Any:
        dataloader = Runner.build_dataloader(*args, **kwargs)
        shield_workers(dataloader)  # IterBasedTrainLoop starts its workers before any hook is called
        return dataloader

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if not self.distributed or torch.cuda.is_available():
            return super().wrap_model(model_wrapper_cfg, model)
        unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(module=model, broadcast_buffers=False, find_unused_parameters=unused)

    def build_train_loop(self, loop: Any) -> Any:
        """Build the config's loop. Another class than MMEngine's two is extended only for a limit, or to resume."""
        if not isinstance(loop, dict):
            return loop
        config = dict(loop)
        default_class = EpochBasedTrainLoop if config.pop("by_epoch", True) else IterBasedTrainLoop
        requested = config.get("type", default_class)
        loop_class = LOOPS.get(requested) if isinstance(requested, str) else requested
        if loop_class is None:
            raise InputError(f"train_cfg.type: {requested!r} is not a registered loop")
        if loop_class is IterBasedTrainLoop:
            config.pop("max_epochs", None)  # inherited from an epoch-based config
        has_limit = self.minutes is not None or self.epochs is not None
        budgeted_class = add_time_budget(loop_class)
        if has_limit and budgeted_class is None:
            raise InputError(
                f"`minutes` and `epochs` need a subclass of EpochBasedTrainLoop or IterBasedTrainLoop, not {requested}"
            )
        is_extended = has_limit or self._resume or loop_class in (EpochBasedTrainLoop, IterBasedTrainLoop)
        built = super().build_train_loop({**config, "type": (is_extended and budgeted_class) or loop_class})
        if isinstance(built, TimeBudgetLoop) and (has_limit or not issubclass(loop_class, TimeBudgetLoop)):
            built.set_limit(self.minutes, self.epochs)
        return built

    def load_or_resume(self) -> None:
        if self.initial_checkpoint is None:
            return
        checkpoint, source = self.initial_checkpoint
        self.initial_checkpoint = None
        if self._resume:
            restore_training_state(self, checkpoint, source)
        else:
            card = get_model_card(self)
            transfer_weights(self.unwrapped_model, card.classes if card else (), checkpoint, source)

    def train(self) -> nn.Module:
        """Train, and if that raises, call `after_train_error` on the hooks that define it."""
        try:
            return super().train()
        except BaseException:
            self.call_hook("after_train_error")
            self.visualizer.close()
            raise
        finally:
            for handler in list(self.logger.handlers):
                if isinstance(handler, logging.FileHandler):
                    self.logger.removeHandler(handler)  # a later `init_weights` would write to its closed stream
                    handler.close()
