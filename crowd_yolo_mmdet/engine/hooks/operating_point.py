"""Calibrating the deployed threshold on the results of the last validation."""

from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from ...datasets.inspection import list_clean_infos
from ...errors import InputError
from ...evaluation import metric as metrics_module  # a module, which is still loading if it is what imported mmdet
from ...evaluation.calibration import calibrate_card, check_target, describe_calibration, mark_trained_scans
from ..model_card import get_model_card, set_model_card


@HOOKS.register_module()
class OperatingPointHook(Hook):
    """Sets the threshold of the run's model card after each validation, from its `CrowdMetric`.

    Args:
        false_alarm_rate: the fraction of clean scans that may alarm; 0.05 by default.
        false_per_image: calibrate for this many false positives per image instead.
    """

    def __init__(self, false_alarm_rate: float | None = None, false_per_image: float | None = None) -> None:
        check_target(false_alarm_rate, false_per_image)
        self.false_alarm_rate = false_alarm_rate
        self.false_per_image = false_per_image
        self._clean_paths: set[Path] = set()

    def before_train(self, runner: Any) -> None:
        if runner.rank == 0 and metrics_module.find_crowd_metric(runner.val_loop) is not None:
            self._clean_paths = {Path(info["img_path"]) for info in list_clean_infos(runner.train_dataloader.dataset)}

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        metric = metrics_module.find_crowd_metric(runner.val_loop)
        card = get_model_card(runner)
        if metric is None or metric.evaluation is None or card is None:  # only the main process has an evaluation
            return
        card = mark_trained_scans(card, self._clean_paths)
        false_per_image = self.false_per_image
        if false_per_image is None and self.false_alarm_rate is None and metric.false_per_image != 1:
            false_per_image = metric.false_per_image  # a config that sets it on the metric asks for that threshold
        try:
            card = calibrate_card(
                metric.evaluation, card, false_alarm_rate=self.false_alarm_rate, false_per_image=false_per_image
            )
        except InputError as error:  # a validation split without objects must not cost the trained model
            runner.logger.warning(f"The threshold was not calibrated: {error}")
            return
        self._clean_paths = set()  # the card has their digests now
        set_model_card(runner, card)
        metric.evaluation = metric.evaluation.apply_card(card)
        runner.logger.info(describe_calibration(card))
