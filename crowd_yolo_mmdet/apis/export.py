"""`export_onnx`: a model as one ONNX file, verified before it is written."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from ..annotations import load_and_verify_splits, load_clean_images
from ..checkpoint.metadata import ModelCard
from ..errors import InputError
from ..evaluation.calibration import calibrate_card
from ..evaluation.scoring import Evaluation
from ..export.graph import assemble_graph
from ..export.network import load_network
from ..export.quantize import quantize_graph
from ..export.runtime import compile_onnxruntime
from ..export.trace import make_sample_inputs, trace_network
from ..inference.detector import Detector
from ..inference.preprocessing import WindowPlanner
from ..io.files import OutputKind, atomic_write, check_output_file
from ..io.images import read_image
from ..ops.im_info import pad, stack_images_nchw
from ..ops.suppression import NMSConfig, postprocess_detections
from ..records import AnnotatedImage
from .measuring import evaluate_scans

logger = logging.getLogger(__name__)

MAX_AP_LOSS = 3.0  # in points: a quantization that costs more has failed


@dataclass(frozen=True)
class ExportResult:
    """The result of `export_onnx`.

    Attributes:
        card: The export's metadata. After quantization it has its own `threshold` and `calibration`.
        checkpoint_evaluation, export_evaluation: On the validation split, each at its own thresholds. None without
            `data`.
    """

    card: ModelCard
    checkpoint_evaluation: Evaluation | None = None
    export_evaluation: Evaluation | None = None


def export_onnx(
    checkpoint: str | Path,
    out: str | Path,
    *,
    data: str | Path | Sequence[str | Path] | None = None,
    clean: str | Path | None = None,
    int8: bool = False,
) -> ExportResult:
    """Write a `model.pth` as one self-contained ONNX graph.

    Args:
        out: The `.onnx` file to write. It replaces only another ONNX file.
        data: One or several labelled data sets, on whose validation split both models are evaluated.
        clean: A directory of scans without restricted objects, which join that evaluation.
        int8: Quantize on the training split of `data`, and choose the threshold again for the model's own target.
    """
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: the exported model's name must end in .onnx")
    if data is None and (int8 or clean is not None):
        raise InputError(f"{'`int8`' if int8 else '`clean`'} needs `data`: labelled scans to evaluate the export on")
    check_output_file(out, OutputKind.ONNX, [checkpoint])
    network, card = load_network(checkpoint)
    nms_config, dense = network.suppression, trace_network(network)
    _verify_nms_graph(dense, card, nms_config)
    result = ExportResult(card)
    if data is not None:
        split_names = ["train", "val"] if int8 else ["val"]
        splits = load_and_verify_splits(data, split_names, card.classes, clean, card.bit_depth, card.appearance).splits
        clean_scans = [] if clean is None else load_clean_images(clean)
        before = evaluate_scans(Detector(checkpoint, runtime="torch", half=False), splits["val"].scans, clean_scans)
        if int8:
            dense = quantize_graph(dense, splits["train"].scans, partial(_make_graph_inputs, card))
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(assemble_graph(dense, card, nms_config), trial_path := Path(directory, "model.onnx"))
            after = evaluate_scans(Detector(trial_path), splits["val"].scans, clean_scans)
        ap_before, ap_after = (evaluation.compute_metrics().get("AP", 0) for evaluation in (before, after))
        if ap_before - ap_after > MAX_AP_LOSS:
            advice = ". Export without `int8`" if int8 else ""
            raise InputError(f"nothing was written: AP fell from {ap_before:.1f} to {ap_after:.1f}{advice}")
        if int8:
            card = calibrate_card(after, card)
        result = ExportResult(card, before, after.apply_card(card))
    with atomic_write(out) as temporary_path:
        temporary_path.write_bytes(assemble_graph(dense, card, nms_config).SerializeToString())
    logger.info(f"Checked against {checkpoint}, and written to {out}")
    return result


def _make_graph_inputs(card: ModelCard, scan: AnnotatedImage) -> dict[str, np.ndarray]:
    """The inputs for the largest window that `Detector` would take from the scan."""
    image = read_image(scan.path, card.bit_depth)
    window = max(WindowPlanner(card, skip_empty=True).plan(image).windows, key=lambda window: window.resized_area)
    pixels, im_info = window.extract(image)
    return {"data": stack_images_nchw([pad(pixels, card.pad_colour)]), "im_info": im_info[None]}


def _verify_nms_graph(dense: onnx.ModelProto, card: ModelCard, nms_config: NMSConfig) -> None:
    """Raise InputError unless the whole graph keeps what our NMS keeps of the same predictions."""
    model = assemble_graph(dense, card, nms_config)
    model.graph.output.extend(dense.graph.output)
    outputs = compile_onnxruntime(model.SerializeToString())(*make_sample_inputs(2, 128, 192))
    for _, scores, _, count, *predictions in zip(*outputs, strict=True):
        expected = postprocess_detections(nms_config, *predictions)[1]
        # An IoU within float32's rounding error of the threshold may go either way.
        mismatch_count = len(np.setxor1d(scores[:count], expected))
        if mismatch_count > 2 + len(expected) // 20:
            raise InputError(f"nothing was written: the graph's NMS differs from the model's in {mismatch_count} boxes")
