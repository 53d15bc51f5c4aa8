"""Registered hooks. Each also works under MMDetection's own scripts."""

from .augmentation_ramp import AugmentationRampHook
from .checkpoint import ModelFileHook, ResumeHook, SparseCheckpointHook
from .cpu_tuning import CpuTuningHook
from .curves import TrainingCurvesHook
from .finite_loss import FiniteLossHook
from .hard_negative_mining import HardNegativeMiningHook
from .last_phase import LastPhaseHook
from .operating_point import OperatingPointHook
from .progress import ProgressHook
from .runtime_info import DeferredRuntimeInfoHook

__all__ = [
    "AugmentationRampHook",
    "CpuTuningHook",
    "DeferredRuntimeInfoHook",
    "FiniteLossHook",
    "HardNegativeMiningHook",
    "LastPhaseHook",
    "ModelFileHook",
    "OperatingPointHook",
    "ProgressHook",
    "ResumeHook",
    "SparseCheckpointHook",
    "TrainingCurvesHook",
]
