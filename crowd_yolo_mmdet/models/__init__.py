"""The detector and its components. Each can be used alone in another MMDetection config."""

import mmdet  # noqa: F401 (first, because importing it imports this package's modules)

from .backbone import TimmBackbone
from .detector import CrowdYOLOV3
from .heads.head import CrowdWeightedYOLOV3Head
from .neck import NASFPNYOLOV3Neck
from .preprocessor import AbsorbancePreprocessor
from .task_modules.coder import SideBBoxCoder
from .task_modules.pile_assigner import PileAssigner
from .task_modules.unique_anchor_assigner import UniqueAnchorAssigner

__all__ = [
    "AbsorbancePreprocessor",
    "CrowdWeightedYOLOV3Head",
    "CrowdYOLOV3",
    "NASFPNYOLOV3Neck",
    "PileAssigner",
    "SideBBoxCoder",
    "TimmBackbone",
    "UniqueAnchorAssigner",
]
