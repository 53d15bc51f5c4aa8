"""`evaluate_detector`: a model's metrics on labelled scans, with its result file, pictures and report."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from ..checkpoint.metadata import ModelCard, ScoreThreshold
from ..errors import InputError
from ..evaluation.calibration import check_target, find_trained_scans, update_thresholds
from ..evaluation.scoring import Evaluation, evaluate
from ..io.files import OutputKind, check_output_directory, check_output_file, get_relative_names
from ..io.images import read_image
from ..io.results import ResultWriter, read_results
from .measuring import Backend, DataPaths, Measurement, check_model_output, is_export, measure_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate_detector`.

    Attributes:
        metrics: `Evaluation.compute_metrics`, as percentages. Empty if there is no `evaluation`.
        other_metrics: The results of the config's other evaluators, under their own names.
        evaluation: Each scan's ground truth, detections and matches. None off the main process, and for a config
            that scores no boxes.
        card: The model's metadata, with the thresholds at which it was evaluated.
    """

    metrics: dict[str, float]
    other_metrics: dict[str, float]
    evaluation: Evaluation | None
    card: ModelCard


def evaluate_detector(
    model: str | Path,
    *,
    config: str | Path | None = None,
    data: DataPaths | None = None,
    clean: str | Path | None = None,
    split: str | None = None,
    backend: Backend | None = None,
    false_alarm_rate: float | None = None,
    false_per_image: float | None = None,
    score_thr: ScoreThreshold | None = None,
    bit_depth: int | None = None,
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
    report: str | Path | None = None,
    compare: str | Path | None = None,
    save: str | Path | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    work_dir: str | Path | None = None,
    launcher: str = "none",
) -> EvaluationResult:
    """Evaluate a model at its deployed thresholds.

    Args:
        model: A `model.pth`, an exported `.onnx` file, or with `config` any MMDetection checkpoint.
        config: A config file, or the name of a built-in one. Without it the model runs as it describes itself.
        data: One or several labelled data sets. By default the config's own, or else the synthetic parcels.
        clean: A directory of scans without restricted objects, for the false alarm rate.
        split: "train", "val", "test" or "all". By default "test" if `data` has one, and otherwise "val".
        backend: "detector" runs the model as deployed, and "mmengine" runs the config's test loop. By default the
            former, unless the config has a model, pipeline, metric or hook that only the latter can run.
        false_alarm_rate: Calibrate the threshold for this rate on these scans, instead of using the stored one.
        false_per_image: Calibrate it for this FPPI instead. The miss rates at 1 FPPI are then computed there too.
        score_thr: Thresholds to use instead of the stored ones: one for all classes, or by class name.
        bit_depth: Of images deeper than 8 bits. By default the model's.
        out: A JSON file for the detections, as COCO results.
        show_dir: A directory for a picture of each scan's detections.
        report: A directory for the HTML report.
        compare: Another model's `out` file, to add to the report.
        save: A file for the model with the thresholds at which it was evaluated.
        cfg_options: Overrides of the config, by dotted key.
        work_dir: A directory for the log of MMEngine's loop, which this selects.
        launcher: MMEngine's launcher, for several processes.
    """
    model = Path(model)
    check_target(false_alarm_rate, false_per_image, score_thr)
    if backend not in (None, *get_args(Backend.__value__)):
        raise InputError(f"`backend` must be detector or mmengine, not {backend!r}")
    _check_outputs(model, out, show_dir, report, compare, save)
    if config is not None and not is_export(model):
        from .measuring_config import measure_config

        measurement = measure_config(
            config,
            model,
            data=data,
            clean=clean,
            split=split,
            bit_depth=bit_depth,
            false_per_image=false_per_image,
            backend=backend,
            cfg_options=cfg_options,
            work_dir=work_dir,
            launcher=launcher,
        )
    else:
        is_given = {
            "`backend=mmengine`": backend == "mmengine",
            "`cfg_options`": cfg_options,
            "`work_dir`": work_dir,
            "`launcher`": launcher != "none",
        }
        if name := next((name for name, value in is_given.items() if value), None):
            raise InputError(f"{name} needs a config and a checkpoint, but {model} is run as it describes itself")
        data, split = (data, split) if data is not None else _get_default_data(config, split)
        measurement = measure_model(
            model,
            data=data,
            clean=clean,
            split=split,
            prefer_test=True,
            bit_depth=bit_depth,
            score_thr=score_thr,
            false_per_image=false_per_image,
        )

    card = measurement.card
    if measurement.evaluation is None:
        if measurement.is_main_process and (out or show_dir or report or save):
            raise InputError(f"{config}: its evaluator scores no boxes, so there are no detections to write")
        return EvaluationResult({}, measurement.other_metrics if measurement.is_main_process else {}, None, card)
    card = update_thresholds(measurement.evaluation, card, false_alarm_rate, false_per_image, score_thr)
    evaluation = measurement.evaluation.apply_card(card)
    if trained_count := find_trained_scans(evaluation, card).sum():
        logger.warning(
            f"the model was trained on {trained_count:,} of these clean scans, so their false alarm rate is optimistic"
        )
    if save:
        measurement.write_model(Path(save), card)
        logger.info(f"Model: {save}")
    bit_depth = bit_depth or card.bit_depth
    if out:
        _write_results(Path(out), evaluation, measurement)
    if show_dir:
        _write_pictures(Path(show_dir), evaluation, bit_depth)
    if report:
        _write_report(Path(report), evaluation, bit_depth, model, Path(compare) if compare else None)
    return EvaluationResult(evaluation.compute_metrics(), measurement.other_metrics, evaluation, card)


