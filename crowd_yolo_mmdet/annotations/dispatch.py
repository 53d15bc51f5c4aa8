"""Detecting the format at a path, and running its reader and split discovery."""

from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InputError
from . import classes
from .diagnostics import AnnotationError, Diagnostic, raise_errors
from .discovery import layout
from .discovery.assignment import assign_splits, report_unlabelled_images
from .discovery.data_yaml import DataYaml, find_data_yaml, read_data_yaml
from .discovery.filesystem import read_json, read_lines, read_xml
from .discovery.manifest import Manifest
from .discovery.pairing import list_manifest_text_files, list_text_files, pair_text_files
from .discovery.source import Source
from .discovery.split_lists import read_split_lists
from .formats import coco, dota, labelme, opixray, voc, yolo
from .raw import RawDataset, RawImageRecord

_DOCUMENT_FORMATS = (coco, voc, labelme)
_TEXT_FORMATS = (dota, opixray, yolo)  # YOLO's pattern is the least specific
_DOCUMENT_READERS = {".json": read_json, ".xml": read_xml}


def read_raw_dataset(path: str | Path) -> RawDataset:
    """Parse the labels at `path`. Raises InputError unless it holds exactly one format."""
    source = Source(path)
    datasets = {module: RawDataset(source, module.NAME) for module in _DOCUMENT_FORMATS}
    files_by_format, other_diagnostics = _read_documents(source, datasets)
    if not files_by_format:
        dataset = _read_text_dataset(source, other_diagnostics)
    else:
        _check_single_format(source, {**_detect_text_formats(list_text_files(source)), **files_by_format})
        ((module, files),) = files_by_format.items()
        dataset = datasets[module]
        own_diagnostics = [entry for entry in other_diagnostics if entry.file.suffix.lower() == module.SUFFIX]
        dataset.diagnostics += own_diagnostics
        _assign_document_splits(dataset, [*files, *(entry.file for entry in own_diagnostics if entry.is_error)])
    if dataset.format not in (coco.NAME, yolo.NAME):
        classes.check_against_class_lists(dataset)
    report_unlabelled_images(dataset)
    return dataset


def _check_single_format(source: Source, files_by_format: dict[ModuleType, list[Path]]) -> None:
    if len(files_by_format) > 1:
        examples = " and ".join(sorted(f"{module.NAME} ({files[0]})" for module, files in files_by_format.items()))
        raise InputError(
            f"{source.path}: it holds labels in more than one format: {examples}. "
            "Give the label file, the data.yaml or the directory of the one to use."
        )


def _read_documents(
    source: Source, datasets: dict[ModuleType, RawDataset]
) -> tuple[dict[ModuleType, list[Path]], list[Diagnostic]]:
    """Read each JSON and XML file into its format's data set. Returns the files by format, and other diagnostics."""
    files_by_format = defaultdict(list)
    diagnostics = []
    for file in (file for file in source.files if file.suffix.lower() in _DOCUMENT_READERS):
        try:
            is_skipped = not source.is_file and coco.is_other_task(file, source.filesystem.list_files(file.parent))
            document = None if is_skipped else _DOCUMENT_READERS[file.suffix.lower()](file)
            if module := next((module for module in _DOCUMENT_FORMATS if module.matches_document(document)), None):
                files_by_format[module].append(file)
                with datasets[module].catch_errors(file):
                    module.read_document(datasets[module], file, document)
            elif tool := _detect_unsupported_tool(document):
                raise AnnotationError(f"this is {tool}'s own format; export the labels as COCO, VOC or YOLO")
            else:
                diagnostics.append(Diagnostic(file, "", "it holds no detection labels, and is skipped", is_error=False))
        except AnnotationError as error:
            diagnostics.append(Diagnostic(file, "", str(error)))
    return files_by_format, diagnostics


def _detect_unsupported_tool(document: Any) -> str | None:
    if getattr(document, "tag", None) == "annotations":
        return "CVAT"
    task = document[0] if isinstance(document, list) and document else None
    return "Label Studio" if isinstance(task, dict) and {"data", "annotations"} <= task.keys() else None


def _assign_document_splits(dataset: RawDataset, files: list[Path]) -> None:
    if dataset.format != coco.NAME:
        images = dict.fromkeys(files) | {record.file: record.image for record in dataset.records}
        manifest = read_split_lists(dataset, images)
        for record in dataset.records:
            record.image = manifest.image_by_label_file.get(record.file, record.image)
        _add_listed_images(dataset, manifest, files)
        assign_splits(dataset, {file: dataset.source.get_split(file.parent) for file in files}, manifest)
        return
    named_splits = {file: coco.get_file_split(dataset, file) for file in files}
    manifest = Manifest()
    if not any(named_splits.values()):  # a record's image, which need not exist, stands in for its label file
        manifest = read_split_lists(dataset, dict.fromkeys(record.image for record in dataset.records))
        _add_listed_images(dataset, manifest, [])
    assign_splits(dataset, named_splits, manifest)


