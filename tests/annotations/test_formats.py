"""Polygons, rotated boxes, and the conventions of particular tools."""

import base64
import json
import math

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet.annotations import load_split, read_labels
from crowd_yolo_mmdet.annotations.marking import mark_labels
from crowd_yolo_mmdet.errors import InputError

from .samples import (
    EXPECTED,
    IMAGE,
    NAMES,
    OBJECTS,
    encode_image,
    list_instances,
    make_coco,
    make_labelme,
    make_voc,
    write_files,
)

CORNERS = cv2.boxPoints(((50, 40), (60, 20), 30)).astype(float)  # OpenCV is the reference for the rotation's direction
BOUNDS = [*CORNERS.min(0), *CORNERS.max(0)]
UNROTATED = [("knife", 20, 30, 80, 50)]
ENCLOSING = [("knife", *map(float, BOUNDS))]
PIXELS = " ".join(map(str, CORNERS.ravel()))
ROBNDBOX = "<robndbox><cx>50</cx><cy>40</cy><w>60</w><h>20</h><angle>{}</angle></robndbox>"
VOC_POLYGON = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(CORNERS, 1))
VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
MASK = {"counts": [810, 20, 19170], "size": [100, 200]}


def read_files(directory, files):
    return load_split(write_files(directory, {"a.png": IMAGE, **files}), "all")


def wrap_objects(*elements):
    return "<annotation>" + "".join(f"<object>{element}</object>" for element in elements) + "</annotation>"


OUTLINES = {
    "coco polygon": {"a.json": make_coco(objects=ENCLOSING, segmentation=[CORNERS.ravel().tolist()])},
    "coco flat polygon": {"a.json": make_coco(objects=ENCLOSING, segmentation=CORNERS.ravel().tolist())},
    "jinnan": {"a.json": make_coco(objects=ENCLOSING, segmentation=[], minAreaRect=CORNERS.tolist())},
    "cvat coco": {"a.json": make_coco(objects=UNROTATED, attributes={"rotation": 30})},
    "cvat voc": {"a.xml": make_voc(objects=UNROTATED, first=VOC_ROTATION)},
    "roboflow voc": {"a.xml": make_voc(objects=ENCLOSING, first=f"<polygon>{VOC_POLYGON}</polygon>")},
    "rolabelimg": {"a.xml": wrap_objects("<name>knife</name>" + ROBNDBOX.format(math.radians(30)))},
    "labelme polygon": {"a.json": make_labelme(objects=UNROTATED, shape_type="polygon", points=CORNERS.tolist())},
    "labelme rotation": {"a.json": make_labelme(objects=UNROTATED, shape_type="rotation", points=CORNERS.tolist())},
    "yolo": {"a.txt": "0 " + " ".join(map(str, (CORNERS / (200, 100)).ravel())), "classes.txt": NAMES},
    "dota": {"a.txt": f"imagesource:scanner\ngsd:null\n{PIXELS} knife 0\n"},
    "dota without difficulty": {"a.txt": f"{PIXELS} knife"},
}


@pytest.mark.parametrize("case", OUTLINES)
def test_outlines_become_polygons(tmp_path, case):
    split = read_files(tmp_path, OUTLINES[case])
    (scan,) = split.scans
    assert split.classes[scan.labels[0]] == "knife"
    np.testing.assert_allclose(scan.boxes, [BOUNDS], atol=1e-3)
    np.testing.assert_allclose(sorted(scan.polygons[0].tolist()), sorted(CORNERS.tolist()), atol=1e-3)


def test_polygons_stay_aligned_with_boxes(tmp_path):
    document = make_coco(objects=[("knife", 5, 5, 5, 9), *OBJECTS], segmentation=[[5, 5, 5, 7, 5, 9]])
    document["annotations"][1]["segmentation"] = [[0.1, 0.1, 0.2, 0.1, 0.2, 0.3]]  # does not match its box
    document["annotations"][2]["segmentation"] = MASK
    document["annotations"][3]["segmentation"] = [[120, 30, 130, 30, 130, 40], [170, 80, 180, 80, 180, 90]]
    (scan,) = read_files(tmp_path, {"a.json": document}).scans
    assert [polygon is None for polygon in scan.polygons] == [True, True, False]
    assert cv2.contourArea(scan.polygons[2].astype(np.float32)) == 100
    assert read_files(tmp_path, {"a.json": make_coco()}).scans[0].polygons is None


