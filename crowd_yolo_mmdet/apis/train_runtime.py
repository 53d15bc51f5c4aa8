"""The runtime settings that `train_detector` gives any config: hooks, seed, precision and loader workers."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine import Config
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, RuntimeInfoHook, SyncBuffersHook
from mmengine.optim import AmpOptimWrapper, OptimWrapper

from ..cpu_count import get_cpu_count
from ..engine import Bfloat16OptimWrapper, hooks
from ..errors import InputError
from ..models import CrowdYOLOV3
from .configs import LOADERS, find_configs_by_type, is_config_of, resolve_class

_REQUIRED_HOOKS = {
    "resume": hooks.ResumeHook,
    "model_file": hooks.ModelFileHook,
    "finite_loss": hooks.FiniteLossHook,
    "curves": hooks.TrainingCurvesHook,
    "cpu_tuning": hooks.CpuTuningHook,
    "operating_point": hooks.OperatingPointHook,
    "progress": hooks.ProgressHook,
}
# Substrings of CrowdMetric's keys, from which CheckpointHook infers whether greater or less is better.
_GREATER_KEYS = ("crowd/AP", "parcel_detection")
_LESS_KEYS = ("miss", "false_alarm")


def drop_incomplete_stages(cfg: Config) -> None:
    """Disable validation or testing if one of its three settings is None. MMEngine requires all or none."""
    for stage in ("val", "test"):
        keys = [f"{stage}_{suffix}" for suffix in ("dataloader", "cfg", "evaluator")]
        if any(cfg.get(key) is None for key in keys):
            cfg.update(dict.fromkeys(keys))


def configure_hooks(cfg: Config, operating_point: Mapping[str, float], has_limit: bool) -> None:
    """Add the package's hooks that the config lacks, and fit its `CheckpointHook` to the run.

    Args:
        operating_point: Arguments of `OperatingPointHook` that replace the config's.
        has_limit: Whether the run's schedule is compressed or stretched.
    """
    # MMEngine would add a CheckpointHook that the config does not have.
    cfg.default_hooks = {"checkpoint": None, **(cfg.get("default_hooks") or {})}
    sections = [cfg.default_hooks, cfg.get("custom_hooks")]
    for name, hook_class in (
        _REQUIRED_HOOKS | ({"sync_buffers": SyncBuffersHook} if cfg.launcher != "none" else {})
    ).items():
        if not find_configs_by_type(sections, hook_class):
            cfg.default_hooks[name] = {"type": hook_class.__name__}
    runtime_info = cfg.default_hooks.get("runtime_info", {"type": RuntimeInfoHook})
    if runtime_info and resolve_class(runtime_info) is RuntimeInfoHook:
        cfg.default_hooks.runtime_info = {"type": hooks.DeferredRuntimeInfoHook.__name__}
    for hook in find_configs_by_type(sections, hooks.OperatingPointHook) if operating_point else ():
        hook.update({"false_alarm_rate": None, "false_per_image": None, **operating_point})
    for hook in find_configs_by_type(sections, CheckpointHook):
        _configure_checkpoint_hook(hook, has_limit)
    for hook in find_configs_by_type(sections, EarlyStoppingHook):
        for rule, keys in (("greater", _GREATER_KEYS), ("less", _LESS_KEYS)):
            if any(key in hook.get("monitor", "") for key in keys):
                hook.setdefault("rule", rule)


def _configure_checkpoint_hook(hook: dict[str, Any], has_limit: bool) -> None:
    if "interval" not in hook:
        hook.setdefault("save_last", False)  # model.pth is the last one
    if hook.get("save_best"):
        hook.setdefault("greater_keys", [*CheckpointHook._default_greater_keys, *_GREATER_KEYS])
        hook.setdefault("less_keys", [*CheckpointHook._default_less_keys, *_LESS_KEYS])
    if has_limit and resolve_class(hook) is CheckpointHook:
        hook["type"] = hooks.SparseCheckpointHook.__name__


def configure_seed(cfg: Config, seed: int | None) -> None:
    """Use `seed`, or else the config's, or else 0."""
    randomness = cfg.get("randomness") or {}
    seed = (randomness.get("seed") or 0) if seed is None else seed
    cfg.randomness = {"diff_rank_seed": True, **randomness, "seed": seed}


def configure_precision(cfg: Config, amp: bool) -> None:
    """Choose the optimizer wrapper, which sets the precision: for `amp`, or else for `CrowdYOLOV3`'s own default."""
    wrapper = cfg.optim_wrapper
    wrapper_class = resolve_class(wrapper) if "type" in wrapper else OptimWrapper
    if wrapper_class not in (OptimWrapper, Bfloat16OptimWrapper):
        if amp and not is_config_of(wrapper, AmpOptimWrapper):
            raise InputError(f"`amp` would replace the config's own optim_wrapper, {wrapper['type']}")
    elif amp and torch.cuda.is_available():
        wrapper.type = AmpOptimWrapper.__name__
        wrapper.pop("enabled", None)
    elif amp:
        wrapper.update(type=Bfloat16OptimWrapper.__name__, enabled=True)
    elif is_config_of(cfg.model, CrowdYOLOV3):
        wrapper.type = Bfloat16OptimWrapper.__name__


def enable_auto_scale_lr(cfg: Config) -> None:
    if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
        raise InputError("`auto_scale_lr` needs auto_scale_lr.base_batch_size in the config")
    cfg.auto_scale_lr.enable = True


def limit_workers(cfg: Config) -> None:
    """Start no more loader workers than there are CPUs in the affinity mask and the container's quota."""
    for loader in filter(None, map(cfg.get, LOADERS)):
        if loader.get("num_workers"):
            loader["num_workers"] = min(loader["num_workers"], get_cpu_count())
