"""Rank the scans whose labels a model disputes: missing objects, wrong classes and loose boxes."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ...arguments import add_bit_depth, data_path
from . import add_path_argument, create_console
from .show import add_selection_arguments

if TYPE_CHECKING:
    from ....apis.audit import LabelAudit

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_path_argument(parser)
    add("--model", type=Path, required=True, help="a model.pth or an exported .onnx file")
    add("--json", action="store_true", help="print one JSON object, with every suspect")
    add("--report", type=data_path, metavar="DIR", help="write audit.html, with a picture of each suspect")
    add_selection_arguments(parser, 60, "the number of suspects in the table and the report (default: %(default)s)")
    add_bit_depth(parser, "the model's")


def run(args: argparse.Namespace) -> int:
    from ....apis.audit import audit_labels
    from ....apis.label_pictures import check_audit_report, write_audit_report
    from ....inference.detector import Detector

    if args.report:
        check_audit_report(args.report)
    detector = Detector(args.model, bit_depth=args.bit_depth)
    audit = audit_labels(args.path, detector, args.split)
    for message in audit.unread:
        logger.error("not audited: %s", message)
    if args.json:
        print(json.dumps(audit.to_dict()))
    else:
        _print_table(audit, args.limit)
    if args.report:
        logger.info("Report: %s", write_audit_report(args.report, audit, detector.bit_depth, args.limit))
    return 1 if audit.unread else 0


def _print_table(audit: LabelAudit, limit: int) -> None:
    from rich import box
    from rich.table import Column, Table

    from ....annotations.diagnostics import escape_unprintable

    headings = ("file", "score", "error", "labelled", "predicted", "at x, y")
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, show_edge=False)
    for suspect in audit.suspects[:limit]:
        error = suspect.to_dict()["errors"][0]
        x, y, width, height = error["predicted"]["bbox"]
        classes = error["labelled"]["category"] if error["labelled"] else "", error["predicted"]["category"]
        cells = suspect.file_name, f"{suspect.score:.2f}", error["kind"].replace("_", " "), *classes
        table.add_row(*map(escape_unprintable, cells), f"{x + width / 2:.0f}, {y + height / 2:.0f}")
    console = create_console()
    if table.row_count:
        console.print(table)
    console.print(f"The {table.row_count:,} most suspect of {audit.scan_count:,} scans, each with its worst error.")
