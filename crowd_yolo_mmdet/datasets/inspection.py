"""Reads the contents of any MMEngine data set, wrapped or not."""

from collections.abc import Iterator
from typing import Any


def iter_transforms(dataset: Any) -> Iterator[Any]:
    """Yield the transforms of a data set and of those that it wraps."""
    yield from getattr(getattr(dataset, "pipeline", None), "transforms", ())
    for child in getattr(dataset, "datasets", [dataset.dataset] if hasattr(dataset, "dataset") else []):
        yield from iter_transforms(child)


def list_clean_infos(dataset: Any) -> list[dict]:
    """Return the data infos of the scans without any box."""
    return [info for info in map(dataset.get_data_info, range(len(dataset))) if not info.get("instances")]
