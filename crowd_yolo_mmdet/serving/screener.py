"""The worker threads that run the detector, for uploads and watched files alike."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..errors import InputError
from ..inference.detector import Detector
from .health import Health
from .metrics import Metrics
from .records import Screening

logger = logging.getLogger(__name__)


class Screener:
    """A lone scan runs on all cores, for latency. When several are queued each runs on one core, for throughput."""

    def __init__(self, detector: Detector, health: Health, metrics: Metrics) -> None:
        self.worker_count = detector.concurrency
        self.job_count = 0  # queued or running
        self._detector = detector
        self._health = health
        self._metrics = metrics
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(self.worker_count, "screener")

    def submit_scan[T](self, source: bytes | Path, on_result: Callable[[Screening], T]) -> Future[T]:
        """Screen `source`, and then call `on_result` in the same worker thread. The future has its return value."""

        def run_job() -> T:
            return on_result(self._screen_scan(source))

        self._add_jobs(1)
        future = self._executor.submit(run_job)
        future.add_done_callback(lambda _: self._add_jobs(-1))
        return future

    def _add_jobs(self, count: int) -> None:
        with self._lock:
            self.job_count += count

    def _screen_scan(self, source: bytes | Path) -> Screening:
        try:
            with self._health.track_operation("screening a scan"), self._metrics.screening_seconds.time():
                detections = self._detector.detect(source, single_core=self.job_count > 1)
        except InputError as error:
            return Screening([], getattr(error, "cause", str(error)))
        except Exception as error:  # any failure, such as a lost GPU, must end as a recorded `unread`
            logger.exception("The detector failed")
            message = f"the detector failed with {type(error).__name__}; see the service's log"
            self._health.set_problem("detector", message)
            return Screening([], message, is_server_error=True)
        self._health.clear_problem("detector")
        return Screening(detections.to_dict()["detections"])

    def close(self) -> None:
        self._executor.shutdown()