def _add_listed_images(dataset: RawDataset, manifest: Manifest, label_files: list[Path]) -> None:
    """Add a record without boxes for each image that the manifest names and that has no label file."""
    known = {*label_files, *(record.image for record in dataset.records)}
    files_with_records = {record.file for record in dataset.records}
    unreadable = {file.stem: file for file in label_files if file not in files_with_records}
    for path, splits in list(manifest.splits.items()):
        if path in known:
            continue
        if path.stem in unreadable:
            manifest.splits[unreadable[path.stem]] |= splits
        elif path.suffix.lower() in layout.LABEL_SUFFIXES:
            dataset.add_error(path, "", f"a list names it, but it is not among the {dataset.format} labels", (*splits,))
        else:
            dataset.records.append(RawImageRecord(path, path))


def _detect_text_format(file: Path) -> ModuleType | None:
    try:
        line = next((line for _, line in read_lines(file) if not line.startswith("#")), "")
    except AnnotationError:
        return None
    return next((module for module in _TEXT_FORMATS if module.matches_line(line)), None)


def _detect_text_formats(files: list[Path]) -> dict[ModuleType, list[Path]]:
    """Detect each directory's format from its first recognized file. The reader reports the files that differ."""
    files_by_format = defaultdict(list)
    directories = set()
    for file in files:
        if file.parent not in directories and (module := _detect_text_format(file)):
            files_by_format[module].append(file)
            directories.add(file.parent)
    return files_by_format


def _read_text_dataset(source: Source, other_diagnostics: list[Diagnostic]) -> RawDataset:
    dataset = RawDataset(source)
    yaml_file = find_data_yaml(source)
    data_yaml = read_data_yaml(dataset, yaml_file) if yaml_file else None
    if data_yaml and data_yaml.manifest:
        manifest = data_yaml.manifest
        pairs = _pair_manifest_files(dataset, manifest)
    else:
        pairs = _pair_source_files(dataset)
        manifest = read_split_lists(dataset, pairs)
        pairs = _pair_manifest_files(dataset, manifest) | pairs
    pairs |= manifest.image_by_label_file
    files_by_format = _detect_text_formats(list(pairs))
    _check_single_format(source, files_by_format)
    module = next(iter(files_by_format), yolo)
    dataset.format = module.NAME
    if not files_by_format and not any(pairs.values()) and not (data_yaml and data_yaml.manifest):
        raise_errors([*dataset.diagnostics, *other_diagnostics])
        names = ", ".join(module.NAME for module in (*_DOCUMENT_FORMATS, *reversed(_TEXT_FORMATS)))
        raise InputError(f"{source.path}: no labels were found; the supported formats are {names}")
    if module is yolo:
        _read_yolo_files(dataset, pairs, manifest, data_yaml)
    else:
        for file, image in pairs.items():
            with dataset.catch_errors(file):
                module.read_file(dataset, file, image)
    _add_listed_images(dataset, manifest, list(pairs))
    dataset.records.sort(key=lambda record: record.image.parts)
    assign_splits(dataset, {file: source.get_split(file.parent) for file in pairs}, manifest)
    return dataset


def _has_text_labels(file: Path) -> bool:
    return _detect_text_format(file) is not None


def _pair_manifest_files(dataset: RawDataset, manifest: Manifest) -> dict[Path, Path | None]:
    """Pair only the manifest's images. A label file without an image counts if it is in a named directory."""
    files = list_manifest_text_files(dataset.source, manifest)
    images = [path for path in manifest.splits if path.suffix.lower() != ".txt"]
    candidates = [file for file in files if file not in dataset.auxiliary_files]
    pairs = pair_text_files(dataset, candidates, images, lambda file: bool(files[file]) and _has_text_labels(file))
    for file, image in pairs.items():
        if image is None and files[file]:
            manifest.splits[file] |= files[file]
    return {file: image for file, image in pairs.items() if image or files[file]}


def _pair_source_files(dataset: RawDataset) -> dict[Path, Path | None]:
    """Pair every label file at the path, with an image of its stem elsewhere if none lies at the equivalent path."""
    source = dataset.source
    pairs = pair_text_files(dataset, list_text_files(source), source.images, _has_text_labels)
    paired_images = set(pairs.values())
    for file in [file for file, image in pairs.items() if image is None]:
        with dataset.catch_errors(file):
            image = source.image_index.find(file.stem, file, source.get_split(file.parent))
            if image not in paired_images:
                pairs[file] = image
    return pairs


def _read_yolo_files(
    dataset: RawDataset, pairs: dict[Path, Path | None], manifest: Manifest, data_yaml: DataYaml | None
) -> None:
    """Read the label files. By YOLO's convention, an image without one among labelled images has no objects."""
    source = dataset.source
    yolo.read_files(dataset, pairs, data_yaml.class_list if data_yaml else None)
    if (data_yaml and data_yaml.manifest) or (source.is_file and not layout.is_yaml(source.path)):
        return
    paired_images = set(pairs.values())
    directories = {image.parent for image in paired_images if image}
    for image in source.images:
        if image.parent in directories and image not in paired_images and image not in manifest.splits:
            dataset.records.append(RawImageRecord(image, image))
