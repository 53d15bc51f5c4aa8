"""The Prometheus metrics of one service."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .records import ScanRecord, Source, Verdict

_PREFIX = "crowd_yolo"


class Metrics:
    def __init__(self, classes: Iterable[str]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._scans = self._create_counter("scans", "Recorded verdicts", "source", "verdict")
        self._detections = self._create_counter("detections", "Detections at or above their threshold", "category")
        self.refusals = self._create_counter("refusals", "Uploads refused before screening, by HTTP status", "status")
        self.skipped_files = self._create_counter("skipped_files", "Watched files that were not screened", "reason")
        self.screening_seconds = Histogram(
            "screening_seconds", "Time to decode a scan and detect in it", namespace=_PREFIX, registry=self.registry
        )
        # A series that starts at 0 lets `rate` and `increase` see its first event.
        for source, verdict in product(get_args(Source), get_args(Verdict)):
            self._scans.labels(source, verdict)
        for name in classes:
            self._detections.labels(name)

    def _create_counter(self, name: str, description: str, *label_names: str) -> Counter:
        return Counter(name, description, label_names, namespace=_PREFIX, registry=self.registry)

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(name, description, namespace=_PREFIX, registry=self.registry).set_function(get_value)

    def count_scan(self, record: ScanRecord) -> None:
        self._scans.labels(record["source"], record["verdict"]).inc()
        for detection in record["detections"]:
            self._detections.labels(detection["category"]).inc()
