"""Directs training crops to the regions of clean scans on which the model raises false alarms."""

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from numpy import random  # seeded by MMEngine, in each worker
from torch import Tensor

from .crop import TARGET_BOX_KEY, choose_index

_MAX_BOXES_PER_SCAN = 4


class SampleHardNegative(BaseTransform):
    """Replaces a clean scan by the one of a recorded false positive, and makes that box the target of `ItemCrop`.

    A false positive is sampled in proportion to its squared score. Scans with objects pass unchanged, so they keep
    their share of the crops. `HardNegativeMiningHook` puts this transform first in the pipeline. The records are in
    shared memory, so the data loader's workers see each update.

    Args:
        clean_infos: the data infos of the scans without objects.
        probability: that a clean scan is replaced.
    """

    def __init__(self, clean_infos: list[dict], probability: float) -> None:
        self.clean_infos = clean_infos
        self.probability = probability
        self._boxes = torch.zeros(len(clean_infos), _MAX_BOXES_PER_SCAN, 4).share_memory_()
        self._weights = torch.zeros(len(clean_infos), _MAX_BOXES_PER_SCAN).share_memory_()

    def record_false_positives(self, scan_index: int, boxes: Tensor, scores: Tensor) -> None:
        """Replace the records of `clean_infos[scan_index]` by the best-scoring of `boxes`, in the scan's pixels."""
        scores, rows = scores.topk(min(len(scores), _MAX_BOXES_PER_SCAN))
        self._weights[scan_index] = 0
        self._weights[scan_index, : len(rows)] = scores**2
        self._boxes[scan_index, : len(rows)] = boxes[rows]

    def transform(self, results: dict) -> dict:
        if results.get("instances"):
            return results
        replace_draw, box_draw = random.random(2).tolist()
        weights = self._weights.numpy()
        if replace_draw >= self.probability or not weights.any():
            return results
        scan_index, row = np.unravel_index(choose_index(weights, box_draw), weights.shape)
        return {**results, **self.clean_infos[scan_index], TARGET_BOX_KEY: self._boxes.numpy()[scan_index, row].copy()}
