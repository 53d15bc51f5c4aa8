import numpy as np

from crowd_yolo_mmdet.evaluation import analysis
from crowd_yolo_mmdet.evaluation.scoring import evaluate


def get_square(index):
    return (20 * index, 0, 20 * index + 10, 10)


def test_confusion_separates_correct_confused_missed_and_false_positive(factory):
    scan = factory.make_image(
        (*get_square(0), 0), (*get_square(1), 0), (*get_square(2), 1), (*get_square(3), 2), ignored=[3]
    )
    detections = factory.make_detections(
        (*get_square(0), 1, 0.9),  # a false positive: the object's own class detects it too
        (*get_square(0), 0, 0.8),
        (*get_square(1), 2, 0.7),  # confused
        (*get_square(2), 1, 0.2),  # under the threshold
        (*get_square(3), 2, 0.9),  # on an ignored box
    )
    counts = analysis.compute_confusion_matrix(evaluate([scan], [detections], factory.classes, threshold=0.5))
    assert counts.tolist() == [[1, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]


def test_confusion_accounts_for_every_object(factory):
    evaluation = evaluate(*factory.make_split(0), factory.classes)
    counts = analysis.compute_confusion_matrix(evaluation)
    assert counts.sum(1)[:-1].tolist() == np.bincount(evaluation.labels).tolist()
    assert counts.trace() == (~evaluation.get_missed_at_fppi(1)).sum()


def test_iog_bins_split_where_crowding_begins(factory):
    scans = [factory.make_image((0, 0, 10, 10, 0), (shift, 0, shift + 10, 10, 1)) for shift in (10, 4, 3.9, 0)]
    evaluation = evaluate(
        scans, [factory.make_detections((0, 0, 10, 10, 0, 0.9))] * 3 + [factory.make_detections()], factory.classes
    )
    missed, present = analysis.count_misses_by_iog(evaluation)
    assert (missed.tolist(), present.tolist()) == ([1, 0, 0, 1, 1, 2], [2, 0, 0, 2, 2, 2])


def test_the_worst_scans_have_the_most_misses_then_the_fewest_detected(factory):
    scans = [factory.make_image(*[(*get_square(index), 0) for index in range(count)]) for count in (1, 2, 4, 1, 0)]
    match = factory.make_detections((*get_square(0), 0, 0.9))
    evaluation = evaluate(scans, [match, match, match, factory.make_detections(), match], factory.classes)
    assert analysis.select_worst_misses(evaluation, 9) == [2, 3, 1]


def test_compared_scans_run_from_the_sparsest_to_the_densest(factory):
    scans = [
        factory.make_image(*[(*get_square(index), 0) for index in range(count)]) for count in (3, 0, 9, 1, 1, 1, 2, 4)
    ]
    evaluation = evaluate(scans, [factory.make_detections()] * len(scans), factory.classes)
    assert analysis.select_by_density(evaluation, 3) == [3, 0, 2]


def test_false_alarms_are_ordered_clean_scans_first_then_by_score(factory):
    labelled = factory.make_image((*get_square(0), 0))
    scans = [labelled, factory.make_image(), labelled, factory.make_image(), factory.make_image(), labelled]
    detections = [factory.make_detections((*get_square(1), 0, score)) for score in (0.8, 0.6, 0.9, 0.7, 0.4)]
    evaluation = evaluate(
        scans, [*detections, factory.make_detections((*get_square(0), 0, 1))], factory.classes, threshold=0.5
    )
    assert analysis.select_false_alarms(evaluation, 9) == [3, 1, 2, 0]


def test_the_sweep_gives_each_rate_at_each_threshold(factory):
    scans = [factory.make_image((*get_square(0), 0), (*get_square(1), 1)), factory.make_image(), factory.make_image()]
    labelled = factory.make_detections((*get_square(0), 0, 0.75), (*get_square(1), 1, 0.25), (*get_square(2), 0, 0.45))
    detections = [labelled, factory.make_detections((*get_square(0), 0, 0.35)), factory.make_detections()]
    evaluation = evaluate(scans, detections, factory.classes, in_split=[True, False, False])
    rows = {
        point.threshold: (
            point.false_alarm_rate,
            point.background_alarm_rate,
            point.parcel_detection_rate,
            point.miss_rate,
            point.fppi,
        )
        for point in analysis.sweep_thresholds(evaluation, [0.25])
    }
    assert [rows[threshold] for threshold in (0.25, 0.4, 0.5, 0.8)] == [
        (0.5, 1, 1, 0, 1),
        (0, 1, 1, 0.5, 1),
        (0, 0, 1, 0.5, 0),
        (0, 0, 0, 1, 0),
    ]
