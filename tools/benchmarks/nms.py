"""`per_class_nms` against ONNX Runtime and OpenVINO, all starting from boxes (1, 10647, 4) and scores (1, 10647, C)."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import onnx.parser
from harness import Row, time_interleaved

from crowd_yolo_mmdet.cpu_count import get_cpu_count
from crowd_yolo_mmdet.export.runtime import compile_onnxruntime
from crowd_yolo_mmdet.inference.backends.openvino import compile_openvino
from crowd_yolo_mmdet.ops import per_class_nms

ANCHOR_COUNT = 10647
SAMPLE_COUNT = 20
CALL_COUNT = 100
COMPILERS = {"onnxruntime": compile_onnxruntime, "openvino": compile_openvino}


def make_predictions(class_count: int, object_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and scores like a detector's: 25 boxes around each object, and low scores everywhere else."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(0, 416, (ANCHOR_COUNT, 2))
    sizes = rng.uniform(10, 120, (ANCHOR_COUNT, 2))
    scores = 10 ** rng.normal(-5, 1.2, (ANCHOR_COUNT, 1)).clip(max=-1) * rng.uniform(0, 1, (ANCHOR_COUNT, class_count))
    for rows in rng.permutation(ANCHOR_COUNT)[: 25 * object_count].reshape(object_count, 25):
        centers[rows] = centers[rows[0]] + sizes[rows[0]] * rng.normal(0, 0.08, (25, 2))
        sizes[rows] = sizes[rows[0]] * rng.uniform(0.85, 1.15, (25, 2))
        scores[rows] = rng.uniform(0, 0.02, (25, class_count))
        scores[rows, rng.integers(class_count)] = rng.uniform(0.2, 1, 25)
    return np.c_[centers - sizes / 2, centers + sizes / 2][None].astype(np.float32), scores[None].astype(np.float32)


def compile_baseline(runtime: str, class_count: int, threshold: float) -> Callable:
    """The result returns rows of (image, class, box). Unlike ours, it does not gather the boxes and scores."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        nms (float[1, {ANCHOR_COUNT}, 4] boxes, float[1, {ANCHOR_COUNT}, {class_count}] scores) => (int64[kept, 3] rows)
            <int64[1] max_boxes = {{50}}, float[1] iou_threshold = {{0.5}}, float[1] score_threshold = {{{threshold}}}>
        {{
            by_class = Transpose<perm = [0, 2, 1]>(scores)
            rows = NonMaxSuppression(boxes, by_class, max_boxes, iou_threshold, score_threshold)
        }}""")
    return COMPILERS[runtime](model.SerializeToString(), get_cpu_count())


def repeat_calls(function: Callable, samples: list, *arguments: float) -> Callable[[], list]:
    return lambda: [function(*arrays, *arguments) for arrays in itertools.islice(itertools.cycle(samples), CALL_COUNT)]


def run_benchmark() -> Iterator[Row]:
    for class_count, (density, object_count), threshold in itertools.product(
        (5, 80), {"sparse": 4, "dense": 100}.items(), (0.5, 0.001)
    ):
        samples = [make_predictions(class_count, object_count, seed) for seed in range(SAMPLE_COUNT)]
        baselines = {name: compile_baseline(name, class_count, threshold) for name in COMPILERS}
        for boxes, scores in samples:
            kept, _, labels = per_class_nms(boxes, scores, 50, threshold)
            (rows,) = baselines["onnxruntime"](boxes, scores)
            if not (np.array_equal(kept, boxes[0, rows[:, 2]]) and np.array_equal(labels, rows[:, 1])):
                raise SystemExit("per_class_nms and ONNX Runtime keep different boxes")
        jobs = [repeat_calls(function, samples) for function in baselines.values()]
        seconds, *baseline_seconds = time_interleaved(
            repeat_calls(per_class_nms, samples, 50, threshold), *jobs, settle=0.15
        )
        best_seconds, name = min(zip(baseline_seconds, baselines, strict=True))
        task = f"NMS, {class_count} classes, {density}, scores from {threshold}"
        yield Row(task, seconds / CALL_COUNT, name, best_seconds / CALL_COUNT)
