"""The data set, its transforms and its sampler."""

import mmdet  # noqa: F401 (first, because importing it imports this package's modules)

from .crop import ItemCrop
from .dataset import CrowdDataset
from .masks import AddInstanceMasks
from .sampler import RareClassSampler
from .transforms import ImInfoResize, LoadCrowdAnnotations, LoadScan, PackCrowdInputs
from .transmission import OverlayCrops, OverlayItems, VaryThickness

__all__ = [
    "AddInstanceMasks",
    "CrowdDataset",
    "ImInfoResize",
    "ItemCrop",
    "LoadCrowdAnnotations",
    "LoadScan",
    "OverlayCrops",
    "OverlayItems",
    "PackCrowdInputs",
    "RareClassSampler",
    "VaryThickness",
]
