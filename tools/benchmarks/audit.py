"""Plant label errors in scans that a model has not trained on, and count those that `labels audit` ranks first."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.annotations.label_errors import compute_median_area, find_label_errors
from crowd_yolo_mmdet.apis.audit import detect_views
from crowd_yolo_mmdet.ops.overlap import area
from crowd_yolo_mmdet.records import AnnotatedImage, Detections

PLANTED_FRACTION = 0.05
REVIEWED_FRACTION = 0.1


def plant_error(scan: AnnotatedImage, class_count: int, is_removal: bool, rng: np.random.Generator) -> AnnotatedImage:
    """Remove the largest object, or give it another class."""
    index = area(scan.boxes).argmax()
    if is_removal:
        fields = ("boxes", "labels", "crowd", "ignored")
        return replace(scan, polygons=None, **{name: np.delete(getattr(scan, name), index, 0) for name in fields})
    labels = scan.labels.copy()
    labels[index] = (labels[index] + rng.integers(1, class_count)) % class_count
    return replace(scan, labels=labels)


def measure_recall(scans: list[AnnotatedImage], results: list[list[Detections]], seed_count: int) -> np.ndarray:
    """For each seed, the fractions of the removals and of the class changes that are among the reviewed scans."""
    median_area = compute_median_area(scans)

    def score_scan(scan: AnnotatedImage, views: list[Detections]) -> float:
        return max((error.score for error in find_label_errors(scan, views, median_area)), default=0)

    original_scores = np.array(list(map(score_scan, scans, results, strict=True)))
    positive_indices = [index for index, scan in enumerate(scans) if len(scan.boxes)]
    pair_count = max(1, round(len(scans) * PLANTED_FRACTION / 2))
    recalls = []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        planted = rng.choice(positive_indices, (2, pair_count), replace=False)
        scores = original_scores.copy()
        for (row, _), index in np.ndenumerate(planted):
            scan = plant_error(scans[index], len(results[index][0].classes), row == 0, rng)
            scores[index] = score_scan(scan, results[index])
        reviewed = np.argsort(-scores)[: round(len(scans) * REVIEWED_FRACTION)]
        recalls.append(np.isin(planted, reviewed).mean(1))
    return np.array(recalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="its val split is used")
    parser.add_argument("--seeds", type=int, default=200)
    args = parser.parse_args()
    detector = Detector(args.model)
    scans = load_split(args.data, "val", detector.classes).scans
    results = [detect_views(detector, scan.path) for scan in scans]
    recalls = measure_recall(scans, results, args.seeds)
    removals, class_changes = recalls.mean(0)
    print(
        f"With errors in {PLANTED_FRACTION:.0%} of {len(scans)} scans, the first {REVIEWED_FRACTION:.0%} hold "
        f"{recalls.mean():.0%} of them (standard deviation {recalls.mean(1).std():.0%} over {args.seeds} seeds): "
        f"{removals:.0%} of removed objects and {class_changes:.0%} of changed classes"
    )


if __name__ == "__main__":
    main()