def test_opixray(tmp_path):
    lines = "".join(f"a 1.jpg {name} {x1} {y1} {x2} {y2}\r\n" for name, x1, y1, x2, y2 in OBJECTS)
    files = {"train/train_knife.txt": "a 1\n", "train/train_image/a 1.png": IMAGE, "test/test_image/b.png": IMAGE}
    files |= {"train/train_annotation/a 1.txt": lines, "test/test_annotation/b.txt": ""}
    label_set = read_labels(write_files(tmp_path, files))
    assert (label_set.format, label_set.diagnostics) == ("OPIXray", [])
    assert {
        split: [list_instances(scan, label_set.classes) for scan in scans] for split, scans in label_set.splits.items()
    } == {"train": [EXPECTED], "test": [[]]}
    with pytest.raises(InputError, match="OPIXray has no field for a Crowd flag"):
        mark_labels(tmp_path / "train", tmp_path / "marked")


def test_dota_difficulty_and_names_with_spaces(tmp_path):
    lines = f"{PIXELS} power bank 1\n{PIXELS} knife 2\n{PIXELS} knife 0"
    files = {"val/images/a.png": IMAGE, "val/labelTxt-v1.5/a.txt": lines}
    split = load_split(write_files(tmp_path, files) / "val/images", "val")
    assert (split.classes, split.scans[0].ignored.tolist()) == (("knife", "power bank"), [True, True, False])


@pytest.mark.parametrize(
    ("fields", "is_ignored"),
    [
        ({"segmentation": MASK, "attributes": {"occluded": False}}, False),
        ({"segmentation": MASK}, True),
        ({"segmentation": [], "attributes": {"occluded": False}}, True),
    ],
)
def test_iscrowd_of_a_cvat_mask_is_not_a_crowd_region(tmp_path, fields, is_ignored):
    (scan,) = read_files(tmp_path, {"a.json": make_coco(iscrowd=1, **fields)}).scans
    assert scan.ignored.tolist() == [is_ignored, False, False]


def test_a_file_of_masks_only_is_not_all_ignored(tmp_path):
    document = make_coco()
    for annotation in document["annotations"]:
        annotation.update(iscrowd=1, segmentation=MASK)
    assert not read_files(tmp_path, {"a.json": document}).scans[0].ignored.any()


@pytest.mark.parametrize("marker", ["_background_", "__background__", "__ignore__", "background"])
def test_background_category_is_not_a_class(tmp_path, marker):
    document = make_coco(classes=(marker, "knife", "scissors"), first_id=0)
    assert read_files(tmp_path, {"a.json": document}).classes == ("knife", "scissors")


def test_background_line_keeps_yolo_class_indices(tmp_path):
    split = read_files(tmp_path, {"a.txt": "1 .5 .5 .2 .2", "classes.txt": "_background_\n" + NAMES})
    assert list_instances(split.scans[0], split.classes) == [("knife", 80, 40, 120, 60, False)]


def test_empty_voc_objects_are_skipped(tmp_path):
    text = make_voc().replace("<object>", "<object/><object>\n<difficult>0</difficult></object><object>", 1)
    split = read_files(tmp_path / "in", {"a.xml": text})
    assert list_instances(split.scans[0], split.classes) == EXPECTED
    assert [notice.location for notice in split.notices] == ["object 1", "object 2"]
    assert mark_labels(tmp_path / "in", tmp_path / "out").box_count == 3


def test_embedded_labelme_images_are_extracted_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("crowd_yolo_mmdet.annotations.formats.labelme.user_cache_path", lambda _: tmp_path / "cache")
    files = {
        f"{stem}.json": make_labelme(f"{stem}.png") | {"imageData": base64.b64encode(IMAGE).decode()} for stem in "abc"
    }
    scans = read_files(tmp_path / "in", files | {"other/b.png": encode_image(shade=9)}).scans
    assert [scan.path.relative_to(tmp_path).parts[0] for scan in scans] == ["in", "cache", "cache"]
    assert [(scan.path.stem, scan.path.read_bytes()) for scan in scans] == [(stem, IMAGE) for stem in "abc"]
    assert len(list((tmp_path / "in").iterdir())) == 5


