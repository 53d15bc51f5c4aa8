"""Finds the model's false alarms on the clean training scans, so that it trains on them."""

from copy import deepcopy
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook

from ...datasets.crop import ItemCrop
from ...datasets.hard_negatives import SampleHardNegative
from ...datasets.inspection import list_clean_infos


@HOOKS.register_module()
class HardNegativeMiningHook(Hook):
    """Between epochs, runs the model on the training scans without objects, in turn, and records its detections.

    The highest scores on clean scans set the deployed threshold, and they come from a few look-alikes that a random
    crop rarely contains. Scans with objects are not mined, since an unlabelled object would be the first thing found.

    The hook acts in an epoch-based loop, if the training pipeline has an `ItemCrop`, the run has a validation pipeline,
    and neither data set is wrapped.

    Args:
        probability: The fraction of the clean scans' crops that are placed on a recorded detection.
        crops_per_scan: One scan is mined for this many training crops, which bounds the time that mining takes.
    """

    def __init__(self, probability: float = 0.5, crops_per_scan: float = 100) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must be from 0 to 1, not {probability}")
        if not crops_per_scan > 0:
            raise ValueError(f"crops_per_scan must be positive, not {crops_per_scan}")
        self.probability = probability
        self.crops_per_scan = crops_per_scan
        self._sampler: SampleHardNegative | None = None
        self._mined_count = 0  # not stored, so a resumed run rebuilds its records at once

    def before_train(self, runner: Any) -> None:
        dataset = runner.train_dataloader.dataset
        transforms = getattr(getattr(dataset, "pipeline", None), "transforms", [])
        if runner.val_loop is None or not any(isinstance(transform, ItemCrop) for transform in transforms):
            return
        if hasattr(runner.val_dataloader.dataset, "pipeline") and (clean_infos := list_clean_infos(dataset)):
            self._sampler = SampleHardNegative(clean_infos, self.probability)
            transforms.insert(0, self._sampler)

    @torch.no_grad()
    def before_train_epoch(self, runner: Any) -> None:
        if self._sampler is None:
            return
        loader, clean_infos = runner.train_dataloader, self._sampler.clean_infos
        crop_count = runner.iter / len(loader) * len(loader.dataset) / runner.world_size  # of this process
        due_count = int(crop_count / self.crops_per_scan)
        runner.model.eval()  # the loop sets the training mode after this hook
        for count in range(self._mined_count, due_count)[-len(clean_infos) :]:
            scan_index = count % len(clean_infos)
            sample = runner.val_dataloader.dataset.pipeline(deepcopy(clean_infos[scan_index]))
            detections = runner.model.val_step(pseudo_collate([sample]))[0].pred_instances
            self._sampler.record_false_positives(scan_index, detections.bboxes, detections.scores)
        self._mined_count = due_count
