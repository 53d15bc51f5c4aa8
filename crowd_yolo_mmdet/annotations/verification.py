"""Decoding every image before training or testing starts, so that no unreadable one stops it halfway."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..io.appearance import find_appearance_error, find_content_error, is_too_dark, summarize_appearance
from ..io.depth import find_depth_error, infer_bit_depth
from ..io.discovery import find_images
from ..io.images import ImageInspection, UnreadableImageError, inspect_image, read_image_size
from ..records import AnnotatedImage
from .diagnostics import Diagnostic, raise_errors
from .formats.labelme import is_embedded_image
from .reading import LabelSource, read_labels
from .splits import Split, select_split

_MAX_THREADS = 8
_MIN_PLACEHOLDER_CHROMA = 24


@dataclass
class ImageCheck:
    diagnostics: list[Diagnostic]
    bit_depth: int
    appearance: dict[str, Any] | None = None


@dataclass
class VerifiedSplits:
    splits: dict[str, Split]
    bit_depth: int
    appearance: dict[str, Any] | None  # of the scans that were decoded, for `ModelCard.appearance`


def verify_images(
    scans: Sequence[AnnotatedImage], bit_depth: int | None = None, appearance: Mapping[str, Any] | None = None
) -> ImageCheck:
    """Report each image that a detector would leave unread, or whose size is not the labelled one.

    Args:
        bit_depth: by default the smallest of 10, 12, 14 and 16 that holds every 16-bit image.
        appearance: a model's; an image that is unlike it is an error. Without it, an image that is unlike the rest
            of `scans` gets a notice.
    """
    inspections, bit_depth = _inspect_images(list(dict.fromkeys(scan.path for scan in scans)), bit_depth)
    measured = summarize_appearance([each.statistics for each in inspections.values() if not isinstance(each, str)])
    diagnostics = []
    for scan in scans:
        if isinstance(inspection := inspections[scan.path], str):
            diagnostics.append(Diagnostic(scan.path, "", inspection))
        elif cause := _find_size_error(scan, inspection) or _find_pixel_error(scan, inspection, measured is None):
            diagnostics.append(Diagnostic(scan.path, "", cause))
        elif measured is not None and (diagnostic := _compare_appearance(scan.path, inspection, appearance, measured)):
            diagnostics.append(diagnostic)
    return ImageCheck(list(dict.fromkeys(diagnostics)), bit_depth, measured)


def load_clean_images(directory: str | Path) -> list[AnnotatedImage]:
    """The images under `directory`, as scans without objects."""
    scans, diagnostics = _list_clean_scans(Path(directory))
    raise_errors(diagnostics)
    return scans


def load_and_verify_splits(
    data: LabelSource,
    splits: Sequence[str],
    classes: Sequence[str] | None = None,
    clean: str | Path | None = None,
    bit_depth: int | None = None,
    appearance: Mapping[str, Any] | None = None,
) -> VerifiedSplits:
    """Load splits, and `verify_images` on their scans and on those in the directory `clean`.

    Every error, in labels and in images, is raised in one InputError. Notices about images join the first split's.
    """
    label_set = read_labels(data)
    loaded: dict[str, Split] = {}
    diagnostics: list[Diagnostic] = []
    for split in splits:
        loaded[split], errors = select_split(label_set, split, classes)
        diagnostics += errors
    scans = [scan for split in loaded.values() for scan in split.scans]
    if clean is not None:
        clean_scans, errors = _list_clean_scans(Path(clean))
        positive_paths = {scan.path.resolve() for scan in label_set.scans if len(scan.boxes)}
        diagnostics += errors + [
            Diagnostic(scan.path, "", "it is given as clean, but has labelled objects")
            for scan in clean_scans
            if scan.path.resolve() in positive_paths
        ]
        scans += clean_scans
    check = verify_images(scans, bit_depth, appearance)
    raise_errors([*diagnostics, *check.diagnostics])
    for name in splits[:1]:
        loaded[name] = replace(loaded[name], notices=[*loaded[name].notices, *check.diagnostics])
    return VerifiedSplits(loaded, check.bit_depth, check.appearance)


def _inspect_images(paths: list[Path], bit_depth: int | None) -> tuple[dict[Path, ImageInspection | str], int]:
    """Each file's inspection at one common bit depth, or the cause of its error; and that depth."""
    with ThreadPoolExecutor(min(_MAX_THREADS, os.process_cpu_count() or 1)) as pool:
        results = dict(zip(paths, pool.map(partial(_inspect_image, bit_depth=bit_depth), paths), strict=True))
        deep = {path: each for path, each in results.items() if not isinstance(each, str) and each.peak is not None}
        bit_depth = bit_depth or infer_bit_depth([each.peak or 0 for each in deep.values()])
        repeated = [path for path, each in deep.items() if each.bit_depth != bit_depth]
        results.update(zip(repeated, pool.map(partial(_inspect_image, bit_depth=bit_depth), repeated), strict=True))
    return results, bit_depth


def _inspect_image(path: Path, bit_depth: int | None) -> ImageInspection | str:
    try:
        return inspect_image(path, bit_depth)
    except UnreadableImageError as error:
        return error.cause


def _find_size_error(scan: AnnotatedImage, inspection: ImageInspection) -> str | None:
    width, height = inspection.size
    if (width, height) == (scan.width, scan.height):
        return None
    hint = "; was it labelled without its EXIF rotation?" if (height, width) == (scan.width, scan.height) else ""
    return f"the image is {width}×{height}, but its labels say {scan.width}×{scan.height}{hint}"


def _find_pixel_error(scan: AnnotatedImage, inspection: ImageInspection, is_all_blank: bool) -> str | None:
    # A faulty frame is white, gray or black. A set of plain colored images is placeholders for checking labels,
    # and so are blank images embedded in that set's label files, which no scanner wrote.
    if is_all_blank and (inspection.statistics.chroma >= _MIN_PLACEHOLDER_CHROMA or is_embedded_image(scan.path)):
        return None
    depth_error = find_depth_error(inspection.peak, inspection.bit_depth)
    return depth_error or find_content_error(*inspection.size, inspection.statistics)


def _compare_appearance(
    path: Path, inspection: ImageInspection, of_model: Mapping[str, Any] | None, of_set: Mapping[str, Any]
) -> Diagnostic | None:
    if not (cause := find_appearance_error(inspection.statistics, of_model or of_set)):
        return None
    if of_model is not None or (inspection.peak is not None and is_too_dark(inspection.statistics, of_set)):
        return Diagnostic(path, "", cause)
    return Diagnostic(path, "", f"{cause}; a model trained on this set will leave it unread", is_error=False)


def _list_clean_scans(directory: Path) -> tuple[list[AnnotatedImage], list[Diagnostic]]:
    if not directory.is_dir():
        return [], [Diagnostic(directory, "", "`clean` needs a directory, and there is none here")]
    scans: list[AnnotatedImage] = []
    diagnostics = []
    for path in find_images([directory.absolute()]):
        try:
            size = read_image_size(path)
        except UnreadableImageError as error:
            diagnostics.append(Diagnostic(path, "", error.cause))
        else:
            boxes, labels = np.zeros((0, 4)), np.zeros(0, np.int64)
            scans.append(AnnotatedImage(path, *size, boxes, labels, np.zeros(0, bool), np.zeros(0, bool), len(scans)))
    if not scans and not diagnostics:
        diagnostics.append(Diagnostic(directory, "", "the directory of clean scans holds no images"))
    return scans, diagnostics
