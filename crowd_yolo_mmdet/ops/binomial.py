"""Quantiles and exact binomial bounds for a rate that is measured on a finite sample."""

import math

import numpy as np
from scipy.special import betaincinv

CONFIDENCE = 0.8  # for `get_min_sample_size`


def get_min_sample_size(rate: float) -> int:
    """The fewest samples that, with no event among them, bound the true rate by `rate` at `CONFIDENCE`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-rate))


def estimate_upper_quantile(scores: np.ndarray, rate: float) -> float:
    """The score that unseen samples exceed at an expected rate of `rate`, or -inf without `scores`.

    An unseen score exceeds the kth highest of n with probability k / (n + 1), so this interpolates at that rank. At
    most `rate` of `scores` themselves exceed it. A margin would cost missed objects, which are worse than false alarms.
    """
    if not len(scores):
        return -math.inf
    rank = np.clip(round(rate * (len(scores) + 1), 6), 1, math.floor(round(rate * len(scores), 6)) + 1)
    higher, lower = np.sort(scores)[[-math.floor(rank), -math.ceil(rank)]].tolist()
    return lower if lower == -math.inf else float(higher + rank % 1 * (lower - higher))


def compute_confidence_interval(count: int, sample_size: int) -> tuple[float, float]:
    """The two-sided 95% Clopper-Pearson interval of the rate, for `count` events in `sample_size` samples."""
    low = betaincinv(count, sample_size - count + 1, 0.025) if count else 0.0
    high = betaincinv(count + 1, sample_size - count, 0.975) if count < sample_size else 1.0
    return float(low), float(high)
