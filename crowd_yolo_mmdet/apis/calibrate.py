"""`calibrate_detector`: a copy of a checkpoint or an export with new thresholds."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from ..annotations.holdout import DEFAULT_FALSE_ALARM_RATE
from ..checkpoint.metadata import ModelCard, ScoreThreshold
from ..errors import InputError
from ..evaluation.analysis import OperatingPoint, sweep_thresholds
from ..evaluation.calibration import (
    check_target,
    exclude_trained_scans,
    mark_fixed,
    sets_all_classes,
    update_thresholds,
)
from ..evaluation.scoring import Evaluation
from ..export.graph import read_graph
from .measuring import DataPaths, Measurement, check_model_output, is_export, measure_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationResult:
    """The result of `calibrate_detector`.

    Attributes:
        card: The new model's metadata, with its `threshold`, `class_thresholds` and `calibration`.
        previous_card: The original model's.
        operating_points: What a range of thresholds gives, the new and the previous one included.
        evaluation: At the new thresholds. None, and no `operating_points`, if no scans were given.
    """

    card: ModelCard
    previous_card: ModelCard
    operating_points: list[OperatingPoint]
    evaluation: Evaluation | None


def calibrate_detector(
    model: str | Path,
    out: str | Path | None = None,
    *,
    data: DataPaths | None = None,
    clean: str | Path | None = None,
    split: str | None = None,
    false_alarm_rate: float | None = None,
    false_per_image: float | None = None,
    score_thr: ScoreThreshold | None = None,
    reset_class_thresholds: bool = False,
    bit_depth: int | None = None,
    config: str | Path | None = None,
) -> CalibrationResult:
    """Choose a model's thresholds again. An export needs no torch.

    Args:
        model: A `model.pth` or an exported `.onnx` file.
        out: The file for the calibrated copy, in the same format. Without it nothing is written.
        data: One or several labelled data sets.
        clean: A directory of scans without restricted objects. Those that the model was trained on are left out.
        split: The split of `data`; by default "val", or "test" if that is the only one.
        false_alarm_rate: The fraction of clean scans that may alarm. By default the model's target, or else 0.05.
        false_per_image: Calibrate for this FPPI instead.
        score_thr: Fixed thresholds by class name, which override the calibrated one; or one for all classes, which
            replaces it. With no scans, only these are set.
        reset_class_thresholds: Drop the model's own per-class thresholds.
        bit_depth: Of images deeper than 8 bits. By default the model's.
        config: The config of a checkpoint that does not run without one.
    """
    model = Path(model)
    check_target(false_alarm_rate, false_per_image, score_thr)
    has_scans = data is not None or clean is not None
    has_target = false_alarm_rate is not None or false_per_image is not None
    if not has_scans and (has_target or (score_thr is None and not reset_class_thresholds)):
        raise InputError("calibration needs scans: give `data`, `clean` or both")
    if out is not None:
        check_model_output(model, Path(out))
    if not has_scans:
        card = _read_card(model)
        measurement = Measurement(model, card, card.category_ids, None)
    elif config is None or is_export(model):
        measurement = measure_model(
            model, data=data, clean=clean, split=split, prefer_test=False, bit_depth=bit_depth, score_thr=score_thr
        )
    else:
        from .measuring_config import measure_config

        measurement = measure_config(config, model, data=data, clean=clean, split=split or "val", bit_depth=bit_depth)
        if measurement.evaluation is None:
            raise InputError(f"{config}: its evaluator scores no boxes, so there is no threshold to calibrate")

    previous_card = measurement.card
    card = replace(previous_card, class_thresholds={}) if reset_class_thresholds else previous_card
    card = replace(card, appearance=card.appearance or measurement.appearance)  # formats 1 and 2 have none
    evaluation = measurement.evaluation
    if evaluation is None:
        card = mark_fixed(None, card.override_thresholds(score_thr))
    else:
        scan_count = len(evaluation.scans)
        evaluation = exclude_trained_scans(evaluation, card)
        if trained_count := scan_count - len(evaluation.scans):
            logger.info(f"The model was trained on {trained_count:,} of the clean scans, which are left out.")
        stored = card.calibration or {}
        # Setting one class's threshold is no reason to replace a measured threshold by an estimate.
        keeps_measured = score_thr is not None and clean is None and stored.get("method") == "measured"
        if not (has_target or keeps_measured or sets_all_classes(score_thr)):
            false_alarm_rate = stored.get("false_alarm_rate") or DEFAULT_FALSE_ALARM_RATE
        card = update_thresholds(evaluation, card, false_alarm_rate, false_per_image, score_thr)
    if out is not None:
        measurement.write_model(Path(out), card)
        logger.info(f"Model: {out}")
    if evaluation is None:
        return CalibrationResult(card, previous_card, [], None)
    evaluation = evaluation.apply_card(card)
    points = sweep_thresholds(evaluation, [card.default_threshold, previous_card.default_threshold])
    return CalibrationResult(card, previous_card, points, evaluation)


def _read_card(model: Path) -> ModelCard:
    if is_export(model):
        return read_graph(model)[1]
    from ..checkpoint.file import Checkpoint

    if (card := Checkpoint.read(model).card) is None:
        raise InputError(f"{model}: an MMDetection checkpoint has no thresholds; give its `config` and `data`")
    return card
