"""Test the paper's claim on your data: its neck, its alpha and orientation, on and off, at equal images seen."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import ROOT

from crowd_yolo_mmdet.cpu_count import get_cpu_count

# Each variant's label, and its one change to the config.
VARIANTS = {
    "NAS-FPN, α = 1.10, with orientation": [],
    "FPN instead": ["model.neck.type=YOLOV3Neck", "model.neck.num_scales=3"],
    "α = 1 instead": ["model.bbox_head.crowd_weight=1.0"],
    "Without orientation": ["model.bbox_head.loss_orientation=None"],
}
METRICS = {"AP": "AP", "AP50": "AP50", "miss_crowded": "Crowded missed", "miss_sparse": "Sparse missed"}


def train_variant(args: argparse.Namespace, variant: str, seed: int) -> dict[str, float]:
    """Return the run's validation metrics. A finished run is not repeated, and an interrupted one is resumed."""
    work_dir = args.work_dir / f"variant{list(VARIANTS).index(variant)}-{args.epochs}-{seed}"
    command = [sys.executable, ROOT / "tools/train.py", args.config, "--data", args.data, "--work-dir", work_dir]
    command += ["--epochs", args.epochs, "--seed", seed, "--resume"]
    command += ["--clean", args.clean] if args.clean else []
    command += ["--cfg-options", *VARIANTS[variant]] if VARIANTS[variant] else []
    threads = {"OMP_NUM_THREADS": str(max(1, get_cpu_count() // args.jobs))} if args.jobs > 1 else {}
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, env={**os.environ, **threads})
    return json.loads(max(work_dir.glob("*/vis_data/scalars.json")).read_text().splitlines()[-1])


def format_metric(values: list[float]) -> str:
    """The mean over seeds, and their range."""
    if not values:
        return "not measured"
    return f"{statistics.fmean(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--clean", type=Path)
    parser.add_argument("--config", default="crowd_yolov3_fast")
    parser.add_argument("--epochs", type=float, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/ablation"), help="one for each data set")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs, which share the cores")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = {name: [pool.submit(train_variant, args, name, seed) for seed in args.seeds] for name in VARIANTS}
    print(f"| Variant | {' | '.join(METRICS.values())} |", "| --- " * (1 + len(METRICS)) + "|", sep="\n")
    for name, futures in jobs.items():
        runs = [future.result() for future in futures]
        cells = [format_metric([run[f"crowd/{key}"] for run in runs if f"crowd/{key}" in run]) for key in METRICS]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
