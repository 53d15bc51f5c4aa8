"""Adding clean scans to a labelled split, and holding some out of training to measure the false alarm rate on."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..ops.binomial import get_min_sample_size
from ..records import AnnotatedImage

DEFAULT_FALSE_ALARM_RATE = 0.05
_EXPECTED_ALARMS = 10  # among the held-out scans; more scans than that are better spent on training
_BLOCK_COUNT = 5


def check_false_alarm_rate(false_alarm_rate: float) -> None:
    if not 0 < false_alarm_rate < 1:
        raise InputError(f"`false_alarm_rate` must be above 0 and below 1 (0.05 is 5%), not {false_alarm_rate}")


def get_holdout_size(scan_count: int, false_alarm_rate: float) -> int:
    """From a tenth to a half of the scans, or more where only that supports `false_alarm_rate`."""
    check_false_alarm_rate(false_alarm_rate)
    size = min(max(math.ceil(_EXPECTED_ALARMS / false_alarm_rate), scan_count // 10), scan_count // 2)
    min_size = get_min_sample_size(false_alarm_rate)
    return max(size, min_size) if scan_count >= min_size else size


def select_holdout(paths: Sequence[Path], false_alarm_rate: float) -> np.ndarray:
    """A mask of the `paths` to hold out, which depends only on their order by name.

    Consecutive files often show the same parcel, so the held-out files are contiguous blocks, evenly spaced.
    """
    order = sorted(range(len(paths)), key=lambda index: _get_natural_sort_key(paths[index]))
    blocks = np.array_split(np.array(order, int), _BLOCK_COUNT)
    sizes = map(len, np.array_split(range(get_holdout_size(len(paths), false_alarm_rate)), _BLOCK_COUNT))
    mask = np.zeros(len(paths), bool)
    for block, size in zip(blocks, sizes, strict=True):
        mask[block[len(block) - size :]] = True
    return mask


def number_clean_scans(
    clean_scans: Sequence[AnnotatedImage], labelled_scans: Sequence[AnnotatedImage]
) -> list[AnnotatedImage]:
    """The clean scans that are not among `labelled_scans`, with image ids that follow theirs."""
    labelled_paths = {scan.path.resolve() for scan in labelled_scans if not len(scan.boxes)}
    first_id = 1 + max((scan.image_id for scan in labelled_scans if isinstance(scan.image_id, int)), default=0)
    new_scans = (scan for scan in clean_scans if scan.path.resolve() not in labelled_paths)
    return [replace(scan, image_id=image_id) for image_id, scan in enumerate(new_scans, first_id)]


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Sorts `scan_9` before `scan_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]
