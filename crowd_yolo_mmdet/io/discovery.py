"""Finding the files that could be scans, by name and by content."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..errors import InputError
from .decoding import PICTURE_SIGNATURE

# The second set cannot be decoded. It is listed so that such a scan is reported as unread, not skipped.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
    | {".gif", ".jp2", ".pgm", ".ppm", ".heic", ".avif", ".dcm", ".dcs", ".dicom", ".dicos"}
)
# Files with these suffixes are skipped unless they start like an image.
_OTHER_SUFFIXES = frozenset(
    {".txt", ".csv", ".json", ".xml", ".yaml", ".yml", ".md", ".html", ".log", ".ini", ".names", ".data", ".cache"}
    | {".db", ".sqlite", ".sqlite3", ".db-wal", ".db-shm", ".sqlite-wal", ".sqlite-shm", ".sqlite3-wal", ".sqlite3-shm"}
    | {".pth", ".pt", ".onnx", ".weights", ".py", ".pyc", ".lock", ".pdf", ".docx", ".xlsx", ".zip", ".tar", ".gz"}
)
_SIGNATURES = {
    suffix: re.compile(pattern, re.DOTALL)
    for suffix, pattern in {
        ".jpg": rb"\xff\xd8\xff",
        ".png": rb"\x89PNG",
        ".bmp": rb"BM.{12}[\x0c-\x7c]\0\0\0",
        ".tif": rb"II[*+]\0|MM\0[*+]",
        ".webp": rb"RIFF....WEBP",
        ".gif": rb"GIF8[79]a",
        ".ppm": rb"P[2356]\s+(#.*?\n\s*)*\d+\s+\d+\s",
        ".dcm": rb".{128}DIC[MS]",
    }.items()
}
_HEADER_BYTES = 512
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})

_NOT_AN_IMAGE = "files that are not images"
_OWN_PICTURE = "pictures that crowd-yolo drew"
_IGNORED_DIRECTORY = "hidden or system directories"


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def get_image_suffix(data: bytes) -> str | None:
    """The usual suffix of the image format that `data` starts with, if any."""
    return next((suffix for suffix, pattern in _SIGNATURES.items() if pattern.match(data, 0, _HEADER_BYTES)), None)


def could_be_scan(path: Path) -> bool:
    """False only for a file that is known to be something else. A dangling link or unknown binary data could be one."""
    return _get_skip_reason(path) is None


def is_ignored_directory(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def find_images(paths: Iterable[str | Path], skipped: Counter[str] | None = None) -> list[Path]:
    """Each file as given, even a missing one, and the sorted files under each directory that could be scans.

    Pictures that this package drew are always skipped.

    Args:
        skipped: receives the count of everything else under the directories, by a plural description.
    """
    skipped = Counter() if skipped is None else skipped
    images: list[Path] = []
    for path in map(Path, paths):
        if not path.is_dir():
            if _get_skip_reason(path) == _OWN_PICTURE:
                skipped[_OWN_PICTURE] += 1
            else:
                images.append(path)
            continue
        candidates = []
        for _, files in walk_directories(path, skipped=skipped):
            for file in files:
                if reason := _get_skip_reason(file):
                    skipped[reason] += 1
                else:
                    candidates.append(file)
        images += sorted(candidates)
    return images


def walk_directories(
    directory: Path,
    excluded_names: Collection[str] = (),
    skipped: Counter[str] | None = None,
    _ancestors: tuple[Path, ...] = (),
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield `directory` and each one under it with its sorted files.

    Links are followed. Hidden and system directories and macOS resource forks are omitted, and counted in `skipped`.
    """
    resolved = directory.resolve()
    if resolved in _ancestors:
        return
    skipped = Counter() if skipped is None else skipped
    files, subdirectories = [], []
    try:
        with os.scandir(directory) as entries:
            # `DirEntry.is_dir` raises for a link that points to itself.
            listing = sorted((e.name, Path(e).is_dir() if e.is_symlink() else e.is_dir()) for e in entries)
    except OSError as error:
        raise InputError(f"{directory}: the directory cannot be read: {error.strerror}") from None
    for name, is_directory in listing:
        if is_ignored_directory(name) if is_directory else name.startswith("._"):
            skipped[_IGNORED_DIRECTORY if is_directory else _NOT_AN_IMAGE] += 1
        elif not is_directory:
            files.append(directory / name)
        elif name not in excluded_names:
            subdirectories.append(directory / name)
    yield directory, files
    for subdirectory in subdirectories:
        yield from walk_directories(subdirectory, excluded_names, skipped, (*_ancestors, resolved))


def _get_skip_reason(path: Path) -> str | None:
    header = b""
    try:
        if path.is_file():  # opening a pipe would block
            with path.open("rb", buffering=0) as file:
                header = file.read(_HEADER_BYTES)
    except OSError:
        pass  # decoding reports it
    if suffix := get_image_suffix(header):
        return _OWN_PICTURE if suffix == ".jpg" and PICTURE_SIGNATURE in header else None
    if has_image_suffix(path) and not path.name.startswith("._"):
        return None
    is_text = bool(header) and not _CONTROL_CHARACTER.search(header)
    return _NOT_AN_IMAGE if is_text or path.name.startswith(".") or path.suffix.lower() in _OTHER_SUFFIXES else None
