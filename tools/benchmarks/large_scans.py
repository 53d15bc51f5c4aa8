"""Validation scans joined into strips and frames: accuracy and cost, against the same scans one by one."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from harness import Row, run_in_subprocess, time_interleaved

from crowd_yolo_mmdet import Detector, export_onnx
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.evaluation.scoring import evaluate
from crowd_yolo_mmdet.io.images import read_image
from crowd_yolo_mmdet.records import Detections

FRAME_WIDTH, FRAME_HEIGHT = 4000, 3000
STRIP_WIDTH = 8000
EMPTY_LEVEL = 240  # a pixel is non-empty if any channel is below this
TIMED_COMPOSITES = 3


class Composite(NamedTuple):
    """A large image, and for each scan in it, its (x1, y1, x2, y2)."""

    image: np.ndarray
    placements: list[tuple[int, int, int, int]]


def paste_scans(images: Sequence[np.ndarray], origins: Sequence[tuple[int, int]], width: int, height: int) -> Composite:
    composite = Composite(np.full((height, width, 3), 255, np.uint8), [])
    for image, (x, y) in zip(images, origins, strict=True):
        composite.image[y : y + image.shape[0], x : x + image.shape[1]] = image
        composite.placements.append((x, y, x + image.shape[1], y + image.shape[0]))
    return composite


def make_strips_of_eight(images: Sequence[np.ndarray]) -> Iterator[Composite]:
    for group in batched(images, 8, strict=False):
        *offsets, width = np.cumsum([0, *(image.shape[1] for image in group)]).tolist()
        yield paste_scans(group, [(x, 0) for x in offsets], width, max(len(image) for image in group))


def make_single_frames(images: Sequence[np.ndarray]) -> Iterator[Composite]:
    rng = np.random.default_rng(0)
    for image in images:
        x, y = rng.integers([FRAME_WIDTH - image.shape[1], FRAME_HEIGHT - image.shape[0]]).tolist()
        yield paste_scans([image], [(x, y)], FRAME_WIDTH, FRAME_HEIGHT)


def pack_scans(images: Sequence[np.ndarray], width: int, height: int | None = None) -> Iterator[Composite]:
    """Fill composites row by row. Without `height`, each is a single row."""
    group, origins, x, y, bottom = [], [], 0, 0, 0
    for image in images:
        if x + image.shape[1] > width:
            x, y = 0, bottom
        if y and (height is None or y + len(image) > height):
            yield paste_scans(group, origins, width, height or bottom)
            group, origins, x, y, bottom = [], [], 0, 0, 0
        group.append(image)
        origins.append((x, y))
        x, bottom = x + image.shape[1], max(bottom, y + len(image))
    yield paste_scans(group, origins, width, height or bottom)


def make_gapless_frames(images: Sequence[np.ndarray]) -> Iterator[Composite]:
    """A dark outline around each scan leaves no empty row or column to cut at, so the frame is tiled."""
    for composite in pack_scans(images, FRAME_WIDTH, FRAME_HEIGHT):
        for x1, y1, x2, y2 in composite.placements:
            cv2.rectangle(composite.image, (x1, y1), (x2, y2), (90, 90, 90), 2)
        yield composite


LAYOUTS = {
    "strips of eight": make_strips_of_eight,
    f"strips {STRIP_WIDTH} wide": partial(pack_scans, width=STRIP_WIDTH),
    f"one in each {FRAME_WIDTH}x{FRAME_HEIGHT} frame": make_single_frames,
    "full frames": partial(pack_scans, width=FRAME_WIDTH, height=FRAME_HEIGHT),
    "full frames without gaps": make_gapless_frames,
}


def detect_in_composites(detector: Detector, composites: Iterable[Composite]) -> Iterator[Detections]:
    """Yield each scan's detections, in its own coordinates. A box belongs to the scan that is nearest its center."""
    for image, placements in composites:
        detections = detector(image, score_thr=detector.suppression.score_thr)
        centers, bounds = (detections.boxes[:, None, :2] + detections.boxes[:, None, 2:]) / 2, np.array(placements)
        nearest = np.abs(centers - centers.clip(bounds[:, :2], bounds[:, 2:])).sum(2).argmin(1)
        for index, (x, y, _, _) in enumerate(placements):
            own = detections[nearest == index]
            yield replace(own, boxes=own.boxes - np.float32([x, y, x, y]), oriented_boxes=None)


def write_jpegs(images: Iterable[np.ndarray], directory: Path) -> tuple[list[Path], float]:
    """Return the files, and their non-empty megapixels."""
    directory.mkdir()
    paths, pixel_count = [], 0
    for index, image in enumerate(images):
        paths.append(directory / f"{index}.jpg")
        cv2.imwrite(str(paths[-1]), image)
        pixel_count += np.count_nonzero(image.min(2) < EMPTY_LEVEL)
    return paths, pixel_count / 1e6


def detect_with_peak_memory(model: Path, path: Path) -> tuple[float, float]:
    """Return the seconds for one image, and the process's peak resident megabytes. It needs Linux."""
    detector, start = Detector(model), time.perf_counter()
    detector(path)
    peak_kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return time.perf_counter() - start, peak_kilobytes / 1024


def measure_memory(model: Path, frame: np.ndarray, scratch: Path) -> Iterator[Row]:
    """Each size runs in a new process, on `frame` repeated along both axes."""
    for repeat_counts in ((1, 1), (1, 2), (2, 2)):
        image = np.tile(frame, (*repeat_counts, 1))
        cv2.imwrite(str(path := scratch / "memory.jpg"), image)
        seconds, megabytes = run_in_subprocess(detect_with_peak_memory, model, path)
        note = f"peak memory {megabytes:.0f} MB, of which the decoded image is {image.nbytes / 2**20:.0f}"
        yield Row(f"A frame of {image.shape[1]}x{image.shape[0]} without gaps", seconds, note=note)


def run_benchmark(data: Path, models: list[Path], scratch: Path) -> Iterator[Row]:
    """Times are from JPEG file to boxes for each non-empty megapixel, through the first model's float export."""
    export_onnx(models[0], scratch / "model.onnx")
    detector = Detector(scratch / "model.onnx")
    scans = load_split(data, "val", detector.classes).scans
    images = [read_image(scan.path, detector.bit_depth) for scan in scans]

    def compute_ap50(detections: Iterable[Detections]) -> float:
        return evaluate(scans, list(detections), detector.classes).compute_metrics()["AP50"]

    def detect_each(paths: list[Path]) -> list[Detections]:
        return [detector(path) for path in paths]

    alone_ap50 = compute_ap50(detector(images, score_thr=detector.suppression.score_thr))
    for index, (name, make_composites) in enumerate(LAYOUTS.items()):
        ap50 = compute_ap50(detect_in_composites(detector, make_composites(images)))
        composites = [composite for composite, _ in zip(make_composites(images), range(TIMED_COMPOSITES), strict=False)]
        scan_count = sum(len(composite.placements) for composite in composites)
        paths, megapixels = write_jpegs((composite.image for composite in composites), scratch / f"large{index}")
        alone_paths, alone_megapixels = write_jpegs(images[:scan_count], scratch / f"alone{index}")
        seconds, alone_seconds = time_interleaved(
            partial(detect_each, paths), partial(detect_each, alone_paths), repeats=3
        )
        task, note = f"A non-empty megapixel: {name}", f"AP50 {ap50:.1f}, against {alone_ap50:.1f} alone"
        yield Row(task, seconds / megapixels, "the scans alone", alone_seconds / alone_megapixels, note)
    yield from measure_memory(scratch / "model.onnx", next(make_gapless_frames(images)).image, scratch)
