"""The paper's labelling step: a copy of a data set's labels, in their own format, with a Crowd flag on every box."""

import os
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..ops.overlap import crowd_flags
from .diagnostics import raise_errors
from .discovery.filesystem import read_bytes
from .dispatch import read_raw_dataset
from .label_set import LabelSet
from .raw import RawDataset
from .reading import validate_dataset
from .writing import WRITERS, check_new_directory, create_directory_atomically, create_parent


@dataclass
class MarkingResult:
    label_set: LabelSet
    box_count: int
    crowded_count: int


def mark_labels(path: str | Path, output_directory: str | Path, recompute: bool = False) -> MarkingResult:
    """Write the labels at `path` into a new or empty directory, in their original layout, with links to the images.

    Flags that the files already have are kept, unless `recompute` is set.
    """
    dataset = read_raw_dataset(path)
    if dataset.format.lower() not in WRITERS:
        raise InputError(f"{path}: {dataset.format} has no field for a Crowd flag; use `crowd-yolo labels convert`")
    check_new_directory(output_directory, [dataset.source.path])
    label_set, validated = validate_dataset(dataset)
    raise_errors(label_set.diagnostics)
    flags_by_file: dict[Path, dict[int, bool]] = defaultdict(dict)
    for record, scan in validated:
        if record.has_label_file:
            crowd = crowd_flags(scan.boxes, scan.ignored) if recompute else scan.crowd
            indices = (instance.index for instance in record.instances)
            flags_by_file[record.file].update(zip(indices, crowd.tolist(), strict=True))
    with create_directory_atomically(output_directory) as directory:
        _write_copy(dataset, flags_by_file, directory)
    flags = [flag for file_flags in flags_by_file.values() for flag in file_flags.values()]
    return MarkingResult(label_set, len(flags), sum(flags))


def _write_copy(dataset: RawDataset, flags_by_file: dict[Path, dict[int, bool]], directory: Path) -> None:
    source = dataset.source
    writer = WRITERS[dataset.format.lower()]
    images = {record.image for record in dataset.records if record.image.is_file()} - source.external_images
    # A trainval list may name skipped images, which are not copied.
    auxiliary_files = {
        file: text for file, text in dataset.auxiliary_files.items() if dataset.file_splits.get(file) != ()
    }
    root = os.path.commonpath(
        {source.directory, *(file.parent for file in (*flags_by_file, *auxiliary_files, *images))}
    )

    def create_output_path(file: Path) -> Path:
        return create_parent(directory / file.relative_to(root))

    for file, flags in flags_by_file.items():
        create_output_path(file).write_bytes(writer.encode_document(writer.load_document(file), flags))
    for file, text in auxiliary_files.items():
        create_output_path(file).write_bytes(
            read_bytes(file) if text is None else text.encode(errors="surrogateescape")
        )
    for image in images:
        try:
            create_output_path(image).symlink_to(image)
        except OSError:  # Windows and FAT may not allow links
            shutil.copyfile(image, create_output_path(image))
