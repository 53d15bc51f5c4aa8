"""Decides between boxes that request the same anchor, without leaving the device."""

import torch
from torch import Tensor


def resolve_anchor_conflicts(anchor_indices: Tensor, requested: Tensor, priority: Tensor, anchor_count: int) -> Tensor:
    """Grant each anchor to the request with the highest priority; among equal ones, to the first.

    Args:
        anchor_indices: (T, K), numbered across the batch and below `anchor_count`.
        requested: (T, K) bool.
        priority: (T, K), 0 or more.

    Returns:
        (T, K) bool: the granted requests.
    """
    # The bit pattern of a non-negative float increases with its value.
    positions = torch.arange(priority.numel(), 0, -1, device=priority.device).view_as(priority)
    sort_keys = torch.where(requested, (priority.float().view(torch.int32).long() << 32) + positions, -1)
    highest = sort_keys.new_empty(anchor_count)
    highest.scatter_reduce_(0, anchor_indices.flatten(), sort_keys.flatten(), "amax", include_self=False)
    return requested & (sort_keys == highest[anchor_indices])
