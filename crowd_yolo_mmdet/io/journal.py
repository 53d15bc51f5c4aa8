"""The outcome of each screened file, kept on disk so that an interrupted run can continue."""

import json
import os
import sqlite3
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import InputError
from ..records import Detections

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS run (settings TEXT, run_id TEXT);
CREATE TABLE IF NOT EXISTS outcomes (path BLOB PRIMARY KEY, fingerprint TEXT, outcome TEXT);
"""


@dataclass
class ScreenedScan:
    detections: Detections
    width: int
    height: int
    uncertainty: float = 0.0  # see `apis.pseudo_labels.compute_uncertainty`


type Outcome = ScreenedScan | str  # a string is the reason why the file is unread


def get_fingerprint(path: Path) -> str | None:
    """A value that changes when the file is replaced or modified; None if there is no file."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Journal:
    """An SQLite file that is locked while it is open. Every outcome is committed when it is added.

    Args:
        path: None for a temporary journal.
        settings: everything besides a file's content that determines its outcome. Outcomes that were stored under
            other settings are discarded.
    """

    def __init__(self, path: Path | None, settings: dict[str, Any], classes: tuple[str, ...]) -> None:
        self.path = path
        self._classes = classes
        if path is not None:
            if path.is_symlink() or (path.exists() and not path.is_file()):
                raise InputError(f"{path}: the journal of this run goes here, and this is not a regular file")
            path.parent.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(path or "", timeout=0, autocommit=True)
        try:
            self.run_id = self._start_run(json.dumps(settings, sort_keys=True, default=str))
        except sqlite3.DatabaseError as error:
            self._database.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"{path}: another run is writing the same outputs") from None
            raise InputError(f"{path}: the journal of an earlier run cannot be used ({error}); delete it") from None

    def _start_run(self, settings: str) -> str:
        self._database.executescript(_SCHEMA)
        if row := self._database.execute("SELECT run_id FROM run WHERE settings = ?", (settings,)).fetchone():
            return row[0]
        run_id = uuid.uuid4().hex
        self._database.executescript("DELETE FROM run; DELETE FROM outcomes;")
        self._database.execute("INSERT INTO run VALUES (?, ?)", (settings, run_id))
        return run_id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        """Close the journal, and delete it unless the block failed."""
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):  # such as a full disk
            raise OSError(f"{self.path}: {error}") from error
        if error_type is None and self.path is not None:
            self.path.unlink(missing_ok=True)

    def add(self, path: Path, fingerprint: str | None, outcome: Outcome) -> None:
        """Store an outcome, with the `get_fingerprint` that the file had before it was read."""
        if isinstance(outcome, str):
            fingerprint, text = None, json.dumps(outcome)  # an unread file is tried again
        else:
            detections = outcome.detections
            arrays = detections.boxes, detections.scores, detections.labels, detections.oriented_boxes
            lists = [None if array is None else array.tolist() for array in arrays]
            text = json.dumps([*lists, outcome.width, outcome.height, outcome.uncertainty])
        self._database.execute("REPLACE INTO outcomes VALUES (?, ?, ?)", (_to_key(path), fingerprint, text))

    def discard_if_stale(self, path: Path, fingerprint: str | None) -> bool:
        """Remove the outcome of a file that has changed or was unread. Returns whether the file must be screened."""
        key = _to_key(path)
        row = self._database.execute("SELECT fingerprint FROM outcomes WHERE path = ?", (key,)).fetchone()
        is_stale = row is None or row[0] is None or row[0] != fingerprint
        if row and is_stale:
            self._database.execute("DELETE FROM outcomes WHERE path = ?", (key,))
        return is_stale

    def get(self, path: Path) -> Outcome | None:
        row = self._database.execute("SELECT outcome FROM outcomes WHERE path = ?", (_to_key(path),)).fetchone()
        if row is None or isinstance(stored := json.loads(row[0]), str):
            return row and stored
        boxes, scores, labels, oriented_boxes, *rest = stored
        detections = Detections(
            np.array(boxes, np.float32).reshape(-1, 4),
            np.array(scores, np.float32),
            np.array(labels, np.int64),
            self._classes,
            None if oriented_boxes is None else np.array(oriented_boxes, np.float32).reshape(-1, 5),
        )
        return ScreenedScan(detections, *rest)


def _to_key(path: Path) -> bytes:
    return os.fsencode(path.absolute())
