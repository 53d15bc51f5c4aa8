"""Plots the loss and the validation metrics of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..io.files import atomic_write


def _plot_losses(axes: Any, last_iteration: int, losses: Mapping[str, np.ndarray]) -> None:
    smoothed_maximum = 0.0
    for name, values in losses.items():
        iterations = np.arange(last_iteration - len(values), last_iteration) + 1
        window = np.ones(max(1, len(values) // 50))
        # Dividing by the number of samples in each window keeps the ends unbiased.
        smoothed = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
        (line,) = axes.plot(iterations, smoothed, label=name, marker="o" if len(values) == 1 else None)
        axes.plot(iterations, values, color=line.get_color(), alpha=0.2, linewidth=0.6)
        settled = smoothed[len(smoothed) // 20 :]  # the first losses can be orders of magnitude larger
        smoothed_maximum = max(smoothed_maximum, settled[np.isfinite(settled)].max(initial=0))
    if smoothed_maximum > 0:
        axes.set_ylim(min(0, *(np.nanmin(values, initial=0) for values in losses.values())), 1.3 * smoothed_maximum)


def _plot_metrics(axes: Any, metrics: Mapping[str, Sequence[tuple[int, float]]]) -> None:
    for name, points in metrics.items():
        label = f"{name.removeprefix('crowd/')} (last: {points[-1][1]:.3g})"
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label, clip_on=False)
    axes.margins(y=0.2)
    axes.set_ylim(bottom=min(0, axes.dataLim.y0))


def plot_training_curves(
    path: Path,
    last_iteration: int,
    losses: Mapping[str, np.ndarray],
    metrics: Mapping[str, Sequence[tuple[int, float]]],
) -> None:
    """Write a PNG file.

    Args:
        losses: By name, one value for each iteration up to `last_iteration`.
        metrics: By name, pairs of an iteration and a validation result.
    """
    from matplotlib.figure import Figure  # every `import mmdet` imports this module

    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    loss_axes, metric_axes = figure.subplots(1, 2, sharex=True)
    _plot_losses(loss_axes, last_iteration, losses)
    _plot_metrics(metric_axes, metrics)
    for axes, title, curves in ((loss_axes, "Training loss", losses), (metric_axes, "Validation", metrics)):
        axes.set(title=title, xlabel="iteration", xlim=(0, 1.02 * max(last_iteration, 1)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if curves:
            axes.legend(frameon=False)
        else:
            axes.text(0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color="gray")
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png")
