"""The edits that let a config written for another data set run on `CrowdDataset`."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmcv.transforms import LoadImageFromFile
from mmdet import models
from mmdet.datasets import transforms
from mmdet.evaluation import CocoMetric, DumpDetResults, DumpProposals, VOCMetric
from mmdet.models.roi_heads.bbox_heads import MultiInstanceBBoxHead
from mmengine import Config
from mmengine.optim import AmpOptimWrapper

from ..datasets import CrowdDataset, PackCrowdInputs
from ..datasets.masks import AddInstanceMasks
from ..errors import InputError
from ..evaluation.metric import CrowdMetric
from ..models import TimmBackbone
from .configs import (
    LOADERS,
    find_configs_by_type,
    get_upstream_config_directory,
    is_config_of,
    iter_dicts,
    load_config,
    resolve_class,
)

logger = logging.getLogger(__name__)

# The arguments of an upstream data set that do not depend on its files.
_PORTABLE_DATASET_KEYS = ("pipeline", "test_mode", "indices", "serialize_data", "lazy_init", "max_refetch")
# Components that box labels cannot serve, with what they need instead.
_REQUIRED_INPUTS = {
    models.BaseMOTModel: "video sequences with track ids",
    models.BaseReID: "identity labels",
    models.BertModel: "text captions and a pretrained language model",
    transforms.LoadProposals: "a file of precomputed region proposals",
    transforms.LoadPanopticAnnotations: "panoptic segmentation labels",
    (models.SOLO, models.SOLOv2, models.MaskFormer): "instance masks, and it regresses no boxes",
}
_REQUIRED_PACKAGES = {
    transforms.Albu: "albumentations",
    transforms.InstaBoost: "instaboostfast",
    models.BertModel: "transformers",
    models.Detectron2Wrapper: "detectron2",
}


def _get_type_name(config: Mapping[str, Any]) -> str:
    return getattr(config["type"], "__name__", config["type"])


def check_packages(cfg: Config, loaders: Sequence[str]) -> None:
    """Raise an InputError if the model or one of `loaders` needs an optional package that is not installed."""
    for component, package in _REQUIRED_PACKAGES.items():
        for config in find_configs_by_type([cfg.model, *map(cfg.get, loaders)], component):
            if find_spec(package) is None:
                raise InputError(
                    f"{cfg.filename}: {_get_type_name(config)} needs the Python package {package}, "
                    "which is not installed"
                )


def check_trainable_from_boxes(cfg: Config) -> None:
    """Raise an InputError if a component needs inputs other than images and boxes."""
    for components, inputs in _REQUIRED_INPUTS.items():
        for config in find_configs_by_type([cfg.model, *map(cfg.get, LOADERS)], components):
            raise InputError(
                f"{cfg.filename}: {_get_type_name(config)} needs {inputs}. `data` supplies only images and boxes"
            )


def find_leaf_datasets(dataset: dict) -> list[dict]:
    """Return the configs of the data sets inside any wrappers."""
    children = dataset.get("datasets") or ([dataset["dataset"]] if dataset.get("dataset") else [])
    return [leaf for child in children for leaf in find_leaf_datasets(child)] or [dataset]


def redirect_dataset(dataset: dict, paths: Sequence[str]) -> dict:
    """Return a data set config with the same wrappers and pipelines that reads `paths`."""
    if dataset.get("datasets"):
        # Members that differed only in their files, such as VOC 2007 and 2012, are now duplicates.
        members = [redirect_dataset(member, paths) for member in dataset["datasets"]]
        return {**dataset, "datasets": [each for index, each in enumerate(members) if each not in members[:index]]}
    if dataset.get("dataset"):
        return {**dataset, "dataset": redirect_dataset(dataset["dataset"], paths)}
    if not is_config_of(dataset, CrowdDataset):
        # `filter_cfg` is dropped too: images without boxes teach a detector not to raise false alarms.
        dataset = {"type": "CrowdDataset", **{key: dataset[key] for key in _PORTABLE_DATASET_KEYS if key in dataset}}
    return {**dataset, "data_root": paths[0] if len(paths) == 1 else list(paths), "ann_file": ""}


def adapt_pipelines(cfg: Config, stage: str) -> None:
    """Make the pipelines of `stage`, and those that a hook switches to, work on the records of `CrowdDataset`."""
    sections = [cfg[f"{stage}_dataloader"], cfg.get("custom_hooks") if stage == "train" else None]
    for transform in iter_dicts(sections):
        # Upstream decodes deep, transparent and rotated images differently from `Detector`. Subclasses are kept.
        if resolve_class(transform) is LoadImageFromFile:
            to_float32 = transform.get("to_float32")
            transform.clear()
            transform.update({"type": "LoadScan", "to_float32": True} if to_float32 else {"type": "LoadScan"})
    if stage != "train":
        for transform in find_configs_by_type(sections, transforms.LoadAnnotations):
            transform.update({key: False for key in ("with_mask", "with_seg") if transform.get(key)})
        return
    for config in list(iter_dicts(sections)):
        for key in ("pipeline", "switch_pipeline"):
            if config.get(key):
                config[key] = _add_masks(config[key])
    if find_configs_by_type(sections, AddInstanceMasks):
        logger.info("This model also learns masks. An object without a polygon has its box as its mask.")


def _add_masks(pipeline: Sequence[Any]) -> list[Any]:
    """Insert `AddInstanceMasks` before a `LoadAnnotations` that asks for instance or semantic masks."""
    pipeline = list(pipeline)
    if find_configs_by_type(pipeline, AddInstanceMasks):
        return pipeline
    for index, transform in enumerate(pipeline):
        if not isinstance(transform, dict) or not is_config_of(transform, transforms.LoadAnnotations):
            continue
        if transform.get("with_mask") or transform.get("with_seg"):
            masks = {"type": "AddInstanceMasks", "with_seg": bool(transform.get("with_seg"))}
            return [*pipeline[:index], masks, {**transform, "with_seg": False}, *pipeline[index + 1 :]]
    return pipeline


def adapt_evaluator(cfg: Config, stage: str, uses_crowd_dataset: bool, metric_options: Mapping[str, Any]) -> None:
    """Make the evaluator of `stage` score the data set that its loader reads, with `CrowdMetric` among its metrics.

    On an upstream data set the config's metrics are unchanged, and `CrowdMetric` is added only beside a box metric.
    """
    evaluator = cfg.get(f"{stage}_evaluator") or []
    container = evaluator if isinstance(evaluator, dict) and "metrics" in evaluator else None
    metrics = container["metrics"] if container else evaluator
    metrics = [dict(metric) for metric in (metrics if isinstance(metrics, list | tuple) else [metrics])]
    if uses_crowd_dataset:
        metrics = [metric for metric in map(_redirect_metric, metrics) if metric is not None]
    # A proposal network predicts no classes.
    is_scorable = not is_config_of(cfg.model, models.RPN) and (uses_crowd_dataset or any(map(_scores_boxes, metrics)))
    if is_scorable and not find_configs_by_type(metrics, CrowdMetric):
        metrics.append({"type": "CrowdMetric"})
    ours = find_configs_by_type(metrics, CrowdMetric)
    for metric in ours:
        metric.update(metric_options)
    if ours or uses_crowd_dataset:
        _pack_instances(cfg[f"{stage}_dataloader"])
        cfg[f"{stage}_evaluator"] = {**container, "metrics": metrics} if container else metrics


def _get_coco_tasks(metric: Mapping[str, Any]) -> list[str]:
    tasks = metric.get("metric", "bbox")
    return [tasks] if isinstance(tasks, str) else list(tasks)


def _scores_boxes(metric: Mapping[str, Any]) -> bool:
    if resolve_class(metric) is CocoMetric:
        return "bbox" in _get_coco_tasks(metric) and not metric.get("format_only")
    return is_config_of(metric, VOCMetric)


def _redirect_metric(metric: dict) -> dict | None:
    """Return `metric` with its ground truth taken from the data loader, or None if it is specific to its data set."""
    resolved = resolve_class(metric)
    is_upstream = resolved is not None and resolved.__module__.startswith("mmdet.")
    if resolved is CocoMetric or (is_config_of(metric, CocoMetric) and not is_upstream):
        # It is kept so that hooks which monitor its keys, such as coco/bbox_mAP, still find them.
        tasks = [task for task in _get_coco_tasks(metric) if task != "segm"]
        return {**metric, "ann_file": None, "metric": tasks or ["bbox"], "format_only": False}
    if is_config_of(metric, (VOCMetric, DumpDetResults, DumpProposals)) or not (is_upstream or metric.get("ann_file")):
        return metric
    logger.info(f"{_get_type_name(metric)} is left out, because it scores the config's own data set.")
    return None


def _pack_instances(loader: dict) -> None:
    """Pass the ground truth in original coordinates to the metrics, as the meta key `instances`."""
    default_keys = inspect.signature(transforms.PackDetInputs).parameters["meta_keys"].default
    for pack in find_configs_by_type(loader, transforms.PackDetInputs):
        if not is_config_of(pack, PackCrowdInputs):
            keys = [*pack.get("meta_keys", default_keys), "img_id", "img_path", "ori_shape", "instances"]
            pack["meta_keys"] = tuple(dict.fromkeys(keys))


def set_class_count(model: Any, class_count: int) -> None:
    """Set every `num_classes` in a model config, except those that do not count object classes."""
    if isinstance(model, list | tuple):
        for child in model:
            set_class_count(child, class_count)
    if not isinstance(model, dict):
        return
    if is_config_of(model, MultiInstanceBBoxHead) and class_count > 1:
        raise InputError(f"{_get_type_name(model)} supports only one class, and the data has {class_count}")
    if is_config_of(model, models.FusedSemanticHead):  # `AddInstanceMasks` adds a background class
        model["num_classes"] = max(model.get("num_classes", 0), class_count + 1)
        return
    if "num_classes" in model:
        model["num_classes"] = class_count
    set_class_count([child for key, child in model.items() if key not in ("backbone", "rpn_head")], class_count)


def inline_teacher_config(model: dict) -> None:
    """Replace a distillation teacher's config path, which upstream gives relative to its checkout, by its content."""
    if isinstance(path := model.get("teacher_config"), str | Path):
        shipped = get_upstream_config_directory().parent / path
        teacher = load_config(shipped if shipped.is_file() and not Path(path).is_file() else path)
        model["teacher_config"] = {"model": teacher.model}


def disable_pretrained_weights(model: dict, keep_teacher: bool = False) -> None:
    """Remove every reference to pretrained weights from a model config.

    With `keep_teacher`, a distillation teacher keeps its own: they are not part of the student's checkpoint.
    """
    if model.get("teacher_ckpt") and not keep_teacher:
        model["teacher_ckpt"] = None
    for config in iter_dicts(model):
        initializers = config.get("init_cfg")
        if any("checkpoint" in each for each in iter_dicts(initializers)):  # PVT's has no `type`
            config["init_cfg"] = None
        if is_config_of(config, TimmBackbone) or config.get("pretrained") is True:
            config["pretrained"] = False
        elif config.get("pretrained"):
            config["pretrained"] = None


def adapt_precision(cfg: Config) -> None:
    """Without CUDA, replace `AmpOptimWrapper`, which asserts that there is an accelerator, by float32 training."""
    wrapper = cfg.get("optim_wrapper")
    if wrapper and resolve_class(wrapper) is AmpOptimWrapper and not torch.cuda.is_available():
        wrapper["type"] = "OptimWrapper"
        for key in ("loss_scale", "dtype", "use_fsdp"):
            wrapper.pop(key, None)
