"""Find restricted items in scans, with a trained or an exported model."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ..arguments import data_path
from ..detector_options import DETECTOR_OPTIONS, add_detector_arguments, create_detector
from ..messages import get_flags, rewrite_parameters

if TYPE_CHECKING:
    from ...io.journal import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a model.pth or an exported .onnx file")
    add("images", type=data_path, nargs="+", help="image files, and directories to search")
    add("--out", type=data_path, metavar="FILE.json", help="write the detections as COCO results")
    add("--verdicts", type=data_path, metavar="FILE.csv", help="write one row for each scan: alarm, clear or unread")
    add("--show-dir", type=data_path, metavar="DIR", help="write each scan with its detections drawn")
    add("--save-labels", type=data_path, metavar="DIR", help="write the scans and detections as a data set to correct")
    add("--format", choices=["coco", "voc", "yolo", "labelme"], help="of --save-labels (default: coco)")
    add_detector_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ...apis.detect import ScreeningOutputs, find_input_images, screen_files
    from ...io.journal import get_fingerprint

    if args.format and not args.save_labels:
        raise InputError("--format is the format of --save-labels, which was not given")
    outputs = ScreeningOutputs(args.out, args.verdicts, args.show_dir, args.save_labels, args.format or "coco")
    outputs.check([args.model, *args.images])
    paths = find_input_images(args.images)
    settings = {option: getattr(args, option) for option in DETECTOR_OPTIONS}
    settings["model"] = args.model.resolve(), get_fingerprint(args.model)
    detector = create_detector(args)
    on_outcome = partial(_print_outcome, not (args.out or args.verdicts or args.save_labels))
    format_error = partial(rewrite_parameters, flags=get_flags(args.parser))
    with _interrupt_on_sigterm():
        counts = screen_files(detector, paths, outputs, settings, on_outcome, format_error)
    overrides = [f"{name} {each:.3f}" for name, each in detector.class_thresholds.items() if each != detector.score_thr]
    scores = f"{detector.score_thr:.3f}" + (f" ({', '.join(overrides)})" if overrides else "")
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("alarm", "clear", "unread"))
    print(f"{totals}, at a score of {scores}", file=sys.stderr)
    return 1 if counts["unread"] else 0


def _print_outcome(prints_verdicts: bool, name: str, outcome: Outcome) -> None:
    from ...annotations.diagnostics import escape_unprintable

    if isinstance(outcome, str):
        print(escape_unprintable(f"unread: {outcome}"), file=sys.stderr)
    elif prints_verdicts:
        pairs = zip(outcome.detections.names, outcome.detections.scores, strict=True)
        summary = ", ".join(f"{class_name} {score:.2f}" for class_name, score in pairs) or "clear"
        print(escape_unprintable(f"{name}: {summary}"), flush=True)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
