"""Arguments that several verbs share."""

import argparse
import math
from pathlib import Path
from typing import Any


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return float(text)


def open_fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1; 5% is written 0.05")
    return float(text)


def data_path(text: str) -> Path:
    """Reject the empty string of an unset shell variable, which would mean the current directory."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


class _ConfigOptions(argparse.Action):
    """MMEngine's `DictAction`, imported only when the option is given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from mmengine.config import DictAction

        if not all("=" in value for value in values):
            parser.error(f"{option_string} takes KEY=VALUE pairs")
        DictAction(self.option_strings, self.dest)(parser, namespace, values)


def add_data(parser: argparse.ArgumentParser, help_text: str, required: bool = False) -> None:
    """Add `--data`, which may be repeated."""
    help_text += "; repeat it to combine data sets"
    parser.add_argument("--data", type=data_path, action="append", required=required, metavar="PATH", help=help_text)


def add_operating_point(parser: argparse.ArgumentParser) -> None:
    """Add the two mutually exclusive targets for the score threshold. Each is None unless it is given."""
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--false-alarm-rate",
        type=open_fraction,
        metavar="R",
        help="choose the threshold at which this fraction of clean scans alarm (a new model's default: 0.05)",
    )
    add("--false-per-image", type=positive, metavar="N", help="choose it for N false positives per image instead")


def add_bit_depth(parser: argparse.ArgumentParser, default: str) -> None:
    help_text = f"bits in use in images deeper than 8 bits (default: {default})"
    parser.add_argument("--bit-depth", type=int, choices=range(8, 17), metavar="N", help=help_text)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `train` and `test` share."""
    add = parser.add_argument
    add("config", help="a config file, or the name of a built-in one, such as crowd_yolov3_fast")
    add_data(parser, "labelled scans (default: the config's own, or else the built-in synthetic parcels)")
    add("--clean", type=data_path, metavar="DIR", help="unlabelled scans that hold no restricted object")
    add("--work-dir", type=Path, metavar="DIR", help="the output directory for logs and models")
    add_operating_point(parser)
    add("--cfg-options", nargs="+", action=_ConfigOptions, metavar="KEY=VALUE", help="override settings of the config")
    add(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        default="none",
        help="the launcher of a distributed run",
    )
    add("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
