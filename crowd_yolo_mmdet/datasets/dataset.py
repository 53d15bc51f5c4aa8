"""Labelled scans in any supported format, as an MMDetection data set."""

import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from mmengine.logging import print_log

from ..annotations import load_clean_images, load_split, summarize_diagnostics
from ..annotations.holdout import DEFAULT_FALSE_ALARM_RATE, number_clean_scans, select_holdout
from ..errors import InputError
from ..records import AnnotatedImage
from .synthetic import get_parcels_directory

_CLEAN_PARTS = ("all", "train", "val")


@DATASETS.register_module()
class CrowdDataset(BaseDetDataset):
    """Finds the format, classes and images from the path. Images without boxes are kept.

    Beyond MMDetection's keys, each data info has `bit_depth` and `is_clean` (whether the scan is from `clean`), and
    each instance has `crowd` and `polygon` ((K, 2) vertices, or None).

    Args:
        data_root: a data set's directory or label file, or a list of them. Without it and `ann_file`, the synthetic
            parcels.
        ann_file: one label file, taken whole.
        split: by default "val" in test mode, and otherwise "train".
        metainfo: its `classes`, if given, set the order of the labels. They are matched by name.
        clean: a directory of unlabelled scans that hold no restricted object.
        clean_part: which of those to add: "all", "val" (those held out for calibration) or "train" (the rest).
        false_alarm_rate: the calibration target, which determines how many clean scans are held out.
        bit_depth: of images deeper than 8 bits.
    """

    def __init__(
        self,
        data_root: str | Sequence[str] | None = None,
        ann_file: str = "",
        split: str | None = None,
        clean: str | None = None,
        clean_part: str = "all",
        bit_depth: int = 16,
        false_alarm_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        if clean_part not in _CLEAN_PARTS:
            raise InputError(f"`clean_part` must be one of {', '.join(_CLEAN_PARTS)}, not {clean_part!r}")
        self.split = split or ("all" if ann_file else "val" if kwargs.get("test_mode") else "train")
        self.clean = clean
        self.clean_part = clean_part
        self.bit_depth = bit_depth
        self.false_alarm_rate = false_alarm_rate or DEFAULT_FALSE_ALARM_RATE
        self._source = data_root
        # The base class joins `data_root` to `ann_file`, so it takes only a single path.
        is_list = isinstance(data_root, list | tuple)
        super().__init__(data_root=None if is_list else data_root, ann_file=ann_file, **kwargs)

    def load_data_list(self) -> list[dict]:
        source = self.ann_file or (get_parcels_directory() if self._source is None else self._source)
        split = load_split(source, self.split, self._metainfo.get("classes"))
        for notice in summarize_diagnostics(split.notices):
            print_log(notice, "current", logging.WARNING)
        self._metainfo.update(classes=tuple(split.classes), category_ids=tuple(split.category_ids))
        data_list = [self._create_data_info(scan, is_clean=False) for scan in split.scans]
        if self.clean is not None:
            # Metrics get the metainfo whatever keys the pipeline packs.
            self._metainfo["clean_directory"] = str(Path(self.clean).absolute())
            data_list += [
                self._create_data_info(scan, is_clean=True) for scan in self._load_clean(self.clean, split.scans)
            ]
        return data_list

    def _load_clean(self, directory: str, labelled_scans: list[AnnotatedImage]) -> list[AnnotatedImage]:
        scans = load_clean_images(directory)
        if self.clean_part != "all":
            is_held_out = select_holdout([scan.path for scan in scans], self.false_alarm_rate)
            scans = list(compress(scans, is_held_out == (self.clean_part == "val")))
        return number_clean_scans(scans, labelled_scans)

    def _create_data_info(self, scan: AnnotatedImage, is_clean: bool) -> dict:
        columns = [column.tolist() for column in (scan.boxes, scan.labels, scan.ignored, scan.crowd)]
        polygons = scan.polygons or [None] * len(scan.boxes)
        return {
            "img_path": str(scan.path),
            "img_id": scan.image_id,
            "height": scan.height,
            "width": scan.width,
            "bit_depth": self.bit_depth,
            "is_clean": is_clean,
            "instances": [
                {"bbox": box, "bbox_label": label, "ignore_flag": int(ignored), "crowd": crowd, "polygon": polygon}
                for box, label, ignored, crowd, polygon in zip(*columns, polygons, strict=True)
            ],
        }
