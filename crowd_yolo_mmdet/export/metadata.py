"""Replacing the model card of an exported graph, without torch."""

import json
from pathlib import Path

import onnx

from ..checkpoint.metadata import ModelCard
from ..io.files import atomic_write
from .graph import METADATA_KEY, read_graph


def write_onnx_card(source: str | Path, destination: str | Path, card: ModelCard) -> None:
    """Copy the export `source` to `destination`, which may be the same file, with `card` in place of its own."""
    read_graph(source)  # raises InputError unless it is one of our exports
    model = onnx.load_model_from_string(Path(source).read_bytes())
    (entry,) = (entry for entry in model.metadata_props if entry.key == METADATA_KEY)
    entry.value = json.dumps(json.loads(entry.value) | card.to_dict(), ensure_ascii=False)
    with atomic_write(destination) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
