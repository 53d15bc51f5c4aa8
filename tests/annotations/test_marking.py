import json
from pathlib import Path

import pytest

from crowd_yolo_mmdet.annotations import read_labels, verify_images
from crowd_yolo_mmdet.annotations.marking import mark_labels
from crowd_yolo_mmdet.errors import InputError

from .samples import (
    BY_KIND,
    IMAGE,
    LAYOUTS,
    NAMES,
    OBJECTS,
    YAML,
    list_instances,
    make_coco,
    make_flat_dataset,
    make_labelme,
    make_voc,
    write_files,
)


def take_snapshot(directory):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in directory.rglob("*") if file.is_file()}


def describe_scans(labels):
    return [(s.path.name, list_instances(s, labels.classes), s.ignored.tolist()) for s in labels.scans]


@pytest.mark.parametrize("case", LAYOUTS)
def test_every_layout_reads_back_the_same(tmp_path, monkeypatch, case):
    files, path, _ = LAYOUTS[case]
    directory = write_files(tmp_path / "in", files)
    before, original = take_snapshot(directory), read_labels(directory / path)
    mark_labels(directory / path, tmp_path / "out")
    monkeypatch.setattr("crowd_yolo_mmdet.ops.overlap.CROWD_IOG", 2)  # so that flags can only come from the files
    marked = read_labels(tmp_path / "out")
    assert (marked.format, describe_scans(marked)) == (original.format, describe_scans(original))
    assert list(marked.splits) == list(original.splits)
    assert (
        [diagnostic for diagnostic in marked.diagnostics if diagnostic.is_error]
        == verify_images(marked.scans).diagnostics
        == []
    )
    assert take_snapshot(directory) == before


@pytest.mark.parametrize(
    ("document", "key"), [(make_coco(note="刀"), "annotations"), (make_labelme(note="刀"), "shapes")]
)
def test_json_keeps_every_other_field(tmp_path, document, key):
    mark_labels(write_files(tmp_path / "in", {"a.json": document | {"info": {"year": 2019}}}), tmp_path / "out")
    marked = json.loads((tmp_path / "out" / "a.json").read_bytes())
    assert [box.pop("crowd") for box in marked[key]] == [1, 1, 0]
    assert marked == document | {"info": {"year": 2019}}


def test_voc_keeps_every_other_field(tmp_path):
    text = make_voc(objects=[*OBJECTS, ("knife", 5, 5, 5, 5)], first='<!-- bent --><pose by="刀">Left</pose>')
    mark_labels(write_files(tmp_path / "in", {"a.xml": text}), tmp_path / "out")
    lines = (tmp_path / "out" / "a.xml").read_text("utf-8").splitlines(keepends=True)
    assert [line for line in lines if "crowd" in line] == [f"\t\t<crowd>{flag}</crowd>\n" for flag in (1, 1, 0, 0)]
    assert "".join(line for line in lines if "crowd" not in line) == text


@pytest.mark.parametrize(("recompute", "last"), [(False, "1"), (True, "0")])
def test_yolo_keeps_its_digits_polygons_and_flags(tmp_path, recompute, last):
    text = "0 0.2500 .5 .2 .2{} # bent\r\n\r\n1 .2 .45 .3 .45 .3 .55{}\r\n0 .8 .8 .1 .1 {}"
    write_files(tmp_path / "in", {"a.txt": text.format("", "", 1), "a.png": IMAGE, "classes.txt": NAMES})
    mark_labels(tmp_path / "in", tmp_path / "out", recompute)
    assert (tmp_path / "out" / "a.txt").read_bytes().decode() == text.format(" 1", " 1", last)


def test_a_yaml_with_absolute_paths_leads_to_the_marked_labels(tmp_path):
    described = f"path: {tmp_path / 'in'}\ntrain: images/train\nval: {tmp_path / 'in/images/val'}\nby: me\n{YAML}"
    mark_labels(write_files(tmp_path / "in", {**BY_KIND, "data.yaml": described}), tmp_path / "out")
    assert [scan.path.parents[2].name for scan in read_labels(tmp_path / "out").scans] == ["out", "out"]
    assert "by: me" in (tmp_path / "out" / "data.yaml").read_text()


@pytest.mark.parametrize(("out", "message"), [("in", "within"), ("in/marked", "within"), (".", "exists already")])
def test_nothing_is_overwritten(tmp_path, out, message):
    before = take_snapshot(write_files(tmp_path / "in", make_flat_dataset("VOC")))
    with pytest.raises(InputError, match=message):
        mark_labels(tmp_path / "in", tmp_path / out)
    assert take_snapshot(tmp_path) == before


def test_a_failure_leaves_no_output(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    write_files(tmp_path / "in", {"good.json": make_coco(), "bad.json": make_coco("b.png", image_id=9)})
    with pytest.raises(InputError, match="no image has the id 9"):
        mark_labels(tmp_path / "in", tmp_path / "out")
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        mark_labels(tmp_path / "in" / "good.json", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("name", "classes", "counts"),
    [
        ("baggage", 10, {"train": (950, 2342, 626), "val": (249, 599, 159)}),
        ("parcels/scans", 5, {"train": (1200, 8719, 2483), "val": (200, 1526, 453)}),
        ("bccd", 3, {"train": (205, 2804, 67), "val": (87, 1137, 36)}),
        ("jinnan", 5, {"train": (981, 5315, 1537)}),
        ("formats/coco_cvat", 5, {"unsplit": (463, 6355, 503)}),
        ("formats/coco_roboflow", 13, {"unsplit": (58, 386, 2)}),
        ("formats/labelme", 4, {"unsplit": (1, 5, 0)}),
        ("formats/voc_labelimg_chinese_path", 1, {"unsplit": (4, 23, 0)}),
    ],
)
def test_real_data(shared, tmp_path, name, classes, counts):
    labels = mark_labels(shared / "data" / name, tmp_path).label_set
    assert len(labels.classes) == classes
    assert counts == {
        split: (len(scans), sum(len(scan.boxes) for scan in scans), sum(scan.crowd.sum() for scan in scans))
        for split, scans in labels.splits.items()
    }
    assert describe_scans(read_labels(tmp_path)) == describe_scans(labels)
