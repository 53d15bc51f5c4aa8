import json
import math

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.evaluation.scoring import evaluate
from crowd_yolo_mmdet.evaluation.table import print_table
from crowd_yolo_mmdet.io.results import ResultWriter

BOX, BACKGROUND = (0, 0, 10, 10), (50, 50, 60, 60)


def get_area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def get_intersection(a, b):
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def match_at_threshold(scans, detections, threshold):
    """Match only the detections that reach `threshold`. Returns the matched (scan, box) pairs and the FP count."""
    matched = set()
    false_positive_count = 0
    for index, (scan, each) in enumerate(zip(scans, detections, strict=True)):
        kept = each[each.scores >= threshold]
        for box, label in zip(kept.boxes.tolist(), kept.labels, strict=True):
            same = [(row, gt_box) for row, gt_box in enumerate(scan.boxes.tolist()) if scan.labels[row] == label]
            unmatched = {
                row: get_intersection(box, gt_box) / (get_area(box) + get_area(gt_box) - get_intersection(box, gt_box))
                for row, gt_box in same
                if not scan.ignored[row] and (index, row) not in matched
            }
            if max(unmatched.values(), default=0) >= 0.5:
                matched.add((index, max(unmatched, key=unmatched.get)))
            elif not any(
                scan.ignored[row] and get_intersection(box, gt_box) >= get_area(box) / 2 for row, gt_box in same
            ):
                false_positive_count += 1
    return matched, false_positive_count


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate", [0, 0.3, 1, 50])
def test_misses_and_threshold_match_a_search_over_thresholds(factory, seed, rate):
    scans, detections = factory.make_split(seed)
    scores = np.concatenate([each.scores for each in detections])
    allowed = (
        t for t in [*np.unique(scores), math.inf] if match_at_threshold(scans, detections, t)[1] <= rate * len(scans)
    )
    lowest = next(allowed)
    matched = match_at_threshold(scans, detections, lowest)[0]
    objects = [(i, row) for i, scan in enumerate(scans) for row in np.flatnonzero(~scan.ignored)]

    evaluation = evaluate(scans, detections, factory.classes, rate)

    for name, flags in {"miss": (True, False), "miss_crowded": (True,), "miss_sparse": (False,)}.items():
        missed = [(i, row) not in matched for i, row in objects if scans[i].crowd[row] in flags]
        assert evaluation.compute_metrics()[name] == pytest.approx(100 * np.mean(missed))
    for dtype in (np.float32, np.float64):
        assert np.array_equal(scores.astype(dtype) >= dtype(evaluation.threshold), scores >= lowest)


@pytest.mark.parametrize("seed", range(4))
def test_ap_equals_pycocotools(factory, seed):
    scans, detections = factory.make_split(seed)
    scans.append(factory.make_image((*BOX, 0)))
    detections.append(factory.make_detections(*[(*BACKGROUND, 0, 0.5)] * 100, (*BOX, 0, 0.4)))  # past COCO's cap

    def iter_entries(records):
        for index, record in enumerate(records):
            for row, (x1, y1, x2, y2) in enumerate(record.boxes.tolist()):
                entry = {"image_id": index, "category_id": record.labels[row], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                yield record, row, entry | {"area": (x2 - x1) * (y2 - y1)}

    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(scans))],
        "categories": [{"id": label} for label in range(3)],
        "annotations": [
            e | {"id": n, "iscrowd": s.ignored[row]} for n, (s, row, e) in enumerate(iter_entries(scans), 1)
        ],
    }
    ground_truth.createIndex()
    reference = COCOeval(
        ground_truth,
        ground_truth.loadRes([e | {"score": d.scores[row]} for d, row, e in iter_entries(detections)]),
        "bbox",
    )
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    metrics = evaluate(scans, detections, factory.classes).compute_metrics()

    assert [metrics["AP"], metrics["AP50"]] == pytest.approx(100 * reference.stats[:2])
    for label, name in enumerate(factory.classes):
        precision = 100 * reference.eval["precision"][:, :, label, 0, -1]
        assert [metrics[f"AP/{name}"], metrics[f"AP50/{name}"]] == pytest.approx(
            [precision.mean(), precision[0].mean()]
        )


