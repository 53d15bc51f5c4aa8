"""The running service without its HTTP interface: the detector, the records, the watcher and their lifetimes."""

import hashlib
import sqlite3
import threading
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from ..annotations import OUTPUT_FORMATS
from ..errors import InputError
from ..inference.detector import Detector
from .health import Health
from .metrics import Metrics
from .records import (
    AlarmRate,
    ModelInfo,
    ScanFilter,
    ScanRecord,
    Screening,
    ServiceStatus,
    escape_surrogates,
    format_time,
)
from .screener import Screener
from .settings import ServiceSettings
from .store import ScanStore, StorageError
from .watcher import DirectoryWatcher

ALARM_RATE_WINDOW = 500  # records
_PENDING_LIST_LENGTH = 50
_RECENT_LIST_LENGTH = 30
_MAINTENANCE_INTERVAL = 1  # seconds


def check_watch_directory(settings: ServiceSettings) -> None:
    directory = settings.watch_directory
    if directory is None:
        return
    if not directory.is_dir():
        raise InputError(f"`watch_directory` {directory} is not a directory")
    if directory.resolve().is_relative_to(settings.records_directory.resolve()):
        raise InputError(
            f"`watch_directory` {directory} must not be in `records_directory` {settings.records_directory}"
        )


class Service:
    """Starts its threads when it is created, and stops them in `close`."""

    def __init__(self, detector: Detector, model_path: Path, settings: ServiceSettings) -> None:
        with model_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.settings = settings
        self.model = ModelInfo(
            escape_surrogates(model_path.name), digest, detector.class_thresholds, detector.bit_depth
        )
        self.health = Health()
        self.metrics = Metrics(detector.classes)
        is_overridden = not np.allclose(list(self.model.thresholds.values()), detector.card.get_score_thresholds())
        self._calibration = {} if is_overridden else detector.card.calibration or {}
        self._watcher: DirectoryWatcher | None = None
        with ExitStack() as stack:
            self.store = stack.enter_context(closing(ScanStore(settings, self.model, self.health)))
            self._start_maintenance(stack)
            self.screener = stack.enter_context(closing(Screener(detector, self.health, self.metrics)))
            if directory := settings.watch_directory:
                self._watcher = DirectoryWatcher(
                    directory, settings.watch_timeouts, self.screener, self.store, self.health, self.metrics
                )
                self._watcher.start()
                stack.callback(self._watcher.close)
            self._add_gauges()
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _start_maintenance(self, stack: ExitStack) -> None:
        stop = threading.Event()

        def run_maintenance() -> None:
            while not stop.wait(_MAINTENANCE_INTERVAL):
                try:
                    self.store.run_maintenance()
                except (OSError, StorageError, sqlite3.Error) as error:
                    self.health.set_problem("maintenance", f"the records directory cannot be maintained: {error}")
                else:
                    self.health.clear_problem("maintenance")

        thread = threading.Thread(target=run_maintenance, name="maintenance")
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)

    def _add_gauges(self) -> None:
        add_gauge = self.metrics.add_gauge
        add_gauge("problems", "Current problems; see /v1/status", lambda: len(self.health.get_problems()))
        add_gauge("queued_scans", "Scans that are queued or being screened", lambda: self.screener.job_count)
        add_gauge("waiting_files", "Watched files that have no record yet", self._count_waiting_files)
        add_gauge("pending_reviews", "Scans that await the operator", lambda: sum(self.store.count_pending().values()))
        add_gauge("stored_image_bytes", "Size of the stored images", lambda: self.store.image_bytes)

    def _count_waiting_files(self) -> int:
        return self._watcher.waiting_count if self._watcher else 0

    def record_upload(self, file_name: str, screening: Screening, content: bytes = b"") -> ScanRecord:
        record = self.store.add_scan("http", file_name, screening, content)
        self.metrics.count_scan(record)
        return record

    def get_status(self) -> ServiceStatus:
        alarm_count, scan_count = self.store.count_recent_alarms(ALARM_RATE_WINDOW)
        return ServiceStatus(
            time=format_time(datetime.now(UTC)),
            model=self.model.name,
            problems=self.health.get_problems(),
            recent=list(self.store.iter_scans(ScanFilter(), _RECENT_LIST_LENGTH)),
            pending=self.store.get_oldest_pending(_PENDING_LIST_LENGTH),
            pending_counts=self.store.count_pending(),
            alarm_rate=AlarmRate(
                alarm_count=alarm_count,
                scan_count=scan_count,
                calibrated=self._calibration.get("false_alarm_rate") or self._calibration.get("observed_rate"),
                is_estimate=self._calibration.get("method") == "estimated",
            ),
            waiting_file_count=self._count_waiting_files(),
            label_formats=list(OUTPUT_FORMATS),
        )
