"""Ends training with weaker augmentation, on images that are closer to those at test time."""

from typing import Any

from mmdet.engine.hooks import PipelineSwitchHook
from mmdet.registry import HOOKS

from ...datasets.crop import ItemCrop
from ...datasets.transmission import OverlayCrops, OverlayItems
from ...ops.im_info import STRIDE


@HOOKS.register_module()
class LastPhaseHook(PipelineSwitchHook):
    """For the last epochs, removes the overlay transforms, and makes `ItemCrop` larger and upright.

    It edits the pipeline that is in use, so a config that changes the pipeline has nothing to repeat here.

    Args:
        share: The fraction of the schedule's epochs in the last phase.
        growth: The factor on the crop's edge length.
    """

    def __init__(self, share: float = 0.25, growth: float = 1.5) -> None:
        super().__init__(switch_epoch=float("inf"), switch_pipeline=[])
        self.share = share
        self.growth = growth

    def before_train_epoch(self, runner: Any) -> None:
        pipeline = getattr(runner.train_dataloader.dataset, "pipeline", None)  # a wrapper has none
        if pipeline and not self.switch_pipeline and runner.epoch >= (1 - self.share) * runner.max_epochs:
            self.switch_epoch = runner.epoch
            self.switch_pipeline: list = [
                transform for transform in pipeline.transforms if not isinstance(transform, OverlayCrops | OverlayItems)
            ]
            for transform in self.switch_pipeline:
                if isinstance(transform, ItemCrop):
                    transform.size = STRIDE * round(transform.size * self.growth / STRIDE)
                    transform.tilt = 0
        super().before_train_epoch(runner)
