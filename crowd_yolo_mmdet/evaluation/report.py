"""One self-contained HTML page about a model's detections, misses and false alarms."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..errors import InputError
from ..io.files import OutputKind, atomic_write, check_output_file
from ..io.images import read_image
from ..visualization.drawing import BoxOverlay, draw_overlays
from ..visualization.fonts import subset_font
from . import analysis, charts, table
from .charts import NamedEvaluations
from .scoring import Evaluation

# These bound the page's size, whatever the split's.
_GALLERY_SCANS = 12
_COMPARED_SCANS = 6
_CONFUSION_CLASSES = 24
_LISTED_FALSE_POSITIVES = 8
_PICTURE_EDGE_LENGTH = 720

_COLORS = {"missed": "#d11f2f", "detected": "#0b7d3e", "false positive": "#8a2bc2"}
_DEPLOYED_NOTE = "(deployed)"
_TITLE = b"<title>Evaluation of "


@dataclass
class _ScanView:
    """What the page shows of one scan."""

    path: Path
    is_clean: bool
    crowded: int
    counts: dict[str, Any]
    false_positives: list[str]  # the class and score of each
    pictures: list[bytes]  # WebP, one for each model
    error: str  # why there are no pictures


def check_report_path(output_directory: str | Path) -> Path:
    """Return the report's path in `output_directory`, unless a file other than an earlier report is there."""
    path = Path(output_directory, "index.html")
    check_output_file(path, OutputKind.HTML)
    if path.exists() and (page := path.read_bytes()) and _TITLE not in page:
        raise InputError(f"{path} exists and is not an evaluation report, so it is not replaced")
    return path


