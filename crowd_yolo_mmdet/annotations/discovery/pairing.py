"""Matching text label files, which do not name their images, with images of the same stem."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ..raw import RawDataset
from . import layout
from .manifest import Manifest
from .source import Source


def list_text_files(source: Source) -> list[Path]:
    """Return the text files at the path that could hold labels. A directory of images includes its labels'."""
    files = source.files
    if layout.is_yaml(source.path):
        files = source.filesystem.list_files_recursively(source.directory)
    elif not source.is_file and source.root != source.directory:
        for directory in layout.find_label_directories(source.directory):
            files = [*files, *source.filesystem.list_files_recursively(directory)]
    return _select_text_files(files)


def list_manifest_text_files(source: Source, manifest: Manifest) -> dict[Path, set[str]]:
    """Return the text files that could label the manifest's images.

    Each has the splits of the named directory that it belongs to; none if it is only near a listed image.
    """
    files: dict[Path, set[str]] = defaultdict(set)
    for image_directory, splits in manifest.directories.items():
        for directory in (image_directory, *layout.find_label_directories(image_directory)):
            for file in _select_text_files(source.filesystem.list_files_recursively(directory)):
                files[file] |= splits
    for parent in dict.fromkeys(path.parent for path in manifest.splits):
        for directory in (parent, *layout.find_label_directories(parent)):
            for file in _select_text_files(source.filesystem.list_files(directory)):
                files.setdefault(file, set())
    return dict(files)


def pair_text_files(
    dataset: RawDataset, files: Iterable[Path], images: Iterable[Path], has_labels: Callable[[Path], bool]
) -> dict[Path, Path | None]:
    """Return each label file among `files` with its image, or with None if no image lies at the equivalent path."""
    images_by_key = defaultdict(list)
    for image in dict.fromkeys(images):
        images_by_key[layout.get_pairing_key(image.parent), image.stem.lower()].append(image)
    pairs: dict[Path, Path | None] = {}
    for file in files:
        candidates = images_by_key.get((layout.get_pairing_key(file.parent), file.stem.lower()), [])
        candidates = [image for image in candidates if image.stem == file.stem] or candidates
        if len(candidates) > 1:
            dataset.add_error(file, "", f"its image could be {candidates[0]} or {candidates[1]}")
        if candidates:
            pairs[file] = candidates[0]
        elif has_labels(file) or _is_in_label_directory(file):
            pairs[file] = None
    return pairs


def _select_text_files(files: list[Path]) -> list[Path]:
    return [
        file
        for file in files
        if file.suffix.lower() == ".txt" and not layout.is_class_list(file) and "ImageSets" not in file.parts[-3:]
    ]


def _is_in_label_directory(file: Path) -> bool:
    is_other_text = file.stem.lower().startswith(("readme", "license")) or layout.parse_subset_name(file.stem)
    return "labels" in file.parts[-3:-1] and not is_other_text
