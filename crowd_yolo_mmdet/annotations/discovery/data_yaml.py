"""The `data.yaml` of a YOLO data set. What it names is the data set, and a name that does not resolve is an error."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from ...errors import InputError
from .. import classes, fields
from ..diagnostics import AnnotationError
from ..raw import RawDataset
from . import layout
from .filesystem import read_yaml
from .index import count_common_parts
from .manifest import Manifest
from .source import Source
from .split_lists import SplitListReader, get_relative_path

_NULL_VALUES = ("", "null", "Null", "NULL", "None", "~")
_ROBOFLOW_TEST_ENTRY = ("test", "../test/images")  # Roboflow writes it even if it exports no test split


@dataclass
class DataYaml:
    file: Path
    class_list: classes.ClassList | None = None
    manifest: Manifest | None = None  # None if the file only names classes


@dataclass
class _Entry:
    key: str
    written: str
    path: Path | None = None


def find_data_yaml(source: Source) -> Path | None:
    """Return the data set's YAML file, under any name: the highest under the path, or else the nearest above it."""
    if source.is_file and layout.is_yaml(source.path):
        return source.path
    below = sorted(filter(layout.is_yaml, source.files), key=lambda file: len(file.parts))
    above = filter(layout.is_yaml, source.list_ancestor_files(source.directory))
    files = list(filter(_may_describe_dataset, dict.fromkeys([*below, *above])))
    candidates = [file for file in files if len(file.parts) == len(files[0].parts)]
    candidates = [file for file in candidates if file.name.lower() == "data.yaml"] or candidates
    if len(candidates) > 1:
        for file in candidates:
            if error := _get_parse_error(file):
                raise InputError(f"{file}: {error}")
        raise InputError(
            f"{source.path}: both {candidates[0]} and {candidates[1]} describe a data set; give one's path"
        )
    return candidates[0] if candidates else None


def read_data_yaml(dataset: RawDataset, file: Path) -> DataYaml:
    result = DataYaml(file, classes.ClassList(file, {}))
    with dataset.catch_errors(file):
        document = fields.parse_mapping(read_yaml(file) or {}, "the file's content")
        if "kpt_shape" in document:
            raise AnnotationError("these are pose labels (`kpt_shape`); export the data set for detection")
        with dataset.catch_errors(file, "names"):
            result.class_list = _read_classes(dataset, file, document)
        # A file above the user's path only supplies the class names.
        entries = _parse_entries(document) if file.is_relative_to(dataset.source.path) else []
        if entries:
            base = document.get("path", "")
            root = _resolve_entries(dataset, file, "" if base in _NULL_VALUES else str(base), entries)
            result.manifest = _build_manifest(dataset, file, root, entries)
        dataset.auxiliary_files[file] = _dump_portable_copy(document, entries, file.parent)
    return result


def _get_parse_error(file: Path) -> AnnotationError | None:
    try:
        read_yaml(file)
    except AnnotationError as error:
        return error
    return None


def _may_describe_dataset(file: Path) -> bool:
    """A file that cannot be parsed may, so it is selected and its error is reported."""
    if file.stem.lower() in ("data", "dataset") or _get_parse_error(file):
        return True
    document = read_yaml(file)
    if not isinstance(document, dict):
        return False
    return "names" in document or (isinstance(document.get("train"), str | list) and bool({"nc", "val"} & {*document}))


def _read_classes(dataset: RawDataset, file: Path, document: dict) -> classes.ClassList:
    names = document.get("names")
    count = fields.parse_non_negative_int(document["nc"], "`nc`") if document.get("nc") else None
    if names is None and (listed := classes.find_class_list(dataset, file.parent)):
        class_list = listed
    elif names is None and count is not None:
        indices = range(min(count, classes.MAX_CLASSES + 1))
        class_list = classes.declare_classes(dataset, file, ((index, index) for index in indices))
    elif isinstance(names, dict):
        indexed_names = [(fields.parse_non_negative_int(key, "a class index"), name) for key, name in names.items()]
        class_list = classes.declare_classes(dataset, file, indexed_names)
    else:
        class_list = classes.declare_classes(dataset, file, enumerate(fields.parse_list(names, "`names`")))
    if count is not None and class_list.names and count != len(class_list.names):
        dataset.add_error(file, "nc", f"`nc` is {count}, but {len(class_list.names)} classes are named")
    return class_list


def _parse_entries(document: dict) -> list[_Entry]:
    return [
        _Entry(key, fields.parse_text(written, f"`{key}`"))
        for key, value in document.items()
        if layout.parse_subset_name(key)
        for written in (value if isinstance(value, list) else [value])
        if written not in _NULL_VALUES
    ]


