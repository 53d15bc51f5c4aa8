"""Verdict files: a CSV with one row for each scan."""

import csv
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..records import Detections
from .files import OutputKind, atomic_write, check_output_file

type Row = Iterable[str | float]

PENDING = "pending"
_COLUMNS = ("file_name", "verdict", "detections", "top_score", "classes", "error")
_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def write_verdicts(path: str | Path, outcomes: Iterable[tuple[str, Detections | str | None]]) -> None:
    """Write each file name with its detections, the cause of its being unread, or None if it is not screened yet.

    Any detection is an alarm, so pass only those at or above the threshold.
    """
    check_output_file(path, OutputKind.VERDICTS)
    write_csv(path, _COLUMNS, ((name, *_describe_outcome(outcome)) for name, outcome in outcomes))


def write_csv(path: str | Path, columns: Row, rows: Iterable[Row]) -> None:
    """Write a table for spreadsheets atomically, with no text that they would evaluate."""
    # Excel reads a file as UTF-8 only if it starts with a byte order mark.
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        writer.writerows([escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def escape_csv_cell(cell: str) -> str:
    cell = cell.replace("\0", "\\0")
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def _describe_outcome(outcome: Detections | str | None) -> Row:
    if outcome is None:
        return PENDING, "", "", "", "the run ended before this scan; run the same command again to continue"
    if isinstance(outcome, str):
        return "unread", "", "", "", outcome
    classes = ", ".join(f"{name} ({count})" for name, count in Counter(outcome.names).items())
    top_score = round(float(outcome.scores.max()), 4) if len(outcome) else ""
    return outcome.verdict, len(outcome), top_score, classes, ""
