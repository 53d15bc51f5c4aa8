import csv

import pytest

from crowd_yolo_mmdet.io.verdicts import write_verdicts


def read_rows(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


def test_every_input_gets_one_verdict(factory, tmp_path):
    outcomes = {
        "包裹, 1.png": factory.make_detections((0, 0, 5, 5, 1, 0.9), (0, 0, 5, 5, 0, 0.5), (6, 6, 9, 9, 1, 0.4)),
        "b\udcb0.png": factory.make_detections(),
        "c.png": "two\nlines",
        "d.png": None,
    }
    write_verdicts(tmp_path / "out.csv", outcomes.items())
    *rows, pending = read_rows(tmp_path / "out.csv")
    assert rows == [
        ["包裹, 1.png", "alarm", "3", "0.9", "剪刀 (2), knife (1)", ""],
        ["b\\udcb0.png", "clear", "0", "", "", ""],
        ["c.png", "unread", "", "", "", "two\nlines"],
    ]
    assert pending[:5] == ["d.png", "pending", "", "", ""]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "＝1"])
def test_text_never_becomes_a_formula(factory, tmp_path, text):
    write_verdicts(
        tmp_path / "out.csv", [(text, factory.make_detections((0, 0, 5, 5, 0, 0.9), classes=[text])), ("a.png", text)]
    )
    alarm, unread = read_rows(tmp_path / "out.csv")
    assert (alarm[0], alarm[4], unread[5]) == (f"'{text}", f"'{text} (1)", f"'{text}")
