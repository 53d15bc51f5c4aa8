"""However a label file is damaged, it gives valid scans or an error that names a file. Never a traceback."""

import copy
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crowd_yolo_mmdet.annotations import load_split, read_labels
from crowd_yolo_mmdet.annotations.marking import mark_labels
from crowd_yolo_mmdet.errors import InputError

from .samples import FORMATS, LAYOUTS, list_instances, make_flat_dataset, write_files

WORDS = [
    "",
    "-1",
    "0",
    "0.5",
    "1e308",
    "1e999",
    "nan",
    "9" * 30,
    "刀",
    "\0",
    "\n",
    " ",
    "[]",
    "{}",
    "null",
    "..",
    "<",
    '"',
]
VALUES = [None, True, -1, 0, 0.5, 1e308, 10**400, float("nan"), "", "x", "\0", "\ud800", "/", [], [[]], [1, 2], {}]
EXAMPLES = 100


def check_dataset(directory, path):
    try:
        split = load_split(path, "all")
    except InputError as error:
        assert str(directory) in str(error)
        return
    for scan in split.scans:
        low, high = scan.boxes[:, :2], scan.boxes[:, 2:]
        assert np.all(low >= 0) and np.all(low < high) and np.all(high <= (scan.width, scan.height))
        assert len(scan.boxes) == len(scan.labels) == len(scan.crowd) == len(scan.ignored)
    mark_labels(path, directory / "out")
    marked = read_labels(directory / "out")
    assert sorted(list_instances(scan, marked.classes) for scan in marked.scans) == sorted(
        list_instances(scan, split.classes) for scan in split.scans
    )


@settings(max_examples=2 * EXAMPLES)
@given(st.sampled_from(list(LAYOUTS)), st.data())
def test_damaged_text(case, data):
    files, path, _ = LAYOUTS[case]
    with tempfile.TemporaryDirectory() as temporary:
        directory = write_files(Path(temporary) / "in", files)
        file = directory / data.draw(st.sampled_from([name for name in files if not name.lower().endswith(".png")]))
        pieces = re.split(r"([\w.]+)", file.read_bytes().decode())
        for _ in range(data.draw(st.integers(1, 2))):
            pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(st.sampled_from(WORDS + pieces))
        file.write_bytes("".join(pieces).encode()[: data.draw(st.none() | st.integers(0, 200))])
        check_dataset(Path(temporary), directory / path)


def iterate_slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from iterate_slots(child)


@pytest.mark.parametrize("format_name", [name for name in FORMATS if "a.json" in make_flat_dataset(name)])
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_any_value_in_any_json_field(format_name, data):
    files = make_flat_dataset(format_name)
    slots = list(iterate_slots(files["a.json"]))
    node, key = slots[data.draw(st.integers(0, len(slots) - 1))]
    node[key] = copy.deepcopy(data.draw(st.sampled_from(VALUES)))
    with tempfile.TemporaryDirectory() as temporary:
        check_dataset(Path(temporary), write_files(Path(temporary) / "in", files))
