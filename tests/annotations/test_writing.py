import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from crowd_yolo_mmdet.annotations import OUTPUT_FORMATS, read_labels, write_dataset
from crowd_yolo_mmdet.annotations.conversion import convert_labels
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.records import AnnotatedImage

from .samples import IMAGE, LAYOUTS, encode_image, make_coco, make_voc, write_files

CLASSES = ("scissors", "no", "刀 <&>", "unused")
TRIANGLE = np.array([[10.5, 10], [60, 20], [20, 49.5]])


def make_scan(path, box_count=3):
    """The first box has a slightly smaller polygon and a flag that differs from the computed one."""
    write_files(path.parent, {path.name: IMAGE})
    boxes = np.array([[10, 10, 60, 50], [20.25, 20, 50, 45.5], [120, 30, 200, 100]])
    columns = boxes, np.array([2, 0, 1]), np.array([False, True, False]), np.array([False, False, True])
    polygons = [TRIANGLE, None, None][:box_count]
    return AnnotatedImage(path, 200, 100, *(column[:box_count] for column in columns), polygons=polygons)


@pytest.fixture
def splits(tmp_path):
    return {
        "train": [make_scan(tmp_path / "in/1/a.png"), make_scan(tmp_path / "in/1/b 1.png", 0)],
        "val": [make_scan(tmp_path / "in/2/a.png", 2)],
        "test": [make_scan(tmp_path / "in/2/c.png", 1)],
        "unsplit": [make_scan(tmp_path / "in/2/d.png")],
    }


def read_output(directory):
    label_set = read_labels(directory)
    assert [str(diagnostic) for diagnostic in label_set.diagnostics if diagnostic.is_error] == []
    assert all(scan.path.is_relative_to(directory) and scan.path.read_bytes() == IMAGE for scan in label_set.scans)
    return label_set


def assert_fields_equal(actual, expected, *fields):
    assert list(actual) == list(expected)
    for split, scans in expected.items():
        for actual_scan, scan in zip(actual[split], scans, strict=True):
            for field in fields:
                np.testing.assert_allclose(getattr(actual_scan, field), getattr(scan, field), atol=1e-3)


@pytest.mark.parametrize("target", OUTPUT_FORMATS)
@pytest.mark.parametrize("source", OUTPUT_FORMATS)
def test_conversion_keeps_every_box_and_split(tmp_path, splits, source, target):
    write_dataset(splits, CLASSES, source, tmp_path / "source")
    convert_labels(tmp_path / "source", target, tmp_path / "target")
    converted = read_output(tmp_path / "target")
    assert (converted.format.lower(), converted.classes) == (target, CLASSES)
    assert_fields_equal(converted.splits, splits, "boxes", "labels")
    if "yolo" not in (source, target):
        assert_fields_equal(converted.splits, splits, "crowd", "ignored")
    if {source, target} <= {"coco", "labelme"}:
        np.testing.assert_array_equal(converted.splits["train"][0].polygons[0], TRIANGLE)


@pytest.mark.parametrize("format_name", OUTPUT_FORMATS)
def test_awkward_file_names(tmp_path, format_name):
    names = [
        "1/a.png",
        "2/A.png",
        "2/a.jpg",
        "a_2.png",
        "classes.png",
        "labels.png",
        "train.png",
        "IM0001",
        " x\ny.png",
    ]
    scans = [make_scan(tmp_path / "in" / name, index % 4) for index, name in enumerate([*names, "b.jpg.png"])]
    paths = write_dataset(scans, CLASSES, format_name, tmp_path / "labels")
    label_set = read_output(tmp_path / "labels")
    assert list(label_set.splits) == ["unsplit"]
    box_counts = {scan.path: len(scan.boxes) for scan in label_set.scans}
    assert box_counts == {tmp_path / "labels" / paths[scan.path]: len(scan.boxes) for scan in scans}
    assert len(box_counts) == len(scans) and paths[tmp_path / "in/IM0001"].name == "IM0001.png"


@pytest.mark.parametrize("format_name", OUTPUT_FORMATS)
def test_images_without_any_box(tmp_path, format_name):
    write_dataset([make_scan(tmp_path / "in/a.png", 0)], CLASSES, format_name, tmp_path / "out")
    label_set = read_output(tmp_path / "out")
    assert (label_set.classes, [len(scan.boxes) for scan in label_set.scans]) == (CLASSES, [0])


def test_pycocotools_reads_coco(tmp_path, splits):
    write_dataset(splits, CLASSES, "coco", tmp_path / "out")
    reference = COCO(tmp_path / "out/annotations/instances_train.json")
    annotations = reference.loadAnns(reference.getAnnIds(imgIds=1))
    assert [reference.cats[entry["category_id"]]["name"] for entry in annotations] == [CLASSES[i] for i in (2, 0, 1)]
    assert [entry["bbox"] for entry in annotations] == [[10, 10, 50, 40], [20.25, 20, 29.75, 25.5], [120, 30, 80, 70]]
    assert reference.annToMask(annotations[0]).sum() == pytest.approx(annotations[0]["area"], rel=0.02)
    assert reference.getAnnIds(iscrowd=True) == [3]
    assert all((tmp_path / "out/images/train" / entry["file_name"]).is_file() for entry in reference.imgs.values())


