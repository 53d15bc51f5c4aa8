"""Records as CSV and JSON, and reviewed scans as ZIP archives for training. All are streamed in bounded memory."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

import numpy as np

from ..annotations import write_dataset
from ..errors import InputError
from ..io.discovery import get_image_suffix
from ..io.images import read_image_size
from ..io.verdicts import escape_csv_cell
from ..ops.overlap import crowd_flags
from ..records import AnnotatedImage
from .records import ScanFilter, ScanRecord
from .store import ScanStore

_RECORDS_PER_CHUNK = 200
_MAX_STEM_LENGTH = 50  # characters, each of up to 4 bytes
_CSV_COLUMNS = (
    *("id", "time", "source", "file_name", "verdict", "top_score", "error", "review", "review_time"),
    *("model", "model_sha256", "thresholds", "detections"),
)


def iter_json_page(store: ScanStore, selection: ScanFilter, limit: int) -> Iterator[str]:
    """The chunks of a `ScanPage`."""
    yield '{"scans": ['
    last_id = None
    for records in batched(store.iter_scans(selection, limit), _RECORDS_PER_CHUNK, strict=False):
        yield (", " if last_id else "") + json.dumps(records)[1:-1]
        last_id = records[-1]["id"]
    has_more = last_id and any(store.iter_scans(selection.model_copy(update={"before": last_id}), 1))
    yield f'], "next_before": {json.dumps(last_id if has_more else None)}}}'


def iter_csv(records: Iterable[ScanRecord]) -> Iterator[str]:
    yield f"\N{BYTE ORDER MARK}{','.join(_CSV_COLUMNS)}\r\n"  # without the mark, Excel does not read it as UTF-8
    for chunk in batched(records, _RECORDS_PER_CHUNK, strict=False):
        buffer = io.StringIO()
        csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_format_csv_row, chunk))
        yield buffer.getvalue()


def _format_csv_row(record: ScanRecord) -> list[object]:
    cells = {
        **record,
        "top_score": max((round(detection["score"], 4) for detection in record["detections"]), default=None),
        "thresholds": json.dumps(record["thresholds"], ensure_ascii=False),
        "detections": json.dumps(record["detections"], ensure_ascii=False),
    }
    return [escape_csv_cell(cell) if isinstance(cell := cells[name], str) else cell for name in _CSV_COLUMNS]


class ScanArchive:
    """The original files of the selected records, with their detections as labels if `label_format` is given.

    Attributes:
        image_count: the scans in the archive.
        missing_count: the selected records whose image is no longer stored.
    """

    def __init__(self, store: ScanStore, selection: ScanFilter, label_format: str | None) -> None:
        # It is also deleted when this object is collected, as after a client has disconnected.
        self._temporary = TemporaryDirectory(dir=store.temporary_directory)
        directory = Path(self._temporary.name)
        class_indices: dict[str, int] = {}
        images = []
        self.missing_count = 0
        for record in store.iter_scans(selection):
            for name in record["thresholds"]:
                class_indices.setdefault(name, len(class_indices))
            try:
                path = _link_image(store.get_image_path(record["id"]), record, directory)
                images.append(_annotate_image(path, record, class_indices))
            except FileNotFoundError, InputError:
                self.missing_count += 1
        images.reverse()
        self.image_count = len(images)
        if not images:
            self._temporary.cleanup()
        self._members = {image.path: image.path.name for image in images}
        if label_format and images:
            labels = directory / "labels"
            names = write_dataset(images, tuple(class_indices), label_format, labels, copy_images=False)
            self._members = {path: str(name) for path, name in names.items()}
            self._members |= {path: path.relative_to(labels).as_posix() for path in labels.rglob("*") if path.is_file()}

    def iter_zip(self) -> Iterator[bytes]:
        sink = _ChunkSink()
        with self._temporary:
            with zipfile.ZipFile(sink, "w", strict_timestamps=False) as archive:
                for path, name in self._members.items():
                    archive.write(path, name)
                    yield sink.take_bytes()
            yield sink.take_bytes()


class _ChunkSink(io.RawIOBase):
    """An unseekable file, which makes `ZipFile` write strictly in order."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._chunks.append(bytes(data))
        return len(data)

    def take_bytes(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data


def _link_image(source: Path, record: ScanRecord, directory: Path) -> Path:
    """Give the stored image a safe, unique name. The link also keeps it if retention deletes it during the export."""
    with source.open("rb") as file:
        suffix = get_image_suffix(file.read(512))
    stem = re.sub(r"[^\w-]", "_", PureWindowsPath(record["file_name"]).stem)[:_MAX_STEM_LENGTH]
    path = directory / f"{record['id']:08d}_{stem}{suffix}"
    try:
        path.hardlink_to(source)
    except OSError:  # the file system has no hard links
        source.copy(path)
    return path


def _annotate_image(path: Path, record: ScanRecord, class_indices: dict[str, int]) -> AnnotatedImage:
    """Oriented boxes are left out: a tool that edits only rectangles would pass them on uncorrected."""
    detections = record["detections"]
    boxes = np.array([detection["bbox"] for detection in detections], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    labels = np.array([class_indices[detection["category"]] for detection in detections], np.int64)
    ignored = np.zeros(len(boxes), bool)
    width, height = read_image_size(path)
    return AnnotatedImage(path, width, height, boxes, labels, crowd_flags(boxes), ignored, record["id"])
