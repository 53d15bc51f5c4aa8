"""Check, convert and inspect the labels of a data set.

Each action is a module of this package with `add_arguments` and `run`, and is discovered automatically.
"""

import argparse
import io
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from ...arguments import data_path

if TYPE_CHECKING:
    from rich.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for _, action, _ in iter_modules(__path__):
        module = import_module(f".{action}", __name__)
        summary = str(module.__doc__).splitlines()[0]
        subparser = actions.add_parser(action, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run_action=module.run)


def run(args: argparse.Namespace) -> int:
    return args.run_action(args)


def add_path_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "a data set's directory, one split's directory, a label file or a data.yaml"
    parser.add_argument("path", type=data_path, metavar="PATH", help=help_text)


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")


def create_console() -> Console:
    """Return a console that prints names literally, and escapes characters that stdout cannot encode."""
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
