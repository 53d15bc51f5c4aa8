"""A directory of JPEG pictures of scans with their boxes."""

import hashlib
import itertools
import os
import uuid
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..io.decoding import PICTURE_SIGNATURE
from ..io.files import atomic_write, check_output_directory
from ..records import Detections
from .drawing import draw_detections

_MAX_JPEG_EDGE_LENGTH = 65_500
_MAX_STEM_BYTES = 200  # file systems allow 255, and the temporary name is longer than the final one


class PictureWriter:
    """Saves a JPEG for each scan in one directory, named after the scan.

    Each picture is signed in its JPEG comment with its run and its scan. That distinguishes an outdated picture, which
    may be replaced, from this run's picture of another scan and from any other file, without a list of names in memory.

    Args:
        run_id: that of an interrupted run, whose pictures are then kept as this run's own.
    """

    def __init__(self, directory: str | Path, run_id: str | None = None) -> None:
        check_output_directory(directory)
        self.directory = Path(directory)
        self._signature = PICTURE_SIGNATURE + (run_id or uuid.uuid4().hex).encode()
        self._numbers = itertools.count(2)

    def add(self, source_path: str | Path, image: np.ndarray, detections: Detections) -> Path:
        """Draw on a copy of the BGR image, save it and return its path."""
        return self.save(source_path, draw_detections(image, detections))

    def save(self, source_path: str | Path, picture: np.ndarray) -> Path:
        """Save a BGR picture of the scan at `source_path`, and return its path."""
        source = Path(source_path)
        signature = self._signature + hashlib.sha256(os.fsencode(source.absolute())).hexdigest()[:16].encode()
        path = self._choose_path(source, signature)
        if (factor := _MAX_JPEG_EDGE_LENGTH / max(picture.shape)) < 1:
            picture = cv2.resize(picture, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        image = Image.fromarray(cv2.cvtColor(picture, cv2.COLOR_BGR2RGB))
        with atomic_write(path, durable=False) as temporary:
            image.save(temporary, "JPEG", quality=90, subsampling=0, comment=signature)
        return path

    def _choose_path(self, source: Path, signature: bytes) -> Path:
        stem, qualified_stem = (
            os.fsencode(text)[-_MAX_STEM_BYTES:].decode(errors="ignore")
            for text in (source.stem, f"{source.resolve().parent.name}_{source.stem}")
        )
        stems = itertools.chain([stem, qualified_stem], (f"{stem}_{number}" for number in self._numbers))
        paths = (self.directory / f"{name}.jpg" for name in stems)
        return next(path for path in paths if not os.path.lexists(path) or self._is_outdated(path, signature))

    def _is_outdated(self, path: Path, signature: bytes) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.read(128)
        return signature in header or (PICTURE_SIGNATURE in header and self._signature not in header)
