"""`crowd-yolo serve` on loopback against `Detector` in this process: throughput, added latency, and memory."""

import json
import os
import re
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

import psutil
from harness import ROOT, Row

from crowd_yolo_mmdet import Detector, export_onnx
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.serving.settings import TOKEN_VARIABLE

CLIENT_COUNT = 16
DISTINCT_SCAN_COUNT = 60
THROUGHPUT_SCAN_COUNT = 300
ROUND_COUNT = 5
MEMORY_SCAN_COUNT = 20_000
MEMORY_SAMPLE_COUNT = 10
IDLE_SECONDS = 0.3  # before each timing, so that the other side's threads have stopped spinning


@contextmanager
def start_service(model: Path, directory: Path) -> Iterator[tuple[psutil.Process, int]]:
    """Yield the process of a service with default settings, and its port."""
    command = [sys.executable, ROOT / "tools/serve.py", model, "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    with subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (match := re.search(r"Serving at http://.*:(\d+)/", log)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"the service did not start:\n{log}")
                log += line
            yield psutil.Process(process.pid), int(match[1])
        finally:
            process.terminate()


class Connection(socket.socket):
    """A minimal keep-alive HTTP client. It shares the cores with the service, so it must cost next to nothing."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connect(("127.0.0.1", port))

    def send_scan(self, content: bytes) -> None:
        self.sendall(
            b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(content) + content
        )

    def receive_record(self) -> dict:
        with self.makefile("rb") as response:
            head = b"".join(iter(response.readline, b"\r\n") if response.peek(1) else [])
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"the service answered {head!r}")
            return json.loads(response.read(int(re.search(rb"content-length: (\d+)", head)[1])))


def post_concurrently(port: int, contents: Sequence[bytes], scan_count: int) -> None:
    """Each of `CLIENT_COUNT` connections sends its next scan as soon as it has the previous verdict."""
    remaining = islice(cycle(contents), scan_count)
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for content in islice(remaining, CLIENT_COUNT):
            connection = stack.enter_context(Connection(port))
            connection.send_scan(content)
            selector.register(connection, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                key.fileobj.receive_record()
                if content := next(remaining, None):
                    key.fileobj.send_scan(content)
                else:
                    selector.unregister(key.fileobj)


def measure_throughput(detector: Detector, port: int, contents: Sequence[bytes]) -> Row:
    scans = list(islice(cycle(contents), THROUGHPUT_SCAN_COUNT))
    functions = (lambda: post_concurrently(port, contents, len(scans)), lambda: detector(scans))
    durations = ([], [])
    for _ in range(ROUND_COUNT + 1):
        for function, samples in zip(functions, durations, strict=True):
            time.sleep(IDLE_SECONDS)
            start_time = time.perf_counter()
            function()
            samples.append((time.perf_counter() - start_time) / len(scans))
    served, direct = (statistics.median(samples[1:]) for samples in durations)
    note = f"{direct / served:.0%} of its throughput"
    return Row(f"Service, each scan from {CLIENT_COUNT} clients", served, "`Detector` on a list", direct, note)


def measure_latency(detector: Detector, port: int, contents: Sequence[bytes]) -> Row:
    """The added latency is the median, over scans, of the difference between each scan's two median times."""
    with Connection(port) as connection:

        def post_scan(content: bytes) -> None:
            connection.send_scan(content)
            connection.receive_record()

        durations = {function: [[] for _ in contents] for function in (post_scan, detector)}
        for _ in range(ROUND_COUNT):
            for function, samples_by_scan in durations.items():
                time.sleep(IDLE_SECONDS)
                for content, samples in zip(contents, samples_by_scan, strict=True):
                    start_time = time.perf_counter()
                    function(content)
                    samples.append(time.perf_counter() - start_time)
    served, direct = (list(map(statistics.median, samples_by_scan)) for samples_by_scan in durations.values())
    added = statistics.median(first - second for first, second in zip(served, direct, strict=True))
    note = f"adds {added * 1000:.2f} ms"
    return Row("Service, one scan", statistics.median(served), "`Detector`", statistics.median(direct), note)


def measure_memory(process: psutil.Process, port: int, contents: Sequence[bytes]) -> Row:
    step = MEMORY_SCAN_COUNT // MEMORY_SAMPLE_COUNT
    sizes = []
    start_time = time.perf_counter()
    for _ in range(MEMORY_SAMPLE_COUNT):
        post_concurrently(port, contents, step)
        sizes.append(f"{process.memory_info().rss / 1e6:.0f}")
    note = f"resident MB after each {step:,}: {', '.join(sizes)}"
    return Row(f"Service, {MEMORY_SCAN_COUNT:,} scans", time.perf_counter() - start_time, note=note)


def run_benchmark(data: Path, models: list[Path], scratch: Path) -> Iterator[Row]:
    """Serves the first model; a checkpoint is exported in float32 first."""
    model = models[0]
    if model.suffix != ".onnx":
        model = scratch / "model.onnx"
        export_onnx(models[0], model)
    contents = [scan.path.read_bytes() for scan in load_split(data, "val").scans[:DISTINCT_SCAN_COUNT]]
    detector = Detector(model)
    with start_service(model, scratch) as (process, port):
        yield measure_throughput(detector, port, contents)
        yield measure_latency(detector, port, contents)
        yield measure_memory(process, port, contents)
