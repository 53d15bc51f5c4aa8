"""Result files: COCO detections with file and class names."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np

from ..errors import InputError
from ..records import AnnotatedImage, Detections
from .files import OutputKind, atomic_write, check_output_file

_MAX_COORDINATE = float(np.finfo(np.float32).max) / 2  # so that x + width fits too


class ResultWriter:
    """Streams a COCO results list inside a `with` block. The file appears when the block ends without an error.

    Args:
        category_ids: each class's id; by default its index.
    """

    def __init__(self, path: str | Path, category_ids: Sequence[int | str] | None = None) -> None:
        check_output_file(path, OutputKind.RESULTS)
        self.path = Path(path)
        self.category_ids = category_ids

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file = stack.enter_context(stack.enter_context(atomic_write(self.path)).open("w", encoding="ascii"))
            stack.callback(self._file.write, "\n]\n")
            self._file.write("[")
            self._separator = "\n"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def add(self, file_name: str, image_id: int | str, detections: Detections) -> None:
        if not len(detections):
            return
        entries = [
            {
                "image_id": image_id,
                "category_id": label if self.category_ids is None else self.category_ids[label],
                "file_name": file_name,
                **detection,
            }
            for detection, label in zip(detections.to_dict()["detections"], detections.labels.tolist(), strict=True)
        ]
        self._file.write(self._separator + json.dumps(entries, separators=(",", ":"), default=int)[1:-1])
        self._separator = ",\n"


def read_results(path: str | Path, scans: Sequence[AnnotatedImage], classes: Sequence[str]) -> list[Detections]:
    """Read a results list whose entries have `file_name` and `category`, as the detections of each of `scans`."""
    try:
        entries = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from error
    if not isinstance(entries, list):
        raise InputError(f"{path}: expected a list of detections, as `crowd-yolo test --out` writes")
    labels = {name: label for label, name in enumerate(classes)}
    rows_by_name: dict[str, list[list[float]]] = defaultdict(list)
    for number, entry in enumerate(entries, 1):
        if cause := _find_entry_error(entry, labels):
            raise InputError(f"{path}: detection {number} {cause}")
        rows_by_name[entry["file_name"]].append([*entry["bbox"], entry["score"], labels[entry["category"]]])
    name_by_index = _match_names_to_scans(list(rows_by_name), scans, path)
    return [
        _to_detections(rows_by_name[name_by_index[i]] if i in name_by_index else [], tuple(classes))
        for i in range(len(scans))
    ]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _MAX_COORDINATE


def _find_entry_error(entry: Any, labels: dict[str, int]) -> str:
    if not isinstance(entry, dict):
        return "is not an object"
    for key in ("file_name", "category"):
        if not isinstance(entry.get(key), str):
            return f'has no "{key}"; each needs "file_name", "category" (the class\'s name), "bbox" and "score"'
    if entry["category"] not in labels:
        return f"has the unknown class {entry['category']!r}; the classes are {', '.join(labels)}"
    box = entry.get("bbox")
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box)) and min(box[2:]) >= 0):
        return 'needs a "bbox" of four finite numbers, [x, y, width, height], with no negative width or height'
    return "" if _is_number(entry.get("score")) else 'needs a "score" that is a finite number'


def _get_path_suffixes(name: str | Path) -> list[tuple[str, ...]]:
    """A path's trailing parts, longest first. Either kind of slash separates them."""
    parts = PureWindowsPath(name).parts
    return [parts[start:] for start in range(len(parts))]


def _match_names_to_scans(names: list[str], scans: Sequence[AnnotatedImage], source: str | Path) -> dict[int, str]:
    """Assign each name to the scan whose path shares the longest suffix with it. Keys are indices of `scans`."""
    indices_by_suffix = defaultdict(list)
    for index, scan in enumerate(scans):
        for suffix in _get_path_suffixes(scan.path.absolute()):
            indices_by_suffix[suffix].append(index)
    name_by_index: dict[int, str] = {}
    for name in names:
        matches = next(
            (indices_by_suffix[suffix] for suffix in _get_path_suffixes(name) if suffix in indices_by_suffix), []
        )
        if not matches:
            raise InputError(f"{source}: the image {name} is not in this split")
        if len(matches) > 1:
            first, second = (scans[index].path for index in matches[:2])
            raise InputError(f"{source}: {name} could be {first} or {second}; include its directory in file_name")
        if name_by_index.setdefault(matches[0], name) != name:
            raise InputError(
                f"{source}: both {name_by_index[matches[0]]} and {name} match the image {scans[matches[0]].path}"
            )
    return name_by_index


def _to_detections(rows: list[list[float]], classes: tuple[str, ...]) -> Detections:
    table = np.array(rows, np.float64).reshape(-1, 6)
    table = table[np.argsort(-table[:, 4], kind="stable")]
    table[:, 2:4] += table[:, :2]
    boxes, scores = table[:, :4].astype(np.float32), table[:, 4].astype(np.float32)
    return Detections(boxes, scores, table[:, 5].astype(np.int64), classes)
