"""Fits the resize and the anchors to the training images, and propagates them through a config."""

from collections.abc import Sequence
from dataclasses import replace

from mmcv.transforms import Resize
from mmengine import Config

from ..checkpoint.metadata import ModelCard, ResizeRule
from ..datasets import ImInfoResize, ItemCrop
from ..datasets.object_sizes import fit_anchors, fit_crop_size, fit_max_factor, fit_min_factor, fit_resize_rule
from ..errors import InputError
from ..models import CrowdWeightedYOLOV3Head
from ..records import AnnotatedImage
from .configs import LOADERS, find_configs_by_type

# The sizes in the shipped pipelines. Other values are the user's choice, and are never replaced.
PLACEHOLDER_SCALE = 512
_PLACEHOLDER_CROP_SIZE = 192
_SETTINGS = ("object_size", "image_size", "crop_context", "max_crop_size", "scale", "max_size", "crop_size")


def read_input_size(cfg: Config, loader: str, card: ModelCard) -> ModelCard:
    """Return `card` with the resize rule and padding color of the pipeline of `cfg[loader]`."""
    for resize in find_configs_by_type(cfg.get(loader), ImInfoResize):
        defaults = ResizeRule(ModelCard.scale, ModelCard.max_size, None)
        rule = defaults._replace(**{key: resize[key] for key in ResizeRule._fields if key in resize})
        return replace(card, **rule._asdict())
    scales = (resize.get("scale") for resize in find_configs_by_type(cfg.get(loader), Resize))
    scale = next(filter(None, scales), ModelCard.scale)
    edge_lengths = (scale,) if isinstance(scale, int) else scale
    # An upstream pipeline is padded after normalization, which is equivalent to padding with the mean color.
    preprocessor = cfg.model.get("data_preprocessor") or {}
    mean = tuple(preprocessor.get("mean") or (0, 0, 0))[:: -1 if preprocessor.get("bgr_to_rgb") else 1]
    return replace(card, scale=min(edge_lengths), max_size=max(edge_lengths), pad_colour=mean)


def fit_input_size(
    cfg: Config, training_images: Sequence[AnnotatedImage], card: ModelCard, stored_card: ModelCard | None
) -> ModelCard:
    """Return `card` with its resize rule fitted to `training_images`, and write fitted anchors into `cfg`.

    `stored_card` is that of the run being resumed, whose resize rule is kept.
    """
    if _find_transforms(cfg, ImInfoResize):
        card = replace(card, **_choose_resize_rule(cfg, training_images, card, stored_card)._asdict())
    if cfg.get("fit_anchors", True):
        # Other heads do not save their anchors with their weights, so theirs are not fitted.
        for head in find_configs_by_type(cfg.model, CrowdWeightedYOLOV3Head):
            generator = head.setdefault("anchor_generator", {"type": "YOLOAnchorGenerator", "strides": [32, 16, 8]})
            anchors_per_level = len(generator["base_sizes"][0]) if "base_sizes" in generator else 3
            level_count = len(generator["strides"])
            generator["base_sizes"] = fit_anchors(training_images, card.resize_rule(), level_count, anchors_per_level)
    return card


def _find_transforms(cfg: Config, *classes: type) -> list[dict]:
    return find_configs_by_type([cfg.get(key) for key in (*LOADERS, "custom_hooks")], classes)


def _choose_resize_rule(
    cfg: Config, images: Sequence[AnnotatedImage], card: ModelCard, stored_card: ModelCard | None
) -> ResizeRule:
    """Choose the rule. If the top-level `input_size` applies, also write the rule and the crop size into `cfg`."""
    settings = cfg.get("input_size") or {}
    if unknown := settings.keys() - set(_SETTINGS):
        raise InputError(f"input_size has no key {min(unknown)!r}; its keys are {', '.join(_SETTINGS)}")
    transforms = _find_transforms(cfg, ImInfoResize, ItemCrop)
    placeholder = [PLACEHOLDER_SCALE, PLACEHOLDER_SCALE, None, None]
    has_placeholders = all([*map(transform.get, ResizeRule._fields)] == placeholder for transform in transforms)
    fits_objects = bool("object_size" in settings and has_placeholders and cfg.get("fit_max_factor"))
    rule = card.resize_rule()
    if "scale" in settings:
        rule = ResizeRule(settings["scale"], settings.get("max_size", settings["scale"]), None)
    elif fits_objects:
        rule = fit_resize_rule(images, settings["object_size"], settings.get("image_size", 0))
    if stored_card is not None:
        rule = stored_card.resize_rule()
    elif rule.min_factor is None:
        if cfg.get("fit_max_factor") and rule.max_factor is None:
            rule = rule._replace(max_factor=fit_max_factor(images, rule.scale, rule.max_size))
        rule = rule._replace(min_factor=fit_min_factor(images, rule))
    if "scale" in settings or fits_objects:
        for transform in transforms:
            transform.update(rule._asdict())
    crop_size = settings.get("crop_size")
    for crop in _find_transforms(cfg, ItemCrop):
        if crop_size is None and fits_objects and crop["size"] == _PLACEHOLDER_CROP_SIZE and "crop_context" in settings:
            fitted_size = fit_crop_size(images, rule, settings["crop_context"])
            crop["size"] = min(fitted_size, settings.get("max_crop_size", fitted_size))
        crop["size"] = crop_size or crop["size"]
    return rule


def apply_input_size(cfg: Config, card: ModelCard) -> None:
    """Give the card's factor bounds to each of our resizing transforms that has none, in proportion to its scale."""
    for transform in _find_transforms(cfg, ImInfoResize, ItemCrop):
        ratio = transform.get("scale", ModelCard.scale) / card.scale
        transform.setdefault("max_factor", card.max_factor and card.max_factor * ratio)
        transform.setdefault("min_factor", card.min_factor and card.min_factor * ratio)


def restore_input_size(cfg: Config, loader: str, stored_card: ModelCard) -> None:
    """Make the pipeline of `cfg[loader]` resize as the stored model was trained to."""
    for resize in find_configs_by_type(cfg.get(loader), ImInfoResize):
        resize.update(stored_card.resize_rule()._asdict())
