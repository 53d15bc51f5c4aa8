"""The records directory: a SQLite database of verdicts, and copies of the scans under a retention limit."""

import json
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import astuple, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError
from .health import Health
from .records import (
    MAX_INTEGER,
    ModelInfo,
    Review,
    ScanFilter,
    ScanRecord,
    Screening,
    Source,
    Verdict,
    WatchedFile,
    escape_surrogates,
    format_time,
)
from .schema import migrate_database
from .settings import GIGABYTE, MEGABYTE, ServiceSettings

DATABASE_NAME = "scans.sqlite"
RESERVED_BYTES = 100 * MEGABYTE  # of free disk space, which images leave to the database
_BATCH_SIZE = 500
_READER_COUNT = 4  # connections, so that a slow search holds up neither the watcher nor the page
_SELECT_RECORDS = """
    SELECT scans.id, time, source, file_name, verdict, detections, error, name AS model, sha256 AS model_sha256,
        thresholds, review, review_time, image_size IS NOT NULL AS has_image
    FROM scans CROSS JOIN models ON models.id = model_id
"""
_SELECT_IMAGES = "SELECT id, image_size FROM scans INDEXED BY scans_with_images WHERE image_size IS NOT NULL"
# The order in which images are deleted when they exceed the size limit.
_EVICTION_ORDER = ("review IS NULL", "review = 'acknowledged'", "review IN ('confirmed', 'dismissed')", "TRUE")


class StorageError(Exception):
    """The database cannot be written, usually because the disk is full."""


