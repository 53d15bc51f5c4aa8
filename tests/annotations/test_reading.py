import json
import re

import pytest
from PIL import Image

from crowd_yolo_mmdet.annotations import read_labels
from crowd_yolo_mmdet.errors import InputError

from .samples import (
    CLASSES,
    EXPECTED,
    FORMATS,
    IMAGE,
    LAYOUTS,
    NAMES,
    OBJECTS,
    YAML,
    encode_image,
    list_instances,
    make_coco,
    make_flat_dataset,
    make_labelme,
    make_pair,
    make_voc,
    make_yolo,
    write_files,
)


def read_valid(directory, files):
    labels = read_labels(write_files(directory, files))
    assert [str(diagnostic) for diagnostic in labels.diagnostics if diagnostic.is_error] == []
    return labels


def list_only_scan(labels):
    (scan,) = labels.scans
    return list_instances(scan, labels.classes)


@pytest.mark.parametrize("case", LAYOUTS)
def test_layouts(tmp_path, case):
    files, path, images = LAYOUTS[case]
    labels = read_labels(write_files(tmp_path, files) / path)
    assert [str(diagnostic) for diagnostic in labels.diagnostics if diagnostic.is_error] == []
    assert labels.format.lower() == case.split()[0]
    assert sorted(labels.classes) == sorted(CLASSES)
    assert {split: [scan.path for scan in scans] for split, scans in labels.splits.items()} == {
        split: [tmp_path / image] for split, image in images.items()
    }
    assert all(list_instances(scan, labels.classes) == EXPECTED for scan in labels.scans)


@pytest.mark.parametrize("format_name", FORMATS)
def test_bom_crlf_and_blank_lines(tmp_path, format_name):
    write_files(tmp_path, make_flat_dataset(format_name))
    for file in (file for file in tmp_path.iterdir() if file.suffix != ".png"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert list_only_scan(read_valid(tmp_path, {})) == EXPECTED


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    ("written", "expected", "notice"),
    [
        ((10.25, 20.5, 30.75, 40), (10.25, 20.5, 30.75, 40), None),
        ((60, 50, 10, 20), (10, 20, 60, 50), None),
        ((60, 20, 10, 50), (10, 20, 60, 50), None),
        ((0, 0, 200.5, 100), (0, 0, 200, 100), None),
        ((-10, 50, 40, 120), (0, 50, 40, 100), "clipped"),
        ((30, 30, 30, 60), None, "no area"),
    ],
)
def test_coordinates(tmp_path, format_name, written, expected, notice):
    labels = read_valid(tmp_path, make_flat_dataset(format_name, [("knife", *written)]))
    assert list_only_scan(labels) == ([("knife", *expected, False)] if expected else [])
    assert [notice in diagnostic.message for diagnostic in labels.diagnostics] == ([True] if notice else [])


