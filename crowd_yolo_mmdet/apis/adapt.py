"""`adapt_config`: fits any detection config to the data and the checkpoint that it is run with."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mmdet.registry import DATASETS
from mmengine import Config

from ..annotations import LabelSet, Split, load_and_verify_splits, read_labels, summarize_diagnostics
from ..checkpoint.file import Checkpoint
from ..checkpoint.metadata import ModelCard
from ..datasets import CrowdDataset
from ..datasets.synthetic import get_parcels_directory
from ..errors import InputError
from . import upstream
from .configs import find_configs_by_type
from .input_size import apply_input_size, fit_input_size, read_input_size, restore_input_size
from .stored_layers import keep_stored_layers

logger = logging.getLogger(__name__)

type DataPaths = str | Path | Sequence[str | Path]
type LabelReader = Callable[[tuple[Path, ...]], LabelSet]


@dataclass(frozen=True)
class AdaptedConfig:
    """What `adapt_config` learned from the data.

    Attributes:
        card: The metadata of the model that the config now describes.
        splits: The verified images by stage ("train", "val" or "test"). A stage is absent if the config has no data
            loader for it, or if that loader uses its own upstream data set.
    """

    card: ModelCard
    splits: dict[str, Split]


def adapt_config(
    cfg: Config,
    mode: Literal["train", "resume", "test"],
    *,
    data: DataPaths | None = None,
    clean: str | Path | None = None,
    bit_depth: int | None = None,
    split: str | None = None,
    checkpoint: Checkpoint | None = None,
    checkpoint_path: str | Path | None = None,
    keep_resize: bool = False,
    dataset_options: Mapping[str, Any] | None = None,
    metric_options: Mapping[str, Any] | None = None,
) -> AdaptedConfig:
    """Verify the data, and edit `cfg` in place: data sets, class counts, input size, anchors and evaluators.

    Components are matched by class, so subclasses are treated like their base classes.

    Args:
        cfg: Any detection config.
        mode: "train" starts a run, "resume" continues the one in `checkpoint`, and "test" evaluates `checkpoint`.
        data: One or several labelled data sets, which replace the config's own.
        clean: A directory of scans without restricted objects.
        bit_depth: Of images deeper than 8 bits. By default the checkpoint's, or else inferred from the images.
        split: The split to test on. By default "test" if `data` has one, and otherwise "val".
        checkpoint: The weights that the model will be given, so that no pretrained ones are downloaded.
        checkpoint_path: Names `checkpoint` in messages.
        keep_resize: In test mode, keep the pipeline's resize instead of the checkpoint's.
        dataset_options: Merged into the config of every `CrowdDataset`.
        metric_options: Merged into the config of every `CrowdMetric`.
    """
    if "model" not in cfg:
        raise InputError(f"{cfg.filename}: the config defines no model")
    stages = ["test"] if mode == "test" else [stage for stage in ("train", "val") if cfg.get(f"{stage}_dataloader")]
    required = "test_dataloader" if mode == "test" else "train_dataloader"
    if not cfg.get(required):
        raise InputError(f"{cfg.filename}: the config defines no {required}")
    stored = None if mode == "train" else checkpoint
    stored_card = stored.card if stored else None
    if checkpoint is not None:
        keep_stored_layers(cfg, checkpoint, checkpoint_path)
        upstream.disable_pretrained_weights(cfg.model, keep_teacher=mode != "test")
    upstream.inline_teacher_config(cfg.model)

    read_labels_once = functools.cache(read_labels)
    configured_classes = _get_configured_classes(cfg, stages[0])
    # A run's config is saved with its model, so training also adapts the test loader, without verifying it.
    datasets = _select_datasets(cfg, stages if mode == "test" else [*stages, "test"], data)
    if mode == "test" and (split or data is not None):
        _select_test_split(datasets["test"], split, read_labels_once)
    upstream.check_packages(cfg, [f"{stage}_dataloader" for stage in stages])
    verified = {stage: datasets[stage] for stage in stages if datasets[stage]}
    if not verified and clean is not None:
        raise InputError(f"{cfg.filename}: `clean` needs `data`, because the config has a data set of its own")

    splits: dict[str, Split] = {}
    if verified:
        if stored is not None and stored.classes:
            classes: Sequence[str] | None = stored.classes
        elif stages[0] in verified:
            classes = _select_classes(verified[stages[0]][0], configured_classes, read_labels_once)
        else:
            classes = _read_dataset_card(cfg, stages[0]).classes
        bit_depth = bit_depth or (stored_card.bit_depth if stored_card else None)
        appearance = stored_card.appearance if stored_card and mode == "test" else None
        splits, card = _verify_datasets(verified, classes, clean, bit_depth, appearance, read_labels_once)
        upstream.set_class_count(cfg.model, len(card.classes))
    else:
        card = _read_dataset_card(cfg, stages[-1])
        if stored_card is not None and stored_card.classes != card.classes:
            raise InputError(
                f"{checkpoint_path}: its classes ({', '.join(stored_card.classes)}) are not those of the config's own "
                "data set. Give the data set as `data`"
            )
    if stored_card is not None:
        appearance = stored_card.appearance if mode == "test" else card.appearance
        card = replace(stored_card, category_ids=card.category_ids, bit_depth=card.bit_depth, appearance=appearance)

    for stage, configs in datasets.items():
        for dataset in configs:
            dataset.update(dataset_options or {}, bit_depth=card.bit_depth)
            dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": card.classes}
        if stage in verified and clean is not None:
            configs[0].update(clean=str(Path(clean).resolve()), clean_part=stage if len(verified) > 1 else "all")
        if configs:
            upstream.adapt_pipelines(cfg, stage)
        if stage != "train":
            upstream.adapt_evaluator(cfg, stage, bool(configs), metric_options or {})

    if mode == "test" and stored_card is not None:
        if keep_resize:
            apply_input_size(cfg, stored_card)
        else:
            restore_input_size(cfg, "test_dataloader", stored_card)
    inference_loader = next(f"{stage}_dataloader" for stage in (*stages[1:], *reversed(datasets)))
    card = read_input_size(cfg, inference_loader, card)
    if "train" in splits:
        _check_training_split(splits, cfg)
        card = fit_input_size(cfg, splits["train"].scans, card, stored_card)
    if mode != "test":
        apply_input_size(cfg, card)
        upstream.adapt_precision(cfg)
    if "test" in splits:
        logger.info(f"Testing on the {len(splits['test'].scans):,} scans of the split {datasets['test'][0]['split']}.")
    return AdaptedConfig(card, splits)


def _select_datasets(cfg: Config, stages: Sequence[str], data: DataPaths | None) -> dict[str, list[dict]]:
    """Point the data loaders at `data`, and return the `CrowdDataset` configs of each stage that has a loader."""
    datasets: dict[str, list[dict]] = {}
    if data is not None:
        paths = [str(Path(path).resolve()) for path in ([data] if isinstance(data, str | Path) else data)]
        upstream.check_trainable_from_boxes(cfg)
    for stage in stages:
        if not cfg.get(loader := f"{stage}_dataloader"):
            continue
        cfg[loader] = copy.deepcopy(cfg[loader])  # configs often share one dict between loaders
        if data is not None:
            cfg[loader]["dataset"] = upstream.redirect_dataset(cfg[loader]["dataset"], paths)
        datasets[stage] = find_configs_by_type(cfg[loader], CrowdDataset)
        for dataset in datasets[stage]:
            default_split = "all" if dataset.get("ann_file") else "train" if stage == "train" else "val"
            dataset["split"] = dataset.get("split") or default_split

    first = next(iter(datasets[stages[0]]), None)
    if first is not None and not (first.get("data_root") or first.get("ann_file")):
        logger.info("No `data` was given, so this run uses the built-in synthetic parcels.")
    elif first is not None:
        for dataset in (dataset for stage in stages[1:] for dataset in datasets.get(stage, ())):
            if not (dataset.get("data_root") or dataset.get("ann_file")):
                dataset["data_root"] = first.get("data_root") or first["ann_file"]
    return datasets


def _get_paths(dataset: Mapping[str, Any]) -> tuple[Path, ...]:
    """Return the paths that a `CrowdDataset` config reads."""
    root = dataset.get("data_root")
    if isinstance(root, list | tuple):
        return tuple(map(Path, root))
    ann_file = dataset.get("ann_file")
    return (Path(root or "", ann_file or "") if root or ann_file else get_parcels_directory(),)


def _select_test_split(datasets: Sequence[dict], split: str | None, read: LabelReader) -> None:
    if not datasets:
        raise InputError("`split` needs `data`, because the config has a data set of its own")
    for dataset in datasets:
        dataset["split"] = split or ("test" if "test" in read(_get_paths(dataset)).splits else "val")


def _get_configured_classes(cfg: Config, stage: str) -> tuple[str, ...]:
    dataset = upstream.find_leaf_datasets(cfg[f"{stage}_dataloader"]["dataset"])[0]
    return tuple((dataset.get("metainfo") or {}).get("classes") or ())


def _select_classes(dataset: dict, configured_classes: tuple[str, ...], read: LabelReader) -> tuple[str, ...] | None:
    """Return the class names in label order, or None for those of the data.

    The classes of an upstream data set that was replaced keep their order only if the data has the same ones.
    """
    if (dataset.get("metainfo") or {}).get("classes"):
        return configured_classes
    is_same_set = configured_classes and set(configured_classes) == set(read(_get_paths(dataset)).classes)
    return configured_classes if is_same_set else None


def _verify_datasets(
    datasets: Mapping[str, Sequence[dict]],
    classes: Sequence[str] | None,
    clean: str | Path | None,
    bit_depth: int | None,
    appearance: Mapping[str, Any] | None,
    read: LabelReader,
) -> tuple[dict[str, Split], ModelCard]:
    """Read and decode the images of each stage. All the errors of one data set are raised together.

    Without `classes`, they are those of the first data set. An image that is unlike `appearance` is an error.
    """
    requests: dict[tuple[Path, ...], list[tuple[str, str]]] = {}
    for stage, configs in datasets.items():
        for dataset in configs:
            requests.setdefault(_get_paths(dataset), []).append((stage, dataset["split"]))
    splits: dict[str, Split] = {}
    appearances = []
    for paths, pairs in requests.items():
        names = list(dict.fromkeys(name for _, name in pairs))
        verified = load_and_verify_splits(read(paths), names, classes, clean, bit_depth, appearance)
        loaded = verified.splits
        bit_depth = verified.bit_depth
        appearances.append(verified.appearance)
        classes = loaded[names[0]].classes
        for stage, name in pairs:
            previous = splits.get(stage)
            splits[stage] = replace(previous, scans=previous.scans + loaded[name].scans) if previous else loaded[name]
        for notice in summarize_diagnostics((notice for split in loaded.values() for notice in split.notices), 3):
            logger.info(f"note: {notice}")
    assert bit_depth is not None
    first = splits[next(iter(datasets))]
    # The summary of one training set would reject the scans of another.
    measured = appearances[0] if len({_get_paths(dataset) for dataset in next(iter(datasets.values()))}) == 1 else None
    return splits, ModelCard(tuple(first.classes), tuple(first.category_ids), bit_depth=bit_depth, appearance=measured)


def _read_dataset_card(cfg: Config, stage: str) -> ModelCard:
    """Return a card with the classes of the upstream data set of `stage`, which this builds."""
    config = upstream.find_leaf_datasets(cfg[f"{stage}_dataloader"]["dataset"])[0]
    try:
        dataset = DATASETS.build({**config, "pipeline": [], "lazy_init": False, "serialize_data": False})
    except FileNotFoundError as error:
        raise InputError(
            f"{cfg.filename}: its data set reads {error.filename or error}, which does not exist. "
            "To run this config on your own scans, give them as `data`"
        ) from error
    classes = tuple(dataset.metainfo.get("classes") or ())
    category_ids = tuple(getattr(dataset, "cat_ids", None) or ())
    return ModelCard(classes, category_ids if len(category_ids) == len(classes) else tuple(range(len(classes))))


def _check_training_split(splits: Mapping[str, Split], cfg: Config) -> None:
    training = splits["train"]
    box_count = sum(int((~image.ignored).sum()) for image in training.scans)
    if not box_count:
        raise InputError("the training split has no boxes to learn from")
    validation = f"validating on {len(splits['val'].scans):,}" if "val" in splits else "without validation"
    logs = f" Logs: {cfg.work_dir}" if cfg.get("work_dir") else ""
    logger.info(
        f"Training on {len(training.scans):,} scans with {box_count:,} boxes of {len(training.classes)} classes, "
        f"{validation}.{logs}"
    )