class ScanStore:
    """Thread-safe access to a records directory, which it locks against other processes until `close`.

    A verdict and the state of its watched file are written in one transaction, so a crash keeps both or neither.
    Records are never deleted by retention; only images are.
    """

    def __init__(
        self,
        settings: ServiceSettings,
        model: ModelInfo,
        health: Health,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.directory = settings.records_directory.resolve()
        # The subdirectories are hidden, so that `detect` and other watchers do not take the copies for new scans.
        self.temporary_directory = self.directory / ".temporary"
        self._image_directory = self.directory / ".images"
        self._settings = settings
        self._model = model
        self._health = health
        self._clock = clock
        self._write_lock = threading.RLock()
        self._readers: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        self._has_disk_space = True
        self._next_expiry_time = clock()
        with ExitStack() as stack:
            try:
                self._open_database(stack)
            except Timeout:
                raise InputError(
                    f"another service is using {self.directory}; stop it, or choose another `records_directory`"
                ) from None
            except sqlite3.Error as error:
                raise InputError(f"{self.directory / DATABASE_NAME}: the database cannot be opened: {error}") from None
            self._resources = stack.pop_all()

    def _open_database(self, stack: ExitStack) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.enter_context(FileLock(self.directory / ".lock", timeout=0, thread_local=False))
        path = self.directory / DATABASE_NAME
        self._writer, *readers = (
            stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            for _ in range(1 + _READER_COUNT)
        )
        for reader in readers:
            reader.row_factory = sqlite3.Row
            self._readers.put(reader)
        migrate_database(self._writer, path)
        # A commit survives a killed process at once, and a power failure after the next `run_maintenance`.
        self._writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        model = self._model
        with self._writer:
            [(self._model_id,)] = self._writer.execute(
                "INSERT INTO models VALUES (NULL, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET name = name RETURNING id",
                (model.name, model.sha256, json.dumps(model.thresholds), model.bit_depth),
            )
        [(self.image_bytes,)] = self._query_rows(f"SELECT coalesce(sum(image_size), 0) FROM ({_SELECT_IMAGES})")
        # A crash can leave an unfinished export, and the image of the one record that was not committed.
        [(last_id,)] = self._query_rows("SELECT coalesce(max(id), 0) FROM scans")
        self.get_image_path(last_id + 1).unlink(missing_ok=True)
        shutil.rmtree(self.temporary_directory, ignore_errors=True)
        self.temporary_directory.mkdir(exist_ok=True)
        self._image_directory.mkdir(exist_ok=True)

    def close(self) -> None:
        with self._write_lock:
            self._resources.close()

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock:
            change_count = self._writer.total_changes
            try:
                with self._writer:
                    yield self._writer
            except sqlite3.DatabaseError as error:
                message = f"the records cannot be written: {error}"
                self._health.set_problem("database", message)
                raise StorageError(message) from error
            if self._writer.total_changes != change_count:
                self._health.clear_problem("database")

    def _query_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[sqlite3.Row]:
        reader = self._readers.get()
        try:
            return reader.execute(sql, parameters).fetchall()
        finally:
            self._readers.put(reader)

    def add_scan(
        self,
        source: Source,
        file_name: str,
        screening: Screening,
        content: bytes = b"",
        watched_file: WatchedFile | None = None,
        superseded_id: int | None = None,
    ) -> ScanRecord:
        """Record a verdict, with `content` as its image if there is room.

        The record `superseded_id`, which was made from an incomplete file, is deleted unless it has been reviewed.
        """
        file_name = escape_surrogates(file_name)
        error = screening.error and escape_surrogates(screening.error)
        verdict = screening.verdict
        review: Review | None = None if verdict == "clear" else "pending"
        with self._write_lock:
            time = format_time(self._clock())
            image_size = 0
            with self._begin_transaction() as database:
                [(scan_id,)] = database.execute(
                    "INSERT INTO scans (time, source, file_name, model_id, verdict, detections, error, review) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
                    (time, source, file_name, self._model_id, verdict, json.dumps(screening.detections), error, review),
                )
                if content and self._write_image(scan_id, content):
                    image_size = len(content)
                    database.execute("UPDATE scans SET image_size = ? WHERE id = ?", (image_size, scan_id))
                if superseded_id is not None:
                    sql = "DELETE FROM scans WHERE id = ? AND review_time IS NULL RETURNING image_size"
                    for (superseded_size,) in database.execute(sql, (superseded_id,)).fetchall():
                        self.get_image_path(superseded_id).unlink(missing_ok=True)
                        self.image_bytes -= superseded_size or 0
                if watched_file is not None:
                    self._write_watched_file(replace(watched_file, scan_id=scan_id))
            self.image_bytes += image_size
        return ScanRecord(
            id=scan_id,
            time=time,
            source=source,
            file_name=file_name,
            verdict=verdict,
            detections=screening.detections,
            error=error,
            model=self._model.name,
            model_sha256=self._model.sha256,
            thresholds=self._model.thresholds,
            review=review,
            review_time=None,
            has_image=image_size > 0,
        )

    def _write_image(self, scan_id: int, content: bytes) -> bool:
        if not self._has_disk_space:
            return False
        path = self.get_image_path(scan_id)
        try:
            path.write_bytes(content)
        except OSError as error:
            self._health.set_problem("images", f"images cannot be stored: {error.strerror}")
            with suppress(OSError):
                path.unlink()
            return False
        self._health.clear_problem("images")
        return True

    def get_image_path(self, scan_id: int) -> Path:
        return self._image_directory / str(scan_id)

    def get_bit_depth(self, scan_id: int) -> int:
        """The bit depth that the scan was read with."""
        sql = "SELECT bit_depth FROM scans JOIN models ON models.id = model_id WHERE scans.id = ?"
        return self._query_rows(sql, (scan_id,))[0][0]

    def get_scan(self, scan_id: int) -> ScanRecord | None:
        rows = self._query_rows(f"{_SELECT_RECORDS} WHERE scans.id = ?", (scan_id,))
        return _parse_record(rows[0]) if rows else None

    def iter_scans(self, selection: ScanFilter, limit: int = MAX_INTEGER) -> Iterator[ScanRecord]:
        """Up to `limit` records, newest first. They are fetched in batches, and no lock is held in between."""
        values = {
            "verdict = ?": selection.verdict,
            "review = ?": selection.review,
            "time >= ?": selection.since and format_time(selection.since),
        }
        conditions = {sql: value for sql, value in values.items() if value is not None}
        sql = f"{_SELECT_RECORDS} WHERE {' AND '.join([*conditions, 'scans.id < ?'])} ORDER BY scans.id DESC LIMIT ?"
        before = selection.before or MAX_INTEGER
        while limit and (rows := self._query_rows(sql, (*conditions.values(), before, min(limit, _BATCH_SIZE)))):
            yield from map(_parse_record, rows)
            before = rows[-1]["id"]
            limit -= len(rows)

    def get_oldest_pending(self, limit: int) -> list[ScanRecord]:
        sql = f"{_SELECT_RECORDS} WHERE review = 'pending' ORDER BY scans.id LIMIT ?"
        return [_parse_record(row) for row in self._query_rows(sql, (limit,))]

    def count_pending(self) -> dict[str, int]:
        """The number of alarms and of unread scans that await a review."""
        rows = self._query_rows("SELECT verdict, count(*) FROM scans WHERE review = 'pending' GROUP BY verdict")
        return {"alarm": 0, "unread": 0} | {verdict: count for verdict, count in rows}

    def count_recent_alarms(self, window_size: int) -> tuple[int, int]:
        """Among the newest `window_size` records, the alarms and the readable scans of this model and thresholds."""
        [(alarm_count, scan_count)] = self._query_rows(
            "SELECT count(*) FILTER (WHERE verdict = 'alarm'), count(*) "
            "FROM (SELECT verdict, model_id FROM scans ORDER BY id DESC LIMIT ?) "
            "WHERE verdict != 'unread' AND model_id = ?",
            (window_size, self._model_id),
        )
        return alarm_count, scan_count

    def set_review(self, scan_id: int, review: Review) -> None:
        review_time = None if review == "pending" else format_time(self._clock())
        with self._begin_transaction() as database:
            sql = "UPDATE scans SET review = ?, review_time = ? WHERE id = ?"
            database.execute(sql, (review, review_time, scan_id))

    def acknowledge_pending(self, verdict: Verdict, last_id: int) -> int:
        """Acknowledge the pending scans with `verdict` and an id up to `last_id`. Returns their number."""
        with self._begin_transaction() as database:
            return database.execute(
                "UPDATE scans SET review = 'acknowledged', review_time = ? "
                "WHERE review = 'pending' AND verdict = ? AND id <= ?",
                (format_time(self._clock()), verdict, last_id),
            ).rowcount

    def get_watched_file(self, path: bytes) -> WatchedFile | None:
        rows = self._query_rows("SELECT * FROM watched_files WHERE path = ?", (path,))
        return WatchedFile(*rows[0]) if rows else None

    def set_watched_file(self, watched_file: WatchedFile) -> None:
        with self._begin_transaction():
            self._write_watched_file(watched_file)

    def _write_watched_file(self, watched_file: WatchedFile) -> None:
        self._writer.execute("REPLACE INTO watched_files VALUES (?, ?, ?, ?, ?)", astuple(watched_file))

    def run_maintenance(self) -> None:
        """Apply the retention limits, and flush the database to disk. Call it about once a second."""
        self._has_disk_space = shutil.disk_usage(self.directory).free >= RESERVED_BYTES
        if self._has_disk_space:
            self._health.clear_problem("disk")
        else:
            message = f"under {RESERVED_BYTES // MEGABYTE} MB of disk space is free, so new images are not stored"
            self._health.set_problem("disk", message)
        self._apply_retention()
        self._query_rows("PRAGMA wal_checkpoint(PASSIVE)")

    def _apply_retention(self) -> None:
        settings = self._settings
        clear_count = settings.keep_clear_count if self._has_disk_space else 0
        sql = f"{_SELECT_IMAGES} AND review IS NULL ORDER BY id DESC LIMIT -1 OFFSET ?"
        self._delete_images(self._query_rows(sql, (clear_count,)))

        now = self._clock()
        if now >= self._next_expiry_time:
            self._next_expiry_time = now + timedelta(minutes=1)
            age = "julianday(?) - julianday(coalesce(review_time, time))"
            sql = f"{_SELECT_IMAGES} AND review IS NOT 'pending' AND {age} > ?"
            self._delete_images(self._query_rows(sql, (format_time(now), settings.keep_days)))

        for condition in _EVICTION_ORDER:
            while (excess_bytes := self.image_bytes - settings.keep_gb * GIGABYTE) > 0:
                oldest = f"{_SELECT_IMAGES} AND {condition} ORDER BY id LIMIT {_BATCH_SIZE}"
                totals = f"SELECT *, sum(image_size) OVER (ORDER BY id) - image_size AS older_bytes FROM ({oldest})"
                if not (rows := self._query_rows(f"SELECT id FROM ({totals}) WHERE older_bytes < ?", (excess_bytes,))):
                    break
                self._delete_images(rows)

    def _delete_images(self, rows: Sequence[sqlite3.Row]) -> None:
        """Files go first: that frees space for the update, and a crash in between leaves no orphan."""
        if not rows:
            return
        for row in rows:
            self.get_image_path(row["id"]).unlink(missing_ok=True)
        ids = json.dumps([row["id"] for row in rows])
        is_listed = "id IN (SELECT value FROM json_each(?))"
        with self._write_lock:
            with self._begin_transaction() as database:
                [(size,)] = database.execute(f"SELECT total(image_size) FROM scans WHERE {is_listed}", (ids,))
                database.execute(f"UPDATE scans SET image_size = NULL WHERE {is_listed}", (ids,))
            self.image_bytes -= int(size)


def _parse_record(row: sqlite3.Row) -> ScanRecord:
    record: Any = dict(row)
    record["detections"] = json.loads(record["detections"])
    record["thresholds"] = json.loads(record["thresholds"])
    record["has_image"] = bool(record["has_image"])
    return record