def _resolve_entries(dataset: RawDataset, file: Path, base: str, entries: list[_Entry]) -> Path:
    """Set the path of each entry that exists, and return the directory that they were resolved against.

    If none exists as written, the data set has moved. All entries then move together, by one replacement of their
    common prefix, so that entries which name different directories never collapse into one.
    """
    root = layout.join_path(file.parent, base)
    for entry in entries:
        candidates = [layout.join_path(root, entry.written)]
        parts = layout.split_path(entry.written)
        if parts[:1] == [".."] and not base:  # Roboflow's `../train/images` lies beside its data.yaml
            candidates.insert(0, layout.join_path(root, "/".join(parts[1:])))
        existing = [path for path in candidates if path.exists()]
        if len(existing) > 1:
            dataset.add_notice(file, entry.key, f"{entry.written!r} is read as {existing[0]}, not {existing[1]}")
        entry.path = existing[0] if existing else None
    is_root_valid = root != file.parent and root.is_dir() and any(root.iterdir())
    if is_root_valid or any(entry.path for entry in entries):
        return root
    full_paths = [_join_written(base, entry.written) for entry in entries]
    for new_root, prefix_length in _list_relocations(file.parent, full_paths):
        paths = [layout.join_path(new_root, "/".join(parts[prefix_length:])) for parts in full_paths]
        if any(path.exists() for path in paths):
            for entry, path in zip(entries, paths, strict=True):
                entry.path = path if path.exists() else None
            if old_root := "/".join(full_paths[0][:prefix_length]):
                dataset.add_notice(
                    file, "", f"its paths do not exist as written, so {old_root!r} is read as {new_root}"
                )
            return new_root.joinpath(*layout.split_path(base)[prefix_length:])
    return root


def _join_written(base: str, written: str) -> list[str]:
    is_absolute = written.startswith(("/", "\\")) or written[1:2] == ":"
    return layout.split_path(written if is_absolute else f"{base}/{written}")


def _list_relocations(directory: Path, paths: list[list[str]]) -> Iterator[tuple[Path, int]]:
    """Yield each directory that could replace a common prefix of `paths`, with that prefix's length, shortest first."""
    max_length = min(min(count_common_parts(paths[0], parts), _find_generic_suffix(parts)) for parts in paths)
    for length in range(max_length + 1):
        yield directory, length
        # Elsewhere, only the data set's own name identifies it. Ultralytics looks for `path` under `datasets`.
        if not any(length == _find_generic_suffix(parts) or parts[length] == ".." for parts in paths):
            for other in (directory / "datasets", directory.parent, directory.parent / "datasets"):
                yield other, length


def _find_generic_suffix(parts: list[str]) -> int:
    """Return the index at which an ending such as `test/images` or `val.txt` starts."""
    index = max(len(parts) - 1, 0)
    if index and layout.is_generic_directory(parts[index - 1]) and not parts[index].lower().endswith(".txt"):
        return index - 1
    return index


def _build_manifest(dataset: RawDataset, file: Path, root: Path, entries: list[_Entry]) -> Manifest:
    manifest = Manifest(closed_directories={Path(file.anchor)})
    list_reader = SplitListReader(dataset, manifest, root, {})
    for entry in entries:
        split = layout.parse_subset_name(entry.key) or ""
        if entry.path is None and (entry.key, entry.written) == _ROBOFLOW_TEST_ENTRY:
            dataset.add_notice(file, entry.key, f"{entry.written!r} does not exist, so there is no test split")
            continue
        if entry.path is None:
            message = f"{entry.written!r} does not exist; correct the path, or remove the key if there is no such split"
            dataset.add_error(file, entry.key, message, (split,))
            continue
        if entry.path.is_dir():
            manifest.directories[entry.path].add(split)
            images = dataset.source.list_images(entry.path)
            for image in images:
                manifest.splits[image].add(split)
        else:
            images = list_reader.read(entry.path, split)
        if not images:
            dataset.add_error(file, entry.key, f"{entry.path} has no images", (split,))
    return manifest


def _dump_portable_copy(document: dict, entries: list[_Entry], directory: Path) -> str:
    """Return the text of a data.yaml whose paths are relative, so that they lead into a copy of the data set."""
    paths = defaultdict(list)
    for entry in entries:
        if entry.path:
            paths[entry.key].append(get_relative_path(entry.path, directory))
    copy: dict = {key: values[0] if len(values) == 1 else values for key, values in paths.items()}
    copy |= {key: value for key, value in document.items() if key != "path" and not layout.parse_subset_name(key)}
    # `read_yaml` returns strings, but Ultralytics needs integers here.
    if str(copy.get("nc")).isdecimal():
        copy["nc"] = int(copy["nc"])
    if isinstance(copy.get("names"), dict):
        copy["names"] = {int(key) if key.isdecimal() else key: name for key, name in copy["names"].items()}
    return yaml.safe_dump(copy, allow_unicode=True, sort_keys=False)
