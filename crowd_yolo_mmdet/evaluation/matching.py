"""Matching the D detections of one scan to its N ground-truth boxes."""

from dataclasses import dataclass

import numpy as np

from ..ops.overlap import area, intersection, iou
from ..records import AnnotatedImage, Detections

MATCH_IOU = 0.5


@dataclass
class Matches:
    """The result of matching. It proceeds in descending score order, so it is valid at any per-class threshold."""

    matched_scores: np.ndarray  # (N,) float32, the score of the detection matched to each box, or -inf
    is_false_positive: np.ndarray  # (D,) bool
    is_ignored: np.ndarray  # (D,) bool, detections on an ignored box, which are neither true nor false positives


def match_greedy(overlaps: np.ndarray, scores: np.ndarray) -> tuple[list[int], list[int]]:
    """Match each detection, in descending score order, to the unmatched box of highest IoU, if that is 0.5 or more.

    `overlaps` is (D, N). Returns the matched rows and their columns. Ties go to the lower index.
    """
    rows, columns = np.nonzero(overlaps >= MATCH_IOU)
    order = np.lexsort((-overlaps[rows, columns], rows, -scores[rows]))
    column_of_row: dict[int, int] = {}
    matched_columns = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in column_of_row and column not in matched_columns:
            column_of_row[row] = column
            matched_columns.add(column)
    return list(column_of_row), list(column_of_row.values())


def match_detections(scan: AnnotatedImage, detections: Detections) -> Matches:
    """Match within each class. As in COCO, an unmatched detection that lies half inside an ignored box is ignored."""
    boxes = detections.boxes.astype(np.float64)[:, None]
    same_class = detections.labels[:, None] == scan.labels
    rows, columns = match_greedy(iou(boxes, scan.boxes) * (same_class & ~scan.ignored), detections.scores)
    matched_scores = np.full(len(scan.boxes), -np.inf, np.float32)
    matched_scores[columns] = detections.scores[rows]
    is_unmatched = np.ones(len(detections), bool)
    is_unmatched[rows] = False
    is_ignored = np.zeros_like(is_unmatched)
    if scan.ignored.any():
        shared_area = intersection(boxes, scan.boxes)
        on_ignored_box = (shared_area > 0) & (shared_area >= MATCH_IOU * area(boxes)) & same_class & scan.ignored
        is_ignored = is_unmatched & on_ignored_box.any(1)
    return Matches(matched_scores, is_unmatched & ~is_ignored, is_ignored)