def test_voc_has_the_fields_of_the_development_kit(tmp_path, splits):
    write_dataset(splits, CLASSES, "voc", tmp_path / "out")
    assert (tmp_path / "out/ImageSets/Main/val.txt").read_text() == "a_2\n"
    document = ElementTree.parse(tmp_path / "out/Annotations/a.xml")
    assert [document.findtext(path) for path in ("filename", "size/width", "size/height")] == ["a.png", "200", "100"]
    paths = ("name", "difficult", "bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
    assert [document.findall("object")[2].findtext(path) for path in paths] == ["no", "1", "120", "30", "200", "100"]


def test_yolo_has_five_columns_by_default(tmp_path, splits):
    write_dataset(splits, CLASSES, "yolo", tmp_path / "out")
    assert (tmp_path / "out/test/labels/c.txt").read_text() == "2 0.175 0.3 0.25 0.4\n"
    config = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())
    assert (config["val"], config["names"]) == ("val/images", dict(enumerate(CLASSES)))
    for path in ("val/classes.txt", "val/labels/classes.txt"):
        assert tuple((tmp_path / "out" / path).read_text("utf-8").splitlines()) == CLASSES


def test_yolo_segments_and_crowd_column(tmp_path, splits):
    write_dataset(splits, CLASSES, "yolo", tmp_path / "out", segments=True, crowd_column=True)
    converted = read_output(tmp_path / "out")
    assert_fields_equal(converted.splits, splits, "boxes", "labels", "crowd")
    np.testing.assert_allclose(converted.splits["test"][0].polygons[0], TRIANGLE, atol=0.51)


def test_labelme_has_the_keys_that_labelme_requires(tmp_path, splits):
    write_dataset(splits, CLASSES, "labelme", tmp_path / "out")
    document = json.loads((tmp_path / "out/val/a.json").read_bytes())
    assert document.keys() == {"version", "flags", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth"}
    assert [(shape["shape_type"], shape["points"]) for shape in document["shapes"]] == [
        ("polygon", TRIANGLE.tolist()),
        ("rectangle", [[20.25, 20], [50, 45.5]]),
    ]


def test_losses_are_reported(tmp_path, splits):
    write_dataset({"train": splits["train"]}, CLASSES, "coco", tmp_path / "source")
    _, notices = convert_labels(tmp_path / "source", "yolo", tmp_path / "target")
    for notice, text in zip(notices, ["1 polygon", "1 ignored box", "1 Crowd flag"], strict=True):
        assert text in notice.message


def test_labels_without_images_are_converted_alone(tmp_path):
    write_files(tmp_path / "in", {"a.json": make_coco("a.png", "b.png")})
    convert_labels(tmp_path / "in", "voc", tmp_path / "out")
    assert [len(scan.boxes) for scan in read_labels(tmp_path / "out").scans] == [3, 3]
    with pytest.raises(InputError, match=r"b\.png: the image is missing"):
        convert_labels(write_files(tmp_path / "in", {"a.png": IMAGE}), "voc", tmp_path / "other")


@pytest.mark.parametrize(("output", "message"), [("in/new", "within the input"), (".", "exists already")])
def test_conversion_overwrites_nothing(tmp_path, output, message):
    write_files(tmp_path / "in", LAYOUTS["coco 2017"][0])
    with pytest.raises(InputError, match=message):
        convert_labels(tmp_path / "in", "voc", tmp_path / output)


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_write_leaves_nothing(tmp_path, splits, exists):
    if exists:
        (tmp_path / "out").mkdir()
    shutil.rmtree(tmp_path / "in")
    with pytest.raises(InputError, match="cannot be written"):
        write_dataset(splits, CLASSES, "coco", tmp_path / "out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"] * exists


def test_the_working_directory_is_filled_in_place(tmp_path, splits, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    write_dataset(splits, CLASSES, "coco", ".")
    assert sorted(path.name for path in Path().iterdir()) == ["annotations", "images"]


def test_yolo_round_trip_keeps_an_overlap_that_equals_the_threshold(tmp_path):
    objects = [("knife", x + offset, 3, x + offset + 10, 20) for x in range(1, 180, 17) for offset in (0, 4)]
    path = write_files(tmp_path / "in", {"a.xml": make_voc(objects=objects, size=(211, 97))})
    (path / "a.png").write_bytes(encode_image(211, 97))
    convert_labels(path, "yolo", tmp_path / "out")
    assert not read_labels(tmp_path / "out").scans[0].crowd.any()