CVAT_ATTRIBUTE = "<attributes><attribute><name>{}</name><value>{}</value></attribute></attributes>"
FIRST_BOX = {
    "coco flag": ({"a.json": make_coco(crowd=0)}, "not crowded"),
    "coco flag from cvat": ({"a.json": make_coco(attributes={"crowd": False})}, "not crowded"),
    "voc flag": ({"a.xml": make_voc(first="<crowd> 0 </crowd>")}, "not crowded"),
    "voc flag from cvat": ({"a.xml": make_voc(first=CVAT_ATTRIBUTE.format("crowd", "False"))}, "not crowded"),
    "yolo flag": ({"a.txt": make_yolo(first=" 0"), "classes.txt": NAMES}, "not crowded"),
    "labelme flag": ({"a.json": make_labelme(crowd=0)}, "not crowded"),
    "labelme tick box": ({"a.json": make_labelme(flags={"crowd": False})}, "not crowded"),
    "iscrowd": ({"a.json": make_coco(iscrowd=1)}, "ignored"),
    "difficult": ({"a.xml": make_voc(first="<difficult>1</difficult>")}, "ignored"),
    "labelme difficult": ({"a.json": make_labelme(difficult=True)}, "ignored"),
    "difficult unspecified": ({"a.xml": make_voc(first="<difficult>Unspecified</difficult>")}, "plain"),
    "voc part": ({"a.xml": make_voc(first="<part><name>blade</name><bndbox><xmin>1</xmin></bndbox></part>")}, "plain"),
    "coco text": (
        {"a.json": make_coco(image_id="1", category_id=1.0, bbox=["10", "10", "50", "40"], area=[])},
        "plain",
    ),
    "coco polygon": ({"a.json": make_coco(bbox=[], segmentation=[[10, 10, 30, 12, 30, 50], [60, 20] * 3])}, "plain"),
    "coco rotated": ({"a.json": make_coco(bbox=[15, 5, 40, 50], attributes={"rotation": 90})}, "plain"),
    "voc rotated": (
        {
            "a.xml": make_voc(
                objects=[("knife", 15, 5, 55, 55), *OBJECTS[1:]], first=CVAT_ATTRIBUTE.format("rotation", 270)
            )
        },
        "plain",
    ),
    "yolo polygon": ({"a.txt": "0 .05 .1 .3 .2 .1 .5\n" + make_yolo(OBJECTS[1:]), "classes.txt": NAMES}, "plain"),
    "yolo polygon flag": (
        {"a.txt": "0 .05 .1 .3 .2 .1 .5 0\n" + make_yolo(OBJECTS[1:]), "classes.txt": NAMES},
        "not crowded",
    ),
    "yolo from numpy": (
        {"a.txt": "0.0e+00\t1.75e-01\t.3\t.25\t.4\n" + make_yolo(OBJECTS[1:]), "classes.txt": NAMES},
        "plain",
    ),
    "yolo comment": ({"a.txt": "# parcel 7\n" + make_yolo(first=" # bent"), "classes.txt": NAMES}, "plain"),
    "labelme polygon": ({"a.json": make_labelme(shape_type="polygon", points=[[10, 10], [60, 20], [20, 50]])}, "plain"),
}


@pytest.mark.parametrize("case", FIRST_BOX)
def test_forms_of_the_first_box(tmp_path, case):
    files, kind = FIRST_BOX[case]
    labels = read_valid(tmp_path, {**files, "a.png": IMAGE})
    crowd = {"plain": [True, True, False], "not crowded": [False, True, False], "ignored": [False] * 3}[kind]
    assert list_only_scan(labels) == [(*row, flag) for row, flag in zip(OBJECTS, crowd, strict=True)]
    assert labels.scans[0].ignored.tolist() == [kind == "ignored", False, False]


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "coin", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "knife", "group_id": 1, "points": [[100, 10], [110, 10], [110, 20]]},
        {"label": "knife", "group_id": 1, "points": [[130, 30], [140, 30], [140, 40]]},
        {"label": "tip", "shape_type": "point", "points": [[5, 5]]},
    ]
    labels = read_valid(tmp_path, {"a.json": make_labelme() | {"shapes": shapes}})
    assert list_only_scan(labels) == [("coin", 45, 45, 55, 55, False), ("knife", 100, 10, 140, 40, False)]
    assert [diagnostic.location for diagnostic in labels.diagnostics] == ["shapes[3]"]


@pytest.mark.parametrize("format_name", FORMATS)
def test_an_image_without_boxes_is_kept(tmp_path, format_name):
    assert list_only_scan(read_valid(tmp_path, make_flat_dataset(format_name, []))) == []


