"""Reading one or several data sets into a LabelSet."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..records import AnnotatedImage
from . import classes
from .discovery.layout import SPLIT_ORDER
from .dispatch import read_raw_dataset
from .formats import coco
from .label_set import LabelSet, assign_image_ids
from .merging import merge_label_sets
from .raw import RawDataset, RawImageRecord
from .validation import validate_record

type LabelSource = str | Path | Sequence[str | Path] | LabelSet


def read_labels(data: LabelSource) -> LabelSet:
    """Read a data set's directory, one split's directory, a label file or a data.yaml, or merge several of them.

    Nothing is cached: pass the result on wherever a `LabelSource` is accepted, and it is not read again. Errors in the
    labels are returned as diagnostics. InputError is raised only if a path does not hold exactly one format.
    """
    if isinstance(data, LabelSet):
        return data
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if not paths:
        raise InputError("`data` must name at least one path")
    unique_paths = {os.path.realpath(path): path for path in paths}.values()
    label_sets = [validate_dataset(read_raw_dataset(path))[0] for path in unique_paths]
    return label_sets[0] if len(label_sets) == 1 else merge_label_sets(label_sets)


def validate_dataset(dataset: RawDataset) -> tuple[LabelSet, list[tuple[RawImageRecord, AnnotatedImage]]]:
    """Return the label set, and each valid record with the image that was built from it."""
    classes.check_spelling(dataset)
    names = classes.order_classes(dataset)
    if len(names) > classes.MAX_CLASSES:
        dataset.add_error(dataset.source.path, "", f"over the limit of {classes.MAX_CLASSES:,} classes")
    class_indices = {name: index for index, name in enumerate(names)}
    validated = [
        (record, scan) for record in dataset.records if (scan := validate_record(dataset, record, class_indices))
    ]
    scans_by_split = _group_by_split(dataset, validated)
    if not dataset.records and not any(diagnostic.is_error for diagnostic in dataset.diagnostics):
        dataset.add_error(dataset.source.path, "", "the labels name no image")
    diagnostics = [
        replace(diagnostic, splits=diagnostic.splits or dataset.file_splits.get(diagnostic.file, ()))
        for diagnostic in dict.fromkeys(dataset.diagnostics)
    ]
    # A split whose files all have errors still exists, so that asking for it raises those errors.
    present = {*scans_by_split, *(split for entry in diagnostics if entry.is_error for split in entry.splits)}
    is_coco = dataset.format == coco.NAME
    splits = {split: assign_image_ids(scans_by_split[split], is_coco) for split in SPLIT_ORDER if split in present}
    category_ids = _collect_category_ids(dataset) if is_coco else {}
    return LabelSet((dataset.source.path,), dataset.format, names, splits, diagnostics, category_ids), validated


def _group_by_split(
    dataset: RawDataset, validated: list[tuple[RawImageRecord, AnnotatedImage]]
) -> defaultdict[str, list[AnnotatedImage]]:
    scans_by_split = defaultdict(list)
    first_records: dict[tuple[str, Path], RawImageRecord] = {}
    for record, scan in validated:
        for split in record.splits:
            first = first_records.setdefault((split, record.image), record)
            if first is record:
                scans_by_split[split].append(scan)
            else:
                origin = f"{first.file} {first.location}".strip()
                dataset.add_error(
                    record.file, record.location, f"the image {record.image} is also labelled by {origin}"
                )
    return scans_by_split


def _collect_category_ids(dataset: RawDataset) -> dict[str, dict[str, int | str]]:
    by_split: dict[str, dict[str, int | str]] = {}
    for file, ids in dataset.declared_classes.items():
        for split in dataset.file_splits.get(file, ()):
            known = by_split.setdefault(split, {})
            known |= {name: key for name, key in ids.items() if name not in known and key not in known.values()}
    return by_split
