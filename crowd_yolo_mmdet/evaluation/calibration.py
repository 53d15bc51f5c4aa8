"""Choosing a model's deployed threshold for a target false alarm rate, or for false positives per image (FPPI)."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from ..annotations.holdout import DEFAULT_FALSE_ALARM_RATE, check_false_alarm_rate
from ..checkpoint.metadata import OTHER_CLASSES, ModelCard, ScoreThreshold
from ..errors import InputError
from ..ops.binomial import compute_confidence_interval, estimate_upper_quantile, get_min_sample_size
from .scoring import Evaluation

type Method = Literal["measured", "estimated", "false_per_image", "fixed"]

# However quiet the clean scans are, a measured threshold leaves the labelled scans at most this FPPI.
_MAX_FPPI = 10.0
# An estimated threshold keeps at least this fraction of the true positives that 1 FPPI keeps.
_MIN_RELATIVE_RECALL = 0.6
# Labelled scans' backgrounds resemble the training data more than clean scans do, so they are given a lower rate.
_BACKGROUND_RATE_RATIO = 0.7


class Calibration(TypedDict):
    """The keys of `ModelCard.calibration`. Rates are fractions."""

    method: Method
    false_alarm_rate: float | None  # the target
    observed_rate: float | None  # `clean_alarms / clean_count`
    interval: list[float] | None  # its 95% confidence interval
    clean_count: int  # the clean scans that were evaluated and not trained on
    clean_alarms: int  # those of them that alarm at the deployed thresholds
    limited: bool  # whether an estimate was lowered to keep `_MIN_RELATIVE_RECALL`
    trained_clean_digests: str  # space-separated, of the clean scans that the model was trained on


def calibrate_card(
    evaluation: Evaluation,
    card: ModelCard,
    *,
    false_alarm_rate: float | None = None,
    false_per_image: float | None = None,
) -> ModelCard:
    """Return `card` with `threshold` and `calibration` chosen on `evaluation`. `class_thresholds` is kept.

    Without a target the card's own applies, or `DEFAULT_FALSE_ALARM_RATE` if it has none. A fixed threshold is then
    kept, and so is a measured one if `evaluation` has too few clean scans to measure it again.

    Args:
        false_alarm_rate: the fraction of clean scans that may alarm.
        false_per_image: the FPPI that the labelled split may have.
    """
    check_target(false_alarm_rate, false_per_image)
    evaluation = exclude_trained_scans(evaluation, card)
    stored = _get_calibration(card)
    has_target = false_alarm_rate is not None or false_per_image is not None
    if not has_target and stored.get("method") == "false_per_image":
        false_per_image = card.false_per_image
    if false_per_image is not None:
        card = replace(card, false_per_image=false_per_image)
        return _record_calibration(
            evaluation, card, _compute_fppi_threshold(evaluation, false_per_image), "false_per_image"
        )

    rate = false_alarm_rate or stored.get("false_alarm_rate") or DEFAULT_FALSE_ALARM_RATE
    can_measure = evaluation.is_clean.sum() >= get_min_sample_size(rate)
    if not has_target and (stored.get("method") == "fixed" or (stored.get("method") == "measured" and not can_measure)):
        return card
    if can_measure:
        return _record_calibration(evaluation, card, _measure_threshold(evaluation, rate), "measured", rate)
    if not evaluation.has_objects.any():
        raise InputError(
            f"a false alarm rate of {rate:g} needs at least {get_min_sample_size(rate):,} clean scans that the model "
            f"was not trained on, or labelled objects to estimate it from; there are {evaluation.is_clean.sum():,}"
        )
    threshold, is_limited = _estimate_threshold(evaluation, rate)
    return _record_calibration(evaluation, card, threshold, "estimated", rate, is_limited)


def update_thresholds(
    evaluation: Evaluation,
    card: ModelCard,
    false_alarm_rate: float | None,
    false_per_image: float | None,
    score_thr: ScoreThreshold | None,
) -> ModelCard:
    """Return `card` with the thresholds that the arguments ask for. Without any, only a missing one is calibrated."""
    card = card.override_thresholds(score_thr)
    has_target = false_alarm_rate is not None or false_per_image is not None
    if has_target or (card.threshold is None and evaluation.has_objects.any()):
        return calibrate_card(evaluation, card, false_alarm_rate=false_alarm_rate, false_per_image=false_per_image)
    return card if score_thr is None else mark_fixed(evaluation, card)


def mark_fixed(evaluation: Evaluation | None, card: ModelCard) -> ModelCard:
    """Record that the thresholds of `card` were given, with the false alarm rate at them if there is an evaluation."""
    return _record_calibration(
        evaluation and exclude_trained_scans(evaluation, card), card, card.default_threshold, "fixed"
    )


def sets_all_classes(score_thr: ScoreThreshold | None) -> bool:
    return score_thr is not None and (not isinstance(score_thr, Mapping) or OTHER_CLASSES in score_thr)


def check_target(
    false_alarm_rate: float | None, false_per_image: float | None, score_thr: ScoreThreshold | None = None
) -> None:
    """Raise InputError unless at most one argument sets the threshold of all classes, and it is in range."""
    is_given = {
        "`false_alarm_rate`": false_alarm_rate is not None,
        "`false_per_image`": false_per_image is not None,
        "`score_thr` without a class name": sets_all_classes(score_thr),
    }
    if len(names := [name for name, value in is_given.items() if value]) > 1:
        raise InputError(f"{' and '.join(names)} each set the threshold; give only one")
    if false_alarm_rate is not None:
        check_false_alarm_rate(false_alarm_rate)
    if false_per_image is not None and not 0 <= false_per_image < math.inf:
        raise InputError(f"`false_per_image` must be finite and at least 0, not {false_per_image}")


def mark_trained_scans(card: ModelCard, clean_paths: Iterable[Path]) -> ModelCard:
    """Return `card` with the digests of clean scans that the model was trained on, which calibration then skips."""
    return _add_trained_digests(card, set(map(_compute_digest, clean_paths)))


def inherit_trained_scans(card: ModelCard, source_card: ModelCard | None) -> ModelCard:
    """Return `card` with the digests of `source_card`, whose weights the model is fine-tuned from."""
    return _add_trained_digests(card, _get_trained_digests(source_card)) if source_card else card


def _add_trained_digests(card: ModelCard, digests: set[str]) -> ModelCard:
    if not digests:
        return card
    text = " ".join(sorted(_get_trained_digests(card) | digests))
    return replace(card, calibration={**(card.calibration or {}), "trained_clean_digests": text})


def exclude_trained_scans(evaluation: Evaluation, card: ModelCard) -> Evaluation:
    """Drop the clean scans that the model was trained on: it alarms on them less often than on unseen ones."""
    is_trained = find_trained_scans(evaluation, card)
    if is_trained.all():
        raise InputError(f"the model was trained on all {len(is_trained):,} scans, so they cannot calibrate it")
    return evaluation.select_scans(~is_trained) if is_trained.any() else evaluation


def find_trained_scans(evaluation: Evaluation, card: ModelCard) -> np.ndarray:
    """(S,) whether each scan is a clean one that the model was trained on, by its content."""
    is_trained = np.zeros(len(evaluation.scans), bool)
    if digests := _get_trained_digests(card):
        for index in np.flatnonzero(evaluation.is_clean).tolist():
            is_trained[index] = _compute_digest(evaluation.scans[index].path) in digests
    return is_trained


def _get_calibration(card: ModelCard) -> dict[str, Any]:
    """The stored `Calibration`, whose keys may be missing. Formats 1 and 2 have none, and calibrated for FPPI."""
    return card.calibration or ({} if card.threshold is None else {"method": "false_per_image"})


def _get_trained_digests(card: ModelCard) -> set[str]:
    return set(_get_calibration(card).get("trained_clean_digests", "").split())


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:10]


def _compute_fppi_threshold(evaluation: Evaluation, false_per_image: float) -> float:
    """The stricter of the thresholds with and without the added clean scans, which would otherwise dilute the FPPI."""
    masks = evaluation.in_split, np.ones_like(evaluation.in_split)
    return max(replace(evaluation, in_split=mask, false_per_image=false_per_image).threshold for mask in masks)


def _get_order_statistic(scores: np.ndarray, higher_count: int) -> float:
    """The score that at most `higher_count` of `scores` exceed, or -inf if there are no more than that."""
    return float(np.sort(scores)[-1 - higher_count]) if higher_count < len(scores) else -math.inf


def _get_score_at_rate(top_scores: np.ndarray, rate: float) -> float:
    """The score above which scans like those of the (S, classes) `top_scores` are expected to alarm at `rate`."""
    return estimate_upper_quantile(top_scores.max(1), rate)


def _measure_threshold(evaluation: Evaluation, rate: float) -> float:
    score = _get_score_at_rate(evaluation.top_scores[evaluation.is_clean], rate)
    return evaluation.get_threshold_above(max(score, evaluation.get_score_at_fppi(_MAX_FPPI)))


def _estimate_threshold(evaluation: Evaluation, rate: float) -> tuple[float, bool]:
    """Treat the background of each labelled scan as a clean scan. Also returns whether the recall limit applied."""
    split = replace(evaluation.select_scans(evaluation.in_split), false_per_image=1.0)
    # Clean scans that are too few to measure on can only raise the estimate.
    clean_score = _get_score_at_rate(evaluation.top_scores[evaluation.is_clean], rate)
    score = max(_get_score_at_rate(split.background_scores, _BACKGROUND_RATE_RATIO * rate), clean_score)
    # Unlabelled objects look like false alarms with high scores, and would raise the estimate past most true positives.
    true_scores = split.matched_scores[~split.get_missed_at_fppi(1.0)]
    limit = _get_order_statistic(true_scores, math.ceil(_MIN_RELATIVE_RECALL * len(true_scores)))
    is_limited = -math.inf < limit < score
    return max(split.get_threshold_above(limit if is_limited else score), split.threshold), is_limited


def _record_calibration(
    evaluation: Evaluation | None,
    card: ModelCard,
    threshold: float,
    method: Method,
    rate: float | None = None,
    is_limited: bool = False,
) -> ModelCard:
    """Return `card` with `threshold`, and a `Calibration` that states what the clean scans do at it."""
    card = replace(card, threshold=threshold)
    alarms = np.zeros(0, bool) if evaluation is None else evaluation.apply_card(card).get_alarms()[evaluation.is_clean]
    alarm_count = int(alarms.sum())
    calibration = Calibration(
        method=method,
        false_alarm_rate=rate,
        observed_rate=alarm_count / len(alarms) if len(alarms) else None,
        interval=list(compute_confidence_interval(alarm_count, len(alarms))) if len(alarms) else None,
        clean_count=len(alarms),
        clean_alarms=alarm_count,
        limited=is_limited,
        trained_clean_digests=_get_calibration(card).get("trained_clean_digests", ""),
    )
    return replace(card, calibration=dict(calibration))


def describe_calibration(card: ModelCard) -> str:
    """State the deployed thresholds and how they were chosen."""
    if card.threshold is None:
        return "The model has no calibrated threshold."
    overrides = ", ".join(f"{name} {value:.3f}" for name, value in card.class_thresholds.items())
    text = f"The threshold is {card.threshold:.3f}" + (f" ({overrides})" if overrides else "")
    stored = _get_calibration(card)
    rate = stored.get("false_alarm_rate")
    match stored.get("method"):
        case "measured" if rate:
            text += f", measured for a false alarm rate of {100 * rate:g}%."
        case "estimated" if rate:
            text += (
                f", an estimate for a false alarm rate of {100 * rate:g}% from detections away from labelled objects. "
                f"Measuring it takes at least {get_min_sample_size(rate):,} clean scans that were not trained on."
            )
        case "false_per_image":
            text += f", chosen for {card.false_per_image:g} FPPI."
        case _:
            text += ", a fixed value."
    if stored.get("limited"):
        text += (
            " The estimate was lowered to keep recall, so the rate may be higher: detections away from the labels "
            "score as high as those on them, which means a weak model or unlabelled objects."
        )
    if stored.get("clean_count"):
        low, high = stored["interval"]
        text += (
            f" In calibration, {stored['clean_alarms']:,} of {stored['clean_count']:,} clean scans alarmed: "
            f"{stored['observed_rate']:.1%} (95% confidence interval {low:.1%} to {high:.1%})."
        )
        if rate and stored["observed_rate"] > rate and not stored["limited"]:
            text += " The per-class thresholds make that exceed the target."
    return text