def test_yolo_sizes_are_those_of_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "a.txt": make_yolo(),
        "classes.txt": NAMES,
        "a.jpg": encode_image(100, 200, image_format="JPEG", exif=exif),
    }
    assert list_only_scan(read_valid(tmp_path, files)) == EXPECTED


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ({"a.txt": make_yolo(), "data.yaml": "names: [no, 007]"}, ("no", "007")),
        ({"a.txt": make_yolo(), "classes.txt": "铁壳打火机\npower\xa0bank \n"}, ("铁壳打火机", "power bank")),
        ({"a.txt": make_yolo()}, ("0", "1")),
        ({"a.xml": make_voc(), "classes.txt": "scissors\ngun\nknife"}, ("scissors", "gun", "knife")),
        ({"a.json": make_labelme(), "labels.txt": "__ignore__\n_background_\nscissors\nknife"}, ("scissors", "knife")),
        (
            {"a.xml": make_voc(objects=[("WBC", 1, 1, 9, 9)] + [("RBC", 1, 1, 9, 9 + i) for i in range(9)])},
            ("RBC", "WBC"),
        ),
    ],
)
def test_class_names(tmp_path, files, classes):
    assert read_valid(tmp_path, {**files, "a.png": IMAGE}).classes == classes


NOTICES = {
    "assumed to contain no objects": ({**make_flat_dataset("YOLO"), "b.png": IMAGE}, 2),
    "omits 1 image here, such as b.png": ({**make_flat_dataset("VOC"), "b.png": IMAGE}, 1),
    "no label file": ({"a.xml": make_voc(), "a.png": IMAGE, "b.png": IMAGE, "ImageSets/Main/train.txt": "a\nb"}, 2),
    "no split list names 1 image": (
        {"a.xml": make_voc(), "b.xml": make_voc("b.png"), "ImageSets/Main/train.txt": "a"},
        1,
    ),
    "taken as the train split": ({"mine.json": make_coco(), "val.json": make_coco("b.png")}, 2),
    "repeats line 1": (make_flat_dataset("YOLO", OBJECTS[:1] * 2), 1),
    "their numbers are their names": ({"a.txt": make_yolo(), "a.png": IMAGE}, 1),
    "there is no test split": (
        {**make_pair("images", "labels"), "data.yaml": "train: images\ntest: ../test/images\n" + YAML},
        1,
    ),
    "looks like a misspelling": ({"a.json": make_coco(classes=(*CLASSES, "Knife"), category_id=3)}, 1),
}


@pytest.mark.parametrize("message", NOTICES)
def test_notices(tmp_path, message):
    files, images = NOTICES[message]
    labels = read_valid(tmp_path, files)
    assert [message in diagnostic.message for diagnostic in labels.diagnostics] == [True]
    assert len(labels.scans) == images


def make_yolo_with_line(line, names=NAMES):
    return {"a.txt": make_yolo() + line, "classes.txt": names, "a.png": IMAGE}


def repeat_box(count):
    return [("knife", 1, 1, 9, 9)] * count