def write_report(
    output_directory: str | Path,
    evaluation: Evaluation,
    bit_depth: int = 16,
    other: Evaluation | None = None,
    names: tuple[str, str] = ("this model", "other"),
) -> Path:
    """Write `output_directory/index.html` and return its path.

    `other` is a second model's evaluation on the same scans. So that both have the same cost in false positives, it
    is shown at the FPPI that `evaluation` has as deployed.
    """
    path = check_report_path(output_directory)
    threshold = evaluation.threshold if evaluation.card is None else evaluation.card.default_threshold
    evaluation = evaluation if evaluation.card else evaluation.apply_threshold(threshold)
    models = [(names[0], evaluation)]
    if other is not None:
        if [scan.path for scan in other.scans] != [scan.path for scan in evaluation.scans]:
            raise InputError("the two models must be evaluated on the same scans")
        other_threshold = other.get_threshold_above(other.get_score_at_fppi(evaluation.get_deployed_fppi()))
        models.append((names[1], other.apply_threshold(other_threshold)))
    misses = analysis.select_worst_misses(evaluation, _GALLERY_SCANS)
    false_alarms = analysis.select_false_alarms(evaluation, _GALLERY_SCANS)
    compared = [] if other is None else analysis.select_by_density(evaluation, _COMPARED_SCANS)
    shown_names = [evaluation.scans[index].path.name for index in (*misses, *false_alarms, *compared)]
    points = analysis.sweep_thresholds(evaluation, [threshold])
    environment = Environment(
        loader=PackageLoader(__package__, "templates"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.get_template("report.html").render(
        evaluation=evaluation,
        models=[_build_tables(name, model) for name, model in models],
        sweep=table.build_sweep_table(points, {threshold: _DEPLOYED_NOTE}),
        charts=_plot_charts(models) if len(evaluation.labels) else {},
        confusion=_build_confusion_table(evaluation),
        misses=[_build_scan_view(models[:1], index, bit_depth, "missed") for index in misses],
        false_alarms=[_build_scan_view(models[:1], index, bit_depth, "false positive") for index in false_alarms],
        compared=[_build_scan_view(models, index, bit_depth, "missed") for index in compared],
        total_counts=_count_by_class(
            evaluation.classes, evaluation.labels, [~model.get_deployed_missed() for _, model in models]
        ),
        font=subset_font("".join([*evaluation.classes, *names, *shown_names])),
        colors=_COLORS,
        not_measured=table.NOT_MEASURED,
        deployed_note=_DEPLOYED_NOTE,
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path


def _build_tables(name: str, evaluation: Evaluation) -> dict[str, Any]:
    return {
        "name": name,
        "summary": table.build_summary_table(evaluation),
        "classes": table.build_class_table(evaluation),
        "sentences": table.describe_operating_points(evaluation),
    }


def _plot_charts(models: NamedEvaluations) -> dict[str, charts.Chart]:
    return {
        "fppi": charts.plot_miss_rate_by_fppi(models),
        "iog": charts.plot_miss_rate_by_iog(models),
        "mean": charts.plot_mean_precision_recall(models),
        "classes": charts.plot_class_precision_recall(models[0][1]),
    }


def _build_confusion_table(evaluation: Evaluation) -> dict[str, list]:
    """The confusion matrix, with the rarest classes merged if there are more than `_CONFUSION_CLASSES`."""
    counts = analysis.compute_confusion_matrix(evaluation)
    names = list(evaluation.classes)
    if len(names) > _CONFUSION_CLASSES:
        by_frequency = np.argsort(-(counts.sum(0) + counts.sum(1))[:-1], kind="stable")
        shown = np.sort(by_frequency[: _CONFUSION_CLASSES - 1])
        order = [*shown, *by_frequency[len(shown) :], len(names)]
        starts = [*range(_CONFUSION_CLASSES), len(names)]
        counts = np.add.reduceat(np.add.reduceat(counts[np.ix_(order, order)], starts, 0), starts, 1)
        names = [*(names[label] for label in shown), f"{len(names) - len(shown)} other classes"]
    return {"names": names, "counts": counts.tolist()}


def _count_by_class(classes: tuple[str, ...], labels: np.ndarray, detected_masks: list[np.ndarray]) -> dict[str, Any]:
    """The objects present and those that each model detected, for each class among `labels` and in total."""

    def count_objects(mask: np.ndarray) -> list[int]:
        return [int(mask.sum()), *(int(is_detected[mask].sum()) for is_detected in detected_masks)]

    rows = [(classes[label], count_objects(labels == label)) for label in np.unique(labels)]
    return {"classes": rows, "all": count_objects(np.ones(len(labels), bool))}


def _build_scan_view(models: NamedEvaluations, index: int, bit_depth: int, captioned: str) -> _ScanView:
    """`captioned` is the key of `_COLORS` whose boxes get captions; captions on all would cover a dense scan."""
    evaluation = models[0][1]
    scan = evaluation.scans[index]
    masks = [analysis.get_scan_masks(model, index) for _, model in models]
    is_object = ~scan.ignored
    false_positives = evaluation.detections[index][masks[0].is_false_positive]
    texts = [f"{name} {score:.2f}" for name, score in zip(false_positives.names, false_positives.scores, strict=True)]
    if len(texts) > _LISTED_FALSE_POSITIVES:
        texts[_LISTED_FALSE_POSITIVES:] = [f"and {len(texts) - _LISTED_FALSE_POSITIVES} more"]
    view = _ScanView(
        path=scan.path,
        is_clean=bool(evaluation.is_clean[index]),
        crowded=int(scan.crowd[is_object].sum()),
        counts=_count_by_class(evaluation.classes, scan.labels[is_object], [m.is_detected[is_object] for m in masks]),
        false_positives=texts,
        pictures=[],
        error="",
    )
    try:
        image = read_image(scan.path, bit_depth)
    except InputError as error:
        view.error = str(error)
        return view
    scale = _PICTURE_EDGE_LENGTH / max(image.shape[:2])
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    for _, model in models:
        picture = draw_overlays(image, _create_overlays(model, index, scale, captioned))
        view.pictures.append(cv2.imencode(".webp", picture, [cv2.IMWRITE_WEBP_QUALITY, 85])[1].tobytes())
    return view


def _create_overlays(evaluation: Evaluation, index: int, scale: float, captioned: str) -> list[BoxOverlay]:
    scan = evaluation.scans[index]
    masks = analysis.get_scan_masks(evaluation, index)
    detections = evaluation.detections[index][masks.is_false_positive]
    groups: dict[str, list[tuple[np.ndarray, tuple[str, ...], bool]]] = {
        kind: [(scan.boxes[row], (evaluation.classes[scan.labels[row]],), scan.crowd[row]) for row in mask.nonzero()[0]]
        for kind, mask in (("missed", masks.is_missed), ("detected", masks.is_detected))
    }
    rows = zip(detections.boxes, detections.names, detections.scores, strict=True)
    groups["false positive"] = [(box, (name, f"{score:.2f}"), False) for box, name, score in rows]
    return [
        BoxOverlay((box * scale).tolist(), _COLORS[kind], caption if kind == captioned else (), is_crowded)
        for kind in sorted(groups, key=lambda kind: kind != captioned)  # the first is drawn on top
        for box, caption, is_crowded in groups[kind]
    ]
