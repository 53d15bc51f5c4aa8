"""Ranking the scans of a data set by how likely their labels are to be wrong."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..annotations import load_split
from ..annotations.label_errors import MIN_CANDIDATE_SCORE, LabelError, compute_median_area, find_label_errors
from ..errors import InputError
from ..io.files import get_relative_names
from ..io.images import read_scan
from ..progress import ProgressBar
from ..records import AnnotatedImage, Detections, xyxy_to_xywh

if TYPE_CHECKING:
    from ..inference.detector import Detector

logger = logging.getLogger(__name__)


@dataclass
class Suspect:
    """A scan with at least one likely label error. Its labels and those of `errors` index `classes`."""

    file_name: str
    scan: AnnotatedImage
    classes: tuple[str, ...]
    errors: list[LabelError]  # worst first

    @property
    def score(self) -> float:
        return self.errors[0].score

    def to_dict(self) -> dict[str, Any]:
        errors = [self._describe_error(error) for error in self.errors]
        identity = {"file_name": self.file_name, "path": str(self.scan.path)}
        return {**identity, "score": errors[0]["score"], "kind": errors[0]["kind"], "errors": errors}

    def _describe_error(self, error: LabelError) -> dict[str, Any]:
        labelled = None
        if error.gt_index is not None:
            labelled = self._describe_object(self.scan.boxes[error.gt_index], self.scan.labels[error.gt_index])
        predicted = self._describe_object(error.box, error.label) | {"score": round(error.evidence, 4)}
        return {"kind": error.kind, "score": round(error.score, 4), "labelled": labelled, "predicted": predicted}

    def _describe_object(self, box: np.ndarray, label: int) -> dict[str, Any]:
        return {"category": self.classes[label], "bbox": xyxy_to_xywh(box[None])[0].round(2).tolist()}


@dataclass
class LabelAudit:
    scan_count: int
    suspects: list[Suspect]  # worst first
    unread: list[str]  # a message for each scan that could not be audited

    def to_dict(self) -> dict[str, Any]:
        return {
            "images": self.scan_count,
            "suspects": [each.to_dict() for each in self.suspects],
            "unread": self.unread,
        }


def audit_labels(data: str | Path, detector: Detector, split: str = "all") -> LabelAudit:
    """Compare the labels of one split, or of "all", with the detections of a model. Classes are matched by name."""
    loaded = load_split(data, split)
    if not set(loaded.classes) & set(detector.classes):
        raise InputError(
            f"{data}: none of its classes ({', '.join(loaded.classes)}) is the model's ({', '.join(detector.classes)})"
        )
    classes = tuple(dict.fromkeys([*detector.classes, *loaded.classes]))
    if unknown_classes := classes[len(detector.classes) :]:
        logger.warning("The model lacks these classes, so their boxes are not audited: %s", ", ".join(unknown_classes))
    label_map = np.array([classes.index(name) for name in loaded.classes])
    paths = [scan.path for scan in loaded.scans]
    median_area = compute_median_area(loaded.scans)
    audit = LabelAudit(len(paths), [], [])
    with ProgressBar("auditing", len(paths)) as bar:
        for index, (scan, name) in enumerate(zip(loaded.scans, get_relative_names(paths), strict=True)):
            bar.show(index + 1)
            try:
                views = [replace(view, classes=classes) for view in detect_views(detector, scan.path)]
            except InputError as error:
                audit.unread.append(str(error))
                continue
            labels = label_map[scan.labels]
            scan = replace(scan, labels=labels, ignored=scan.ignored | (labels >= len(detector.classes)))
            if errors := find_label_errors(scan, views, median_area):
                audit.suspects.append(Suspect(name, scan, classes, errors))
    audit.suspects.sort(key=lambda suspect: -suspect.score)
    return audit


def detect_views(detector: Detector, path: Path) -> list[Detections]:
    """The candidates in a scan at each multiple of 90 degrees, in the coordinates of the upright scan."""
    image = read_scan(path, detector.bit_depth, detector.card.appearance)
    results = detector.stream([np.rot90(image, turns) for turns in range(4)], score_thr=MIN_CANDIDATE_SCORE)
    views = []
    for turns, (_, detections) in enumerate(results):
        if isinstance(detections, InputError):
            if not turns:
                raise InputError(f"{path}: {getattr(detections, 'cause', detections)}")
            continue  # a black margin at the side, for example, looks like missing rows when it is rotated
        boxes = detections.boxes
        for remaining_turns in range(turns, 0, -1):
            height = image.shape[remaining_turns % 2]
            x1, y1, x2, y2 = boxes.T
            boxes = np.column_stack([height - y2, x1, height - y1, x2])
        views.append(Detections(boxes, detections.scores, detections.labels, detections.classes))
    return views
