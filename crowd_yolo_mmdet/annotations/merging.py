"""Merging several data sets, with classes matched by name."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..records import AnnotatedImage
from .classes import find_typos, remap_labels
from .diagnostics import Diagnostic, format_count
from .discovery.layout import SPLIT_ORDER, UNSPLIT
from .label_set import LabelSet, assign_image_ids

_BOX_TOLERANCE = 0.01  # pixels; conversion between formats rounds coordinates


def merge_label_sets(label_sets: Sequence[LabelSet]) -> LabelSet:
    """Concatenate each split. Beside data sets with splits, a data set without any is training data."""
    names = tuple(dict.fromkeys(name for label_set in label_sets for name in label_set.classes))
    diagnostics = _check_class_names(label_sets)
    has_splits = [list(label_set.splits) != [UNSPLIT] for label_set in label_sets]
    held_out = {
        os.path.realpath(scan.path)
        for label_set in label_sets
        for split in ("val", "test")
        for scan in label_set.splits.get(split, ())
    }
    merged: dict[str, dict[str, AnnotatedImage]] = defaultdict(dict)
    for label_set, has_own_splits in zip(label_sets, has_splits, strict=True):
        path = label_set.paths[0]
        renamed = {UNSPLIT: "train"} if any(has_splits) and not has_own_splits else {}
        for diagnostic in label_set.diagnostics:
            diagnostics.append(replace(diagnostic, splits=tuple(renamed.get(name, name) for name in diagnostic.splits)))
        for split, scans in label_set.splits.items():
            scans = remap_labels(scans, label_set.classes, names)
            if renamed:
                split = renamed[split]
                scans = [scan for scan in scans if os.path.realpath(scan.path) not in held_out]
                message = f"it has no splits, so the train split gets {format_count(len(scans), 'image')} from it"
                if skipped_count := len(label_set.scans) - len(scans):
                    message += f"; skipped {skipped_count:,} that a val or test split contains"
                diagnostics.append(Diagnostic(path, "", message, is_error=False, splits=(split,)))
            by_real_path = merged[split]
            earlier = dict(by_real_path)
            for scan in scans:
                real_path = os.path.realpath(scan.path)
                if real_path not in earlier:
                    by_real_path[str(scan.path) if real_path in by_real_path else real_path] = scan
                elif not _has_same_labels(scan, earlier[real_path]):
                    message = f"{path} and an earlier data set give this image different labels"
                    diagnostics.append(Diagnostic(scan.path, "", message, splits=(split,)))
    return LabelSet(
        paths=tuple(path for label_set in label_sets for path in label_set.paths),
        format=" + ".join(dict.fromkeys(label_set.format for label_set in label_sets)),
        classes=names,
        splits={split: assign_image_ids([*merged[split].values()], False) for split in SPLIT_ORDER if split in merged},
        diagnostics=diagnostics,
    )


def _has_same_labels(first: AnnotatedImage, second: AnnotatedImage) -> bool:
    return np.array_equal(first.labels, second.labels) and np.allclose(first.boxes, second.boxes, atol=_BOX_TOLERANCE)


def _check_class_names(label_sets: Sequence[LabelSet]) -> list[Diagnostic]:
    """Report names that cannot be matched across the data sets: typos, and bare class indices beside real names."""
    counts = Counter(
        label_set.classes[label]
        for label_set in label_sets
        for scan in label_set.scans
        for label in scan.labels.tolist()
    )
    diagnostics = []
    for name, (message, is_error) in find_typos(counts, [label_set.classes for label_set in label_sets]).items():
        path = next(label_set.paths[0] for label_set in label_sets if name in label_set.classes)
        diagnostics.append(Diagnostic(path, "", message, is_error))
    with_classes = [label_set for label_set in label_sets if label_set.classes]
    unnamed = [label_set for label_set in with_classes if all(map(str.isdecimal, label_set.classes))]
    if len(unnamed) < len(with_classes):
        message = "its classes are numbers, which cannot be matched with the other data sets' names; add a classes.txt"
        diagnostics += [Diagnostic(label_set.paths[0], "", message) for label_set in unnamed]
    return diagnostics
