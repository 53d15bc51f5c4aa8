"""Pictures for reviewing labels: the ground truth of a data set, and the report of an audit."""

import base64
import logging
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ..annotations import load_split, verify_images
from ..annotations.label_errors import LabelError
from ..errors import InputError
from ..io.files import OutputKind, atomic_write, check_output_file
from ..io.images import read_image
from ..progress import ProgressBar
from ..visualization.drawing import IGNORED_COLOR, PALETTE, BoxOverlay, draw_ground_truth, draw_overlays
from ..visualization.fonts import subset_font
from ..visualization.writer import PictureWriter
from .audit import LabelAudit, Suspect

logger = logging.getLogger(__name__)

_REPORT_NAME = "audit.html"
_MAX_ERRORS_SHOWN = 3
_PREDICTED_COLOR, _DISPUTED_COLOR = PALETTE[:2]


def draw_labels(
    data: str | Path, directory: Path, split: str = "all", limit: int | None = None, bit_depth: int | None = None
) -> tuple[int, int]:
    """Save a picture of each scan with its ground truth. Returns the counts of pictures and of unreadable scans.

    Args:
        limit: draw this many scans, evenly spaced in the split.
    """
    writer = PictureWriter(directory)
    loaded = load_split(data, split)
    scans = loaded.scans
    if limit is not None and limit < len(scans):
        scans = [scans[index * len(scans) // limit] for index in range(limit)]
    bit_depth = bit_depth or verify_images(scans).bit_depth
    unread_count = 0
    with ProgressBar("drawing", len(scans)) as bar:
        for index, scan in enumerate(scans):
            bar.show(index + 1)
            try:
                image = read_image(scan.path, bit_depth)
            except InputError as error:
                logger.error("%s", error)
                unread_count += 1
            else:
                writer.save(scan.path, draw_ground_truth(image, scan, loaded.classes))
    return len(scans) - unread_count, unread_count


def check_audit_report(directory: Path) -> None:
    check_output_file(directory / _REPORT_NAME, OutputKind.HTML)


def write_audit_report(directory: Path, audit: LabelAudit, bit_depth: int, limit: int) -> Path:
    """Write a page with a picture of each of the first `limit` suspects, and return its path."""
    from jinja2 import Environment, PackageLoader

    check_audit_report(directory)
    writer = PictureWriter(directory / "audit")
    suspects = []
    for suspect in audit.suspects[:limit]:
        errors = [each for each in suspect.errors[:_MAX_ERRORS_SHOWN] if each.score >= suspect.score / 3]
        picture = writer.save(
            suspect.scan.path, _draw_suspect(read_image(suspect.scan.path, bit_depth), suspect, errors)
        )
        entry = suspect.to_dict()
        suspects.append(entry | {"errors": entry["errors"][: len(errors)], "url": f"audit/{quote(picture.name)}"})
    template = Environment(loader=PackageLoader("crowd_yolo_mmdet.visualization", ""), autoescape=True)
    colors = {"predicted": _PREDICTED_COLOR, "disputed": _DISPUTED_COLOR, "other": IGNORED_COLOR}
    text = "".join(name for each in audit.suspects[:limit] for name in (each.file_name, *each.classes))
    font = base64.b64encode(subset_font(text)).decode()
    page = template.get_template(_REPORT_NAME).render(audit=audit, suspects=suspects, colors=colors, font=font)
    with atomic_write(directory / _REPORT_NAME) as temporary:
        temporary.write_text(page, "utf-8", "backslashreplace")
    return directory / _REPORT_NAME


def _draw_suspect(image: np.ndarray, suspect: Suspect, errors: list[LabelError]) -> np.ndarray:
    scan = suspect.scan
    overlays = []
    for number, error in enumerate(errors, 1):
        caption = (f"{number}", suspect.classes[error.label])
        overlays.append(BoxOverlay(list(error.box), _PREDICTED_COLOR, caption, dashed=True))
        if error.gt_index is not None:
            caption = (f"{number}", suspect.classes[scan.labels[error.gt_index]])
            overlays.append(BoxOverlay(scan.boxes[error.gt_index], _DISPUTED_COLOR, caption))
    return draw_overlays(image, [*overlays, *(BoxOverlay(box, IGNORED_COLOR) for box in scan.boxes)])
