"""Screening each file in the watched directory once, when it is completely written. Files are only ever read."""

import hashlib
import heapq
import itertools
import logging
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..io.discovery import could_be_scan
from ..io.images import MAX_IMAGE_BYTES
from .discovery import FileDiscovery, get_signature, stat_file
from .health import Health
from .leases import is_open_for_writing
from .metrics import Metrics
from .records import WatchedFile, escape_surrogates
from .screener import Screener
from .settings import WatchTimeouts
from .store import ScanStore, StorageError

logger = logging.getLogger(__name__)

_TEMPORARY_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")
_UNWRITTEN_BLOCK = bytes(4096)  # what a preallocated file holds where its writer has not been yet
_RETRY_INTERVAL = 1  # seconds, after an error
_JOIN_TIMEOUT = 5  # seconds; a thread can be stuck in a call to a network share


@dataclass
class _Candidate:
    """A file that has no record for its current content."""

    path: str
    relative_name: str
    signature: str = ""
    change_time: float = 0  # when `signature` was first seen
    looks_incomplete: bool = False

    @property
    def has_temporary_name(self) -> bool:
        name = Path(self.path).name.lower()
        return name.startswith(".") or name.endswith(_TEMPORARY_SUFFIXES)


class DirectoryWatcher:
    """Runs in its own threads between `start` and `close`."""

    def __init__(
        self,
        root: Path,
        timeouts: WatchTimeouts,
        screener: Screener,
        store: ScanStore,
        health: Health,
        metrics: Metrics,
    ) -> None:
        self._timeouts = timeouts
        self._screener = screener
        self._store = store
        self._health = health
        self._metrics = metrics
        self._stop = threading.Event()
        self._condition = threading.Condition()
        self._candidate_paths: set[str] = set()  # in `_schedule`, or being processed
        self._schedule: list[tuple[float, int, _Candidate]] = []  # a heap by due time
        self._sequence = itertools.count()
        discovery = FileDiscovery(root.resolve(), store, health, self._add_candidate, self._stop)
        loops = [discovery.run_rescans, discovery.run_notifications, *[self._run_worker] * screener.worker_count]
        self._threads = [threading.Thread(target=self._run_loop, args=(loop,), daemon=True) for loop in loops]

    @property
    def waiting_count(self) -> int:
        return len(self._candidate_paths)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._condition:
            self._stop.set()
            self._condition.notify_all()
        for thread in self._threads:
            thread.join(_JOIN_TIMEOUT)

    def _run_loop(self, loop: Callable[[], None]) -> None:
        """A thread that died unnoticed would leave files unscreened."""
        try:
            loop()
        except Exception as error:
            logger.exception("The watcher failed")
            self._health.set_problem("watcher", f"the watcher failed with {error!r}; restart the service")

    def _add_candidate(self, path: str, relative_name: str) -> None:
        with self._condition:
            if path not in self._candidate_paths:
                self._candidate_paths.add(path)
                self._schedule_candidate(_Candidate(path, relative_name), 0)

    def _schedule_candidate(self, candidate: _Candidate, delay: float) -> None:
        with self._condition:
            heapq.heappush(self._schedule, (time.monotonic() + delay, next(self._sequence), candidate))
            self._condition.notify()

    def _wait_for_candidate(self) -> _Candidate | None:
        with self._condition:
            while not self._stop.is_set():
                delay = self._schedule[0][0] - time.monotonic() if self._schedule else None
                if delay is not None and delay <= 0:
                    return heapq.heappop(self._schedule)[2]
                self._condition.wait(delay)
        return None

    def _run_worker(self) -> None:
        while candidate := self._wait_for_candidate():
            delay = self._timeouts.complete
            try:
                with self._health.track_operation("reading a watched file"):
                    is_finished = self._process_candidate(candidate)
            except StorageError:
                is_finished = False
                delay = _RETRY_INTERVAL
            except OSError as error:  # the file is gone; if its share is only offline, a rescan finds it again
                is_finished = True
                if candidate.signature and not candidate.has_temporary_name:
                    name = escape_surrogates(candidate.relative_name)
                    logger.warning("%r disappeared before it was screened: %s", name, error.strerror)
                    self._metrics.skipped_files.labels("disappeared").inc()
            if is_finished:
                with self._condition:
                    self._candidate_paths.remove(candidate.path)
            else:
                self._schedule_candidate(candidate, delay)

    def _is_settled(self, candidate: _Candidate) -> bool:
        unchanged_seconds = time.monotonic() - candidate.change_time
        if unchanged_seconds >= self._timeouts.in_progress:
            return True
        if candidate.has_temporary_name:
            return False
        if candidate.looks_incomplete:
            return unchanged_seconds >= self._timeouts.incomplete and not is_open_for_writing(Path(candidate.path))
        return unchanged_seconds >= self._timeouts.complete

    def _process_candidate(self, candidate: _Candidate) -> bool:
        """Take the next step for a file. Returns False if it must be checked again."""
        path = Path(candidate.path)
        status = stat_file(candidate.path)
        signature = get_signature(status)
        if signature != candidate.signature:
            candidate.signature = signature
            candidate.change_time = time.monotonic()
            candidate.looks_incomplete = False
            return False
        if not self._is_settled(candidate):
            return False
        previous = self._store.get_watched_file(bytes(path))
        if stat.S_ISDIR(status.st_mode) or (previous and previous.signature == signature):
            return True
        if not could_be_scan(path):
            self._store.set_watched_file(WatchedFile(bytes(path), signature, 0, b""))
            self._metrics.skipped_files.labels("not_a_scan").inc()
            return True

        content = _read_content(path, status)
        if get_signature(stat_file(candidate.path)) != signature:
            return False
        written = content.rstrip(b"\0")
        current = WatchedFile(bytes(path), signature, len(written), hashlib.sha256(written).digest())
        if written and previous and previous.content_sha256 == current.content_sha256:  # touched, or copied again
            self._store.set_watched_file(replace(current, scan_id=previous.scan_id))
            return True

        # Without content the detector is given the path, so that its error names the cause.
        screening = self._screener.submit_scan(content or path, lambda screening: screening).result()
        may_be_preallocated = _UNWRITTEN_BLOCK in content and is_open_for_writing(path) is not False
        candidate.looks_incomplete = screening.verdict == "unread" or may_be_preallocated
        if not self._is_settled(candidate):
            return False
        superseded_id = previous.scan_id if previous and _is_continuation(written, previous) else None
        record = self._store.add_scan("watch", candidate.relative_name, screening, content, current, superseded_id)
        self._metrics.count_scan(record)
        # A file that changed meanwhile is processed again at once, because its notification was dropped.
        with suppress(OSError):
            return get_signature(stat_file(candidate.path)) == signature
        return True


def _read_content(path: Path, status: os.stat_result) -> bytes:
    """Empty if `path` cannot be read, is too large, or is not a regular file: opening a pipe would block."""
    with suppress(OSError):
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_IMAGE_BYTES:
            return path.read_bytes()
    return b""


def _is_continuation(content: bytes, previous: WatchedFile) -> bool:
    """Whether `content` starts with the previous content: the same scan, whose writer had stalled."""
    return hashlib.sha256(memoryview(content)[: previous.content_size]).digest() == previous.content_sha256
