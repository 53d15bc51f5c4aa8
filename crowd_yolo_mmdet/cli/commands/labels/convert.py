"""Write a data set's labels in another format, with copies of its images."""

import argparse

from ...messages import get_flags, rewrite_parameters
from . import add_output_argument, add_path_argument, create_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path_argument(parser)
    add = parser.add_argument
    add("--format", required=True, type=str.lower, choices=["coco", "voc", "yolo", "labelme"], help="of the output")
    add_output_argument(parser)
    add("--segments", action="store_true", help="YOLO: write polygons, which labelImg and Label Studio cannot import")
    add("--crowd-column", action="store_true", help="YOLO: append the Crowd flag, which other tools reject or misread")


def run(args: argparse.Namespace) -> int:
    from ....annotations.conversion import convert_labels
    from ....annotations.diagnostics import escape_unprintable, format_count, summarize_diagnostics

    label_set, notices = convert_labels(
        args.path, args.format, args.out, segments=args.segments, crowd_column=args.crowd_column
    )
    console = create_console()
    for line in summarize_diagnostics([*label_set.diagnostics, *notices]):
        console.print(f"notice: {rewrite_parameters(line, get_flags(args.parser))}")
    scans = label_set.scans
    totals = f"{format_count(len(scans), 'image')}, {format_count(sum(len(scan.boxes) for scan in scans), 'box')}"
    console.print(escape_unprintable(f"Converted {label_set.format} labels to {args.format} in {args.out}: {totals}."))
    return 0
