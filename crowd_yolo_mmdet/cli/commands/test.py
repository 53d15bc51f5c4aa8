"""Measure a trained or exported detector on labelled scans."""

import argparse
from pathlib import Path

from ..arguments import add_bit_depth, add_run_arguments
from ..detector_options import add_score_thresholds
from ..process import reuse_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] MODEL [options]"
    add_run_arguments(parser)
    add = parser.add_argument
    # Declared as the optional one, so that options may stand between the two. A single argument is the model.
    add("model", nargs="?", help="a model.pth or .onnx, which needs no config; or one of MMDetection's checkpoints")
    add("--split", metavar="NAME", help="train, val, test or all (default: test if there is one, or else val)")
    add(
        "--backend",
        choices=["detector", "mmengine"],
        help="run the model as deployed, or in the config's test loop (default: detector, if it can run the config)",
    )
    add_score_thresholds(parser)
    add("--out", type=Path, metavar="FILE.json", help="write the detections as COCO results")
    add("--show-dir", type=Path, metavar="DIR", help="write each scan with its detections drawn")
    add("--report", type=Path, metavar="DIR", help="write an HTML page of the metrics, misses and false alarms")
    add("--compare", type=Path, metavar="OTHER.json", help="add another model's --out file to the report")
    add("--save", type=Path, metavar="FILE", help="write the model; it keeps its thresholds unless an option sets them")
    add_bit_depth(parser, "the model's")


def run(args: argparse.Namespace) -> int:
    from ...apis.evaluate import evaluate_detector
    from ...evaluation.table import print_table

    reuse_freed_memory()
    result = evaluate_detector(
        args.model or args.config,
        config=args.config if args.model else None,
        data=args.data,
        clean=args.clean,
        split=args.split,
        backend=args.backend,
        false_alarm_rate=args.false_alarm_rate,
        false_per_image=args.false_per_image,
        score_thr=args.score_thr,
        bit_depth=args.bit_depth,
        out=args.out,
        show_dir=args.show_dir,
        report=args.report,
        compare=args.compare,
        save=args.save,
        cfg_options=args.cfg_options,
        work_dir=args.work_dir,
        launcher=args.launcher,
    )
    for name, value in result.other_metrics.items():
        print(f"{name}: {value}")
    if result.evaluation is not None:
        print_table(result.evaluation)
    return 0
