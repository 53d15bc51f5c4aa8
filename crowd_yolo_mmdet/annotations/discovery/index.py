"""Finding the file that a bare name, or a path from another machine, refers to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from ...io.discovery import has_image_suffix
from ..diagnostics import AnnotationError
from . import layout


class FileIndex:
    """The images, or the label files, of the data set at `root`, by stem."""

    def __init__(self, files: Iterable[Path], root: Path) -> None:
        self._root = root
        self._by_stem = defaultdict(list)
        directories = set()
        for file in dict.fromkeys(files):
            self._by_stem[file.stem.lower()].append(file)
            directories.add(file.parent)
        self._splits = set(filter(None, (layout.get_directory_split(directory, root) for directory in directories)))
        self._directory_names = {name for directory in directories for name in directory.parts[len(root.parts) :]}

    def find(self, written: str, referrer: Path, split: str | None) -> Path | None:
        """Return the file that `referrer`, a file of `split`, means by `written`.

        Among the files with the same stem, the best has the same directories, then lies nearest to `referrer`, then
        has the same extension. A file in another split, or in another directory than an existing one that `written`
        names, is never a match. A tie raises an AnnotationError.
        """
        *directories, name = layout.split_path(written) or [""]
        candidates = list(dict.fromkeys([*self._by_stem.get(name.lower(), ()), *self._get_by_file_name(name)]))
        if not candidates and unquote(written) != written:  # Label Studio writes URLs
            return self.find(unquote(written), referrer, split)
        written_split = next(filter(None, map(layout.parse_split_name, directories[:-3:-1])), None)
        if (required_split := written_split or split) in self._splits:
            candidates = [file for file in candidates if self._get_split(file) in (required_split, None)]
        candidates = [file for file in candidates if not self._contradicts_directories(directories, file)]
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        pairing_key = layout.get_pairing_key(referrer.parent)

        def score_match(file: Path) -> tuple[int, ...]:
            return (
                count_common_parts(directories[::-1], file.parts[-2::-1]),
                split is not None and self._get_split(file) == split,
                layout.get_pairing_key(file.parent) == pairing_key,
                count_common_parts(referrer.parts, file.parts),
                file.name == name,
                file.name.lower() == name.lower(),
                file.stem == name,
                file.stem == Path(name).stem,
                layout.is_image_directory(file.parent.name),
            )

        best, second = sorted(candidates, key=score_match, reverse=True)[:2]
        if score_match(best) == score_match(second):
            raise AnnotationError(f"{written!r} is ambiguous: it could be {best} or {second}")
        return best

    def _get_by_file_name(self, name: str) -> list[Path]:
        """Ignore a known extension, which conversion may have changed. An unknown one may be part of the stem."""
        file = Path(name)
        candidates = self._by_stem.get(file.stem.lower(), [])
        if has_image_suffix(file) or file.suffix.lower() in layout.LABEL_SUFFIXES:
            return candidates
        return [candidate for candidate in candidates if candidate.name.lower() == name.lower()]

    def _get_split(self, file: Path) -> str | None:
        return layout.get_directory_split(file.parent, self._root)

    def _contradicts_directories(self, directories: list[str], file: Path) -> bool:
        """Whether the innermost written directory that `file` does not match is another directory of the data set."""
        unmatched = directories[: len(directories) - count_common_parts(directories[::-1], file.parts[-2::-1])]
        if not unmatched or unmatched[-1] not in self._directory_names or unmatched[-1] in file.parent.parts:
            return False
        return len(unmatched) == len(directories) or not layout.is_content_directory(unmatched[-1])


def count_common_parts(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the common prefix of two paths' components."""
    return sum(takewhile(bool, map(str.__eq__, first, second, strict=False)))