def test_yolo_track_ids_are_not_crowd_flags(tmp_path):
    split = read_files(tmp_path, {"a.txt": "0 .1 .1 .1 .1 0\n0 .5 .5 .1 .1 1\n0 .9 .9 .1 .1 7", "classes.txt": NAMES})
    assert not split.scans[0].crowd.any()
    assert ["track ids" in notice.message for notice in split.notices] == [True]


def test_yolo_flag_on_an_isolated_box_is_reported(tmp_path):
    split = read_files(tmp_path, {"a.txt": "0 .1 .1 .1 .1 0\n0 .5 .5 .1 .1 1", "classes.txt": NAMES})
    assert [(notice.location, "last column" in notice.message) for notice in split.notices] == [("line 2", True)]


def test_small_yolo_polygons_are_not_keypoints(tmp_path):
    (scan,) = read_files(tmp_path, {"a.txt": "0 .4 .4 .5 .4 .5 .5\n0 .3 .3 .4 .3 .4 .4"}).scans
    assert scan.boxes.round().tolist() == [[80, 40, 100, 50], [60, 30, 80, 40]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "0 .5 .5 .2 .2 0.87"}, "it may be a confidence"),
        ({"a.txt": "0 .1 .1 .3 .1 .3 .4 0.87"}, "it may be a confidence"),
        ({"a.txt": "0 .5 .5 .2 .2 0.87 3"}, "a coordinate is 3"),
        ({"a.txt": "0 .5 .5 .2 .2 7"}, "it may be a track id"),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 2 .55 .55 2"}, "pose labels"),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 2.000000"}, "pose labels"),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 1 0 0 0"}, "pose labels"),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 .55 .55\n0 .7 .3 .1 .1 .72 .28 .68 .31"}, "pose labels"),
        ({"a.txt": "0 .5 .5 .2 .2", "classes.txt": "_background_\nknife"}, "not an object class"),
        ({"a.txt": "0 .5 .5 .2 .2".encode("utf-16")}, "a.txt: the file is not UTF-8"),
        ({"a.xml": make_voc(objects=[("刀具", 1, 1, 9, 9)]).encode("gbk")}, "a.xml: the file is not UTF-8"),
        ({"a.json": json.dumps(make_coco()).encode("utf-16")}, "a.json: the file is not UTF-8"),
        ({"a.xml": wrap_objects("<name>knife</name>" + ROBNDBOX.format(30))}, "must be in radians"),
        ({"a.xml": wrap_objects("<name>knife</name>")}, "<bndbox> is missing"),
        ({"a.txt": f"{PIXELS} knife 0\n1 2 3 4 knife"}, "line 2: expected 8 coordinates"),
        ({"a.txt": f"{PIXELS} knife 0.9"}, "not a difficulty"),
        ({"a.txt": "a.png knife 1 1 9 9\na.png knife 1 1 9 9 0.9"}, "line 2: expected `image class"),
        ({"a.txt": "a.png knife 1 1 9 9\nb.png knife 1 1 9 9"}, "names several images"),
        ({"b.json": make_labelme("b.png") | {"imageData": "x"}}, "not valid Base64"),
    ],
)
def test_misleading_files_are_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_files(tmp_path, files)


@pytest.mark.parametrize(("right_edge", "notice_count"), [(110, 1), (112, 1), (120, 0)])
def test_one_box_under_two_classes(tmp_path, right_edge, notice_count):
    objects = [("knife", 10, 10, 110, 50), ("scissors", 10, 10, right_edge, 50)]
    notices = read_files(tmp_path, {"a.xml": make_voc(objects=objects)}).notices
    expected = "one box has two classes: 'scissors' here and 'knife' in object 1; both are kept"
    assert [notice.message for notice in notices] == [expected] * notice_count
