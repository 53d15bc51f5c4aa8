"""Train a detector, and save it as WORK_DIR/model.pth."""

import argparse
import time

from ..arguments import add_bit_depth, add_run_arguments, positive
from ..process import reuse_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add_length = parser.add_mutually_exclusive_group().add_argument
    add_length("--minutes", type=positive, metavar="N", help="fit the whole command to this much wall-clock time")
    add_length("--epochs", type=positive, metavar="N", help="fit the schedule to this many passes over the data")
    add("--seed", type=int, metavar="N", help="seed of the weights, the order and the augmentation (default 0)")
    add("--weights", metavar="FILE", help="fine-tune this checkpoint, a path or a URL; the classes may differ")
    add("--resume", nargs="?", const=True, default=False, metavar="FILE", help="continue an interrupted run")
    add("--amp", action="store_true", help="mixed precision for any model; ours default to bf16 where it is native")
    add("--auto-scale-lr", action="store_true", help="scale the learning rate by the config's auto_scale_lr")
    add_bit_depth(parser, "inferred from the training images")


def run(args: argparse.Namespace) -> int:
    start_time = time.monotonic()
    from ...apis.train import train_detector
    from ...evaluation.table import print_table

    reuse_freed_memory()
    result = train_detector(
        args.config,
        data=args.data,
        clean=args.clean,
        work_dir=args.work_dir,
        minutes=args.minutes,
        epochs=args.epochs,
        seed=args.seed,
        weights=args.weights,
        resume=args.resume == "auto" or args.resume,  # "auto" is MMDetection's name for the latest checkpoint
        amp=args.amp,
        auto_scale_lr=args.auto_scale_lr,
        bit_depth=args.bit_depth,
        false_alarm_rate=args.false_alarm_rate,
        false_per_image=args.false_per_image,
        cfg_options=args.cfg_options,
        launcher=args.launcher,
        start_time=start_time,
    )
    if result.evaluation is not None:
        print_table(result.evaluation)
    return 0
