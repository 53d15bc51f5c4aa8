"""A validated data set."""

from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from ..records import AnnotatedImage
from .diagnostics import Diagnostic


@dataclass
class LabelSet:
    paths: tuple[Path, ...]  # what was read
    format: str  # "COCO", "VOC", "YOLO", "LabelMe", "DOTA" or "OPIXray"; several are joined by " + "
    classes: tuple[str, ...]
    splits: dict[str, list[AnnotatedImage]]  # "train", "val", "test", and "unsplit" for scans that are in none
    diagnostics: list[Diagnostic]
    # COCO's category ids by split, then by class: each file numbers the classes in its own way.
    coco_category_ids: dict[str, dict[str, int | str]] = field(default_factory=dict)

    @property
    def scans(self) -> list[AnnotatedImage]:
        """Every scan, once."""
        return list({scan.path: scan for scans in self.splits.values() for scan in scans}.values())

    def get_category_ids(self, names: tuple[str, ...], split: str) -> tuple[int | str, ...]:
        """Return the ids that a split's COCO file gives to `names`. Any other class gets the next unused id."""
        ids = self.coco_category_ids.get(split, {})
        unused_ids = count(max((key for key in ids.values() if isinstance(key, int)), default=-1) + 1)
        return tuple(ids[name] if name in ids else next(unused_ids) for name in names)

    def get_diagnostics(self, split: str) -> list[Diagnostic]:
        """Return the diagnostics of one split's files, and of the files that all splits share."""
        return [diagnostic for diagnostic in self.diagnostics if split in (diagnostic.splits or (split,))]


def assign_image_ids(scans: list[AnnotatedImage], keep_unique_ids: bool) -> list[AnnotatedImage]:
    """Give each scan its index as its id, unless `keep_unique_ids` is set and the existing ids are unique."""
    if keep_unique_ids and len({scan.image_id for scan in scans}) == len(scans):
        return scans
    return [replace(scan, image_id=index) for index, scan in enumerate(scans)]
