import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from crowd_yolo_mmdet.checkpoint.metadata import ModelCard
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.evaluation.calibration import (
    calibrate_card,
    describe_calibration,
    inherit_trained_scans,
    mark_trained_scans,
    update_thresholds,
)
from crowd_yolo_mmdet.evaluation.scoring import evaluate
from crowd_yolo_mmdet.ops.binomial import estimate_upper_quantile

BOX = (0, 0, 10, 10)
BACKGROUND = (50, 50, 60, 60)


@pytest.fixture
def card(factory):
    return ModelCard(factory.classes, (0, 1, 2))


@pytest.fixture
def build_evaluation(factory):
    """Each labelled scan has one object and the detections in its list; each clean scan has one detection."""

    def build(labelled=(), clean_scores=(), clean_paths=None):
        paths = clean_paths or ["clean.png"] * len(clean_scores)
        scans = [factory.make_image((*BOX, 0)) for _ in labelled] + [factory.make_image(path=path) for path in paths]
        detections = [factory.make_detections(*rows) for rows in labelled]
        detections += [factory.make_detections((*BACKGROUND, 0, score)) for score in clean_scores]
        return evaluate(scans, detections, factory.classes, in_split=np.arange(len(scans)) < len(labelled))

    return build


@pytest.mark.parametrize(("count", "rate"), [(32, 0.05), (150, 0.05), (260, 0.2), (1000, 0.01)])
def test_the_threshold_lets_the_target_fraction_of_the_clean_scans_alarm(build_evaluation, card, count, rate):
    scores = np.random.default_rng(0).permutation(np.linspace(0.1, 0.9, count, dtype=np.float32))

    card = calibrate_card(build_evaluation(clean_scores=scores), card, false_alarm_rate=rate)

    alarm_count = int((scores >= card.threshold).sum())
    assert alarm_count == int(count * rate)
    calibration = json.loads(json.dumps(card.calibration))
    assert (calibration["method"], calibration["false_alarm_rate"]) == ("measured", rate)
    assert (calibration["clean_alarms"], calibration["clean_count"]) == (alarm_count, count)
    assert calibration["interval"] == pytest.approx(stats.binomtest(alarm_count, count).proportion_ci(), abs=1e-9)


def test_the_default_target_is_5_percent_and_is_reported_with_its_interval(build_evaluation, card):
    card = calibrate_card(build_evaluation(clean_scores=np.linspace(0.1, 0.9, 150)), card)
    text = describe_calibration(card)
    assert "measured for a false alarm rate of 5%" in text
    assert "7 of 150 clean scans alarmed: 4.7% (95% confidence interval 1.9% to 9.4%)" in text


@pytest.mark.parametrize("count", [32, 150])
def test_unseen_scores_exceed_the_quantile_at_the_target_rate(count):
    samples = np.random.default_rng(0).random((4000, count))  # a uniform score exceeds x with probability 1 - x
    assert np.mean([1 - estimate_upper_quantile(scores, 0.05) for scores in samples]) == pytest.approx(0.05, abs=0.002)


def test_tied_scores_never_exceed_the_rate(build_evaluation, card):
    card = calibrate_card(build_evaluation(clean_scores=[0.5] * 100), card)
    assert card.calibration["clean_alarms"] == 0 and card.threshold == pytest.approx(0.5)


def test_quiet_clean_scans_do_not_admit_unlimited_false_positives(build_evaluation, card):
    false_positives = [(*BACKGROUND, 0, score) for score in np.linspace(0.02, 0.4, 20)]
    evaluation = build_evaluation([false_positives] * 3, clean_scores=[0.002] * 40)
    assert evaluation.apply_card(calibrate_card(evaluation, card)).get_deployed_fppi() == 10


def test_the_estimate_counts_only_detections_away_from_objects(build_evaluation, card):
    background_scores = np.linspace(0.1, 0.6, 150, dtype=np.float32)
    # The wrong class on the object is a false positive, but would not be there in a clean scan.
    labelled = [[(*BOX, 0, 0.9), (*BACKGROUND, 0, score)] for score in background_scores]
    for rows in labelled[:30]:
        rows.append((*BOX, 1, 0.8))

    card = calibrate_card(build_evaluation(labelled, clean_scores=[0.1] * 31), card)

    assert (background_scores >= card.threshold).sum() == int(150 * 0.05 * 0.7)
    assert (card.calibration["method"], card.calibration["limited"]) == ("estimated", False)
    assert "an estimate" in describe_calibration(card) and "at least 32 clean scans" in describe_calibration(card)


def test_an_estimate_from_empty_backgrounds_is_no_looser_than_1_fppi(build_evaluation, card):
    evaluation = build_evaluation([[(*BOX, 0, 0.9), (*BOX, 1, 0.3), (*BOX, 2, 0.1)]] * 8)
    assert calibrate_card(evaluation, card).threshold == evaluation.threshold == pytest.approx(0.2)


def test_unlabelled_objects_do_not_raise_the_estimate_past_the_labelled_ones(build_evaluation, card):
    scores = np.linspace(0.5, 0.95, 100)
    evaluation = build_evaluation([[(*BOX, 0, score), (*BACKGROUND, 0, score)] for score in scores])
    card = calibrate_card(evaluation, card)
    assert evaluation.apply_card(card).compute_metrics()["deployed_miss"] == pytest.approx(40)
    assert card.calibration["limited"] and "unlabelled objects" in describe_calibration(card)


