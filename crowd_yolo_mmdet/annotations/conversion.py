"""Converting a data set to another format."""

from pathlib import Path

from ..ops.overlap import crowd_flags
from .diagnostics import Diagnostic, format_count, raise_errors
from .label_set import LabelSet
from .reading import LabelSource, read_labels
from .writing import check_new_directory, write_dataset


def convert_labels(
    data: LabelSource,
    format_name: str,
    output_directory: str | Path,
    *,
    segments: bool = False,
    crowd_column: bool = False,
) -> tuple[LabelSet, list[Diagnostic]]:
    """Write every box and split of `data`, with copies of the images, as `write_dataset` does.

    Returns the labels that were read, and notices of what the output omits. Labels whose images are all absent are
    converted alone.
    """
    check_new_directory(output_directory)
    label_set = read_labels(data)
    check_new_directory(output_directory, label_set.paths)
    scans = label_set.scans
    missing = [Diagnostic(scan.path, "", "the image is missing") for scan in scans if not scan.path.is_file()]
    has_images = len(missing) < len(scans)
    raise_errors([*label_set.diagnostics, *(missing if has_images else ())])
    write_dataset(
        label_set.splits,
        label_set.classes,
        format_name,
        output_directory,
        copy_images=has_images,
        segments=segments,
        crowd_column=crowd_column,
    )
    messages = _describe_losses(label_set, format_name, segments, crowd_column)
    if not has_images:
        messages.append("no image was found, so only the labels were written")
    return label_set, [Diagnostic(Path(output_directory), "", message, is_error=False) for message in messages]


def _describe_losses(label_set: LabelSet, format_name: str, segments: bool, crowd_column: bool) -> list[str]:
    scans = label_set.scans
    is_yolo = format_name == "yolo"
    messages = []
    polygon_count = sum(polygon is not None for scan in scans for polygon in scan.polygons or ())
    if polygon_count and (format_name == "voc" or (is_yolo and not segments)):
        hint = "; `segments` writes the polygons" if is_yolo else ""
        messages.append(f"only the box is written for {format_count(polygon_count, 'polygon')}{hint}")
    if is_yolo and (ignored_count := sum(int(scan.ignored.sum()) for scan in scans)):
        messages.append(
            f"YOLO has no ignore flag, so {format_count(ignored_count, 'ignored box')} will count as objects"
        )
    drops_flags = is_yolo and not crowd_column
    if drops_flags and (changed_count := sum(int((crowd_flags(scan.boxes) != scan.crowd).sum()) for scan in scans)):
        flags = format_count(changed_count, "Crowd flag")
        messages.append(f"{flags} will change when recomputed from the boxes; `crowd_column` writes them")
    return messages
