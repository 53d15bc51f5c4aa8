"""Write a trained model as one self-contained ONNX graph."""

import argparse
from pathlib import Path

from ..arguments import add_data, data_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a model.pth")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="the file to write")
    add("--int8", action="store_true", help="quantize to 8 bits; needs --data and the `deploy` extra")
    add_data(parser, "labelled scans, to calibrate on and to evaluate the export")
    add("--clean", type=data_path, metavar="DIR", help="scans without restricted items, to choose int8's threshold on")


def run(args: argparse.Namespace) -> int:
    from ...apis.export import export_onnx
    from ...evaluation.calibration import describe_calibration

    result = export_onnx(args.checkpoint, args.out, data=args.data, clean=args.clean, int8=args.int8)
    for name, evaluation in {"checkpoint": result.checkpoint_evaluation, "export": result.export_evaluation}.items():
        if evaluation is not None:
            metrics = evaluation.compute_metrics()
            print(f"{name:<10}", *(f"{key} {metrics[key]:.1f}" for key in ("AP", "AP50") if key in metrics), sep="  ")
    if args.int8:
        print(describe_calibration(result.card))
    return 0
