"""Text files that list a split's images: VOC's `ImageSets`, Darknet's, Ultralytics' `autosplit` and PaddleX's."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from ...io.discovery import IMAGE_SUFFIXES, has_image_suffix
from ..diagnostics import AnnotationError
from ..raw import RawDataset
from . import layout
from .filesystem import read_lines
from .index import FileIndex, count_common_parts
from .manifest import Manifest

# An image path followed by more columns: PaddleX's label file, or boxes.
_IMAGE_AND_COLUMNS = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))}))[\s,]+(.+)", re.IGNORECASE
)


def read_split_lists(dataset: RawDataset, image_by_label_file: Mapping[Path, Path | None]) -> Manifest:
    """Find and read the lists of a data set without a data.yaml.

    Args:
        image_by_label_file: every label file, with its image where that is known.
    """
    source = dataset.source
    manifest = Manifest()
    if source.is_file or (source.directory != source.root and source.get_split(source.directory)):
        return manifest  # the user selected a part of the data set
    for root, files in _find_split_lists(dataset, image_by_label_file.keys()).items():
        reader = SplitListReader(dataset, manifest, root, image_by_label_file)
        splits = {file: layout.parse_subset_name(file.stem) or "" for file in files}
        listed = {file: reader.read(file, split) for file, split in splits.items()}
        if any(listed[file] for file, split in splits.items() if split in ("train", layout.TRAINVAL)):
            manifest.closed_directories.add(root)
        list_counts = Counter(splits.values())
        has_overlap = any({"train", "val"} <= manifest.splits[path] for paths in listed.values() for path in paths)
        if has_overlap and list_counts["train"] + list_counts["val"] > 2:
            names = ", ".join(file.name for file in files)
            message = f"the lists {names} together put images in both train and val; keep one list for each split"
            dataset.add_error(files[0].parent, "", message)
    return manifest


def _find_split_lists(dataset: RawDataset, label_files: Collection[Path]) -> dict[Path, list[Path]]:
    """Return the lists by the directory whose files they name. Where it has several kinds, the most standard wins."""
    source = dataset.source
    candidates = [
        file
        for file in source.filesystem.list_files_recursively(source.root)
        if file.suffix.lower() == ".txt" and layout.parse_subset_name(file.stem) and file not in label_files
    ]
    if not candidates:
        return {}
    directories = {file.parent for file in (*label_files, *source.images)}
    data_directories = {ancestor for directory in directories for ancestor in (directory, *directory.parents)}
    ranked = defaultdict(list)
    for file in candidates:
        names = [part.lower() for part in ("", *file.parent.parts)[-2:]]
        root = next((parent for parent in file.parents if parent in data_directories), source.root)
        if names[0] == "imagesets" and names[1] != "main":
            continue  # VOC's lists for segmentation and other tasks
        rank = 0 if names[0] == "imagesets" else 1 if names[1] == "imagesets" else 2 if file.parent == root else 3
        ranked[root].append(((file.stem.lower().startswith("autosplit"), rank), file))
    return {
        root: [file for rank, file in entries if rank == min(entries)[0]]
        for root, entries in ranked.items()
        # Lists at the top, above a nested data set with its own, are copies that a converter left.
        if not any(
            other != root and other.is_relative_to(root) and min(ranked[other])[0] < (False, 2) for other in ranked
        )
    }


class SplitListReader:
    """Adds the entries of lists to `manifest`. `root` is the directory in which moved files are searched."""

    def __init__(
        self, dataset: RawDataset, manifest: Manifest, root: Path, image_by_label_file: Mapping[Path, Path | None]
    ) -> None:
        self._dataset = dataset
        self._manifest = manifest
        self._root = root
        self._image_by_label_file = image_by_label_file

    def read(self, file: Path, split: str) -> list[Path]:
        """Add the list `file` to `split`, and return the images and label files that it names."""
        dataset = self._dataset
        dataset.file_splits[file] = (*dataset.file_splits.get(file, ()), split)
        paths, portable_lines = [], []
        with dataset.catch_errors(file):
            for number, line in read_lines(file):
                with dataset.catch_errors(file, f"line {number}"):
                    entry = self._resolve_line(file, line, split)
                    self._manifest.splits[entry[-1]].add(split)
                    paths.append(entry[-1])
                    is_name = len(entry) == 1 and len(layout.split_path(line)) == 1
                    relative_paths = (f"./{get_relative_path(path, file.parent)}" for path in entry)
                    portable_lines.append(line if is_name else " ".join(relative_paths))
        dataset.auxiliary_files[file] = "".join(f"{line}\n" for line in portable_lines)
        return paths

    @cached_property
    def _images(self) -> FileIndex:
        return FileIndex(self._dataset.source.list_images(self._root), self._root)

    @cached_property
    def _label_files(self) -> FileIndex:
        return FileIndex((file for file in self._image_by_label_file if file.is_relative_to(self._root)), self._root)

    def _resolve_line(self, file: Path, line: str, split: str) -> list[Path]:
        """Return the image or label file that `line` names, or both."""
        columns = _IMAGE_AND_COLUMNS.fullmatch(line)
        if columns and Path(columns[2]).suffix.lower() in layout.LABEL_SUFFIXES:
            label_file = self._resolve_path(file, columns[2], split)
            image = self._resolve_path(file, columns[1], split)
            if image in self._image_by_label_file:  # the image is absent, which is reported with its label file
                return [label_file]
            self._manifest.image_by_label_file[label_file] = image
            return [image, label_file]
        return [self._resolve_path(file, columns[1] if columns and not has_image_suffix(Path(line)) else line, split)]

    def _resolve_path(self, file: Path, written: str, split: str) -> Path:
        literal_paths = (layout.join_path(directory, written) for directory in (file.parent, self._root))
        literal = next((path for path in literal_paths if path.is_file()), None)
        path = literal or self._find_image(file, written, split)
        if path is None:
            raise AnnotationError(f"there is no image and no label file for {written!r}")
        other, is_other_literal = self._manifest.first_entries.setdefault(path, (written, bool(literal)))
        directories = [layout.split_path(text)[:-1] for text in (written, other)]
        if not (literal and is_other_literal) and not _is_either_a_suffix(*directories):
            raise AnnotationError(f"{written!r} and {other!r} are different files, but both resolve to {path}")
        return path

    def _find_image(self, file: Path, written: str, split: str) -> Path | None:
        parts = layout.split_path(written) or [""]
        if not has_image_suffix(Path(parts[-1])):
            return self._label_files.find(written, file, split) or self._images.find(written, file, split)
        if image := self._images.find(written, file, split):
            # A relative path can have gained or lost leading directories, but it cannot name different ones.
            is_relative = not re.match(r"[/\\~]|\.\.|\w+:", written)
            if not is_relative or _is_either_a_suffix(parts[:-1], image.parent.relative_to(self._root).parts):
                return image
        label_file = self._label_files.find(parts[-1], file, split)
        own_image = self._image_by_label_file[label_file] if label_file else None
        is_another_image = own_image is not None and own_image == image
        return None if is_another_image else label_file


def _is_either_a_suffix(first: Collection[str], second: Collection[str]) -> bool:
    """Whether one directory path ends with the other. `images`, `JPEGImages` and the like are interchangeable."""
    first, second = (
        [name for name in parts if name != ".." and not _is_plain_content(name)] for parts in (first, second)
    )
    return count_common_parts(first[::-1], second[::-1]) == min(len(first), len(second))


def _is_plain_content(name: str) -> bool:
    return layout.is_content_directory(name) and not layout.find_split_word(name)


def get_relative_path(path: Path, directory: Path) -> str:
    return Path(os.path.relpath(path, directory)).as_posix()
