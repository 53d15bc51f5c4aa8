"""Screen scans as they arrive, over HTTP or in a directory, with a page for the operator."""

import argparse
import os
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from ...errors import InputError
from ...serving.settings import TOKEN_VARIABLE, ServiceSettings
from ..arguments import data_path, positive
from ..detector_options import add_detector_arguments, create_detector

_EXTRA_MODULES = (
    "fastapi",
    "fastapi_offline",
    "httptools",
    "prometheus_client",
    "python_multipart",
    "uvicorn",
    "watchfiles",
)


def parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port number from 0 to 65535")
    return int(text)


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not an integer of 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_option(flag: str, metavar: str, help_text: str, **options: object) -> None:
        action = parser.add_argument(flag, metavar=metavar, **options)  # type: ignore[arg-type]
        action.default = getattr(ServiceSettings, action.dest)
        action.help = help_text if action.default is None else f"{help_text} (default: %(default)s)"

    parser.add_argument("model", type=Path, help="a model.pth or an exported .onnx file")
    add_option("--host", "H", "the address to listen on; any but loopback needs a token")
    add_option("--port", "N", "the port; 0 takes a free one", type=parse_port)
    add_option(
        "--watch", "DIR", "screen each file that arrives in this directory", type=data_path, dest="watch_directory"
    )
    add_option("--token", "TEXT", f"the access token; prefer {TOKEN_VARIABLE}, which the process list does not show")
    add_option(
        "--records", "DIR", "where verdicts and copies of scans are kept", type=data_path, dest="records_directory"
    )
    add_option("--keep-days", "N", "delete the copy of a scan this long after its review", type=positive)
    add_option("--keep-gb", "N", "the limit on the total size of those copies", type=positive)
    add_option("--max-upload-mb", "N", "refuse larger uploads", type=positive)
    add_option("--max-queue", "N", "refuse uploads while this many scans are queued", type=parse_count)
    add_detector_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise InputError(
            f"the service needs the serve extra ({', '.join(missing)} not installed). "
            'In the project\'s directory, run: pip install ".[serve]"'
        )
    from ...serving.server import open_listener, run_service

    options = {field.name: getattr(args, field.name) for field in fields(ServiceSettings) if field.name in args}
    if args.token is None:
        options["token"] = os.environ.get(TOKEN_VARIABLE)
    settings = ServiceSettings(**options)
    with open_listener(settings) as listener:
        run_service(create_detector(args), args.model, settings, listener)
    return 0