@pytest.mark.parametrize("name", ["baggage", "bccd"])
def test_agrees_with_the_independent_scorer(factory, shared, monkeypatch, tmp_path, name):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.syspath_prepend(shared / "peers")
    import score

    classes, samples = score.read_split(shared / "data" / name, "val")
    scans = [
        factory.make_image(*np.column_stack([sample.boxes, sample.labels]), path=sample.path) for sample in samples
    ]
    rng = np.random.default_rng(0)
    detections = [factory.perturb_boxes(scan, rng, classes) for scan in scans]
    with ResultWriter(tmp_path / "out.json") as writer:
        for index, (scan, each) in enumerate(zip(scans, detections, strict=True)):
            writer.add(scan.path.name, index, each)

    expected = score.score(shared / "data" / name, "val", json.loads((tmp_path / "out.json").read_text()))

    metrics = evaluate(scans, detections, classes).compute_metrics()
    assert len(expected) == 5
    assert {key: round(metrics[key], 1) for key in expected} == expected


@pytest.mark.parametrize(("height", "miss"), [(5, 0), (4.99, 100)])
def test_an_iou_of_one_half_is_a_match(factory, height, miss):
    detections = factory.make_detections((0, 0, 10, height, 0, 0.9))
    assert evaluate([factory.make_image((*BOX, 0))], [detections], factory.classes).compute_metrics()["miss"] == miss


def test_no_detections_give_zeros_and_the_unmeasurable_is_absent(factory):
    evaluation = evaluate([factory.make_image((*BOX, 0))], [factory.make_detections()], factory.classes)
    zeros = dict.fromkeys(["AP", "AP50", "AP/knife", "AP50/knife", "parcel_detection"], 0)
    assert evaluation.compute_metrics() == zeros | {"miss": 100, "miss_sparse": 100}
    assert evaluation.threshold == 0.001


def test_clean_parcels_alone_measure_only_false_alarms(factory):
    evaluation = evaluate(
        [factory.make_image()] * 2,
        [factory.make_detections((*BOX, 0, 0.9)), factory.make_detections()],
        factory.classes,
    )
    assert evaluation.compute_metrics() == {"parcel_false_alarm": 50}


def test_detections_on_ignored_boxes_count_neither_way(factory):
    scans = [
        factory.make_image((*BOX, 0), (*BACKGROUND, 0), ignored=[1]),
        factory.make_image((*BACKGROUND, 0), ignored=[0]),
    ]
    on_ignored = [(*BACKGROUND, 0, 0.9), (52, 52, 55, 55, 0, 0.8)]
    evaluation = evaluate(
        scans,
        [factory.make_detections(*on_ignored, (*BOX, 0, 0.3)), factory.make_detections(*on_ignored)],
        factory.classes,
        0,
    )
    metrics = evaluation.compute_metrics()
    assert (metrics["AP"], metrics["miss"], metrics["parcel_detection"]) == pytest.approx((100, 0, 100))
    assert "parcel_false_alarm" not in metrics


def test_the_scans_own_flags_say_what_is_crowded(factory):
    scan = factory.make_image((*BOX, 0), (*BACKGROUND, 0))
    scan.crowd[0] = True
    metrics = evaluate([scan], [factory.make_detections((*BACKGROUND, 0, 0.9))], factory.classes).compute_metrics()
    assert (metrics["miss_crowded"], metrics["miss_sparse"]) == (100, 0)


def test_the_threshold_separates_adjacent_float32_scores(factory):
    false_score = np.float32(0.5)
    true_score = np.nextafter(false_score, np.float32(1))
    detections = factory.make_detections((*BOX, 0, true_score), (*BACKGROUND, 0, false_score))
    assert evaluate([factory.make_image((*BOX, 0))], [detections], factory.classes, 0).threshold == true_score


