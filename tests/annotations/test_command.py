import io
import json
import subprocess
import sys

import pytest

from crowd_yolo_mmdet.cli import build_parser
from crowd_yolo_mmdet.errors import InputError

from .samples import IMAGE, encode_image, make_coco, make_flat_dataset, make_voc, write_files


@pytest.fixture
def run_labels(capsys):
    def run_labels(*arguments):
        args = build_parser().parse_args(["labels", *map(str, arguments)])
        return args.run(args), capsys.readouterr().out

    return run_labels


def test_check_counts_labels_whose_images_are_absent(tmp_path, run_labels):
    status, out = run_labels("check", write_files(tmp_path, {"a.json": make_coco("a.png", "b.png")}), "--json")
    report = json.loads(out)
    assert (status, report["images"], report["boxes"], report["crowded"]) == (0, 2, 6, 4)
    assert report["classes"] == {"knife": 4, "scissors": 2}
    assert report["sizes"]["box_width"] == {"min": 30, "median": 50, "max": 60}
    assert [diagnostic["is_error"] for diagnostic in report["problems"]] == [False]


@pytest.mark.parametrize(
    ("options", "small", "lost"),
    [([], 0, 1), (["--max-size", 399], 1, 1), (["--nms-iou", 0.8], 0, 0), (["--nms-iou", 0.4], 0, 2)],
)
def test_check_counts_what_the_resize_and_nms_would_cost(tmp_path, run_labels, options, small, lost):
    pile = [("knife", 0, 0, 100, 50), ("knife", 0, 0, 80, 50), ("knife", 0, 0, 50, 50), ("scissors", 0, 0, 100, 50)]
    write_files(tmp_path, make_flat_dataset("VOC", [*pile, ("scissors", 150, 0, 154, 50)]))
    report = json.loads(run_labels("check", tmp_path, "--json", *options)[1])
    assert (report["small_after_resize"], report["lost_to_nms"]) == (small, lost)


def test_check_finds_copies_in_two_splits_but_not_equal_names(tmp_path, run_labels):
    images = {
        "train/a.png": encode_image(shade=1, image_format="BMP"),
        "val/a.png": encode_image(shade=2, image_format="BMP"),
    }
    images |= {"train/b.png": IMAGE, "val/c.png": IMAGE}
    write_files(
        tmp_path, {"train.json": make_coco("a.png", "b.png"), "val.json": make_coco("a.png", "c.png"), **images}
    )
    found = json.loads(run_labels("check", tmp_path, "--json")[1])["in_two_splits"]
    assert found == [{"train": str(tmp_path / "train/b.png"), "val": str(tmp_path / "val/c.png")}]


def test_check_lists_every_error_and_fails(tmp_path, run_labels):
    write_files(
        tmp_path, {"a.json": make_coco("a.png", *(f"{index}.png" for index in range(30)), crowd=7), "a.png": IMAGE}
    )
    status, out = run_labels("check", tmp_path)
    assert (status, out.count("the image is missing")) == (1, 30)
    assert 'a.json, annotations[0]: "crowd" is 7' in out
    assert out.endswith("31 errors, 0 notices\n")


def test_check_of_a_set_with_no_readable_scan(tmp_path, run_labels):
    status, out = run_labels("check", write_files(tmp_path, {"a.xml": make_voc(size=("wide", 1))}))
    assert status == 1 and "0 images" in out and "'wide'" in out


def test_names_are_shown_as_text(tmp_path, run_labels):
    names = ("[/bold]", ":smile:", "\x1b[2J", "刀具")
    write_files(tmp_path, {"[red]\x1b.json": make_coco(objects=[(names[0], 5, 5, 5, 5)], classes=names)})
    out = run_labels("check", tmp_path)[1]
    assert "\x1b" not in out
    assert all(text in out for text in ("[/bold]", ":smile:", "\\x1b[2J", "刀具", "[red]\\x1b.json"))


@pytest.mark.parametrize("option", [["--scale", 0], ["--nms-iou", "nan"]])
def test_bad_options(tmp_path, run_labels, option):
    with pytest.raises(InputError, match=option[0]):
        run_labels("check", tmp_path, *option)


@pytest.mark.parametrize("format_name", ["YOLO", "VOC"])
def test_mark_warns_of_yolos_sixth_column(tmp_path, run_labels, format_name):
    status, out = run_labels(
        "mark", write_files(tmp_path / "in", make_flat_dataset(format_name)), "--out", tmp_path / "out"
    )
    assert status == 0 and "3 boxes, 2 crowded" in out
    assert ("may reject" in out) == (format_name == "YOLO")


def test_names_that_the_terminal_cannot_encode(tmp_path, run_labels, monkeypatch):
    write_files(tmp_path, make_flat_dataset("VOC", [("刀", 1, 1, 9, 9)]))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    run_labels("check", tmp_path)
    assert b"\\u5200" in sys.stdout.buffer.getvalue()


def test_nothing_heavy_is_imported():
    code = (
        "import sys, crowd_yolo_mmdet.cli.commands.labels; assert 'numpy' not in sys.modules;"
        "import crowd_yolo_mmdet.annotations.summary, crowd_yolo_mmdet.annotations.marking;"
        "print({'torch', 'mmengine', 'mmdet'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("files", "file", "message"),
    [({}, "data", "no such file"), ({"a.png": IMAGE}, "data", "no labels"), ({"a.xml": "<"}, "a.xml", "not valid XML")],
)
def test_json_is_printed_when_nothing_parses(tmp_path, run_labels, files, file, message):
    status, out = run_labels("check", write_files(tmp_path / "data", files), "--json")
    report = json.loads(out)
    assert (status, report["errors"], report["images"], report["splits"]) == (1, 1, 0, {})
    assert report["problems"][0]["file"].endswith(file) and message in report["problems"][0]["message"]


def test_convert_writes_what_check_reads(tmp_path, run_labels):
    write_files(tmp_path / "in", make_flat_dataset("VOC"))
    status, out = run_labels("convert", tmp_path / "in", "--format", "yolo", "--out", tmp_path / "out")
    assert status == 0 and "1 image, 3 boxes" in out
    status, out = run_labels("check", tmp_path / "out", "--json")
    report = json.loads(out)
    assert (status, report["format"], report["boxes"], report["crowded"], report["problems"]) == (0, "YOLO", 3, 2, [])


def test_convert_names_the_option_that_keeps_polygons(tmp_path, run_labels):
    write_files(tmp_path / "in", {"a.json": make_coco(segmentation=[[10, 10, 60, 20, 20, 50]])})
    assert (
        "--segments writes" in run_labels("convert", tmp_path / "in", "--format", "yolo", "--out", tmp_path / "out")[1]
    )