def _check_outputs(model: Path, *paths: str | Path | None) -> None:
    out, show_dir, report, compare, save = (Path(path) if path else None for path in paths)
    if compare and not report:
        raise InputError("`compare` adds to the report, so it needs `report`")
    if compare and not compare.is_file():
        raise InputError(f"{compare}: no such file")
    if save:
        check_model_output(model, save)
    if show_dir:
        check_output_directory(show_dir)
    report_path = None
    if report:
        from ..evaluation.report import check_report_path

        report_path = check_report_path(report)
    if out:
        check_output_file(out, OutputKind.RESULTS, [model, compare, save, show_dir, report, report_path])


def _get_default_data(config: str | Path | None, split: str | None) -> tuple[DataPaths, str | None]:
    from ..datasets.synthetic import get_parcels_directory
    from .measuring_config import read_test_data

    data, config_split = (None, None) if config is None else read_test_data(config)
    if data is None:
        logger.info("No `data` was given, so this run uses the built-in synthetic parcels.")
    return data or get_parcels_directory(), split or config_split


def _write_results(path: Path, evaluation: Evaluation, measurement: Measurement) -> None:
    names = get_relative_names([scan.path for scan in evaluation.scans])
    with ResultWriter(path, measurement.category_ids) as writer:
        for name, scan, detections in zip(names, evaluation.scans, evaluation.detections, strict=True):
            writer.add(name, scan.image_id, detections)
    logger.info(f"Detections: {path}")


def _write_pictures(directory: Path, evaluation: Evaluation, bit_depth: int) -> None:
    from ..visualization.writer import PictureWriter

    writer = PictureWriter(directory)
    for index, scan in enumerate(evaluation.scans):
        writer.add(scan.path, read_image(scan.path, bit_depth), evaluation.get_deployed_detections(index))
    logger.info(f"Pictures: {directory}")


def _write_report(directory: Path, evaluation: Evaluation, bit_depth: int, model: Path, compare: Path | None) -> None:
    from ..evaluation.report import write_report

    other = None
    if compare is not None:
        scans, classes = evaluation.scans, evaluation.classes
        detections = read_results(compare, scans, classes)
        other = evaluate(scans, detections, classes, evaluation.false_per_image, in_split=evaluation.in_split)
    names = model.name, compare.name if compare else ""
    logger.info(f"Report: {write_report(directory, evaluation, bit_depth, other, names)}")
