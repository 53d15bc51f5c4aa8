"""The model card: the metadata needed to run a trained model. A `model.pth` and an exported graph both carry one."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..ops.im_info import WHITE
from .migrations import VERSION, migrate_metadata

FORMAT = "crowd-yolo"
DEFAULT_THRESHOLD = 0.3  # for a model whose training did not finish
OTHER_CLASSES = "*"  # in a mapping of thresholds, the key for every class that it does not name

type ScoreThreshold = float | Mapping[str, float]


class ResizeRule(NamedTuple):
    """The arguments of `ImInfoResize`."""

    scale: int
    max_size: int
    max_factor: float | None
    min_factor: float | None = None


@dataclass(frozen=True)
class ModelCard:
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # their ids in the training labels
    scale: int = 416
    max_size: int = 416
    pad_colour: tuple[float, ...] = WHITE  # BGR
    bit_depth: int = 16
    threshold: float | None = None  # the operating point; None until training has finished
    false_per_image: float = 1.0  # the FPPI that it was chosen for, if that was its target
    max_factor: float | None = None  # upper bound on the resize factor; see `ops.im_info.compute_im_scale`
    min_factor: float | None = None  # lower bound on it: the smallest factor that the model was trained at
    class_thresholds: dict[str, float] = field(default_factory=dict)  # by class name; they override `threshold`
    calibration: dict[str, Any] | None = None  # how `threshold` was chosen
    appearance: dict[str, Any] | None = None  # statistics of the training scans

    def resize_rule(self, scale: int | None = None, max_size: int | None = None) -> ResizeRule:
        """The model's own rule, or Caffe's for an explicit `scale` or `max_size`, with the rest in proportion."""
        if scale is None and max_size is None:
            return ResizeRule(self.scale, self.max_size, self.max_factor, self.min_factor)
        scale = self.scale if scale is None else scale
        ratio = scale / self.scale
        return ResizeRule(scale, max_size or round(self.max_size * ratio), self.max_factor and self.max_factor * ratio)

    def override_thresholds(self, score_thr: ScoreThreshold | None) -> ModelCard:
        """Return a card whose thresholds are replaced by one number for all classes, or by a mapping from class name.

        A class that the mapping omits takes the value of the key "*", or else keeps this card's threshold.
        """
        if score_thr is None:
            return self
        overrides = dict(score_thr) if isinstance(score_thr, Mapping) else {OTHER_CLASSES: score_thr}
        for name, value in overrides.items():
            if name != OTHER_CLASSES and name not in self.classes:
                raise InputError(f"`score_thr` names the class {name!r}; the model has {', '.join(self.classes)}")
            if not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise InputError(f"`score_thr` must be from 0 to 1, not {value!r}")
        overrides = {name: float(value) for name, value in overrides.items()}
        if OTHER_CLASSES in overrides:
            return replace(self, threshold=overrides.pop(OTHER_CLASSES), class_thresholds=overrides)
        return replace(self, class_thresholds=self.class_thresholds | overrides)

    @property
    def default_threshold(self) -> float:
        """The threshold of the classes that are not in `class_thresholds`."""
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold

    def get_score_thresholds(self) -> np.ndarray:
        """(C,) float32. A detection is reported if its score is >= the entry at its label."""
        return np.array([self.class_thresholds.get(name, self.default_threshold) for name in self.classes], np.float32)

    def to_dict(self) -> dict[str, Any]:
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"format": FORMAT, "version": VERSION, **fields}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], source: object) -> ModelCard:
        if stored.get("format") != FORMAT:
            raise InputError(f"{source}: not a model written by `crowd-yolo train` or `crowd-yolo export`")
        stored = migrate_metadata(stored)
        if stored.get("version") != VERSION:
            raise InputError(
                f"{source}: its format is version {stored.get('version')}, and this release reads up to {VERSION}. "
                "Upgrade crowd_yolo_mmdet"
            )
        missing = cls.__dataclass_fields__.keys() - stored.keys()
        if missing:
            raise InputError(f"{source}: the model is damaged: it lacks {', '.join(sorted(missing))}")
        values: list[Any] = [stored[key] for key in cls.__dataclass_fields__]
        return cls(*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]
