"""The metrics of a split: COCO AP, miss rates at a false-positive rate, and rates at the deployed thresholds."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from ..checkpoint.metadata import ModelCard
from ..errors import InputError
from ..ops.overlap import iog
from ..ops.suppression import SCORE_FLOOR
from ..records import AnnotatedImage, Detections
from .coco import compute_precision_table
from .matching import Matches, match_detections

# A detection is on the background if its IoG with every ground-truth box is under this.
_BACKGROUND_IOG = 0.1


@dataclass(repr=False, eq=False)
class Evaluation:
    """One model's detections matched to the ground truth of S scans. The M objects are the boxes not ignored, in order.

    AP and false positives per image (FPPI) are computed on the labelled split alone, so that clean scans added to it
    change only the false alarm rate.
    """

    scans: Sequence[AnnotatedImage]
    detections: Sequence[Detections]
    matches: Sequence[Matches]
    in_split: np.ndarray  # (S,) bool; False for the clean scans that were added to the labelled split
    classes: tuple[str, ...]
    false_per_image: float = 1.0
    card: ModelCard | None = None  # has the deployed thresholds

    def apply_card(self, card: ModelCard) -> Evaluation:
        """Return the same matches at the thresholds of `card`."""
        evaluation = copy.copy(self)  # keeps the cached properties, none of which depends on those thresholds
        evaluation.card = card
        return evaluation

    def select_scans(self, mask: np.ndarray) -> Evaluation:
        """Return the evaluation of the scans where the (S,) `mask` is true."""
        in_split = self.in_split[mask]
        return replace(
            self,
            scans=list(compress(self.scans, mask)),
            detections=list(compress(self.detections, mask)),
            matches=list(compress(self.matches, mask)),
            in_split=in_split if in_split.any() else ~in_split,
        )

    def gather_per_object(self, per_box: Iterable[np.ndarray]) -> np.ndarray:
        """Concatenate one array for each scan, with a value for each box, into (M,)."""
        return np.concatenate(list(per_box))[self._is_object]

    @cached_property
    def _is_object(self) -> np.ndarray:
        return ~np.concatenate([scan.ignored for scan in self.scans])

    @cached_property
    def labels(self) -> np.ndarray:
        """(M,) the class of each object."""
        return self.gather_per_object(scan.labels for scan in self.scans)

    @cached_property
    def crowded(self) -> np.ndarray:
        """(M,) the Crowd flag of each object."""
        return self.gather_per_object(scan.crowd for scan in self.scans)

    @cached_property
    def matched_scores(self) -> np.ndarray:
        """(M,) the score of the detection matched to each object, or -inf."""
        return self.gather_per_object(matches.matched_scores for matches in self.matches)

    @cached_property
    def is_clean(self) -> np.ndarray:
        """(S,) whether each scan has no boxes."""
        return np.array([not len(scan.boxes) for scan in self.scans], bool)

    @cached_property
    def has_objects(self) -> np.ndarray:
        """(S,) whether each scan has an object. One with only ignored boxes is neither this nor clean."""
        return np.array([not scan.ignored.all() for scan in self.scans], bool)

    @cached_property
    def precision(self) -> np.ndarray:
        """(10 IoU thresholds, 101 recalls, classes); -1 for a class without objects."""
        split = self.select_scans(self.in_split)
        return compute_precision_table(split.scans, split.detections, len(self.classes))

    @cached_property
    def _false_positives(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores and labels of the split's false positives, in descending score order."""
        pairs = zip(self.matches, self.in_split, strict=True)
        mask = np.concatenate([matches.is_false_positive & in_split for matches, in_split in pairs])
        scores = np.concatenate([detections.scores for detections in self.detections])[mask]
        labels = np.concatenate([detections.labels for detections in self.detections])[mask]
        order = np.argsort(-scores)
        return scores[order], labels[order]

    def get_score_at_fppi(self, false_per_image: float) -> float:
        """The score of the first false positive beyond `false_per_image`, or -inf. Only higher scores are kept."""
        allowed_count = int(round(false_per_image * self.in_split.sum(), 6))  # 0.29 * 100 is just under 29
        scores = self._false_positives[0]
        return float(scores[allowed_count]) if allowed_count < len(scores) else -math.inf

    def get_missed_at_fppi(self, false_per_image: float) -> np.ndarray:
        """(M,) whether each object is missed at `false_per_image`."""
        return self.matched_scores <= self.get_score_at_fppi(false_per_image)

    def get_threshold_above(self, score: float) -> float:
        """A threshold that keeps exactly the detections above `score`, and is at least `SCORE_FLOOR`.

        It is a float32 value midway between `score` and the next higher score, so that rounding in another runtime
        moves neither across it.
        """
        dropped = np.float32(score)
        scores = np.concatenate([detections.scores for detections in self.detections])
        kept = scores[scores > dropped]
        if dropped == -np.inf:
            return max(float(kept.min()), SCORE_FLOOR) if len(kept) else SCORE_FLOOR
        midpoint = (dropped + kept.min()) / np.float32(2) if len(kept) else dropped
        return max(float(midpoint), float(np.nextafter(dropped, np.float32(np.inf))), SCORE_FLOOR)

    @cached_property
    def threshold(self) -> float:
        """The threshold at which the split has `false_per_image` false positives per image."""
        return self.select_scans(self.in_split).get_threshold_above(self.get_score_at_fppi(self.false_per_image))

    @property
    def deployed_thresholds(self) -> np.ndarray:
        """(classes,) float32, the lowest score of each class that raises an alarm: the card's, else `threshold`."""
        if self.card is None:
            return np.full(len(self.classes), self.threshold, np.float32)
        return self.card.get_score_thresholds()

    def apply_threshold(self, threshold: float, class_thresholds: Mapping[str, float] | None = None) -> Evaluation:
        """Return the same matches with `threshold` deployed for the classes that do not have their own."""
        card = self.card or ModelCard(self.classes, tuple(range(len(self.classes))))
        card = replace(card, threshold=threshold, calibration={"method": "fixed"})
        return self.apply_card(card.override_thresholds(class_thresholds))

    def get_deployed_detections(self, index: int) -> Detections:
        """The detections of scan `index` that reach the deployed thresholds."""
        detections = self.detections[index]
        return detections[detections.scores >= self.deployed_thresholds[detections.labels]]

    def get_deployed_missed(self) -> np.ndarray:
        """(M,) whether each object is missed at the deployed thresholds."""
        return self.matched_scores < self.deployed_thresholds[self.labels]

    def get_deployed_fppi(self) -> float:
        """The split's false positives per image at the deployed thresholds."""
        scores, labels = self._false_positives
        return float((scores >= self.deployed_thresholds[labels]).sum() / self.in_split.sum())

    def get_alarms(self) -> np.ndarray:
        """(S,) whether each scan raises an alarm at the deployed thresholds."""
        return (self.top_scores >= self.deployed_thresholds).any(1)

    @cached_property
    def top_scores(self) -> np.ndarray:
        """(S, classes) the highest score of each class in each scan, or -inf. Ignored detections do not count."""
        return self._compute_top_scores(~matches.is_ignored for matches in self.matches)

    @cached_property
    def background_scores(self) -> np.ndarray:
        """`top_scores` of the detections that are away from every ground-truth box, of any class."""
        pairs = zip(self.scans, self.detections, strict=True)
        return self._compute_top_scores(
            (iog(detections.boxes[:, None], scan.boxes) < _BACKGROUND_IOG).all(1) for scan, detections in pairs
        )

    def _compute_top_scores(self, masks: Iterable[np.ndarray]) -> np.ndarray:
        top_scores = np.full((len(self.scans), len(self.classes)), -np.inf, np.float32)
        for row, detections, mask in zip(top_scores, self.detections, masks, strict=True):
            np.maximum.at(row, detections.labels[mask], detections.scores[mask])
        return top_scores

    def compute_metrics(self) -> dict[str, float]:
        """Every metric as a percentage. One that the split cannot measure is absent."""
        present = {self.classes[label]: label for label in np.unique(self.labels)}
        missed = self.get_missed_at_fppi(self.false_per_image)
        alarms = self.get_alarms()
        samples = {
            "AP": self.precision[..., list(present.values())],
            "AP50": self.precision[0][:, list(present.values())],
            "miss": missed,
            "miss_crowded": missed[self.crowded],
            "miss_sparse": missed[~self.crowded],
            **{f"AP/{name}": self.precision[..., label] for name, label in present.items()},
            **{f"AP50/{name}": self.precision[0, :, label] for name, label in present.items()},
            "parcel_detection": alarms[self.has_objects],
            "parcel_false_alarm": alarms[self.is_clean],
        }
        if self.card is not None:
            missed = self.get_deployed_missed()
            samples |= {
                "deployed_miss": missed,
                "deployed_miss_crowded": missed[self.crowded],
                "deployed_miss_sparse": missed[~self.crowded],
                **{f"deployed_miss/{name}": missed[self.labels == label] for name, label in present.items()},
            }
        return {name: 100 * float(values.mean()) for name, values in samples.items() if values.size}