@pytest.mark.parametrize("target", [{"false_per_image": 1.0}, {"false_per_image": 0.2}, {"false_alarm_rate": 0.05}])
@pytest.mark.parametrize("seed", range(3))
def test_adding_clean_scans_does_not_loosen_the_threshold(factory, card, seed, target):
    scans, detections = factory.make_split(seed)
    alone = calibrate_card(evaluate(scans, detections, factory.classes), card, **target)
    for score in (0.011, 0.5, 0.99):
        evaluation = evaluate(
            [*scans, *[factory.make_image()] * 20],
            [*detections, *[factory.make_detections((*BOX, 0, score))] * 20],
            factory.classes,
            in_split=np.arange(len(scans) + 20) < len(scans),
        )
        assert calibrate_card(evaluation, card, **target).threshold >= alone.threshold


def test_too_few_clean_scans_still_raise_an_estimate_that_they_contradict(build_evaluation, card):
    card = calibrate_card(
        build_evaluation([[(*BOX, 0, 0.9), *[(*BOX, 1, 0.1)] * 2]] * 8, clean_scores=[0.6, 0.7]), card
    )
    assert card.threshold == pytest.approx(0.8) and card.calibration["clean_alarms"] == 0


def test_false_per_image_keeps_its_meaning(factory, card):
    evaluation = evaluate(*factory.make_split(0), factory.classes, 0.5)
    card = calibrate_card(evaluation, card, false_per_image=0.5)
    assert (card.threshold, card.false_per_image) == (evaluation.threshold, 0.5)
    assert card.calibration["false_alarm_rate"] is None
    assert calibrate_card(evaluation, card) == card
    assert calibrate_card(evaluation, replace(card, threshold=0.9, calibration=None)) == card  # formats 1 and 2


def test_without_a_target_a_measured_threshold_is_not_replaced_by_an_estimate(build_evaluation, card):
    measured = calibrate_card(build_evaluation(clean_scores=np.linspace(0.1, 0.5, 50)), card, false_alarm_rate=0.2)
    labelled = build_evaluation([[(*BOX, 0, 0.9)]] * 8)
    assert calibrate_card(labelled, measured) == measured
    assert calibrate_card(labelled, measured, false_alarm_rate=0.2).calibration["method"] == "estimated"
    again = calibrate_card(build_evaluation(clean_scores=np.linspace(0.5, 0.9, 50)), measured)
    assert again.calibration["false_alarm_rate"] == 0.2 and again.threshold > 0.5


def test_clean_scans_that_were_trained_on_are_left_out_even_when_renamed(build_evaluation, card, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(240)]
    for index, path in enumerate(paths):
        path.write_text(str(index))
    card = inherit_trained_scans(mark_trained_scans(card, paths[:100]), mark_trained_scans(card, paths[100:200]))
    paths = [path.rename(path.with_stem(f"renamed_{path.stem}")) for path in paths]
    evaluation = build_evaluation(clean_scores=[0.01] * 200 + [*np.linspace(0.2, 0.8, 40)], clean_paths=paths)

    for _ in range(2):  # the digests survive a calibration
        card = calibrate_card(evaluation, card)
        assert card.calibration["clean_count"] == 40 and card.calibration["clean_alarms"] == 2 and card.threshold > 0.77
    with pytest.raises(InputError, match="trained on all 200 scans"):
        calibrate_card(evaluation.select_scans(np.arange(240) < 200), card)


def test_a_class_threshold_leaves_the_others_and_shows_in_the_observed_rate(build_evaluation, card):
    evaluation = build_evaluation(clean_scores=np.linspace(0.1, 0.9, 100))
    plain = calibrate_card(evaluation, card)
    overridden = update_thresholds(evaluation, card, 0.05, None, {"knife": 0.5})
    assert (overridden.threshold, overridden.class_thresholds) == (plain.threshold, {"knife": 0.5})
    assert overridden.calibration["observed_rate"] == 0.5
    assert "exceed the target" in describe_calibration(overridden)


def test_a_threshold_changes_only_when_asked_or_missing(build_evaluation, card):
    evaluation = build_evaluation([[(*BOX, 0, 0.9), (*BACKGROUND, 0, 0.3)]] * 8)
    stored = replace(card, threshold=0.123)
    assert update_thresholds(evaluation, stored, None, None, None) == stored
    assert update_thresholds(evaluation, card, None, None, None).threshold == pytest.approx(0.6)
    fixed = update_thresholds(evaluation, stored, None, None, 0.7)
    assert (fixed.threshold, fixed.calibration["method"]) == (0.7, "fixed")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"false_alarm_rate": 5}, "0.05 is 5%"),
        ({"false_alarm_rate": 0}, "above 0"),
        ({"false_per_image": -1}, "at least 0"),
        ({"false_alarm_rate": 0.1, "false_per_image": 1}, "only one"),
        ({"false_alarm_rate": 0.01}, "at least 161 clean scans"),
    ],
)
def test_an_unusable_target_is_named(build_evaluation, card, target, message):
    with pytest.raises(InputError, match=message):
        calibrate_card(build_evaluation(clean_scores=[0.5] * 40), card, **target)
