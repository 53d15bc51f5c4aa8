"""Time each feature beside its peer, and print a Markdown table. Run nothing else on the machine meanwhile."""

import argparse
import inspect
import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from harness import ROOT

BENCHMARKS = ("nms", "metric", "training", "inference", "large_scans", "commands", "serving", "busy", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--data", type=Path, help="labelled scans (default: the synthetic parcels)")
    about = "model.pth files trained on them, for `inference` and `gpu`; the other parts use the first"
    parser.add_argument("--model", type=Path, nargs="+", default=[], help=about)
    parser.add_argument("--config", type=Path, default=ROOT / "configs/crowd_yolov3_fast.py", help="the first's")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw `inference`'s times against AP")
    parser.add_argument("--peer-ap", type=float, help="a baseline's AP on these scans, to mark in the plot")
    args = parser.parse_args()
    if not args.model and (need_model := {"inference", "large_scans", "commands", "serving"} & set(args.only)):
        parser.error(f"{', '.join(sorted(need_model))} need --model")
    if args.plot and "inference" not in args.only:
        parser.error("--plot needs `inference`")
    from crowd_yolo_mmdet.datasets.synthetic import get_parcels_directory

    warnings.simplefilter("ignore")
    arguments = {"data": (args.data or get_parcels_directory()).resolve(), "config": args.config.resolve()}
    arguments["models"] = [model.resolve() for model in args.model]
    table, rows = sys.stdout, []
    print("| Task | Ours | Peer | Its time | Ratio | Notes |\n| --- | --- | --- | --- | --- | --- |", flush=True)
    for name in args.only:
        run_benchmark = import_module(name).run_benchmark
        with tempfile.TemporaryDirectory() as scratch, Path(os.devnull).open("w") as devnull, redirect_stdout(devnull):
            available = {**arguments, "scratch": Path(scratch)}
            for row in run_benchmark(**{key: available[key] for key in inspect.signature(run_benchmark).parameters}):
                print(row.to_markdown(), file=table, flush=True)
                rows.append(row)
    if args.plot:
        import_module("frontier").plot_frontier(rows, args.plot, args.peer_ap)


if __name__ == "__main__":
    main()
