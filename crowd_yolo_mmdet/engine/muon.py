"""An optimizer that converges in fewer iterations than AdamW, which matters under a short time budget.

torch's Muon takes no convolution weights. It and timm's orthogonalize one matrix at a time in bfloat16, which most CPUs
only emulate, and neither reads the state in stored runs.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor

# Five steps of this quintic bring a matrix's singular values near 1 (Jordan et al., 2024).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_MIN_CHANNELS = 32


def orthogonalize(matrices: Tensor) -> Tensor:
    """Approximate U V^T for each U S V^T of a (count, rows, columns) batch.

    The steps run on the small Gram matrix, and only their product is applied to the whole.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    gram, product = x @ x.mT, x.new_empty(0)
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor @ product if step else factor
        if step < _NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor
    x = product @ x
    return x.mT if is_tall else x


def _uses_muon(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= _MIN_CHANNELS


def _merge_param_groups(params: Iterable) -> list[dict]:
    """Merge groups of equal settings. MMEngine makes one for each parameter, and each adds overhead to every step."""
    groups: dict[str, dict] = {}
    for entry in params:
        group = dict(entry) if isinstance(entry, dict) else {"params": [entry]}
        weights = group.pop("params")
        groups.setdefault(repr(sorted(group.items())), {**group, "params": []})["params"].extend(weights)
    return list(groups.values())


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Muon for weights that mix many channels, scaled to use AdamW's learning rate; AdamW for the others."""

    def __init__(self, params: Iterable, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(_merge_param_groups(params), foreach=True, **kwargs)
        self.momentum = momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and _uses_muon(weight):
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                updates = orthogonalize(torch.stack([self._update_momentum(weight) for weight in weights]).flatten(2))
                step_size = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                        update.reshape(weight.shape), alpha=step_size
                    )
                    weight.grad = None  # so that AdamW skips it
        super().step()

    def _update_momentum(self, weight: Any) -> Tensor:
        """Update the velocity, and return the gradient with Nesterov momentum."""
        state = self.state[weight]
        if not state:
            state.update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
        return weight.grad.lerp(state["velocity"].lerp_(weight.grad, 1 - self.momentum), self.momentum)
