"""Count images, boxes and crowded boxes, and list every problem. Exits with 1 if any is an error."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from ....errors import InputError
from ...arguments import add_bit_depth
from ...messages import get_flags, rewrite_parameters
from . import add_path_argument, create_console

if TYPE_CHECKING:
    from rich.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path_argument(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--scale", type=int, default=416, help="the resize's short side (default: %(default)s)")
    add("--max-size", type=int, default=416, help="its limit on the long side (default: %(default)s)")
    add("--nms-iou", type=float, default=0.75, help="NMS's IoU threshold (default: %(default)s)")
    add_bit_depth(parser, "inferred from the images")


def run(args: argparse.Namespace) -> int:
    from ....annotations import read_labels
    from ....annotations.summary import check_labels, create_failed_label_set

    for flag, value in (("--scale", args.scale), ("--max-size", args.max_size)):
        if not 0 < value < 2**16:
            raise InputError(f"{flag} must be from 1 to 65535, not {value}")
    if not 0 <= args.nms_iou <= 1:
        raise InputError(f"--nms-iou must be from 0 to 1, not {args.nms_iou}")
    try:
        label_set = read_labels(args.path)
    except InputError as error:
        if not args.json:
            raise
        label_set = create_failed_label_set(args.path.absolute(), error)
    report = check_labels(label_set, args.scale, args.max_size, args.nms_iou, args.bit_depth)
    flags = get_flags(args.parser)
    for problem in report["problems"]:
        problem["message"] = rewrite_parameters(problem["message"], flags)
    if args.json:
        print(json.dumps(report))
    else:
        console = create_console()
        _print_tables(report, console)
        _print_findings(report, args, console)
    return 1 if report["errors"] else 0


def _print_tables(report: dict[str, Any], console: Console) -> None:
    from rich import box
    from rich.table import Column, Table

    from ....annotations.diagnostics import escape_unprintable, format_count

    def print_table(headings: list[str], rows: dict[str, Any]) -> None:
        columns = (Column(heading.replace("_", " "), justify="right") for heading in headings[1:])
        table = Table(Column(headings[0], overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False)
        for name, values in rows.items():
            table.add_row(escape_unprintable(name), *(f"{round(value):,}" for value in values))
        if rows:
            console.print("", table, sep="\n")

    totals = f"{format_count(report['images'], 'image')}, {format_count(report['boxes'], 'box')}"
    console.print(f"{report['format']} labels: {totals}, {report['crowded']:,} crowded")
    counts = ["images", "boxes", "crowded", "ignored", "without_boxes"]
    print_table(["split", *counts], {name: [split[key] for key in counts] for name, split in report["splits"].items()})
    classes = {name: (boxes, report["crowded_by_class"][name]) for name, boxes in report["classes"].items()}
    print_table(["class", "boxes", "crowded"], classes)
    print_table(["size", "min", "median", "max"], {k.replace("_", " "): v.values() for k, v in report["sizes"].items()})


def _print_findings(report: dict[str, Any], args: argparse.Namespace, console: Console) -> None:
    from ....annotations.diagnostics import Diagnostic, escape_unprintable, format_count
    from ....annotations.summary import SMALL_EDGE_LENGTH

    resize = f"--scale {args.scale} --max-size {args.max_size}"
    console.print(
        f"\nObjects under {SMALL_EDGE_LENGTH} pixels after the resize ({resize}): {report['small_after_resize']:,}"
    )
    console.print(f"Perfect boxes that NMS would suppress (--nms-iou {args.nms_iou:g}): {report['lost_to_nms']:,}")
    console.print(f"Images in two splits: {len(report['in_two_splits']):,}")
    for files in report["in_two_splits"]:
        console.print(escape_unprintable("  " + " = ".join(f"{file} ({split})" for split, file in files.items())))
    console.print()
    for problem in report["problems"]:
        diagnostic = Diagnostic(problem["file"], problem["place"], problem["message"])
        severity, color = ("error", "red") if problem["is_error"] else ("notice", None)
        console.out(f"{severity}: {diagnostic}", style=color)
    notice_count = len(report["problems"]) - report["errors"]
    console.print(f"{format_count(report['errors'], 'error')}, {format_count(notice_count, 'notice')}")
