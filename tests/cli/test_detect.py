import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet import Detector
from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.apis.pseudo_labels import compute_uncertainty
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.cli.detector_options import parse_score_thresholds
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.io.journal import Journal
from tests.io.image_samples import encode_opencv, write_file, zero_tail

STORED = Path(__file__).parents[1] / "stored/version2"
SCAN = cv2.imread(str(STORED / "scan.png"))
OUTPUTS = ("--out", "out.json", "--verdicts", "v.csv", "--show-dir", "pictures")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "model.onnx", "m.onnx")
    for index in range(6):
        write_file(tmp_path, encode_opencv(".png", np.roll(SCAN, 8 * index, 1)), f"scans/{index}.png")


@pytest.fixture(scope="module")
def detector():
    return Detector(STORED / "model.onnx")


def run_detect(*arguments):
    return main(["detect", "m.onnx", *map(str, arguments)])


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def record_screening(monkeypatch, interrupt_after=None):
    """Returns the list to which the name of each screened file is appended."""
    names = []

    def add(journal, path, *args):
        if len(names) == interrupt_after:
            raise KeyboardInterrupt
        names.append(path.name)
        JOURNAL_ADD(journal, path, *args)

    monkeypatch.setattr(Journal, "add", add)
    return names


JOURNAL_ADD = Journal.add


def test_every_possible_scan_gets_a_row_and_no_faulty_one_is_clear(detector, tmp_path, capsys):
    jpeg = encode_opencv(".jpg", SCAN)
    faulty_files = {
        "a.jpg": (jpeg[:2000] + jpeg[4000:], "damaged"),
        "b.bmp": (zero_tail(encode_opencv(".bmp", SCAN)), "incomplete"),
        "c.png": (encode_opencv(".png", np.full_like(SCAN, 255)), "blank"),
        "d.png": (encode_opencv(".png", SCAN.astype(np.uint16) << 5), "--bit-depth"),
        "e.dicos": (bytes(128) + b"DICM", "not a JPEG"),
    }
    for name, (data, _) in faulty_files.items():
        write_file(tmp_path, data, f"mixed/{name}")
    shutil.copy("scans/0.png", "mixed/IM0001")
    Path("mixed/f").symlink_to("absent")
    Path("mixed/notes.txt").write_text("not a scan")
    assert run_detect("mixed", "mixed/g.jpg", *OUTPUTS) == 1

    intact, *rows = read_csv("v.csv")
    assert (intact["file_name"], intact["verdict"]) == ("IM0001", "alarm")
    causes = {name: cause for name, (_, cause) in faulty_files.items()} | {"f": "link", "g.jpg": "missing"}
    assert [(row["file_name"], row["verdict"]) for row in rows] == [(name, "unread") for name in causes]
    assert all(causes[row["file_name"]] in row["error"] for row in rows)
    expected = detector(SCAN).to_dict()["detections"]
    assert np.allclose([entry["bbox"] for entry in read_json("out.json")], [e["bbox"] for e in expected], atol=0.01)
    assert os.listdir("pictures") == ["IM0001.jpg"]  # noqa: PTH208
    messages = capsys.readouterr().err
    assert "files that are not images: 1" in messages and "1 alarm, 0 clear, 7 unread" in messages
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause.replace("--bit-depth", "bit_depth")):
            detector(f"mixed/{name}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--verdicts scans/0.png scans/1.png", "is not a table of verdicts"),
        ("scans --out m.onnx", "is not a list of detections"),
        ("scans --out v.csv", "is not a list of detections"),
        ("scans --out new --verdicts new", "another output"),
        ("scans --show-dir m.onnx", "not a directory"),
        ("scans --save-labels scans", "new or empty"),
        ("scans --save-labels new --out new/out.json", "write it elsewhere"),
        ("scans --format voc", "--save-labels"),
        ("scnas --verdicts v.csv", "scnas: there is no such"),
        ("scans scnas --verdicts v.csv", "scnas: there is no such"),
        ("scans scnas/*.png --verdicts v.csv", "there is no such"),
        ("scans/*.jpg --verdicts v.csv", "there are no images"),
        ("scans --verdicts v.csv --score-thr gun=0.5", "gun"),
    ],
)
def test_a_mistaken_command_changes_no_file(arguments, cause, capsys):
    Path("v.csv").write_text("file_name,verdict\nyesterday.png,alarm\n")
    before = read_files()
    assert run_detect(*arguments.split()) == 1
    assert cause in capsys.readouterr().err
    assert read_files() == before


def test_pictures_among_the_scans_are_never_screened(capsys):
    for _ in range(2):
        assert (
            run_detect("scans", *Path("scans").glob("*.jpg"), "--verdicts", "scans/v.csv", "--show-dir", "scans") == 0
        )
        assert [row["file_name"] for row in read_csv("scans/v.csv")] == [f"{index}.png" for index in range(6)]
    assert len(list(Path("scans").glob("*.jpg"))) == 6
    assert "pictures that crowd-yolo drew" in capsys.readouterr().err


