"""An evaluation as tables of text, which the terminal and the report share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from ..ops.binomial import compute_confidence_interval
from .analysis import OperatingPoint
from .calibration import describe_calibration
from .scoring import Evaluation

NOT_MEASURED = "not measured"


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_percentage(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.1f}"


def _format_rate(rate: float | None) -> str:
    return format_percentage(None if rate is None else 100 * rate)


def build_summary_table(evaluation: Evaluation) -> TextTable:
    """The title, percentage and sample size of each metric of the whole split."""
    metrics = evaluation.compute_metrics()
    crowded = evaluation.crowded
    rows = [("AP", "AP", len(crowded)), ("AP50", "AP50", len(crowded))]
    points = {"deployed_miss": "as deployed"} if evaluation.card is not None else {}
    for key, point in (points | {"miss": f"at {evaluation.false_per_image:g} FPPI"}).items():
        rows += [
            (key, f"Objects missed {point}", len(crowded)),
            (f"{key}_crowded", f"Crowded objects missed {point}", crowded.sum()),
            (f"{key}_sparse", f"Sparse objects missed {point}", (~crowded).sum()),
        ]
    rows += [
        ("parcel_detection", "Parcels with objects that alarm", evaluation.has_objects.sum()),
        ("parcel_false_alarm", "Clean parcels that alarm", evaluation.is_clean.sum()),
    ]
    return TextTable(
        (f"{len(evaluation.scans):,} scans", "%", "Of"),
        [(title, format_percentage(metrics.get(key)), f"{count:,}") for key, title, count in rows],
    )


def build_class_table(evaluation: Evaluation) -> TextTable:
    """The object count, AP, AP50, deployed threshold and miss rate at it of each class."""
    metrics = evaluation.compute_metrics()
    missed = evaluation.get_deployed_missed()
    rows = []
    for label, (name, threshold) in enumerate(zip(evaluation.classes, evaluation.deployed_thresholds, strict=True)):
        class_missed = missed[evaluation.labels == label]
        precisions = (format_percentage(metrics.get(f"{key}/{name}")) for key in ("AP", "AP50"))
        miss_rate = _format_rate(class_missed.mean() if len(class_missed) else None)
        rows.append((name, f"{len(class_missed):,}", *precisions, f"{threshold:.3f}", miss_rate))
    return TextTable(("Class", "Objects", "AP", "AP50", "Threshold", "Missed %"), rows)


def build_sweep_table(
    points: Sequence[OperatingPoint], notes: Mapping[float, str], is_estimate: bool = False
) -> TextTable:
    """Threshold against false alarms, parcels caught and objects missed. `notes` labels some of the thresholds."""
    rows = []
    for point in points:
        if is_estimate or point.false_alarm_interval is None:
            false_alarms = _format_rate(point.background_alarm_rate)
        else:
            low, high = map(_format_rate, point.false_alarm_interval)
            false_alarms = f"{_format_rate(point.false_alarm_rate)} ({low} to {high})"
        threshold = f"{point.threshold:.3f} {notes.get(point.threshold, '')}".rstrip()
        rates = map(_format_rate, (point.parcel_detection_rate, point.miss_rate))
        rows.append((threshold, false_alarms, *rates, f"{point.fppi:.2f}"))
    is_measured = not is_estimate and points[0].false_alarm_interval is not None
    title = "False alarms % (CI)" if is_measured else "Est. false alarms %"
    return TextTable(("Threshold", title, "Parcels caught %", "Objects missed %", "FPPI"), rows)


def describe_operating_points(evaluation: Evaluation) -> list[str]:
    """Sentences that state the thresholds at which the metrics were computed."""
    fppi = f"{evaluation.false_per_image:g} FPPI (false positives per image)"
    if evaluation.card is None:
        sentences = [f"Misses and alarms are counted at {fppi}, which is threshold {evaluation.threshold:.3f}."]
    else:
        sentences = [
            describe_calibration(evaluation.card),
            f"As deployed, these scans have {evaluation.get_deployed_fppi():.2f} FPPI. "
            f"{fppi} is threshold {evaluation.threshold:.3f}.",
        ]
    false_alarms = evaluation.get_alarms()[evaluation.is_clean]
    counts = int(false_alarms.sum()), len(false_alarms)
    calibration = (evaluation.card and evaluation.card.calibration) or {}
    if len(false_alarms) and counts != (calibration.get("clean_alarms"), calibration.get("clean_count")):
        low, high = compute_confidence_interval(*counts)
        sentences.append(
            f"Here, {counts[0]:,} of {counts[1]:,} clean scans alarm (95% confidence interval {low:.1%} to {high:.1%})."
        )
    return sentences


def print_tables(tables: Sequence[TextTable], sentences: Sequence[str] = ()) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for (first, *others), rows in tables:
        columns = Column(first, overflow="fold"), *(Column(name, justify="right", overflow="fold") for name in others)
        table = Table(*columns, box=None)
        for row in rows:
            table.add_row(*row)
        console.print(table, "")
    for sentence in sentences:
        console.print(sentence, soft_wrap=True)


def print_table(evaluation: Evaluation) -> None:
    """Print the metrics of each class, then those of the whole split."""
    print_tables(
        [build_class_table(evaluation), build_summary_table(evaluation)], describe_operating_points(evaluation)
    )
