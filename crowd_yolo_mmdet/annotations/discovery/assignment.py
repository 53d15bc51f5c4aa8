"""Assigning each record to its splits: by a manifest, or else by the names of files and directories."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ..diagnostics import format_count
from ..raw import RawDataset, RawImageRecord
from .layout import TRAINVAL, UNSPLIT, is_yaml
from .manifest import Manifest


def assign_splits(dataset: RawDataset, named_splits: Mapping[Path, str | None], manifest: Manifest) -> None:
    """Set the splits of every record and label file, and drop those that do not belong to the data set.

    Args:
        named_splits: every label file, including unreadable ones, with the split that its path names.
    """
    source = dataset.source
    if {"train", "val"}.isdisjoint(named_splits.values()):
        # A trainval file leaves the choice to its images' directories, if those name both splits.
        records = (record for record in dataset.records if named_splits.get(record.file) == TRAINVAL)
        if {source.get_split(record.image.parent) for record in records} == {"train", "val"}:
            named_splits = {file: None if split == TRAINVAL else split for file, split in named_splits.items()}
    image_splits = {
        source.get_split(record.image.parent) for record in dataset.records if not named_splits.get(record.file)
    }
    unlisted = []
    for record in dataset.records:
        splits = {*manifest.splits.get(record.file, ()), *manifest.splits.get(record.image, ())}
        if not splits and manifest.excludes(record.file):
            unlisted.append(record)
        elif not splits:
            # The images' directories name the splits only if they tell the images apart.
            image_split = source.get_split(record.image.parent) if len(image_splits) > 1 else None
            splits = {named_splits.get(record.file) or image_split or UNSPLIT}
        record.splits = tuple(sorted(splits))
    if unlisted:
        message = f"no split list names {_describe_records(unlisted)}; such images are not part of the data set"
        dataset.add_notice(source.path, "", message)
    files_with_records = {record.file for record in dataset.records}
    for file, split in named_splits.items():
        if file not in files_with_records:
            listed = manifest.splits.get(file) or (() if manifest.excludes(file) else (split or UNSPLIT,))
            dataset.file_splits[file] = tuple(sorted(listed))
    _resolve_trainval(dataset)
    _resolve_unsplit(dataset)
    _drop_excluded_files(dataset)


def report_unlabelled_images(dataset: RawDataset) -> None:
    """Report the images that are kept without a label file, and those that are skipped for lack of one."""
    source = dataset.source
    labelled_splits = {split for record in dataset.records if record.has_label_file for split in record.splits}
    for record in dataset.records:
        if record.has_label_file:
            continue
        if labelled_splits.isdisjoint(record.splits):
            dataset.add_error(record.image, "", "it has no label file, and neither has any other image of its split")
        else:
            dataset.add_notice(record.image, "", "it has no label file, and is assumed to contain no objects")
    used = {record.image for record in dataset.records}
    if source.is_file and (len(used) < 2 or is_yaml(source.path)):
        return
    used_directories = {image.parent for image in used}
    unused = defaultdict(list)
    for image in source.images:
        is_nearby = image.parent in used_directories or image.is_relative_to(source.path)
        if image not in used and image not in dataset.excluded_images and is_nearby:
            unused[image.parent].append(image)
    for directory, images in unused.items():
        message = f"the data set omits {format_count(len(images), 'image')} here, such as {images[0].name}"
        dataset.add_notice(directory, "", f"{message}; no label or split names them")


def _describe_records(records: list[RawImageRecord]) -> str:
    return f"{format_count(len(records), 'image')}, such as {records[0].image.name}"


def _resolve_trainval(dataset: RawDataset) -> None:
    """Trainval is the union of train and val, so it supplies whichever of them is absent, or is skipped."""
    all_splits = [*(record.splits for record in dataset.records), *dataset.file_splits.values()]
    if not any(TRAINVAL in splits for splits in all_splits):
        return
    present = {split for record in dataset.records for split in record.splits}
    present |= {
        split for error in dataset.diagnostics if error.is_error for split in dataset.file_splits.get(error.file, ())
    }
    remainder = [split for split in ("train", "val") if split not in present][:1]
    assigned = [record.image for record in dataset.records if {"train", "val"}.intersection(record.splits)]
    # A trainval directory holds copies of the other splits' files, under the same names.
    directories = {image.parent for image in assigned}
    names = {image.name for image in assigned}
    images = set(assigned)

    def resolve_splits(splits: Collection[str], replacement: Collection[str]) -> tuple[str, ...]:
        return tuple(sorted({*splits, *(replacement if TRAINVAL in splits else ())} - {TRAINVAL}))

    skipped = []
    for record in dataset.records:
        is_copy = record.image.name in names and record.image.parent not in directories and remainder != ["train"]
        is_assigned = record.image in images or is_copy
        if record.splits == (TRAINVAL,) and not is_assigned and not remainder:
            skipped.append(record)
        record.splits = resolve_splits(record.splits, () if is_assigned else remainder)
    if skipped:
        message = (
            f"trainval has images that are in neither train nor val, and are skipped: {_describe_records(skipped)}"
        )
        dataset.add_notice(dataset.source.path, "", message)
    dataset.file_splits = {file: resolve_splits(splits, remainder) for file, splits in dataset.file_splits.items()}
    dataset.diagnostics = [
        replace(diagnostic, splits=resolve_splits(diagnostic.splits, remainder)) for diagnostic in dataset.diagnostics
    ]


def _resolve_unsplit(dataset: RawDataset) -> None:
    """Beside named splits, unsplit images are the train split, unless there is one already."""
    assigned = {record.image for record in dataset.records if record.splits not in ((), (UNSPLIT,))}
    unsplit = [record for record in dataset.records if record.splits == (UNSPLIT,)]
    if not assigned or not unsplit:
        return
    superseded = [record for record in unsplit if record.image in assigned]
    for record in superseded:
        record.splits = ()
    for file, count in Counter(record.file for record in superseded).items():
        dataset.add_notice(file, "", f"its labels of {format_count(count, 'image')} are skipped: a split has its own")
    unsplit = [record for record in unsplit if record.splits]
    if not unsplit:
        return
    has_train = any("train" in record.splits for record in dataset.records)
    outcome = "left out of training and testing" if has_train else "taken as the train split"
    dataset.add_notice(dataset.source.path, "", f"in no split, and so {outcome}: {_describe_records(unsplit)}")
    if not has_train:
        for record in unsplit:
            record.splits = ("train",)
        dataset.file_splits |= {
            file: ("train",) for file, splits in dataset.file_splits.items() if splits == (UNSPLIT,)
        }


def _drop_excluded_files(dataset: RawDataset) -> None:
    """Drop the records that have no split, and the errors and classes of files that then belong to none."""
    file_splits: dict[Path, set[str]] = defaultdict(set)
    for record in dataset.records:
        file_splits[record.file].update(record.splits)
    dataset.file_splits |= {file: tuple(sorted(splits)) for file, splits in file_splits.items()}
    dataset.excluded_images = {record.image for record in dataset.records if not record.splits}
    dataset.records = [record for record in dataset.records if record.splits]
    excluded = {file for file, splits in dataset.file_splits.items() if not splits}
    dataset.diagnostics = [entry for entry in dataset.diagnostics if not (entry.is_error and entry.file in excluded)]
    dataset.declared_classes = {file: ids for file, ids in dataset.declared_classes.items() if file not in excluded}
