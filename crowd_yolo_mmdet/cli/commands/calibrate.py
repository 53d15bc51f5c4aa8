"""Set the thresholds of a trained or exported detector for a false alarm rate."""

import argparse
from pathlib import Path

from ..arguments import add_bit_depth, add_data, add_operating_point, data_path
from ..detector_options import add_score_thresholds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a model.pth or an exported .onnx file")
    add_data(parser, "labelled scans that the model was not trained on")
    add("--clean", type=data_path, metavar="DIR", help="unlabelled scans that hold no restricted object")
    add("--out", type=Path, metavar="NEW", help="write the calibrated model (default: only print the table)")
    add("--split", metavar="NAME", help="train, val, test or all (default: val)")
    add_operating_point(parser)
    add_score_thresholds(parser)
    add("--reset-class-thresholds", action="store_true", help="drop the model's own per-class thresholds")
    add("--config", help="the config of a checkpoint that does not run without one")
    add_bit_depth(parser, "the model's")


def run(args: argparse.Namespace) -> int:
    from ...apis.calibrate import calibrate_detector
    from ...evaluation.calibration import describe_calibration
    from ...evaluation.table import build_class_table, build_sweep_table, print_tables

    result = calibrate_detector(
        args.model,
        args.out,
        data=args.data,
        clean=args.clean,
        split=args.split,
        false_alarm_rate=args.false_alarm_rate,
        false_per_image=args.false_per_image,
        score_thr=args.score_thr,
        reset_class_thresholds=args.reset_class_thresholds,
        bit_depth=args.bit_depth,
        config=args.config,
    )
    card = result.card
    tables = []
    if result.evaluation is not None:
        notes = {result.previous_card.default_threshold: "(old)", card.default_threshold: "(new)"}
        is_estimate = (card.calibration or {}).get("method") == "estimated"
        tables.append(build_sweep_table(result.operating_points, notes, is_estimate))
        if len(result.evaluation.labels):
            tables.append(build_class_table(result.evaluation))
    print_tables(tables, [describe_calibration(card)])
    return 0
