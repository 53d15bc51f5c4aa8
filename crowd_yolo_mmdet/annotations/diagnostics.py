"""Errors and notices about a data set, each with its file and location."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError

_MAX_SHOWN_PER_KIND = 10


@dataclass(frozen=True)
class Diagnostic:
    """An error, which stops training, or a notice of something that was corrected or skipped."""

    file: Path
    location: str  # such as "line 3"; empty for the whole file
    message: str
    is_error: bool = True
    splits: tuple[str, ...] = field(default=(), compare=False)  # the affected splits; empty means all

    @classmethod
    def from_error(cls, path: Path, error: InputError) -> Diagnostic:
        return cls(path, "", str(error).removeprefix(f"{path}: "))

    def __str__(self) -> str:
        return escape_unprintable(f"{self.file}{', ' if self.location else ''}{self.location}: {self.message}")


class AnnotationError(Exception):
    """Raised by parsers that do not know their file. `RawDataset.catch_errors` converts it to a Diagnostic."""


class DatasetError(InputError):
    """An InputError that keeps the diagnostics from which its message was built."""

    diagnostics: Sequence[Diagnostic] = ()


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a file or class name cannot inject terminal commands."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('x', 's')) else 's'}"


def summarize_diagnostics(diagnostics: Iterable[Diagnostic], shown: int = _MAX_SHOWN_PER_KIND) -> list[str]:
    """Return one line per diagnostic, but at most `shown` of each kind, so that a repeated error hides no other."""
    by_kind = defaultdict(list)
    for diagnostic in dict.fromkeys(diagnostics):
        by_kind[re.sub(r"'[^']*'|\S*[\d/\\]\S*", "", diagnostic.message)].append(diagnostic)
    lines: list[str] = []
    for group in by_kind.values():
        lines += map(str, group[:shown])
        if len(group) > shown:
            lines.append(f"... and {len(group) - shown:,} more like that; `crowd-yolo labels check` lists them all")
    return lines


def raise_errors(diagnostics: Iterable[Diagnostic]) -> None:
    """Raise the errors among `diagnostics`, if there are any, as one DatasetError."""
    if errors := [diagnostic for diagnostic in dict.fromkeys(diagnostics) if diagnostic.is_error]:
        heading = f"the data has {format_count(len(errors), 'error')}:"
        error = DatasetError("\n  ".join([heading, *summarize_diagnostics(errors)]))
        error.diagnostics = errors
        raise error
