"""Extensions of MMEngine's Runner: time-budgeted loops, hooks, the optimizer and its precision."""

import mmdet  # noqa: F401 (first, because importing it imports this package's modules)

from . import hooks
from .loops import TimeBudgetIterTrainLoop, TimeBudgetTrainLoop
from .muon import MuonAdamW
from .precision import Bfloat16OptimWrapper

__all__ = ["Bfloat16OptimWrapper", "MuonAdamW", "TimeBudgetIterTrainLoop", "TimeBudgetTrainLoop", "hooks"]
