"""File access for one read of a data set: cached directory listings, size limits, and parsers of UTF-8 text."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ...errors import InputError
from ...io.discovery import walk_directories
from ..diagnostics import AnnotationError
from .layout import is_run_output

MAX_FILES = 2_000_000
_MAX_MEGABYTES_BY_SUFFIX = {".json": 1024, ".yaml": 1, ".yml": 1}
_DEFAULT_MAX_MEGABYTES = 32
_IGNORED_DIRECTORIES = ("work_dirs", "vis_data")  # MMEngine's output


class CachedFileSystem:
    def __init__(self) -> None:
        self._files_by_directory: dict[Path, list[Path]] = {}
        self._files_by_tree: dict[Path, list[Path]] = {}

    def list_files(self, directory: Path) -> list[Path]:
        """Return the files directly in `directory`; none if it is absent or unreadable."""
        if directory not in self._files_by_directory:
            is_readable = directory.is_dir() and os.access(directory, os.R_OK)
            self._files_by_directory[directory] = next(walk_directories(directory))[1] if is_readable else []
        return self._files_by_directory[directory]

    def list_files_recursively(self, root: Path) -> list[Path]:
        """Return the files under `root`, except the output of training and prediction runs below it."""
        if root not in self._files_by_tree:
            tree: list[Path] = []
            for directory, files in walk_directories(root, _IGNORED_DIRECTORIES) if root.is_dir() else ():
                if not is_run_output(directory.relative_to(root)):
                    tree += self._files_by_directory.setdefault(directory, files)
                if len(tree) > MAX_FILES:
                    raise InputError(
                        f"{root}: over the limit of {MAX_FILES:,} files; give the data set's own directory"
                    )
            self._files_by_tree[root] = tree
        return self._files_by_tree[root]


def read_bytes(file: Path) -> bytes:
    if not file.is_file():
        raise AnnotationError("the file is missing")
    limit = _MAX_MEGABYTES_BY_SUFFIX.get(file.suffix.lower(), _DEFAULT_MAX_MEGABYTES)
    try:
        if file.stat().st_size > limit * 2**20:
            raise AnnotationError(f"the file is over the limit of {limit:,} MB")
        return file.read_bytes()
    except OSError as error:
        raise AnnotationError(f"the file cannot be read: {error.strerror}") from None


def read_text(file: Path) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise AnnotationError("the file is not UTF-8 text; save it as UTF-8") from None


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Return the stripped non-blank lines, with their 1-based numbers."""
    return [(number, text) for number, line in enumerate(read_text(file).splitlines(), 1) if (text := line.strip())]


def read_json(file: Path) -> Any:
    # The standard parser accepts NaN, which can then be reported with its box.
    return _parse_file(file, "JSON", json.loads)


def read_xml(file: Path) -> ElementTree.Element:
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return _parse_file(file, "XML", lambda text: ElementTree.fromstring(text.lstrip(), parser))


def read_yaml(file: Path) -> Any:
    """Every scalar is a string, so that a class called `no` or `007` keeps its name."""
    return _parse_file(file, "YAML", lambda text: yaml.load(text, _UniqueKeyLoader))


class _UniqueKeyLoader(yaml.BaseLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"duplicate key {key.value!r} in line {key.start_mark.line + 1}")
            seen.add(key.value)
        return mapping


def _parse_file(file: Path, language: str, parse: Callable[[str], Any]) -> Any:
    text = read_text(file)
    try:
        return parse(text)
    except (ValueError, LookupError, RecursionError, ElementTree.ParseError, yaml.YAMLError) as error:
        cause = f"not valid {language}: {' '.join(str(error).split())}" if text.strip() else "the file is empty"
        raise AnnotationError(cause) from None
