"""Writing AnnotatedImages as a new data set."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath
from types import ModuleType

import numpy as np

from ..errors import InputError
from ..io import files
from ..io.discovery import get_image_suffix, has_image_suffix
from ..records import AnnotatedImage
from .diagnostics import AnnotationError
from .discovery.layout import SPLIT_ORDER, UNSPLIT, is_class_list
from .formats import coco, labelme, voc, yolo
from .formats.output import OutputDataset, OutputImage

WRITERS: dict[str, ModuleType] = {module.NAME.lower(): module for module in (coco, voc, yolo, labelme)}
OUTPUT_FORMATS = tuple(WRITERS)

_MAX_STEM_BYTES = 200


def write_dataset(
    images: Sequence[AnnotatedImage] | Mapping[str, Sequence[AnnotatedImage]],
    classes: Sequence[str],
    format_name: str,
    output_directory: str | Path,
    *,
    copy_images: bool = True,
    segments: bool = False,
    crowd_column: bool = False,
) -> dict[Path, PurePosixPath]:
    """Write a data set into a new or empty directory, which appears complete or not at all.

    Args:
        images: unsplit images, or images by split ("train", "val", "test" or "unsplit").
        format_name: one of `OUTPUT_FORMATS`.
        copy_images: if false, only the labels are written.
        segments: for YOLO, write polygons instead of boxes. labelImg and Label Studio do not import those.
        crowd_column: for YOLO, append the Crowd flag. Other tools reject or misread that column.

    Returns:
        Each image's path relative to `output_directory`, by its original path.
    """
    if format_name not in WRITERS:
        raise InputError(f"`format_name` must be one of {', '.join(OUTPUT_FORMATS)}, not {format_name!r}")
    writer = WRITERS[format_name]
    if (segments or crowd_column) and writer is not yolo:
        raise InputError(f"`segments` and `crowd_column` apply to YOLO output only, not to {writer.NAME}")
    splits = images if isinstance(images, Mapping) else {UNSPLIT: images}
    if unknown_splits := splits.keys() - SPLIT_ORDER:
        raise InputError(f"the splits must be among {', '.join(SPLIT_ORDER)}, not {sorted(unknown_splits)}")
    dataset = OutputDataset(list(classes), _assign_paths(splits, writer), segments, crowd_column)
    outputs = [image for split_images in dataset.splits.values() for image in split_images]
    with create_directory_atomically(output_directory) as directory:
        for path, content in writer.write_files(dataset):
            create_parent(directory / path).write_bytes(content)
        for image in outputs if copy_images else ():
            shutil.copyfile(image.scan.path, create_parent(directory / image.path))
    return {image.scan.path: image.path for image in outputs}


def check_new_directory(output_directory: str | Path, inputs: Sequence[Path] = ()) -> None:
    """Raise InputError unless `output_directory` is new or empty, and lies outside every path in `inputs`."""
    files.check_output_directory(output_directory)
    directory = Path(output_directory).resolve()
    for path in inputs:
        if directory.is_relative_to(path.resolve()):
            raise InputError(f"the output directory {directory} lies within the input {path}; choose another")
    is_empty = directory.is_dir() and os.access(directory, os.R_OK) and not any(directory.iterdir())
    if directory.exists() and not is_empty:
        raise InputError(f"{directory} exists already; give a new or empty output directory")


@contextmanager
def create_directory_atomically(output_directory: str | Path) -> Iterator[Path]:
    """Yield a temporary directory whose content appears at `output_directory` if the block succeeds."""
    check_new_directory(output_directory)
    directory = Path(output_directory).resolve()
    # An existing directory is filled, not replaced: it may be a mount point, or a shell's working directory.
    exists = directory.exists()
    temporary = (directory if exists else directory.parent) / f".{directory.name}.{os.getpid()}.partial"
    try:
        temporary.mkdir(parents=True)
        yield temporary
        if exists:
            for path in list(temporary.iterdir()):
                path.rename(directory / path.name)
        else:
            temporary.rename(directory)
    except (OSError, AnnotationError) as error:
        raise InputError(f"{directory}: the labels cannot be written: {error}") from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def create_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _assign_paths(splits: Mapping[str, Sequence[AnnotatedImage]], writer: ModuleType) -> dict[str, list[OutputImage]]:
    """Give each image a stem that is unique in its output directory, ignoring case. Clashing stems get a number."""
    has_splits = list(splits) != [UNSPLIT]
    original_stems = {_get_portable_stem(scan.path).casefold() for scans in splits.values() for scan in scans}
    used_stems: dict[PurePosixPath, set[str]] = defaultdict(set)
    counters: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
    outputs: dict[str, list[OutputImage]] = {split: [] for split in splits}
    for split, scans in splits.items():
        directory = writer.get_image_directory(split, has_splits)
        for scan in scans:
            stem = _get_portable_stem(scan.path)
            if stem.casefold() in used_stems[directory] or is_class_list(Path(f"{stem}.txt")):
                candidates = (f"{stem}_{number}" for number in counters[stem.casefold()])
                stem = next(candidate for candidate in candidates if candidate.casefold() not in original_stems)
            used_stems[directory].add(stem.casefold())
            scan = replace(scan, boxes=np.asarray(scan.boxes, np.float64))
            outputs[split].append(OutputImage(scan, directory / f"{stem}{_choose_suffix(scan.path)}"))
    return outputs


def _get_portable_stem(path: Path) -> str:
    """Replace the characters that would break a split list or a path inside a label file."""
    stem = path.stem if has_image_suffix(path) else path.name
    stem = stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    return re.sub(r"^[\s.]|\s$|[\\\x00-\x1f\x85\u2028\u2029]", "_", stem)


def _choose_suffix(path: Path) -> str:
    """Labelling tools select images by extension, so an image that has none gets that of its content."""
    if has_image_suffix(path):
        return path.suffix
    return (get_image_suffix(path.read_bytes()) if path.is_file() else None) or ".jpg"
