"""Evaluating a model on labelled scans through `Detector`, as it is deployed. An export needs no torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..annotations import load_and_verify_splits, load_clean_images, read_labels, summarize_diagnostics
from ..annotations.holdout import number_clean_scans
from ..checkpoint.metadata import ModelCard, ScoreThreshold
from ..errors import InputError
from ..evaluation.scoring import Evaluation, evaluate
from ..export.metadata import write_onnx_card
from ..inference.detector import Detector
from ..io.files import OutputKind, check_output_file
from ..progress import ProgressBar
from ..records import AnnotatedImage

if TYPE_CHECKING:
    from ..checkpoint.file import Checkpoint

logger = logging.getLogger(__name__)

type Backend = Literal["detector", "mmengine"]
type DataPaths = str | Path | Sequence[str | Path]


@dataclass
class Measurement:
    """What one run of a model over a split gives, whichever backend ran it."""

    model_path: Path
    card: ModelCard
    category_ids: tuple[int | str, ...]  # in the labels of this split
    evaluation: Evaluation | None  # None off the main process, and for a config that scores no boxes
    other_metrics: dict[str, float] = field(default_factory=dict)  # of the config's other evaluators
    checkpoint: Checkpoint | None = None  # the weights with the config's description, if a config was given
    is_main_process: bool = True
    appearance: dict[str, Any] | None = None  # of the scans, as on a `ModelCard`

    def write_model(self, path: Path, card: ModelCard) -> None:
        """Write the model with `card` in place of its own."""
        if is_export(self.model_path):
            write_onnx_card(self.model_path, path, card)
            return
        from ..checkpoint.file import Checkpoint

        stored = self.checkpoint or Checkpoint.read(self.model_path)
        replace(stored, card=card, training=None).write(path)


def is_export(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def check_model_output(model: Path, output_path: Path) -> None:
    """Raise InputError unless `output_path` can take a copy of `model` without another model being lost."""
    if is_export(model) != is_export(output_path):
        suffix = ".onnx" if is_export(model) else ".pth"
        raise InputError(f"{output_path}: a copy of {model} has the same format, so its name must end in {suffix}")
    check_output_file(output_path, OutputKind.ONNX if is_export(model) else OutputKind.CHECKPOINT, [model])
    if output_path.exists() and output_path.stat().st_size and _read_weights(output_path) != _read_weights(model):
        raise InputError(f"{output_path} exists and holds other weights, so it is not replaced")


def _read_weights(path: Path) -> object:
    """A value that is equal for two files exactly if they differ in no more than their metadata."""
    if is_export(path):
        from ..export.graph import read_graph

        return read_graph(path)[0].graph
    from ..checkpoint.file import Checkpoint

    stored = Checkpoint.read(path)
    weights = {name: tensor.double().numpy().tobytes() for name, tensor in stored.weights.items()}
    return weights, stored.training is None  # a resume file also holds optimizer state


def measure_model(
    model: Path,
    *,
    data: DataPaths | None,
    clean: str | Path | None,
    split: str | None,
    prefer_test: bool,
    bit_depth: int | None,
    score_thr: ScoreThreshold | None,
    false_per_image: float | None = None,
) -> Measurement:
    """Run a `model.pth` or an export, which describes itself, on a split of `data` and on `clean`.

    Args:
        prefer_test: Whether `split` defaults to "test" where `data` also has other splits. Otherwise it is "val".
        score_thr: Only validated, so that a misspelled class name fails before the run.
    """
    detector = Detector(model, bit_depth=bit_depth)
    card = detector.card
    card.override_thresholds(score_thr)
    scans: list[AnnotatedImage] = []
    category_ids = card.category_ids
    appearance = None
    if data is not None:
        label_set = read_labels(data)
        has_test = "test" in label_set.splits and (prefer_test or len(label_set.splits) == 1)
        name = split or ("test" if has_test else "val")
        verified = load_and_verify_splits(label_set, [name], card.classes, clean, detector.bit_depth, card.appearance)
        scans = verified.splits[name].scans
        category_ids = verified.splits[name].category_ids
        appearance = verified.appearance
        for notice in summarize_diagnostics(verified.splits[name].notices, 3):
            logger.info(f"note: {notice}")
        logger.info(f"Testing on the {len(scans):,} scans of the split {name}.")
    clean_scans = [] if clean is None else load_clean_images(clean)
    evaluation = evaluate_scans(detector, scans, clean_scans, 1.0 if false_per_image is None else false_per_image)
    return Measurement(model, card, category_ids, evaluation, appearance=appearance)


def evaluate_scans(
    detector: Detector,
    scans: Sequence[AnnotatedImage],
    clean_scans: Sequence[AnnotatedImage] = (),
    false_per_image: float = 1.0,
) -> Evaluation:
    """Evaluate a labelled split, and any clean scans added to it, at the thresholds of `detector.card`."""
    all_scans = [*scans, *number_clean_scans(clean_scans, scans)]
    detections = []
    with ProgressBar("testing", len(all_scans)) as bar:
        for _, result in detector.stream([scan.path for scan in all_scans], score_thr=detector.suppression.score_thr):
            if isinstance(result, InputError):
                raise result
            detections.append(result)
            bar.show(len(detections))
    in_split = np.arange(len(all_scans)) < len(scans)
    card = detector.card
    return evaluate(all_scans, detections, card.classes, false_per_image, in_split=in_split).apply_card(card)
