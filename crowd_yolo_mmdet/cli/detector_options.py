"""The options of every verb that opens a `Detector`."""

import argparse
from typing import TYPE_CHECKING, Any

from .arguments import add_bit_depth, fraction

if TYPE_CHECKING:
    from ..inference.detector import Detector

DETECTOR_OPTIONS = ("score_thr", "scales", "max_size", "device", "runtime", "bit_depth")
_ALL_CLASSES = "*"


def parse_score_thresholds(text: str) -> dict[str, float]:
    """`0.3`, `knife=0.1` or `0.3,knife=0.1` as thresholds by class name, with "*" for every other class."""
    thresholds = {}
    unparsed = ""
    for part in text.split(","):
        name, separator, value = (unparsed + part).rpartition("=")
        try:
            thresholds[name.strip() if separator else _ALL_CLASSES] = fraction(value)
            unparsed = ""
        except ValueError:  # the comma is part of a class name
            unparsed += f"{part},"
    if unparsed:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a score, such as 0.3, nor CLASS=SCORE, such as knife=0.1"
        )
    return thresholds


class _MergeThresholds(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | values)


def add_score_thresholds(parser: argparse.ArgumentParser) -> None:
    """Add `--score-thr`, whose value is None or the argument of `ModelCard.override_thresholds`."""
    parser.add_argument(
        "--score-thr",
        type=parse_score_thresholds,
        action=_MergeThresholds,
        metavar="[CLASS=]T",
        help="the lowest score reported, for all classes or for one; repeat it for several (default: the model's)",
    )


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_score_thresholds(parser)
    add("--scales", type=int, nargs="+", metavar="N", help="lengths for the short edge (default: the model's)")
    add("--max-size", type=int, metavar="N", help="the limit on the long edge")
    add("--device", help="a torch device, for a model.pth (default: a GPU if there is one)")
    add("--runtime", choices=["openvino", "onnxruntime", "torch"], help="default: the fastest that is installed")
    add_bit_depth(parser, "the model's")


def create_detector(args: argparse.Namespace) -> Detector:
    """Open `args.model` with the options of `add_detector_arguments`."""
    from ..inference.detector import Detector

    return Detector(args.model, **{option: getattr(args, option) for option in DETECTOR_OPTIONS})
