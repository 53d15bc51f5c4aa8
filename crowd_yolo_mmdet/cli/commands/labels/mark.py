"""Write the labels again in their own format, with a Crowd flag on every box."""

import argparse

from . import add_output_argument, add_path_argument, create_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path_argument(parser)
    add_output_argument(parser)
    parser.add_argument("--recompute", action="store_true", help="replace the flags that the files already have")


def run(args: argparse.Namespace) -> int:
    from ....annotations.diagnostics import escape_unprintable, format_count, summarize_diagnostics
    from ....annotations.marking import mark_labels

    console = create_console()
    result = mark_labels(args.path, args.out, args.recompute)
    for line in summarize_diagnostics(result.label_set.diagnostics):
        console.print(f"notice: {line}")
    totals = f"{format_count(result.box_count, 'box')}, {result.crowded_count:,} crowded"
    console.print(escape_unprintable(f"Wrote {result.label_set.format} labels to {args.out}: {totals}."))
    if result.label_set.format == "YOLO":
        console.print("The Crowd flag is a sixth column. Other tools may reject YOLO files that have it.")
    return 0
