"""The `rois` mode: class scores and a refined box for regions of interest that the caller supplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..ops.overlap import area, intersection, iou
from .preprocessing import Window

IDEAL_AREA = 224**2
FINEST_STRIDE = 8
MIN_IOU = 0.35  # a prediction with a lower IoU is taken to be of another object
IOU_POWER = 8
_MAX_PAIRS_PER_CHUNK = 2**21


@dataclass
class Regions:
    """One row for each of the R regions of interest, in their order."""

    boxes: np.ndarray  # (R, 4) refined, in original pixels
    scores: np.ndarray  # (R, C)
    classes: tuple[str, ...]

    @property
    def names(self) -> list[str | None]:
        """Each region's highest-scoring class, or None where no prediction matched it."""
        return [self.classes[row.argmax()] if row.any() else None for row in self.scores]


def parse_rois(rois: Any, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split rows of `[image index, x1, y1, x2, y2]` into (R,) indices and (R, 4) boxes."""
    rows = np.asarray(rois, np.float64)
    rows = rows.reshape(0, 5) if rows.size == 0 else rows
    if rows.ndim != 2 or rows.shape[1] != 5:
        raise InputError(f"`rois` must be rows of [image index, x1, y1, x2, y2], but their shape is {rows.shape}")
    has_area = (rows[:, 3:] > rows[:, 1:3]).all(1)
    is_valid = np.isfinite(rows).all(1) & np.isin(rows[:, 0], range(image_count)) & has_area
    if not is_valid.all():
        index = int(is_valid.argmin())
        requirement = f"an image index from 0 to {image_count - 1}, x1 < x2 and y1 < y2"
        raise InputError(f"roi {index}, {rows[index].tolist()}, needs {requirement}")
    return rows[:, 0].astype(int), rows[:, 1:]


def assign_rois_to_windows(rois: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """For each of (R, 4) regions, return the index of the window that covers most of it, or -1 if none does.

    Among equals, it is the window whose factor brings the region's area nearest 224 squared.
    """
    coverage = np.stack([intersection(rois, np.array(window.bounds)) * window.owns(rois) for window in windows], 1)
    area_error = np.abs(area(rois)[:, None] * np.square([window.factor for window in windows]) - IDEAL_AREA)
    area_error = np.where(coverage < coverage.max(1, keepdims=True), np.inf, area_error)
    return np.where(coverage.any(1), area_error.argmin(1), -1)


def match_rois_to_predictions(
    rois: np.ndarray, factor: float, boxes: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's refined box and class scores, from one window's (N, 4) boxes and (N, C) scores.

    Regions that round to the same cells are matched once. Among thousands of boxes the one with the highest IoU would
    only repeat the region, so matching also weighs confidence. The region moves towards its match in proportion to
    that confidence. A region without a match keeps its box, and scores zero.
    """
    if not len(boxes):
        return rois, np.zeros((len(rois), scores.shape[1]))
    cells = np.round(rois * factor / FINEST_STRIDE)
    _, unique_rows, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    unique_rois, confidence = rois[unique_rows], scores.max(1)
    chunk_size = max(1, _MAX_PAIRS_PER_CHUNK // len(boxes))
    chunk_matches = []
    for start in range(0, len(unique_rois), chunk_size):
        overlaps = iou(unique_rois[start : start + chunk_size, None], boxes)
        quality = np.where(overlaps >= MIN_IOU, overlaps**IOU_POWER * confidence, -1)
        chunk_matches.append(np.where(quality.max(1) >= 0, quality.argmax(1), -1))
    matches, inverse = np.concatenate(chunk_matches), inverse.ravel()
    refined = unique_rois + confidence[matches, None] * (boxes[matches] - unique_rois)
    is_matched = matches[inverse, None] >= 0
    return np.where(is_matched, refined[inverse], rois), np.where(is_matched, scores[matches[inverse]], 0)