def test_an_interrupted_run_keeps_its_verdicts_and_continues(monkeypatch):
    assert run_detect("scans", *OUTPUTS) == 0
    complete_files = set(read_files())
    expected_rows, expected_entries = read_csv("v.csv"), read_json("out.json")

    record_screening(monkeypatch, interrupt_after=3)
    assert run_detect("scans", *OUTPUTS) == 130
    assert read_csv("v.csv") == expected_rows
    rows = read_csv("v.incomplete.csv")
    assert rows[:3] == expected_rows[:3] and [row["verdict"] for row in rows[3:]] == ["pending"] * 3
    assert read_json("out.incomplete.json") == [entry for entry in expected_entries if entry["image_id"] < 3]

    Path("scans/1.png").write_bytes(Path("scans/1.png").read_bytes() + b"modified")
    names = record_screening(monkeypatch)
    assert run_detect("scans", *OUTPUTS) == 0
    assert names == ["1.png", "3.png", "4.png", "5.png"]
    assert (read_csv("v.csv"), read_json("out.json")) == (expected_rows, expected_entries)
    assert set(read_files()) == complete_files


@pytest.mark.parametrize("change", ["threshold", "model"])
def test_verdicts_under_other_settings_are_not_reused(monkeypatch, change):
    record_screening(monkeypatch, interrupt_after=3)
    assert run_detect("scans", "--verdicts", "v.csv") == 130
    if change == "model":
        os.utime("m.onnx", (0, 0))
    names = record_screening(monkeypatch)
    assert run_detect("scans", "--verdicts", "v.csv", *(["--score-thr", 1] if change == "threshold" else [])) == 0
    assert len(names) == 6


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_continues(monkeypatch, pytestconfig, signal_number):
    code = f"""
import os, sys
from crowd_yolo_mmdet.cli import main
from crowd_yolo_mmdet.progress import ProgressBar
ProgressBar.show = lambda self, done: done == 2 and os.kill(os.getpid(), {signal_number})
sys.exit(main("detect m.onnx scans --verdicts v.csv".split()))
"""
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode in (130, -signal.SIGKILL)
    assert not Path("v.csv").exists()
    if signal_number == signal.SIGTERM:
        assert [row["verdict"] for row in read_csv("v.incomplete.csv")] == ["alarm"] * 2 + ["pending"] * 4
    names = record_screening(monkeypatch)
    assert run_detect("scans", "--verdicts", "v.csv") == 0
    assert len(names) == 4 and len(read_csv("v.csv")) == 6


def test_two_runs_cannot_share_their_outputs(capsys):
    with Journal(Path(".v.csv.journal"), {}, ()):
        assert run_detect("scans", "--verdicts", "v.csv") == 1
    assert "another run" in capsys.readouterr().err


def test_a_class_threshold_changes_that_class_alone(detector):
    names = detector(SCAN, score_thr=0.02).names
    assert len(set(names)) > 1
    assert run_detect("scans/0.png", "--out", "out.json", "--score-thr", 0.02, "--score-thr", f"{names[0]}=1") == 0
    assert [entry["category"] for entry in read_json("out.json")] == [name for name in names if name != names[0]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.3", {"*": 0.3}),
        ("0.3,knife=0.1, 剪刀=1", {"*": 0.3, "knife": 0.1, "剪刀": 1}),
        ("knife, folding=0.1", {"knife, folding": 0.1}),
    ],
)
def test_threshold_syntax(text, expected):
    assert parse_score_thresholds(text) == expected


@pytest.mark.parametrize("text", ["knife", "knife=", "knife=2", "nan"])
def test_a_malformed_threshold_is_a_usage_error(text):
    with pytest.raises(SystemExit, match="2"):
        run_detect("scans", "--score-thr", text)


@pytest.mark.parametrize("format_name", ["coco", "voc", "yolo", "labelme"])
def test_saved_labels_hold_the_detections(detector, format_name):
    Path("scans/5.png").write_bytes(b"")
    assert run_detect("scans", "--save-labels", "labels", "--format", format_name) == 1
    assert main(["labels", "check", "labels"]) == 0
    split = load_split("labels", "all", detector.classes)
    assert [scan.path.name for scan in split.scans] == [f"{index}.png" for index in range(5)]
    for scan in split.scans:
        expected = detector(f"scans/{scan.path.name}")
        assert len(expected) and scan.labels.tolist() == expected.labels.tolist()
        assert np.allclose(scan.boxes, expected.boxes, atol=0.51)
    ranking = read_csv("labels/ranking.csv")
    assert sorted(Path("labels", row["file_name"]).absolute() for row in ranking) == [s.path for s in split.scans]
    uncertainties = [float(row["uncertainty"]) for row in ranking]
    assert uncertainties == sorted(uncertainties, reverse=True) and uncertainties[0] > uncertainties[-1]


@pytest.mark.parametrize(
    ("label", "score", "kept_count", "expected"),
    [(0, 1, 1, 0), (0, 0.6, 1, 0.25), (0, 0.2, 1, 0.5), (0, 0.1, 0, 0.25), (1, 0.6, 0, 0.375)],
)
def test_uncertainty_peaks_at_the_threshold_of_the_class(factory, label, score, kept_count, expected):
    thresholds = dict(zip(factory.classes, (0.2, 0.8, 0.5), strict=True))
    kept, uncertainty = compute_uncertainty(factory.make_detections((0, 0, 9, 9, label, score)), thresholds)
    assert (len(kept), uncertainty) == (kept_count, pytest.approx(expected))
