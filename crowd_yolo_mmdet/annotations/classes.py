"""Class names: the files that list them, their order, and typos."""

import difflib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from ..records import AnnotatedImage
from . import fields
from .diagnostics import AnnotationError, format_count
from .discovery.filesystem import read_lines
from .discovery.layout import is_class_list
from .raw import RawDataset

MAX_CLASSES = 10_000
RESERVED_NAMES = ("__ignore__", "_background_", "__background__")  # markers of LabelMe and others, not classes
_TYPO_FREQUENCY_RATIO = 3


@dataclass
class ClassList:
    file: Path
    names: dict[int, str]  # by class index; empty if the file has an error


def find_class_list(dataset: RawDataset, directory: Path) -> ClassList | None:
    """Read the `classes.txt`, or its equivalent, in `directory` or nearest above it."""
    file = next(filter(is_class_list, dataset.source.list_ancestor_files(directory)), None)
    if file is None:
        return None
    with dataset.catch_errors(file):
        return declare_classes(dataset, file, enumerate(line for _, line in read_lines(file)))
    return ClassList(file, {})


def declare_classes(dataset: RawDataset, file: Path, indexed_names: Iterable[tuple[int, object]]) -> ClassList:
    names: dict[int, str] = {}
    for index, value in indexed_names:
        name = fields.parse_class_name(value, f"class {index}")
        if names.setdefault(index, name) != name:
            raise AnnotationError(f"the class index {index} is given to both {names[index]!r} and {name!r}")
    if not 0 < len(names) <= MAX_CLASSES:
        raise AnnotationError(f"it lists {format_count(len(names), 'class')}; there must be from 1 to {MAX_CLASSES:,}")
    dataset.declared_classes[file] = {
        name: index for index, name in sorted(names.items()) if name not in RESERVED_NAMES
    }
    dataset.auxiliary_files.setdefault(file)
    return ClassList(file, names)


def check_against_class_lists(dataset: RawDataset) -> None:
    """For formats that name each box's class: where there is a class list, no other name is allowed."""
    directories = dict.fromkeys(record.file.parent for record in dataset.records)
    class_lists = {directory: find_class_list(dataset, directory) for directory in directories}
    for record in dataset.records:
        if (class_list := class_lists[record.file.parent]) and class_list.names:
            known = dataset.declared_classes[class_list.file]
            for instance in record.instances:
                if instance.name not in known:
                    message = describe_unknown_class(instance.name, known, f"in {class_list.file}")
                    dataset.add_error(record.file, instance.location, message)


def describe_unknown_class(name: str, known: Iterable[str], origin: str) -> str:
    by_lowercase = {known_name.lower(): known_name for known_name in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    hint = f"did you mean {by_lowercase[matches[0]]!r}?" if matches else f"those are {list(by_lowercase.values())[:20]}"
    return f"the class {name!r} is not among the classes {origin}; {hint}"


def order_classes(dataset: RawDataset) -> tuple[str, ...]:
    """Return the declared classes in their order, the training split's first; then the others, sorted."""
    declared = dataset.declared_classes
    files = sorted(declared, key=lambda file: "train" not in dataset.file_splits.get(file, ("train",)))
    used = sorted({instance.name for record in dataset.records for instance in record.instances})
    return tuple(dict.fromkeys([*(name for file in files for name in declared[file]), *used]))


def remap_labels(scans: Sequence[AnnotatedImage], old: Sequence[str], new: Sequence[str]) -> list[AnnotatedImage]:
    """Return copies of `scans` whose labels index `new` instead of `old`. A class that `new` lacks becomes -1."""
    indices = {name: index for index, name in enumerate(new)}
    lookup = np.array([indices.get(name, -1) for name in old], np.int64)
    return [replace(scan, labels=lookup[scan.labels]) for scan in scans]


def check_spelling(dataset: RawDataset) -> None:
    """Report each box whose class looks like a typo as an error, or the first one as a notice if that is doubtful."""
    counts = Counter(instance.name for record in dataset.records for instance in record.instances)
    typos = find_typos(counts, dataset.declared_classes.values())
    for record in dataset.records if typos else ():
        for instance in record.instances:
            if instance.name in typos:
                message, is_error = typos[instance.name]
                if is_error:
                    message += "; if both are meant, list both among the classes"
                    dataset.add_error(record.file, instance.location, message)
                else:
                    dataset.add_notice(record.file, instance.location, message)
                    del typos[instance.name]


def find_typos(counts: Counter[str], class_lists: Collection[Collection[str]]) -> dict[str, tuple[str, bool]]:
    """Map each name that resembles a more frequent one to a message, and to whether that is an error.

    It is never an error if one of `class_lists` contains both names.
    """
    typos = {}
    for frequent, rare in _find_similar_pairs([name for name, _ in counts.most_common(MAX_CLASSES)]):
        is_much_rarer = counts[rare] * _TYPO_FREQUENCY_RATIO <= counts[frequent]
        is_likely = is_much_rarer or _normalize_spelling(frequent) == _normalize_spelling(rare)
        is_listed = any(frequent in names and rare in names for names in class_lists)
        if is_likely or not is_listed:
            message = (
                f"the class {rare!r} ({format_count(counts[rare], 'box')}) looks like a misspelling of "
                f"{frequent!r} ({counts[frequent]:,})"
            )
            typos[rare] = message, is_likely and not is_listed
    return typos


def _normalize_spelling(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".。")  # NFKC maps full-width letters to ASCII
    return "".join(character for character in folded if character.isprintable() and character not in " _-")


def _find_similar_pairs(names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs, in the order given, that differ in case and spacing or by one inserted, changed or moved letter.

    Short names and digits must match exactly: RBC and WBC, or charger1 and charger2, are different classes.
    """
    by_deletion = defaultdict(list)
    for name in names:
        letters = _normalize_spelling(name)
        indices = range(len(letters)) if 5 <= len(letters) <= 50 else ()
        deletions = (letters[:index] + letters[index + 1 :] for index in indices if not letters[index].isdigit())
        for key in {letters, *deletions}:
            by_deletion[key].append(name)
    for group in by_deletion.values():
        yield from combinations(group[:10], 2)
