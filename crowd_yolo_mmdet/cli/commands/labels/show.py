"""Draw each scan with its ground truth."""

import argparse
import logging
from pathlib import Path

from ...arguments import add_bit_depth, data_path
from . import add_path_argument

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path_argument(parser)
    help_text = "where the pictures go (default: %(default)s)"
    parser.add_argument(
        "--out", "--show-dir", type=data_path, default=Path("label_pictures"), metavar="DIR", help=help_text
    )
    add_selection_arguments(parser, None, "draw this many scans, evenly spaced (default: all)")
    add_bit_depth(parser, "inferred from them")


def add_selection_arguments(parser: argparse.ArgumentParser, default_limit: int | None, limit_help: str) -> None:
    parser.add_argument("--split", default="all", help="train, val or test (default: every scan)")
    parser.add_argument("--limit", type=_parse_count, default=default_limit, metavar="N", help=limit_help)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def run(args: argparse.Namespace) -> int:
    from ....apis.label_pictures import draw_labels

    picture_count, unread_count = draw_labels(args.path, args.out, args.split, args.limit, args.bit_depth)
    logger.info("Pictures in %s: %s", args.out, f"{picture_count:,}")
    return 1 if unread_count else 0