@pytest.mark.parametrize(("score", "threshold"), [(0.25, 0.25), (0.0002, 0.001)])
def test_fewer_false_positives_than_allowed_keep_every_score_above_the_floor(factory, score, threshold):
    assert (
        evaluate(
            [factory.make_image((*BOX, 0))], [factory.make_detections((*BOX, 0, score))], factory.classes
        ).threshold
        == threshold
    )


def test_the_allowed_count_is_not_rounded_down_by_floating_point(factory):
    detections = [factory.make_detections((*BOX, 0, 1 - index / 200)) for index in range(100)]
    metrics = evaluate([factory.make_image()] * 100, detections, factory.classes, 0.29).compute_metrics()
    assert metrics["parcel_false_alarm"] == pytest.approx(29)


def test_a_stored_threshold_changes_only_the_deployed_metrics(factory):
    scans = [factory.make_image((*BOX, 0)), factory.make_image((*BOX, 0)), factory.make_image()]
    detections = [factory.make_detections((*BOX, 0, score)) for score in (0.7, 0.4, 0.3)]
    plain, stored = (evaluate(scans, detections, factory.classes, threshold=value) for value in (None, 0.7))
    assert (plain.compute_metrics()["parcel_detection"], plain.compute_metrics()["parcel_false_alarm"]) == (100, 100)
    misses = dict.fromkeys(["deployed_miss", "deployed_miss_sparse", "deployed_miss/knife"], 50)
    rates = {"parcel_detection": 50, "parcel_false_alarm": 0}
    assert stored.compute_metrics() == plain.compute_metrics() | rates | misses
    assert stored.threshold == plain.threshold


@pytest.mark.parametrize("seed", range(3))
def test_deployed_misses_equal_matching_after_the_class_thresholds(factory, seed):
    scans, detections = factory.make_split(seed)
    thresholds = np.float32([0.3, 0.9, 0.6])
    deployed = [each[each.scores >= thresholds[each.labels]] for each in detections]
    matched, false_positive_count = match_at_threshold(scans, deployed, 0)

    evaluation = evaluate(scans, detections, factory.classes).apply_threshold(0.6, {"knife": 0.3, "剪刀": 0.9})

    assert evaluation.get_deployed_fppi() == false_positive_count / len(scans)
    for label, name in enumerate(factory.classes):
        rows = [np.flatnonzero(~scan.ignored & (scan.labels == label)) for scan in scans]
        missed = [(index, row) not in matched for index, each in enumerate(rows) for row in each]
        assert evaluation.compute_metrics()[f"deployed_miss/{name}"] == pytest.approx(100 * np.mean(missed))


def test_added_clean_scans_change_only_the_false_alarm_rate(factory):
    scans, detections = factory.make_split(0)
    alone = evaluate(scans, detections, factory.classes)
    added = evaluate(
        [*scans, *[factory.make_image()] * 30],
        [*detections, *[factory.make_detections((*BOX, 0, 0.999)), factory.make_detections()] * 15],
        factory.classes,
        in_split=[True] * 30 + [False] * 30,
    )
    assert added.threshold == alone.threshold
    expected = alone.compute_metrics()
    assert {key for key, value in added.compute_metrics().items() if value != expected[key]} == {"parcel_false_alarm"}


def test_unusable_input_is_named(factory):
    with pytest.raises(InputError, match="no scans"):
        evaluate([], [], factory.classes)
    with pytest.raises(InputError, match=r"index 7.*3 classes"):
        evaluate([factory.make_image()], [factory.make_detections((*BOX, 7, 0.5))], factory.classes)
    for rate in (-1, math.nan, math.inf):
        with pytest.raises(InputError, match="false_per_image"):
            evaluate([factory.make_image()], [factory.make_detections()], factory.classes, rate)


def test_the_table_shows_names_as_text(factory, capsys):
    classes = ("[/red]", ":smile:", "剪刀")
    print_table(evaluate([factory.make_image((*BOX, 0))], [factory.make_detections((*BOX, 0, 0.5))], classes))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"[/red] 1 100.0 100.0 0.500 0.0", ":smile: 0 not measured not measured 0.500 not measured"} <= set(lines)
    assert "Clean parcels that alarm not measured 0" in lines