# Each case: its files, and the end of the first error's file, its location and its cause.
ERRORS = [
    ({"a.json": make_coco(bbox=[float("nan"), 1, 2, 3])}, r"a.json, annotations\[0\]: .* is nan, not a finite number"),
    ({"a.json": make_coco(bbox=[1, 2, 3])}, r'annotations\[0\]: "bbox" is \[1, 2, 3\], not a list of 4'),
    ({"a.json": make_coco(bbox=[0.1, 0.2, 0.3, 0.4])}, "looks like fractions"),
    ({"a.json": make_coco(bbox=[300, 20, 30, 40])}, "outside the 200×100 image"),
    ({"a.json": make_coco(category_id=9)}, "no category has the id 9"),
    ({"a.json": make_coco(image_id=9)}, "no image has the id 9"),
    ({"a.json": make_coco(crowd=2)}, '"crowd" is 2, not 0 or 1'),
    ({"a.json": make_coco("a.png", "a.png")}, r"images\[1\]: .* also labelled by .*images\[0\]"),
    ({"a.json": make_coco() | {"images": make_coco()["images"] * 2}}, "the id 1 is given to two images"),
    ({"a.json": make_coco() | {"images": [{"id": 1, "file_name": "a.png"}]}}, "a.png: the image is missing"),
    ({"a.json": make_coco() | {"annotations": None}}, '"annotations" is missing'),
    ({"a.json": make_coco(), "x/a.png": IMAGE, "y/a.png": IMAGE}, "it could be .*x/a.png or .*y/a.png"),
    (
        {"train.json": make_coco(), "val.json": json.dumps(make_coco())[:-9]},
        "val.json: not valid JSON: .* line 1 column",
    ),
    (
        {
            "train.json": make_coco(),
            "val.json": make_coco(objects=[("knfe", 1, 1, 9, 9)], classes=("knfe",)),
            "train_2.json": make_coco("b.png"),
        },
        "'knfe'.*'knife'",
    ),
    ({"a.xml": make_voc(objects=[("knife", "NaN", 1, 9, 9)])}, "a.xml, object 1: <xmin> is 'NaN'"),
    ({"a.xml": make_voc(objects=[("knife", "1,5", 1, 9, 9)])}, "<xmin> is '1,5'"),
    ({"a.xml": make_voc(objects=[("", 1, 1, 9, 9)])}, "<name> is '', not a name"),
    ({"a.xml": make_voc(objects=[*OBJECTS, ("Knife", 1, 1, 9, 9)])}, "object 4: .*'Knife' .* misspelling of 'knife'"),
    *(
        ({"a.xml": make_voc(objects=[*OBJECTS, (typo, 1, 1, 9, 9)])}, "object 4: .* misspelling of 'knife'")
        for typo in ("knife.", "\uff4b\uff4e\uff49\uff46\uff45")
    ),
    (
        {"a.xml": make_voc(objects=[*repeat_box(3), ("knfie", 1, 1, 9, 9)])},
        "object 4: .*'knfie' .* misspelling of 'knife'",
    ),
    (
        {"a.xml": make_voc(), "classes.txt": "knife\nscisors"},
        "object 2: the class 'scissors' .* did you mean 'scisors'",
    ),
    ({"a.xml": make_voc(), "b.xml": ""}, "b.xml: the file is empty"),
    ({"a.xml": make_voc(), "b.xml": make_voc()[:-20]}, "b.xml: not valid XML: .*line"),
    (
        {"a.xml": make_voc(), "ImageSets/Main/train.txt": "a\nb"},
        "train.txt, line 2: there is no image and no label file",
    ),
    ({"a.json": make_labelme(shape_type="cuboid")}, r"shapes\[0\]: \"shape_type\" is 'cuboid'"),
    ({"a.json": make_labelme(points=[[1, 2], [3, float("inf")]])}, "a coordinate is inf"),
    (make_yolo_with_line("0 nan .5 .1 .1"), "a.txt, line 4: a coordinate is 'nan'"),
    (make_yolo_with_line("0 0,5 0,5 0,1 0,1"), "a coordinate is '0,5'"),
    (make_yolo_with_line("0 .5 .5 .1"), "found 4 of the 5"),
    (make_yolo_with_line("0 50 50 120 120"), "fractions of the image's size"),
    (make_yolo_with_line("0 .5 .5 .1 .1 0.93"), "the last column is 0.93, not a Crowd flag"),
    (make_yolo_with_line("2 .5 .5 .1 .1"), "there is no class 2 in .*classes.txt"),
    (make_yolo_with_line("-1 .5 .5 .1 .1"), "the class index is '-1'"),
    (make_yolo_with_line("", "刀具\n剪刀".encode("gbk")), "classes.txt: the file is not UTF-8"),
    (make_yolo_with_line("") | {"a.png": b""}, "a.png: the file is empty"),
    (make_yolo_with_line("") | {"b.txt": make_yolo()}, "b.txt: its image is missing"),
    (make_yolo_with_line("") | {"a.jpg": IMAGE}, "its image could be"),
    (
        make_yolo_with_line("") | {"data.yaml": "names: [scissors, knife]"},
        "classes.txt: it numbers the classes differently",
    ),
    (make_yolo_with_line("") | {"data.yaml": "nc: 3\n" + YAML}, "`nc` is 3, but 2 classes are named"),
    (make_yolo_with_line("") | {"data.yaml": "names: [knife"}, "data.yaml: not valid YAML"),
    (make_yolo_with_line("") | {"data.yaml": "kpt_shape: [2, 2]\n" + YAML}, "pose labels"),
    (make_yolo_with_line("") | {"train.txt": "a.png\nb.png"}, "train.txt, line 2: there is no image .* for 'b.png'"),
    (
        make_yolo_with_line("") | {"data.yaml": "val: v\n" + YAML, "v/b.png": IMAGE},
        "b.png: it has no label file, and neither",
    ),
    *((make_flat_dataset(name, repeat_box(5_001)), "over the limit of 5,000 boxes") for name in FORMATS),
    ({"a.xml": make_voc(size=(10**5, 10**5))}, "over the limit of 80,000,000 pixels"),
    (make_yolo_with_line("99999999 .5 .5 .1 .1"), "over the limit of 10,000 classes"),
]


