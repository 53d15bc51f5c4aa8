"""One split of a data set, as training and testing take it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..records import AnnotatedImage
from .classes import describe_unknown_class, remap_labels
from .diagnostics import Diagnostic, format_count, raise_errors
from .discovery.layout import SPLITS, UNSPLIT, parse_split_name
from .label_set import LabelSet, assign_image_ids
from .reading import LabelSource, read_labels

_VAL_FRACTION = 0.1


@dataclass
class Split:
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # the COCO id of each class, else its index
    scans: list[AnnotatedImage]
    notices: list[Diagnostic]


def load_split(data: LabelSource, split: str, classes: Sequence[str] | None = None) -> Split:
    """Return the scans of "train", "val", "test" or "all", with labels that index `classes` if those are given.

    Where there is no val split, a tenth of the train split, or of unsplit data, is held out as one. Unsplit data
    is all "test". Every error in the split's labels is raised in one InputError.
    """
    selected, errors = select_split(read_labels(data), split, classes)
    raise_errors(errors)
    return selected


def select_split(label_set: LabelSet, split: str, classes: Sequence[str] | None) -> tuple[Split, list[Diagnostic]]:
    """Return the readable part of a split, and its errors. The scans share their box arrays with `label_set`."""
    split = parse_split_name(split) or split
    path = label_set.paths[0]
    if split == "all":
        stored_split = next(iter(label_set.splits), "")
        scans, diagnostics = label_set.scans, list(label_set.diagnostics)
    else:
        stored_split = _find_stored_split(label_set, split)
        scans, diagnostics = label_set.splits[stored_split], label_set.get_diagnostics(stored_split)
    if split in ("train", "val") and "val" not in label_set.splits:
        if len(scans) < 2 and not any(diagnostic.is_error for diagnostic in diagnostics):
            diagnostics.append(Diagnostic(path, "", "there is no val split, and one image is too few to hold one out"))
        train, val = _split_train_val(scans)
        message = f"there is no val split, so {len(val):,} of {format_count(len(scans), 'image')} are held out"
        diagnostics.append(Diagnostic(path, "", message, is_error=False))
        scans = train if split == "train" else val
    elif split in ("val", "test") and stored_split == split:
        train_paths = {scan.path for scan in label_set.splits.get("train", [])}
        if shared_count := sum(scan.path in train_paths for scan in scans):
            message = f"the {split} split shares {format_count(shared_count, 'image')} with the train split"
            diagnostics.append(Diagnostic(path, "", message, is_error=False))
    names = label_set.classes if classes is None else tuple(classes)
    diagnostics += _find_unknown_classes(scans, label_set.classes, names)
    scans = remap_labels(assign_image_ids(scans, bool(label_set.coco_category_ids)), label_set.classes, names)
    notices = [diagnostic for diagnostic in diagnostics if not diagnostic.is_error]
    errors = [diagnostic for diagnostic in diagnostics if diagnostic.is_error]
    return Split(names, label_set.get_category_ids(names, stored_split), scans, notices), errors


def _find_stored_split(label_set: LabelSet, split: str) -> str:
    """Return the key of `label_set.splits` from which `split` is taken."""
    if split in label_set.splits:
        return split
    if list(label_set.splits) == [UNSPLIT] and split in SPLITS:
        return UNSPLIT
    if split == "val" and "train" in label_set.splits:
        return "train"
    if not all(label_set.splits.values()) or not label_set.splits:  # the split may be in an unreadable file
        raise_errors(label_set.diagnostics)
    paths = ", ".join(map(str, label_set.paths))
    raise InputError(f"{paths}: there is no {split!r} split; those present are: {', '.join(label_set.splits)}")


def _split_train_val(scans: list[AnnotatedImage]) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    """Split 9:1 by a hash of the file stems, so that the result is independent of the machine and the directory."""
    order = sorted(range(len(scans)), key=lambda index: hashlib.sha256(os.fsencode(scans[index].path.stem)).digest())
    val_count = max(1, round(len(scans) * _VAL_FRACTION))
    return [scans[index] for index in sorted(order[val_count:])], [scans[index] for index in sorted(order[:val_count])]


def _find_unknown_classes(
    scans: list[AnnotatedImage], data_classes: tuple[str, ...], model_classes: tuple[str, ...]
) -> list[Diagnostic]:
    """Return an error for each class that has boxes but is not among `model_classes`."""
    errors = []
    for label, name in enumerate(data_classes):
        if name not in model_classes and (paths := [scan.path for scan in scans if label in scan.labels]):
            location = f"and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            errors.append(Diagnostic(paths[0], location, describe_unknown_class(name, model_classes, "of the model")))
    return errors