def evaluate(
    scans: Sequence[AnnotatedImage],
    detections: Sequence[Detections],
    classes: Sequence[str],
    false_per_image: float = 1.0,
    threshold: float | None = None,
    *,
    in_split: Sequence[bool] | np.ndarray | None = None,
) -> Evaluation:
    """Match `detections`, one entry for each of `scans`. The labels of both are indices into `classes`.

    Args:
        false_per_image: the FPPI at which miss rates are computed.
        threshold: the model's deployed threshold. Without it, alarm rates are computed at `false_per_image` too.
        in_split: for each scan, False if it is a clean scan added to the labelled split.
    """
    if not 0 <= false_per_image < math.inf:
        raise InputError(f"`false_per_image` must be finite and at least 0, not {false_per_image}")
    if not scans:
        raise InputError("there are no scans to evaluate")
    max_label = np.concatenate([each.labels for each in detections]).max(initial=-1)
    if max_label >= len(classes):
        raise InputError(f"the model predicts class index {max_label}, but the data has only {len(classes)} classes")
    matches = [match_detections(scan, each) for scan, each in zip(scans, detections, strict=True)]
    # Clean scans without a labelled split are the split.
    mask = np.array(in_split, bool) if in_split is not None and any(in_split) else np.ones(len(scans), bool)
    evaluation = Evaluation(scans, detections, matches, mask, tuple(classes), false_per_image)
    return evaluation if threshold is None else evaluation.apply_threshold(threshold)
