"""Detections as a data set for a person to correct, ranked by how uncertain the model is about each scan."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ..annotations import writing
from ..errors import InputError
from ..io.journal import ScreenedScan
from ..io.verdicts import write_csv
from ..ops.overlap import area, crowd_flags
from ..records import AnnotatedImage, Detections

logger = logging.getLogger(__name__)

RANKING_NAME = "ranking.csv"
_CANDIDATE_FRACTION = 0.25  # of each threshold; weaker detections do not count towards the uncertainty


def check_label_output(directory: Path, other_outputs: Iterable[Path | None]) -> None:
    writing.check_new_directory(directory)
    for path in other_outputs:
        if path is not None and path.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"{path} would be read as part of the data set in `save_labels`; write it elsewhere")


def get_candidate_thresholds(thresholds: Mapping[str, float]) -> dict[str, float]:
    """The lower thresholds at which to detect for `compute_uncertainty`."""
    return {name: threshold * _CANDIDATE_FRACTION for name, threshold in thresholds.items()}


def compute_uncertainty(candidates: Detections, thresholds: Mapping[str, float]) -> tuple[Detections, float]:
    """The candidates that reach their class's threshold, and the sum of every candidate's nearness to it.

    Nearness is 0.5 at the threshold, and falls linearly to 0 at scores of 0 and 1. The sum grows with the number of
    boxes that a person must add or delete.
    """
    threshold = np.array([thresholds[name] for name in candidates.classes], np.float32)[candidates.labels]
    is_kept = candidates.scores >= threshold
    distance_to_limit = np.where(is_kept, 1 - candidates.scores, candidates.scores)
    interval = np.where(is_kept, 1 - threshold, threshold).clip(min=1e-6)
    return candidates[is_kept], float((distance_to_limit / interval).sum() / 2)


def write_pseudo_labels(scans: Mapping[Path, ScreenedScan], directory: Path, format_name: str) -> None:
    """Write a copy of each scan with its boxes, and the ranking.

    Oriented boxes are omitted: a tool that edits only rectangles would pass them on as ground truth, uncorrected.
    """
    if not scans:
        logger.warning("No scan was read, so nothing is written to %s", directory)
        return
    images = []
    for index, (path, scan) in enumerate(scans.items()):
        detections = scan.detections[area(scan.detections.boxes) > 0]
        boxes = detections.boxes.astype(np.float64)
        crowd, ignored = crowd_flags(boxes), np.zeros(len(boxes), bool)
        images.append(AnnotatedImage(path, scan.width, scan.height, boxes, detections.labels, crowd, ignored, index))
    copies = writing.write_dataset(images, detections.classes, format_name, directory)
    ranked = sorted(scans.items(), key=lambda item: -item[1].uncertainty)
    rows = (
        (rank, str(copies[path]), round(scan.uncertainty, 3), len(scan.detections), str(path))
        for rank, (path, scan) in enumerate(ranked, 1)
    )
    write_csv(directory / RANKING_NAME, ("rank", "file_name", "uncertainty", "detections", "source"), rows)
    logger.info("Labels: %s. Correct the scans in the order of %s", directory, directory / RANKING_NAME)
