"""The plot of accuracy against time."""

from pathlib import Path

from harness import Row
from matplotlib.figure import Figure


def plot_frontier(rows: list[Row], path: Path, peer_ap: float | None) -> None:
    """The timed baselines are untrained and the trained ones were not timed, so each is drawn as a line."""
    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    points = [row for row in rows if row.ap is not None]
    columns = zip(*(row.task.split(": ") for row in points), strict=True)
    models, variants = (list(dict.fromkeys(names)) for names in columns)
    for row in points:
        model, variant = row.task.split(": ")
        style = {"color": f"C{models.index(model)}", "marker": "os^"[variants.index(variant)]}
        axes.scatter(row.ours * 1000, row.ap, label=row.task, **style)
    for name, seconds in {(row.peer_name, row.peer) for row in rows if row.peer_name.startswith("YOLO26n")}:
        axes.axvline(seconds * 1000, color="gray", linestyle="--", label=f"{name}: time")
    if peer_ap is not None:
        axes.axhline(peer_ap, color="gray", linestyle=":", label="the best baseline's AP")
    axes.set(
        xlabel="milliseconds from JPEG file to boxes",
        ylabel="AP",
        xlim=(0, None),
        ylim=(0, 1.1 * max(row.ap for row in points)),
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    axes.figure.savefig(path, dpi=110)
