"""What the writers share: their input, and number formatting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from ...records import AnnotatedImage
from ..discovery.layout import DEFAULT_SUBSET, UNSPLIT

type OutputFiles = Iterator[tuple[PurePosixPath | str, bytes]]  # each file's relative path and content

PIXEL_DECIMALS = 3


@dataclass
class OutputImage:
    scan: AnnotatedImage
    path: PurePosixPath  # relative to the output directory

    @property
    def crowd_flags(self) -> dict[int, bool]:
        return dict(enumerate(self.scan.crowd.tolist()))

    def iterate_instances(self) -> Iterator[tuple[int, np.ndarray, bool, np.ndarray | None]]:
        """Yield the label, the box, the ignore flag and the polygon of each instance."""
        scan = self.scan
        polygons = scan.polygons or [None] * len(scan.boxes)
        yield from zip(scan.labels.tolist(), scan.boxes, scan.ignored.tolist(), polygons, strict=True)


@dataclass
class OutputDataset:
    classes: Sequence[str]
    splits: dict[str, list[OutputImage]]
    yolo_segments: bool = False
    yolo_crowd_column: bool = False


def get_subset_name(split: str) -> str:
    return DEFAULT_SUBSET if split == UNSPLIT else split


def round_pixels(values: np.ndarray) -> list:
    """Return nested lists of rounded floats."""
    return np.asarray(values, np.float64).round(PIXEL_DECIMALS).tolist()


def format_number(value: float, decimals: int = PIXEL_DECIMALS) -> str:
    """Format without an exponent or trailing zeros, so that importers that expect integers accept integral values."""
    return f"{value:z.{decimals}f}".rstrip("0").rstrip(".")


def encode_lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
