"""Lets a model from an earlier release be tested, fine-tuned and resumed under today's form of its built-in config."""

import logging
from collections.abc import Mapping
from typing import Any

from mmengine import Config

from ..checkpoint.file import Checkpoint, sanitize_model_config, to_serializable
from ..checkpoint.migrations import VERSION
from ..datasets import ImInfoResize
from ..models import CrowdWeightedYOLOV3Head, TimmBackbone
from .configs import find_configs_by_type, is_config_of, load_config
from .input_size import PLACEHOLDER_SCALE

logger = logging.getLogger(__name__)

_COMPONENTS = ("data_preprocessor", "backbone", "neck", "bbox_head")
# Settings that are fitted to the data or only affect training, so that they leave stored weights valid.
_TRAINING_KEYS = frozenset(
    {"num_classes", "base_sizes", "pretrained", "init_cfg", "frozen", "norm_eval", "crowd_weight", "loss_weight"}
)
# How the built-in configs of formats 1 and 2 grouped parameters. The stored state supplies each group's values.
_STORED_PARAMWISE_CFG = {"custom_keys": {"backbone": {"lr_mult": 0.1}}, "norm_decay_mult": 0, "bias_decay_mult": 0}
# Today's backbone of a built-in config, and the one that the config had in formats 1 and 2.
_REPLACED_BACKBONES = {"convnext_tiny.in12k_ft_in1k": "mobilenetv4_conv_small.e2400_r224_in1k"}


def _get_structure(config: Any) -> Any:
    if isinstance(config, Mapping):
        return {key: _get_structure(value) for key, value in config.items() if key not in _TRAINING_KEYS}
    return list(map(_get_structure, config)) if isinstance(config, list | tuple) else config


def _get_family(model: Mapping[str, Any]) -> tuple | None:
    """Return the backbone's name and the neck's and head's types, or None for a model unlike the built-in ones."""
    backbone, neck, head = (to_serializable(model.get(key) or {}) for key in _COMPONENTS[1:])
    if not (is_config_of(backbone, TimmBackbone) and is_config_of(head, CrowdWeightedYOLOV3Head)):
        return None
    return backbone.get("name"), isinstance(neck, dict) and neck.get("type"), head["type"]


def _is_earlier_release(cfg: Config, stored: Checkpoint) -> bool:
    family = _get_family(cfg.model)
    if stored.recipe_version >= VERSION or family is None:
        return False
    earlier_family = _REPLACED_BACKBONES.get(family[0], family[0]), *family[1:]
    return _get_family(stored.description or {}) in (family, earlier_family)


def _keep_stored_nms(cfg: Config, stored_test_cfg: Mapping[str, Any]) -> None:
    """Restore the NMS settings that suit the stored head, except those that the user has changed."""
    defaults = load_config("crowd_yolov3_fast").model.test_cfg
    overrides = {key: value for key, value in (cfg.model.get("test_cfg") or {}).items() if defaults.get(key) != value}
    cfg.model.test_cfg = {**stored_test_cfg, **overrides}


def keep_stored_layers(cfg: Config, stored: Checkpoint, source: object) -> None:
    """Give `cfg` the layers and the resize of `stored`, if an earlier release of the same config trained that.

    The config then records `recipe_version`, which the models that it trains inherit. A second call does nothing.
    """
    if "recipe_version" in cfg or not _is_earlier_release(cfg, stored):
        return
    assert stored.description is not None and stored.card is not None
    changed = [
        key for key in _COMPONENTS if _get_structure(stored.description.get(key)) != _get_structure(cfg.model.get(key))
    ]
    if not changed:
        return
    crowd_weight = cfg.model.bbox_head.get("crowd_weight")
    for key in changed:
        cfg.model[key] = sanitize_model_config(stored.description.get(key), source)
    if crowd_weight is not None:
        cfg.model.bbox_head.crowd_weight = crowd_weight
    if "bbox_head" in changed:
        _keep_stored_nms(cfg, stored.description.get("test_cfg") or {})
    input_size = cfg.get("input_size") or {}
    scales = {resize.get("scale") for resize in find_configs_by_type(cfg.get("val_dataloader"), ImInfoResize)}
    if input_size and "scale" not in input_size and scales == {PLACEHOLDER_SCALE}:  # else the user has chosen a size
        input_size.update(scale=stored.card.scale, max_size=stored.card.max_size)
        input_size.pop("object_size", None)
    cfg.recipe_version = stored.recipe_version
    logger.info(f"{source} is from an earlier release, so it keeps its own {', '.join(changed)}.")


def keep_stored_optimization(cfg: Config, stored: Checkpoint) -> None:
    """Give `cfg` the trainable parameters, parameter groups and schedulers that the run in `stored` has state for."""
    if stored.recipe_version < VERSION:
        cfg.recipe_version = stored.recipe_version
    if not _is_earlier_release(cfg, stored):
        return
    assert stored.description is not None and stored.training is not None
    for key in ("frozen", "norm_eval"):
        cfg.model.backbone.pop(key, None)
        if key in stored.description["backbone"]:
            cfg.model.backbone[key] = stored.description["backbone"][key]
    groups = stored.training["optimizer"]["param_groups"]
    learning_rates = [group.get("initial_lr") for group in groups]
    if len(groups) == 1:
        cfg.optim_wrapper.paramwise_cfg = None
    elif len(groups) == 3 and learning_rates[1] == learning_rates[2] and not groups[2]["weight_decay"]:
        cfg.optim_wrapper.paramwise_cfg = _STORED_PARAMWISE_CFG
    schedulers = stored.training["schedulers"]
    if schedulers and all("start_factor" in state and state["param_name"] == "lr" for state in schedulers):
        cfg.param_scheduler = [{"type": "LinearLR", "by_epoch": False, "end": 2} for _ in schedulers]
