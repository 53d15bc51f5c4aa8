"""The `crowd-yolo` command. Each verb is a module of `commands` with `add_arguments` and `run`, light to import."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import NoReturn

from .. import __version__
from ..errors import InputError
from . import commands
from .messages import get_flags, rewrite_parameters, show_logs
from .process import exit_process, reduce_garbage_collection


def _record_parsers(parser: argparse.ArgumentParser) -> None:
    """Make the innermost subparser that handled the command line available as `args.parser`."""
    parser.set_defaults(parser=parser)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                _record_parsers(subparser)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("crowd-yolo", description="Find restricted items in X-ray scans.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for _, verb, _ in iter_modules(commands.__path__):
        module = import_module(f".{verb}", commands.__name__)
        summary = str(module.__doc__).splitlines()[0]
        subparser = verbs.add_parser(verb, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    _record_parsers(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = build_parser().parse_args(argv)
    flags = get_flags(args.parser)
    reduce_garbage_collection()
    try:
        with warnings.catch_warnings(), show_logs(flags):
            # The OpenMMLab releases use much that torch has since deprecated, and users can do nothing about it.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", module=r"mm(engine|cv|det)|torch")
            return args.run(args)
    except (InputError, OSError) as error:
        print(f"error: {rewrite_parameters(str(error), flags)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {rewrite_parameters(str(interrupt), flags)}", file=sys.stderr)
        return 130


def run_and_exit(argv: Sequence[str] | None = None) -> NoReturn:
    """The entry point of scripts."""
    exit_process(main(argv))
