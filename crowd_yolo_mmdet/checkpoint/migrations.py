"""Upgrades the metadata of earlier format versions. Weights and graphs open unchanged."""

from collections.abc import Mapping
from typing import Any

VERSION = 3

# For each version, the keys that the next one adds, with the values that keep a stored model's behavior.
_ADDED_KEYS: dict[int, dict[str, Any]] = {
    1: {"max_factor": None},
    2: {"min_factor": None, "class_thresholds": {}, "calibration": None, "appearance": None},
}


def migrate_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `stored` at `VERSION`, or at its own version if that is unknown."""
    metadata = dict(stored)
    for version, added in _ADDED_KEYS.items():
        if metadata.get("version") == version:
            metadata |= {**added, "version": version + 1}
    return metadata
