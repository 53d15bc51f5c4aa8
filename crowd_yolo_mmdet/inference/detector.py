"""A trained model, ready to be called on scans."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.metadata import ScoreThreshold
from ..errors import InputError
from ..io.images import ImageSource, UnreadableImageError, get_source_name, read_image, read_scan
from ..ops.im_info import get_padded_shape
from ..records import Detections
from .backends import Candidates
from .loading import load_model
from .postprocessing import merge_candidates, translate_candidates
from .preprocessing import TILE_SIZE, Window, WindowPlan, WindowPlanner
from .rois import Regions, assign_rois_to_windows, match_rois_to_predictions, parse_rois

type StreamResult = tuple[np.ndarray, Detections] | tuple[None, InputError]

_MAX_BATCH_AREA = 4 * TILE_SIZE**2  # in resized pixels: it bounds the memory of a batch of large windows
_WARM_UP_SIZE = 192


@dataclass
class _Scan:
    """An image on its way through the pipeline."""

    source: Any
    image: np.ndarray | None = None  # once it is decoded
    error: InputError | None = None


class Detector:
    """Finds objects in scans. It may be called from several threads at once.

    Args:
        path: a `model.pth` or an exported `.onnx` file.
        score_thr: the lowest score returned: one number, or a mapping from class name. By default the model's.
        scales: lengths for the short edge, by Caffe's rule. Their detections are merged.
        max_size: the limit on the long edge; by default in the model's proportion to each scale.
        device: a torch device, for a `model.pth`; by default a GPU if there is one.
        runtime: "openvino", "onnxruntime" or "torch"; by default the fastest that is installed.
        bit_depth: of images deeper than 8 bits; by default the model's.
        batch_size: the most images that go through the network together, on a GPU or in torch.
        half: whether torch runs the convolutions in float16; by default, on CUDA.
        skip_empty: whether an ordinary scan's empty margins are cropped; by default, for an int8 export.

    Attributes:
        card: the model's classes, resize rule and operating point.
        class_thresholds: the score threshold in effect for each class.
        concurrency: the number of simultaneous `detect` calls that saturates the machine.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        score_thr: ScoreThreshold | None = None,
        scales: Sequence[int] | None = None,
        max_size: int | None = None,
        device: str | None = None,
        runtime: str | None = None,
        bit_depth: int | None = None,
        batch_size: int = 8,
        half: bool | None = None,
        skip_empty: bool | None = None,
    ) -> None:
        if batch_size < 1:
            raise InputError(f"`batch_size` must be at least 1, not {batch_size}")
        if bit_depth is not None and not 8 <= bit_depth <= 16:
            raise InputError(f"`bit_depth` must be from 8 to 16, not {bit_depth}")
        model = load_model(path, device, runtime, batch_size, half)
        self.card = model.card
        self.suppression = model.nms_config
        self._backend = model.backend
        self._get_network = model.get_network
        if skip_empty is None:
            # A float model matches its graph and MMDetection's loops exactly. An int8 export is calibrated as it
            # runs here, with cropping, unless it has format 1 or 2 and so no `min_factor`.
            skip_empty = model.is_quantized and self.card.min_factor is not None
        self._planner = WindowPlanner(self.card, scales, max_size, skip_empty)
        self._effective_card = self.card.override_thresholds(score_thr)
        self.classes = self.card.classes
        self.score_thr = self._effective_card.default_threshold
        self.class_thresholds = dict.fromkeys(self.classes, self.score_thr) | self._effective_card.class_thresholds
        self.bit_depth = bit_depth or self.card.bit_depth
        self.batch_size = batch_size
        self.concurrency = self._backend.concurrency

    @property
    def runtime(self) -> str:
        return self._backend.name

    @cached_property
    def network(self) -> Any:
        """Of a `model.pth`, the torch module with `forward(data, im_info)`; None for an export."""
        if self._get_network is None:
            return None
        from ..export.network import TwoInputNetwork

        return TwoInputNetwork(self._get_network().model).eval()

    def __call__(self, images: Any, rois: Any = None, *, score_thr: ScoreThreshold | None = None) -> Any:
        """Return the `Detections` of a path, encoded bytes, a BGR array or a PIL image; or a list, for a list of them.

        With `rois`, rows of `[image index, x1, y1, x2, y2]` in original pixels, return `Regions` for those instead.
        """
        is_list = isinstance(images, list | tuple)
        if rois is not None:
            return self._score_rois(images if is_list else [images], rois)
        if not is_list:
            return self.detect(images, score_thr=score_thr)
        results = self.stream(images, score_thr=score_thr)
        return [self._unwrap_result(result, source) for result, source in zip(results, images, strict=True)]

    def detect(
        self, image: ImageSource, *, score_thr: ScoreThreshold | None = None, single_core: bool = False
    ) -> Detections:
        """Detect in one image. `single_core` gives more throughput when `concurrency` calls run at once."""
        (result,) = self._process_batch([_Scan(image)], self._get_thresholds(score_thr), single_core)
        return self._unwrap_result(result, image)

    def stream(
        self, images: Iterable[ImageSource], *, score_thr: ScoreThreshold | None = None
    ) -> Iterator[StreamResult]:
        """For any number of images, in order, yield the decoded image and its detections, or None and the error.

        It reads a few images ahead. On a CPU each core takes its own; a GPU takes batches.
        """
        thresholds = self._get_thresholds(score_thr)
        scans = map(_Scan if isinstance(images, list | tuple) else self._snapshot_source, images)
        batches: Iterator[Sequence[_Scan]] = batched(scans, self._backend.batch_size, strict=False)
        first_batches = list(islice(batches, self.concurrency))
        is_parallel = len(first_batches) == self.concurrency
        worker_count = self.concurrency if is_parallel else 1
        process_batch = partial(self._process_batch, thresholds=thresholds, single_core=is_parallel)
        with ThreadPoolExecutor(worker_count) as pool:
            batches = chain(first_batches, batches)
            del first_batches  # it would keep its images until the stream ends
            for results in pool.map(process_batch, batches, buffersize=2 * worker_count):
                yield from results

    def warm_up(self) -> None:
        """Compile everything that is otherwise compiled on first use, so that no scan waits for it."""
        image = np.full((_WARM_UP_SIZE, _WARM_UP_SIZE, 3), 255, np.uint8)
        plan = WindowPlan([Window((0, 0, _WARM_UP_SIZE, _WARM_UP_SIZE), 1)])
        for single_core in (False, True):
            candidates = self._predict_windows([(image, plan.windows[0])], 0, single_core)
            merge_candidates(plan, candidates, self.suppression, self._get_thresholds(0), self.classes)

    def _get_thresholds(self, score_thr: ScoreThreshold | None) -> np.ndarray:
        return self._effective_card.override_thresholds(score_thr).get_score_thresholds()

    def _unwrap_result(self, result: StreamResult, source: ImageSource) -> Detections:
        _, detections = result
        if isinstance(detections, InputError):
            raise detections
        detections.image_loader = partial(read_image, source, self.bit_depth)
        return detections

    def _read_scan(self, source: ImageSource) -> np.ndarray:
        return read_scan(source, self.bit_depth, self.card.appearance)

    def _snapshot_source(self, source: ImageSource) -> _Scan:
        """Decode before the iterator advances, since it may then overwrite its buffer or its file."""
        if isinstance(source, bytes):
            return _Scan(source)
        try:
            image = self._read_scan(source)
            is_shared = not image.flags.owndata or image is source
            return _Scan(source, image.copy() if is_shared else image)
        except Exception as error:
            return _Scan(source, error=_to_input_error(error, source))

    def _process_batch(self, scans: Sequence[_Scan], thresholds: np.ndarray, single_core: bool) -> list[StreamResult]:
        """Any failure, such as exhausted memory, becomes the result of the one scan that causes it."""
        try:
            return self._detect_batch(scans, thresholds, single_core)
        except Exception as error:
            if len(scans) == 1:
                return [(None, _to_input_error(error, scans[0].source))]
        return [self._process_batch([scan], thresholds, single_core)[0] for scan in scans]

    def _detect_batch(self, scans: Sequence[_Scan], thresholds: np.ndarray, single_core: bool) -> list[StreamResult]:
        images = []
        for scan in scans:
            if scan.error is not None:
                raise scan.error
            images.append(self._read_scan(scan.source) if scan.image is None else scan.image)
        plans = [self._planner.plan(image) for image in images]
        jobs = [(image, window) for image, plan in zip(images, plans, strict=True) for window in plan.windows]
        candidates = iter(self._predict_windows(jobs, float(thresholds.min()), single_core))
        results: list[StreamResult] = []
        for scan, image, plan in zip(scans, images, plans, strict=True):
            own_candidates = list(islice(candidates, len(plan.windows)))
            detections = merge_candidates(plan, own_candidates, self.suppression, thresholds, self.classes)
            if isinstance(scan.source, str | Path):
                detections.image_loader = partial(read_image, scan.source, self.bit_depth)
            results.append((image, detections))
        return results

    def _predict_windows(
        self, jobs: Sequence[tuple[np.ndarray, Window]], min_score: float, single_core: bool
    ) -> list[Candidates]:
        """Return the candidates of each pair of an image and one of its windows."""
        groups = list(_group_jobs(jobs, self._backend.batch_size))
        if single_core or len(groups) < 2 * self.concurrency:
            results = [self._predict_group(group, min_score, single_core) for group in groups]
        else:  # a window for each core is faster than each window on all cores
            with ThreadPoolExecutor(self.concurrency) as pool:
                results = list(pool.map(partial(self._predict_group, min_score=min_score, single_core=True), groups))
        return list(chain.from_iterable(results))

    def _predict_group(
        self, jobs: Sequence[tuple[np.ndarray, Window]], min_score: float, single_core: bool
    ) -> list[Candidates]:
        """Only windows of the same padded shape share a batch, so each gets the result that it would get alone."""
        inputs = [window.extract(image) for image, window in jobs]
        indices_by_shape = defaultdict(list)
        for index, (pixels, _) in enumerate(inputs):
            indices_by_shape[get_padded_shape(pixels)].append(index)
        results: dict[int, Candidates] = {}
        for indices in indices_by_shape.values():
            images, im_info = zip(*(inputs[index] for index in indices), strict=True)
            candidates = self._backend.predict(images, np.stack(im_info), min_score, single_core)
            results |= zip(indices, candidates, strict=True)
        return [results[index] for index in range(len(jobs))]

    def _score_rois(self, images: Sequence[ImageSource], rois: Any) -> Regions:
        image_indices, roi_boxes = parse_rois(rois, len(images))
        boxes = roi_boxes.astype(np.float32)
        scores = np.zeros((len(boxes), len(self.classes)), np.float32)
        for image_index in np.unique(image_indices):
            image = self._read_scan(images[image_index])
            windows = self._planner.plan(image).windows
            image_rows = np.flatnonzero(image_indices == image_index)
            window_indices = assign_rois_to_windows(roi_boxes[image_rows], windows)
            for window_index in np.unique(window_indices[window_indices >= 0]):
                window, rows = windows[window_index], image_rows[window_indices == window_index]
                (candidates,) = self._predict_group([(image, window)], min_score=0, single_core=False)
                predictions = translate_candidates(candidates, window)[:2]
                boxes[rows], scores[rows] = match_rois_to_predictions(roi_boxes[rows], window.factor, *predictions)
        return Regions(boxes, scores, self.classes)


def _group_jobs(jobs: Iterable[tuple[np.ndarray, Window]], max_count: int) -> Iterator[list[tuple[np.ndarray, Window]]]:
    """Yield runs of at most `max_count` jobs, and of at most `_MAX_BATCH_AREA` unless a run is one job."""
    group: list[tuple[np.ndarray, Window]] = []
    for job in jobs:
        area = sum(window.resized_area for _, window in (*group, job))
        if group and (len(group) == max_count or area > _MAX_BATCH_AREA):
            yield group
            group = []
        group.append(job)
    yield group


def _to_input_error(error: Exception, source: object) -> InputError:
    if isinstance(error, InputError):
        return error
    cause = f"detection failed with {type(error).__name__}: {error}".removesuffix(": ")
    input_error = UnreadableImageError(get_source_name(source), cause)
    input_error.__cause__ = error
    return input_error
