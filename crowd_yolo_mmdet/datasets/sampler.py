"""Oversamples images with rare classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler


@DATA_SAMPLERS.register_module()
class RareClassSampler(DefaultSampler):
    """Weighs an image by (fraction of images with its rarest class) ** -power. An epoch keeps its length."""

    def __init__(self, dataset: Any, power: float = 0.5, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        image_labels = [np.unique(dataset.get_cat_ids(index)).astype(int) for index in range(len(dataset))]
        counts = np.bincount(np.concatenate(image_labels), minlength=1).clip(min=1)
        weights = (counts.max() / counts) ** power
        self.weights = np.array([weights[labels].max(initial=1) for labels in image_labels])

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        # Evenly spaced draws give each image its expected count, rounded up or down.
        draws = (np.arange(self.total_size) + random.random()) * self.weights.sum() / self.total_size
        indices = np.searchsorted(self.weights.cumsum(), draws).clip(max=len(self.weights) - 1)
        return iter(random.permutation(indices)[self.rank :: self.world_size].tolist())
