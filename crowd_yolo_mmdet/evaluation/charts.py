"""The report's plots. The page renders their legends, so no class or model name passes through matplotlib."""

import io
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..visualization.drawing import PALETTE
from .analysis import IOG_EDGES, count_misses_by_iog
from .scoring import Evaluation

type NamedEvaluations = list[tuple[str, Evaluation]]  # of one or two models

_BLACK = "#1c2430"
_GRAY = "#8b95a5"
_GRID_COLOR = "#e4e8ee"
_CROWDED_COLOR, _SPARSE_COLOR = PALETTE[:2]
_LINE_STYLES = ("solid", "dashed")  # of the first and the second model; valid in both matplotlib and CSS


class LegendEntry(NamedTuple):
    name: str
    color: str
    line_style: str = "solid"


@dataclass
class Chart:
    svg: bytes
    legend: list[LegendEntry]


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.5), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, 102), axisbelow=True)
    axes.grid(color=_GRID_COLOR)
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0, pad=6, labelsize=9)
    return axes


def _render_chart(axes: Axes, legend: list[LegendEntry]) -> Chart:
    svg = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return Chart(svg.getvalue(), legend)


def _plot_precision_recall(curves: list[tuple[LegendEntry, np.ndarray]]) -> Chart:
    axes = _create_axes("Recall (%)", "Precision (%)")
    for entry, precision in curves:
        axes.plot(range(101), 100 * precision, color=entry.color, linestyle=entry.line_style)
    axes.set_xlim(0, 100)
    return _render_chart(axes, [entry for entry, _ in curves])


def _format_curve_name(title: str, model_name: str, models: NamedEvaluations) -> str:
    return f"{title}, {model_name}" if len(models) > 1 else title


def plot_mean_precision_recall(models: NamedEvaluations) -> Chart:
    """The mean over classes at IoU 0.5 and 0.75."""
    curves = []
    for (name, evaluation), line_style in zip(models, _LINE_STYLES, strict=False):
        for title, iou_index, color in (("IoU 0.5", 0, _BLACK), ("IoU 0.75", 5, _GRAY)):
            precision = evaluation.precision[iou_index][:, np.unique(evaluation.labels)].mean(1)
            curves.append((LegendEntry(_format_curve_name(title, name, models), color, line_style), precision))
    return _plot_precision_recall(curves)


def plot_class_precision_recall(evaluation: Evaluation) -> Chart:
    """A curve at IoU 0.5 for each of the most frequent classes, as many as `PALETTE` has colors."""
    labels, counts = np.unique(evaluation.labels, return_counts=True)
    frequent_labels = sorted(labels[np.argsort(-counts, kind="stable")[: len(PALETTE)]])
    return _plot_precision_recall(
        [
            (LegendEntry(evaluation.classes[label], color), evaluation.precision[0, :, label])
            for label, color in zip(frequent_labels, PALETTE, strict=False)
        ]
    )


def plot_miss_rate_by_fppi(models: NamedEvaluations) -> Chart:
    """The miss rates of crowded and sparse objects against FPPI, with the first model's deployed FPPI marked."""
    axes = _create_axes("False positives per image (FPPI)", "Objects missed (%)")
    deployed_fppi = models[0][1].get_deployed_fppi()
    rates = np.geomspace(min(0.01, deployed_fppi / 2 or 0.01), max(10, 2 * deployed_fppi), 121)
    legend = []
    for (name, evaluation), line_style in zip(models, _LINE_STYLES, strict=False):
        missed = np.array([evaluation.get_missed_at_fppi(rate) for rate in rates])
        groups = ("crowded", evaluation.crowded, _CROWDED_COLOR), ("sparse", ~evaluation.crowded, _SPARSE_COLOR)
        for title, mask, color in groups:
            if mask.any():
                axes.plot(rates, 100 * missed[:, mask].mean(1), color=color, linestyle=line_style)
                legend.append(LegendEntry(_format_curve_name(title, name, models), color, line_style))
    if deployed_fppi:  # 0 is not on a log axis
        axes.axvline(deployed_fppi, color=_BLACK, linestyle="dotted", linewidth=1)
        legend.append(LegendEntry("deployed threshold", _BLACK, "dotted"))
    axes.set(xscale="log", xlim=(rates[0], rates[-1]))
    axes.xaxis.set_major_formatter("{x:g}")
    return _render_chart(axes, legend)


def plot_miss_rate_by_iog(models: NamedEvaluations) -> Chart:
    """The miss rate at the deployed thresholds in each bin of IoG, with the bin's object count as its label."""
    axes = _create_axes("Highest IoG with another object (objects in the bin)", "Objects missed (%)")
    legend = [LegendEntry(name, color) for (name, _), color in zip(models, (_SPARSE_COLOR, _GRAY), strict=False)]
    width = 0.76 / len(models)
    for index, ((_, evaluation), entry) in enumerate(zip(models, legend, strict=True)):
        missed, present = count_misses_by_iog(evaluation)
        bins = np.flatnonzero(present)
        centers = bins + width * (index - (len(models) - 1) / 2)
        bars = axes.bar(centers, 100 * missed[bins] / present[bins], width, color=entry.color)
        axes.bar_label(bars, fmt="%.0f", fontsize=8, padding=2)
    names = ["0", *(f"≤ {edge:g}" for edge in (*IOG_EDGES[1:], 1))]
    axes.set_xticks(range(len(names)), [f"{name}\n({count:,})" for name, count in zip(names, present, strict=True)])
    axes.set_xlim(-0.6, len(names) - 0.4)
    axes.xaxis.grid(False)
    return _render_chart(axes, legend if len(models) > 1 else [])
