"""Labels as a reader parsed them, before validation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .diagnostics import AnnotationError, Diagnostic
from .discovery.source import Source
from .geometry import Box, Polygon

MAX_BOXES_PER_IMAGE = 5_000


@dataclass(slots=True)
class RawInstance:
    index: int  # of its line, annotation, object or shape in the file
    location: str
    name: str
    box: Box
    crowd: bool | None = None  # None where the file has no Crowd flag
    ignored: bool = False
    polygon: Polygon | None = None


@dataclass(slots=True)
class RawImageRecord:
    """What a label file says about one image."""

    file: Path  # the label file, or the image itself if it has none
    image: Path
    size: tuple[int, int] | None = None  # width and height, where the file gives them
    instances: list[RawInstance] = field(default_factory=list)
    location: str = ""
    image_id: int | str | None = None
    is_normalized: bool = False  # coordinates are fractions of the image's size, not pixels
    splits: tuple[str, ...] = ()

    @property
    def has_label_file(self) -> bool:
        return self.file != self.image


@dataclass
class RawDataset:
    source: Source
    format: str = ""
    records: list[RawImageRecord] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # The splits that a file belongs to. Diagnostics of any other file affect every split.
    file_splits: dict[Path, tuple[str, ...]] = field(default_factory=dict)
    # The classes that a file declares, with their ids.
    declared_classes: dict[Path, dict[str, int | str]] = field(default_factory=dict)
    # Class lists and split lists, which a copy of the labels needs too; with new text if they contain paths.
    auxiliary_files: dict[Path, str | None] = field(default_factory=dict)
    # Labelled images that the splits omit.
    excluded_images: set[Path] = field(default_factory=set)

    def add_error(self, file: Path, location: str, message: str, splits: tuple[str, ...] = ()) -> None:
        self.diagnostics.append(Diagnostic(file, location, message, splits=splits))

    def add_notice(self, file: Path, location: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(file, location, message, is_error=False))

    @contextmanager
    def catch_errors(self, file: Path, location: str = "") -> Iterator[None]:
        """Record an AnnotationError in the block as an error at this location, and continue after the block."""
        try:
            yield
        except AnnotationError as error:
            self.add_error(file, location, str(error))


def check_box_count(count: int) -> None:
    if count > MAX_BOXES_PER_IMAGE:
        raise AnnotationError(f"over the limit of {MAX_BOXES_PER_IMAGE:,} boxes in one image")
