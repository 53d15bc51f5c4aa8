"""COCO's precision table, computed by hotcoco."""

from collections.abc import Sequence

import hotcoco
import numpy as np

from ..records import AnnotatedImage, Detections, xyxy_to_xywh


def compute_precision_table(
    scans: Sequence[AnnotatedImage], detections: Sequence[Detections], class_count: int
) -> np.ndarray:
    """Precision as (10 IoU thresholds from 0.5, 101 recalls, classes); -1 for a class without boxes.

    As in COCO's AP, the top 100 detections of each class in each image count.
    """
    image_ids = np.arange(len(scans))
    ground_truth = hotcoco.COCO.from_arrays(
        images=[{"id": index, "width": scan.width, "height": scan.height} for index, scan in enumerate(scans)],
        categories=[{"id": label, "name": str(label)} for label in range(class_count)],
        image_ids=image_ids.repeat([len(scan.boxes) for scan in scans]),
        category_ids=np.concatenate([scan.labels for scan in scans]),
        boxes=xyxy_to_xywh(np.concatenate([scan.boxes for scan in scans])),
        iscrowd=np.concatenate([scan.ignored for scan in scans]),
    )
    rows = np.column_stack(
        [
            image_ids.repeat([len(each) for each in detections]),
            xyxy_to_xywh(np.concatenate([each.boxes for each in detections])),
            np.concatenate([each.scores for each in detections]),
            np.concatenate([each.labels for each in detections]),
        ]
    )
    evaluator = hotcoco.COCOeval(ground_truth, ground_truth.load_res(rows), "bbox")
    evaluator.params.area_rng = evaluator.params.area_rng[:1]
    evaluator.params.area_rng_lbl = ["all"]
    evaluator.params.max_dets = [100]
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval is not None
    return evaluator.eval["precision"][..., 0, 0]
