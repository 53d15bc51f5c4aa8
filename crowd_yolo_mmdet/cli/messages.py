"""Shows the package's log records and errors on standard error, in terms of the command's options."""

import argparse
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_PARAMETER = re.compile(r"`(\w+)(?:=([^`]*))?`")


def get_flags(parser: argparse.ArgumentParser) -> dict[str, str]:
    """Map parameter names to the long options of `parser`. An option is known by its `dest` and by its own name."""
    flags = {}
    for action in parser._actions:
        if flag := next((option for option in action.option_strings if option.startswith("--")), None):
            flags[flag.removeprefix("--").replace("-", "_")] = flags[action.dest] = flag
    return flags


def rewrite_parameters(message: str, flags: Mapping[str, str]) -> str:
    """Replace `bit_depth` with --bit-depth, `bit_depth=12` with --bit-depth 12, and `resume=True` with --resume."""

    def rewrite(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in flags:
            return match[0]
        return flags[name] if value in (None, "True") else f"{flags[name]} {value}"

    return _PARAMETER.sub(rewrite, message)


def is_main_process() -> bool:
    """Whether this is rank 0. A command that has not imported MMEngine has only one process."""
    distributed = sys.modules.get("mmengine.dist")
    return distributed is None or distributed.is_main_process()


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar redirects it while it is displayed."""

    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__()
        self.flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            print(prefix + rewrite_parameters(self.format(record), self.flags), file=sys.stderr, flush=True)


@contextmanager
def show_logs(flags: Mapping[str, str]) -> Iterator[None]:
    """Print the package's records of level INFO and above for the duration of the block."""
    logger = logging.getLogger(__name__.partition(".")[0])
    handler = _StderrHandler(flags)
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library that configures the root logger would duplicate every line
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
