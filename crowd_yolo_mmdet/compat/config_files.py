"""Lets MMEngine parse a config that starts with a UTF-8 byte order mark, as Python itself does."""

from pathlib import Path
from typing import IO

import mmengine.config.config


def _open(file: str | Path, mode: str = "r", *, encoding: str | None = None) -> IO:
    return Path(file).open(mode, encoding="utf-8-sig" if (mode, encoding) == ("r", "utf-8") else encoding)


def install() -> None:
    mmengine.config.config.open = _open
