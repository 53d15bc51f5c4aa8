"""The path that the user gave, the files at and around it, and the search for a label's image among them."""

import os
from functools import cached_property
from pathlib import Path

from ...errors import InputError
from ...io.discovery import could_be_scan, has_image_suffix
from . import layout
from .filesystem import CachedFileSystem
from .index import FileIndex


class Source:
    """The location of one data set.

    Attributes:
        path: what the user gave, made absolute.
        directory: `path`, or its parent if it is a file.
        root: the directory under which images are searched.
        external_images: images outside `root` that labels find from anywhere, so that a copy needs no link to them.
    """

    def __init__(self, path: str | Path) -> None:
        self.filesystem = CachedFileSystem()
        self.path = layout.join_path(Path(), os.path.expanduser(path))  # noqa: PTH111 (Path's raises on `~name`)
        if not self.path.exists():
            raise InputError(f"{path}: no such file or directory")
        self.is_file = not self.path.is_dir()
        self.directory = self.path.parent if self.is_file else self.path
        self.root = layout.get_dataset_root(self.directory)
        self._class_list_root = self.root.parent if layout.parse_split_name(self.root.name) else self.root
        self.external_images: set[Path] = set()
        name = self.directory.name
        is_label_directory = layout.is_content_directory(name) and not layout.is_image_directory(name)
        if is_label_directory and any(map(has_image_suffix, self.filesystem.list_files_recursively(self.directory))):
            self.root = self.directory  # a whole data set that happens to be called `labels`

    @cached_property
    def files(self) -> list[Path]:
        return [self.path] if self.is_file else self.filesystem.list_files_recursively(self.path)

    @cached_property
    def images(self) -> list[Path]:
        return self.list_images(self.root)

    @cached_property
    def image_index(self) -> FileIndex:
        return FileIndex(self.images, self.root)

    def list_images(self, directory: Path) -> list[Path]:
        """Return the images under `directory`, but not the segmentation masks that share their names."""
        files = self.filesystem.list_files_recursively(directory)
        return [file for file in files if _is_image(file) and not layout.is_mask_directory(file.parent.name)]

    def get_split(self, directory: Path) -> str | None:
        return layout.get_directory_split(directory, self.root)

    def list_ancestor_files(self, directory: Path) -> list[Path]:
        """Return the files in `directory` and in each directory above it within the data set, nearest first."""
        ancestors = [parent for parent in directory.parents if parent.is_relative_to(self._class_list_root)]
        return [file for ancestor in (directory, *ancestors) for file in self.filesystem.list_files(ancestor)]

    def find_exact_image(self, label_file: Path, written: str) -> Path | None:
        """Return the file at exactly the path that `label_file` gives."""
        path = layout.join_path(label_file.parent, written)
        if not path.is_file():
            return None
        if written.startswith(path.anchor) and not path.is_relative_to(self.root):
            self.external_images.add(path)
        return path

    def find_image(self, label_file: Path, written: str) -> Path | None:
        """Return the image of a label file that describes one image, which it calls `written`.

        Renaming both files leaves `written` stale, so the label file's own stem takes precedence.
        """
        split = self.get_split(label_file.parent)
        own_name = get_own_image_name(label_file, written)
        has_own_stem = Path((layout.split_path(written) or [""])[-1]).stem == label_file.stem
        return (
            self.find_exact_image(label_file, written if has_own_stem else own_name)
            or self.image_index.find(own_name, label_file, split)
            or self.find_exact_image(label_file, written)
            or self.image_index.find(written, label_file, split)
        )

    def locate_image(self, label_file: Path, written: str) -> Path:
        """`find_image`, or else the path at which the image is reported as missing."""
        name = get_own_image_name(label_file, written)
        return self.find_image(label_file, written) or label_file.parent / (
            name if has_image_suffix(Path(name)) else f"{name}.jpg"
        )


def _is_image(file: Path) -> bool:
    return file.suffix.lower() not in layout.LABEL_SUFFIXES and could_be_scan(file)


def get_own_image_name(label_file: Path, written: str) -> str:
    """Return the label file's stem with the image extension of `written`, if that has one."""
    written_name = Path((layout.split_path(written) or [""])[-1])
    needs_suffix = has_image_suffix(written_name) and not has_image_suffix(Path(label_file.stem))
    return label_file.stem + (written_name.suffix if needs_suffix else "")
