"""Screening a batch of files into verdict, result, picture and label files. An interrupted batch can be continued."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..errors import InputError
from ..io.discovery import find_images, has_image_suffix
from ..io.files import OutputKind, check_output_directory, check_output_file, get_relative_names
from ..io.journal import Journal, Outcome, ScreenedScan, get_fingerprint
from ..io.results import ResultWriter
from ..io.verdicts import write_verdicts
from ..progress import ProgressBar
from ..visualization.writer import PictureWriter
from .pseudo_labels import check_label_output, compute_uncertainty, get_candidate_thresholds, write_pseudo_labels

if TYPE_CHECKING:
    from ..inference.detector import Detector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScreeningOutputs:
    results: Path | None = None  # a COCO results list
    verdicts: Path | None = None  # a CSV
    pictures: Path | None = None  # a directory
    labels: Path | None = None  # a new or empty directory, for the detections as a data set
    label_format: str = "coco"

    @property
    def journal(self) -> Path | None:
        path = self.verdicts or self.results or self.labels
        return path and path.resolve().with_name(f".{path.resolve().name}.journal")

    def check(self, inputs: Sequence[Path]) -> None:
        """Raise InputError if an output would replace anything but an earlier output of its kind."""
        directories = [self.pictures, self.labels]
        if self.results:
            check_output_file(self.results, OutputKind.RESULTS, [*inputs, *directories, self.verdicts])
        if self.verdicts:
            check_output_file(self.verdicts, OutputKind.VERDICTS, [*inputs, *directories])
        if self.pictures:
            check_output_directory(self.pictures)
        if self.labels:
            check_label_output(self.labels, [self.results, self.verdicts, self.pictures])


def find_input_images(inputs: Sequence[Path]) -> list[Path]:
    """The files to screen. A mistyped directory raises InputError, so that it does not replace earlier results."""
    for path in inputs:
        if not os.path.lexists(path) and not (has_image_suffix(path) and path.parent.is_dir()):
            raise InputError(f"{path}: there is no such file or directory")
    skipped: Counter[str] = Counter()
    paths = find_images(inputs, skipped)
    for description, count in skipped.items():
        logger.info("Skipped %s: %s", description, f"{count:,}")
    if not any(path.exists() for path in paths) and set(paths) <= set(inputs):
        raise InputError(f"there are no images in {', '.join(map(str, inputs))}")
    return paths


def screen_files(
    detector: Detector,
    paths: Sequence[Path],
    outputs: ScreeningOutputs,
    settings: Mapping[str, Any],
    on_outcome: Callable[[str, Outcome], object] = lambda name, outcome: None,
    format_error: Callable[[str], str] = str,
) -> Counter[str]:
    """Screen `paths`, write the outputs, and return the number of files with each verdict.

    The outputs are replaced only when every file has a verdict. If the call is interrupted or fails before that, the
    finished part is written beside them under names that end in ".incomplete", and the next call continues from it.

    Args:
        settings: what identifies the model and the options of `detector`. Only a call with equal ones continues.
        on_outcome: called with the name and the outcome of each file as it is screened.
        format_error: rewrites the reason why a file is unread.
    """
    names = get_relative_names(paths)
    settings = {**settings, "version": __version__, "pictures": outputs.pictures, "labels": bool(outputs.labels)}
    with Journal(outputs.journal, settings, detector.classes) as journal:

        def iter_outcomes() -> Iterator[tuple[str, Outcome | None]]:
            return zip(names, map(journal.get, paths), strict=True)

        try:
            name_by_path = dict(zip(paths, names, strict=True))
            _screen_remaining(detector, name_by_path, outputs, journal, on_outcome, format_error)
            _write_tables(detector, iter_outcomes, outputs.results, outputs.verdicts)
        except BaseException:
            if outputs.journal is not None:
                with suppress(OSError, InputError):  # the journal holds the same outcomes
                    _write_incomplete_tables(detector, iter_outcomes, outputs)
            raise
        if outputs.labels:
            scans = {path: outcome for path in paths if isinstance(outcome := journal.get(path), ScreenedScan)}
            write_pseudo_labels(scans, outputs.labels, outputs.label_format)
        _remove_incomplete_tables(outputs)
        return Counter(
            outcome.detections.verdict if isinstance(outcome, ScreenedScan) else "unread"
            for _, outcome in iter_outcomes()
        )


def _screen_remaining(
    detector: Detector,
    names: Mapping[Path, str],
    outputs: ScreeningOutputs,
    journal: Journal,
    on_outcome: Callable[[str, Outcome], object],
    format_error: Callable[[str], str],
) -> None:
    fingerprints = {path: get_fingerprint(path) for path in names}
    remaining = [path for path in names if journal.discard_if_stale(path, fingerprints[path])]
    done_count = len(names) - len(remaining)
    if done_count:
        logger.info(
            "Continuing an interrupted run, which screened %s of %s files", f"{done_count:,}", f"{len(names):,}"
        )
    pictures = PictureWriter(outputs.pictures, journal.run_id) if outputs.pictures else None
    thresholds = detector.class_thresholds
    results = detector.stream(remaining, score_thr=get_candidate_thresholds(thresholds) if outputs.labels else None)
    with ProgressBar("detecting", len(names), done_count) as bar:
        for index, (path, (image, result)) in enumerate(zip(remaining, results, strict=True)):
            outcome: Outcome
            if isinstance(result, InputError) or image is None:
                outcome = format_error(str(result))
            else:
                detections, uncertainty = compute_uncertainty(result, thresholds) if outputs.labels else (result, 0.0)
                outcome = ScreenedScan(detections, image.shape[1], image.shape[0], uncertainty)
                if pictures:
                    pictures.add(path, image, detections)
            journal.add(path, fingerprints[path], outcome)
            on_outcome(names[path], outcome)
            bar.show(done_count + index + 1)


type _OutcomeSource = Callable[[], Iterator[tuple[str, Outcome | None]]]


def _write_tables(
    detector: Detector, iter_outcomes: _OutcomeSource, results: Path | None, verdicts: Path | None
) -> None:
    if verdicts:
        rows = ((name, each.detections if isinstance(each, ScreenedScan) else each) for name, each in iter_outcomes())
        write_verdicts(verdicts, rows)
    if results:
        with ResultWriter(results, detector.card.category_ids) as writer:
            for index, (name, outcome) in enumerate(iter_outcomes()):
                if isinstance(outcome, ScreenedScan):
                    writer.add(name, index, outcome.detections)


def _write_incomplete_tables(detector: Detector, iter_outcomes: _OutcomeSource, outputs: ScreeningOutputs) -> None:
    results, verdicts = (path and _get_incomplete_path(path) for path in (outputs.results, outputs.verdicts))
    _write_tables(detector, iter_outcomes, results, verdicts)
    is_done = Counter(outcome is not None for _, outcome in iter_outcomes())
    location = " and ".join(str(path) for path in (verdicts, results) if path) or outputs.journal
    message = "%s of %s files were screened, and are kept in %s. Run the same command again to continue"
    logger.warning(message, f"{is_done[True]:,}", f"{is_done.total():,}", location)


def _remove_incomplete_tables(outputs: ScreeningOutputs) -> None:
    for path, kind in ((outputs.results, OutputKind.RESULTS), (outputs.verdicts, OutputKind.VERDICTS)):
        if path:
            with suppress(InputError):  # a file of another kind is not ours
                check_output_file(_get_incomplete_path(path), kind)
                _get_incomplete_path(path).unlink(missing_ok=True)


def _get_incomplete_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}.incomplete")
