"""Strengthens the augmentation as the training images repeat."""

from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop

from ...datasets.augmentation import ScalableAugmentation
from ...datasets.inspection import iter_transforms


@HOOKS.register_module()
class AugmentationRampHook(Hook):
    """Raises the strength of each `ScalableAugmentation` from 0 to 1, in proportion to the passes over the data.

    Augmentation prevents memorization but slows learning. A model cannot memorize what it has seen only a few times, so
    a short run gets little of it, and a long run or a small data set gets all of it.

    The strength changes only between epochs, when no batch is prefetched, so a seed still repeats a run.

    Args:
        pass_count: The number of passes over the data after which the strength is 1.
    """

    def __init__(self, pass_count: float = 200) -> None:
        if not pass_count > 0:
            raise ValueError(f"pass_count must be positive, not {pass_count}")
        self.pass_count = pass_count

    def before_train(self, runner: Any) -> None:
        self._strength = torch.ones(()).share_memory_()
        # An iteration-based loop has a single epoch, in which the strength could never rise.
        if isinstance(runner.train_loop, EpochBasedTrainLoop):
            for transform in iter_transforms(runner.train_dataloader.dataset):
                if isinstance(transform, ScalableAugmentation):
                    transform.strength = self._strength

    def before_train_epoch(self, runner: Any) -> None:
        self._strength.fill_(min(runner.iter / len(runner.train_dataloader) / self.pass_count, 1))
