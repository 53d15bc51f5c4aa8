import pickle

import numpy as np
import pytest
import torch
from mmdet.registry import METRICS
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement, InstanceData

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.evaluation.metric import CrowdMetric
from crowd_yolo_mmdet.evaluation.scoring import evaluate


def create_sample(scan, detections, labels="instances", dtype=torch.float32):
    element = BaseDataElement(metainfo={"img_path": str(scan.path), "img_id": scan.path.stem, "ori_shape": (150, 200)})
    element.pred_instances = InstanceData(
        bboxes=torch.tensor(detections.boxes, dtype=dtype),
        scores=torch.tensor(detections.scores, dtype=dtype),
        labels=torch.tensor(detections.labels),
    )
    if labels == "instances":
        rows = zip(scan.boxes.tolist(), scan.labels.tolist(), scan.ignored.tolist(), strict=True)
        element.set_metainfo({"instances": [{"bbox": b, "bbox_label": c, "ignore_flag": int(i)} for b, c, i in rows]})
    elif labels == "upstream":
        gt_instances = InstanceData(
            bboxes=torch.tensor(scan.boxes, dtype=torch.float32), labels=torch.tensor(scan.labels)
        )
        ignored = torch.tensor(scan.ignored)
        element.gt_instances, element.ignored_instances = gt_instances[~ignored], gt_instances[ignored]
    return element


def run_metric(samples, classes, **options):
    metric = METRICS.build({"type": "CrowdMetric", **options})
    evaluator = Evaluator(metric)
    evaluator.dataset_meta = {"classes": classes}
    evaluator.process(samples)
    metric.results = pickle.loads(pickle.dumps(metric.results))  # as between processes
    return metric, evaluator.evaluate(len(samples))


@pytest.mark.parametrize("labels", ["instances", "upstream"])
def test_either_source_of_labels_gives_the_evaluations_metrics(factory, labels):
    scans, detections = factory.make_split(0)
    expected = evaluate(scans, detections, factory.classes, 0.5)
    samples = [create_sample(scan, each, labels) for scan, each in zip(scans, detections, strict=True)]

    metric, metrics = run_metric(samples, factory.classes, false_per_image=0.5)

    assert isinstance(metric, CrowdMetric)
    assert metrics.pop("crowd/threshold") == expected.threshold
    assert metrics == {f"crowd/{name}": value for name, value in expected.compute_metrics().items()}
    scan = metric.evaluation.scans[3]
    assert (scan.path, scan.image_id, scan.width, scan.height) == (scans[3].path, "3", 200, 150)


def test_written_flags_are_kept_and_absent_ones_computed(factory):
    element = create_sample(
        factory.make_image((0, 0, 10, 10, 0), (0, 0, 9, 9, 1), (50, 50, 60, 60, 0)), factory.make_detections()
    )
    element.instances[0]["crowd"], element.instances[2]["crowd"] = 0, 1
    assert run_metric([element], factory.classes)[0].evaluation.crowded.tolist() == [False, True, True]


def test_unsorted_half_precision_predictions_become_float32_best_first(factory):
    detections = factory.make_detections((0, 0, 10, 10, 0, 0.75), (0, 0, 9, 9, 0, 0.25))[np.array([1, 0])]
    metric, metrics = run_metric(
        [create_sample(factory.make_image((0, 0, 10, 10, 0)), detections, dtype=torch.bfloat16)], factory.classes
    )
    scores = metric.evaluation.detections[0].scores
    assert (scores.tolist(), scores.dtype) == ([0.75, 0.25], np.float32)
    assert metrics["crowd/AP"] == pytest.approx(100)


def test_a_stored_threshold_reaches_the_parcel_rates(factory):
    element = create_sample(factory.make_image((0, 0, 10, 10, 0)), factory.make_detections((0, 0, 10, 10, 0, 0.5)))
    metrics = run_metric([element], factory.classes, threshold=0.6, prefix="val")[1]
    assert (metrics["val/parcel_detection"], metrics["val/miss"], metrics["val/deployed_miss"]) == (0, 0, 100)
    metrics = run_metric([element], factory.classes, threshold=0.6, class_thresholds={"knife": 0.5})[1]
    assert (metrics["crowd/parcel_detection"], metrics["crowd/deployed_miss/knife"]) == (100, 0)


def test_a_pipeline_without_labels_is_an_error_not_a_clean_split(factory):
    with pytest.raises(InputError, match="LoadAnnotations"):
        run_metric([create_sample(factory.make_image(), factory.make_detections(), labels=None)], factory.classes)