@pytest.mark.parametrize(("files", "message"), ERRORS, ids=[message[-30:] for _, message in ERRORS])
def test_errors(tmp_path, files, message):
    errors = [
        str(diagnostic) for diagnostic in read_labels(write_files(tmp_path, files)).diagnostics if diagnostic.is_error
    ]
    assert errors and re.search(message, errors[0])


ENTITIES = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no labels were found"),
        ({"a.png": IMAGE, "notes.txt": "hello"}, "no labels were found"),
        ({"a.json": "{"}, "a.json: not valid JSON"),
        ({"a.json": "[" * 100_000}, "a.json: not valid JSON"),
        ({"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e10;</annotation>'}, "not valid XML"),
        ({"annotations.xml": "<annotations><image/></annotations>"}, "CVAT's own format"),
        ({"project.json": [{"data": {}, "annotations": []}]}, "Label Studio's own format"),
        (
            make_flat_dataset("VOC") | make_flat_dataset("YOLO"),
            r"more than one format: VOC \(.*a.xml\) and YOLO \(.*a.txt\)",
        ),
        (make_flat_dataset("YOLO") | {"x.yaml": YAML, "y.yaml": YAML}, "both .*x.yaml and .*y.yaml"),
    ],
)
def test_paths_that_cannot_be_read(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_files(tmp_path, files))


def test_a_missing_path():
    with pytest.raises(InputError, match="nowhere: no such file or directory"):
        read_labels("nowhere")


@pytest.mark.parametrize(("name", "megabytes"), [("a.json", 1024), ("a.xml", 32)])
def test_a_label_file_over_the_limit(tmp_path, name, megabytes):
    with (tmp_path / name).open("wb") as file:
        file.truncate(megabytes * 2**20 + 1)
    with pytest.raises(InputError, match=f"{name}: the file is over the limit of {megabytes:,} MB"):
        read_labels(tmp_path)


@pytest.mark.parametrize(("directory", "other"), [("", "train"), ("", "masks"), ("val/", "day 2")])
def test_a_missing_image_is_not_replaced_by_another_of_its_name(tmp_path, directory, other):
    files = {
        "val.json": make_coco(f"{directory}a.png", f"{directory}b.png"),
        f"{other}/a.png": IMAGE,
        "val/b.png": IMAGE,
    }
    assert [scan.path.exists() for scan in read_valid(tmp_path, files).splits["val"]] == [False, True]


def test_the_path_chooses_between_two_formats(tmp_path):
    write_files(tmp_path, {**make_pair("images", "labels"), "Annotations/a.xml": make_voc(), "data.yaml": YAML})
    formats = [read_labels(tmp_path / path).format for path in ("Annotations", "labels", "data.yaml")]
    assert formats == ["VOC", "YOLO", "YOLO"]
