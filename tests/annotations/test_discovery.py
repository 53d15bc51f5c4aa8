"""Discovery uses what a data.yaml or a list names, and never another file in its place."""

import re

import pytest

from crowd_yolo_mmdet.annotations import load_split, read_labels
from crowd_yolo_mmdet.errors import InputError

from .samples import IMAGE, NAMES, YAML, make_coco, make_pair, make_voc, make_yolo, write_files

SPLIT_KEYS = "train: images/train\nval: images/val\n"


def make_yolo_set(root=".", **stems):
    """For each split directory, one image for each letter."""
    return {
        path: content
        for split, letters in stems.items()
        for stem in letters
        for path, content in make_pair(f"{root}/images/{split}", f"{root}/labels/{split}", name=stem).items()
    }


def make_voc_set(stems):
    pairs = (make_pair("JPEGImages", "Annotations", make_voc(f"{stem}.png"), "xml", stem) for stem in stems)
    return {path: content for pair in pairs for path, content in pair.items()}


def make_coco_set(**stems):
    """For each JSON file, one image for each letter."""
    files = {f"annotations/{name}.json": make_coco(*(f"{s}.png" for s in letters)) for name, letters in stems.items()}
    return files | {f"images/{stem}.png": IMAGE for letters in stems.values() for stem in letters}


OWN = make_yolo_set(train="ab", val="c")
FLAT = make_yolo_set(**{".": "abc"}) | {"classes.txt": NAMES}
HUB = make_yolo_set("datasets/hub", train="ab", val="c") | make_yolo_set("datasets/other", train="x", val="y", test="z")
TWO_SITES = "train: /mnt/site1/images/train\nval: /mnt/site2/images/train\n" + YAML
PREDICTIONS = {"runs/detect/val/labels/c.txt": make_yolo(first=" 0.9"), "runs/detect/val/c.png": IMAGE}
CAPTIONS = {"images": make_coco("c.png")["images"], "annotations": [{"id": 1, "image_id": 1, "caption": "a parcel"}]}

# Each case: its files and the path to read. The train split must be `a` and `b`, and the val split `c`.
CASES = {
    "path under datasets": (HUB | {"hub.yaml": "path: hub\n" + SPLIT_KEYS + YAML}, "hub.yaml"),
    "path beside other sets": (HUB | {"hub.yaml": "path: datasets/hub\n" + SPLIT_KEYS + YAML}, ""),
    "path from a sibling directory": (HUB | {"cfg/hub.yaml": "path: /mnt/datasets/hub\n" + SPLIT_KEYS + YAML}, "cfg"),
    "path wins over the yaml's directory": (
        HUB | make_yolo_set(train="p", val="q") | {"hub.yaml": "path: hub\n" + SPLIT_KEYS + YAML},
        "hub.yaml",
    ),
    "val at another site": (
        make_yolo_set("site1", train="ab") | make_yolo_set("site2", train="c") | {"site1/data.yaml": TWO_SITES},
        "site1/data.yaml",
    ),
    "keys win over directory names": (
        make_yolo_set(val="ab", test="c", train="x") | {"data.yaml": "train: images/val\nval: images/test\n" + YAML},
        "",
    ),
    "unnamed split directory": (OWN | make_yolo_set(test="z") | {"data.yaml": SPLIT_KEYS + YAML}, ""),
    "predictions beside a yaml": (OWN | PREDICTIONS | {"data.yaml": SPLIT_KEYS + YAML}, "data.yaml"),
    "predictions without a yaml": (OWN | PREDICTIONS | {"classes.txt": NAMES}, ""),
    "class count only": (OWN | {"scans.yaml": SPLIT_KEYS + "nc: 2"}, ""),
    "unrelated yaml": (OWN | {"args.yaml": "val: true\nepochs: 3", "scans.yaml": SPLIT_KEYS + YAML}, ""),
    "yaml of lists": (
        make_yolo_set(**{".": "abcx"})
        | {"data.yaml": "train: t.txt\nval: v.txt\n" + YAML, "t.txt": "images/a.png\nimages/b.png"}
        | {"v.txt": "/mnt/old/images/c.png", "labels/x.txt": "damaged"},
        "",
    ),
    "autosplit": (
        FLAT | {"autosplit_train.txt": "./images/a.png\n./images/b.png", "autosplit_val.txt": "./images/c.png"},
        "",
    ),
    "own lists win over autosplit": (
        FLAT | {"train.txt": "a.png\nb.png", "val.txt": "c.png", "autosplit_val.txt": "./images/a.png"},
        "",
    ),
    "lists in a subdirectory": (FLAT | {"splits/train.txt": "a\nb", "splits/val.txt": "c"}, ""),
    "lists of images elsewhere": (
        make_yolo_set("set", day="ab")
        | make_yolo_set("far", day="c")
        | {"set/classes.txt": NAMES, "far/images/day/x.png": IMAGE, "far/labels/day/classes.txt": NAMES}
        | {"set/train.txt": "images/day/a.png\nimages/day/b.png", "set/val.txt": "../far/images/day/c.png"},
        "set",
    ),
    "paddlex": (
        make_voc_set("abc")
        | {"train_list.txt": "JPEGImages/a.png Annotations/a.xml\nJPEGImages/b.png\tAnnotations/b.xml"}
        | {"val_list.txt": "JPEGImages/c.png Annotations/c.xml", "labels.txt": NAMES},
        "",
    ),
    "paddlex pairs different stems": (
        make_voc_set("ab")
        | {"Annotations/7.xml": make_voc("old.png"), "JPEGImages/c.png": IMAGE}
        | {"train_list.txt": "a\nb", "val_list.txt": "JPEGImages/c.png Annotations/7.xml"},
        "",
    ),
    "unlisted files": (
        make_voc_set("abcx")
        | {"Annotations/y.xml": "<", "ImageSets/Main/train.txt": "a\nb", "ImageSets/Main/val.txt": "c"},
        "",
    ),
    "trainval list minus val": (make_voc_set("abc") | {"trainval.txt": "a\nb\nc", "val.txt": "c"}, ""),
    "trainval list minus train": (make_voc_set("abc") | {"trainval.txt": "a\nb\nc", "train.txt": "a\nb"}, ""),
    "voc images in split directories": (
        {f"Annotations/{stem}.xml": make_voc(f"{stem}.png") for stem in "abc"}
        | {"train/a.png": IMAGE, "train/b.png": IMAGE, "val/c.png": IMAGE},
        "",
    ),
    **{
        f"one coco file of {names[0]}": (
            {"all.json": make_coco(*names), "train/a.png": IMAGE, "train/b.png": IMAGE, "val/c.png": IMAGE},
            "",
        )
        for names in (["train/a.png", "train/b.png", "val/c.png"], ["a.png", "b.png", "c.png"])
    },
    "coco trainval of split directories": (
        {"trainval.json": make_coco("a.png", "b.png", "c.png")}
        | {"train/a.png": IMAGE, "train/b.png": IMAGE, "val/c.png": IMAGE},
        "",
    ),
    "one coco file with lists": (make_coco_set(all="abc") | {"train.txt": "a.png\nb.png", "val.txt": "c"}, ""),
    "coco trainval beside both": (make_coco_set(train="ab", val="c", trainval="abc"), ""),
    "coco train_val beside both": (make_coco_set(train="ab", val="c", train_val="abc"), ""),
    "coco trainval minus val": (make_coco_set(val="c", trainval="abc"), ""),
    "coco official": (
        make_coco_set(instances_train2017="ab", instances_val2017="c", person_keypoints_val2017="c", stuff_val2017="c")
        | {"annotations/captions_val2017.json": CAPTIONS},
        "",
    ),
    "coco captions by content": (make_coco_set(train="ab", val="c") | {"annotations/val_text.json": CAPTIONS}, ""),
    "data set called labels": ({f"labels/{path}": data for path, data in OWN.items()} | {"x/a.png": IMAGE}, "labels"),
}


@pytest.mark.parametrize("case", CASES)
def test_splits_are_the_named_files(tmp_path, case):
    files, path = CASES[case]
    label_set = read_labels(write_files(tmp_path, files) / path)
    assert [str(diagnostic) for diagnostic in label_set.diagnostics if diagnostic.is_error] == []
    stems = {split: "".join(scan.path.stem for scan in scans) for split, scans in label_set.splits.items()}
    assert stems == {"train": "ab", "val": "c"}
    assert all(scan.path.is_file() and len(scan.boxes) == 3 for scan in label_set.scans)


ERRORS = {
    "missing site": (OWN | {"data.yaml": TWO_SITES}, "data.yaml, val: '/mnt/site2/images/train' does not exist"),
    "missing relative site": (
        OWN | {"data.yaml": "train: images/train\nval: site2/images/val\n" + YAML},
        "val: 'site2/images/val' does not exist",
    ),
    "misspelled split": (OWN | {"data.yaml": "train: images/train\nval: images/valid\n" + YAML}, "'images/valid'"),
    "path without the splits": (
        OWN | {"other/readme.md": "", "data.yaml": "path: other\n" + SPLIT_KEYS + YAML},
        "train: 'images/train' does not exist",
    ),
    "empty split": (
        OWN | {"empty/readme.md": "", "data.yaml": "train: images/train\nval: empty\n" + YAML},
        "no images",
    ),
    "yaml not utf-8": (OWN | {"scans.yaml": "names: [刀具]".encode("gbk")}, "scans.yaml: the file is not UTF-8"),
    "yaml in utf-16": (OWN | {"scans.yaml": YAML.encode("utf-16")}, "scans.yaml: the file is not UTF-8"),
    "yaml syntax": (OWN | {"scans.yaml": "names: [knife"}, "scans.yaml: not valid YAML"),
    "duplicate class index": (OWN | {"data.yaml": "names:\n 0: a\n 1: b\n 1: c"}, "duplicate key '1' in line 4"),
    "equal class indices": (OWN | {"data.yaml": "names: {0: a, 1: b, 01: c}"}, "index 1 is given to both 'b' and 'c'"),
    "duplicate split key": (OWN | {"data.yaml": SPLIT_KEYS + "val: images/train\n" + YAML}, "duplicate key 'val'"),
    "class beyond the count": (OWN | {"data.yaml": SPLIT_KEYS + "nc: 1"}, "there is no class 1"),
    "label without an image": (OWN | {"data.yaml": SPLIT_KEYS + YAML, "labels/val/x.txt": make_yolo()}, "x.txt: its"),
    "lists of two sites": (
        FLAT | {"train.txt": "/mnt/site1/images/a.png", "val.txt": "/mnt/site2/images/a.png"},
        "val.txt, line 1: .* are different files",
    ),
    "list names another directory": (
        make_yolo_set(site1="ab") | {"train.txt": "images/site1/a.png", "val.txt": "images/site2/b.png"},
        "val.txt, line 1: there is no image",
    ),
    "lists of several folds": (
        FLAT | {"train_1.txt": "a", "val_1.txt": "b", "train_2.txt": "b", "val_2.txt": "a"},
        "in both train and val",
    ),
    "list not utf-8": (FLAT | {"train.txt": "a.png".encode("utf-16")}, "train.txt: the file is not UTF-8"),
    "paddlex label missing": (make_voc_set("a") | {"train_list.txt": "JPEGImages/a.png x.xml"}, "line 1: .*'x.xml'"),
    "listed label unreadable": (
        make_voc_set("ab") | {"Annotations/b.xml": "<", "train.txt": "JPEGImages/a.png\nJPEGImages/b.png"},
        "b.xml: not valid XML",
    ),
}


@pytest.mark.parametrize("case", ERRORS)
def test_unresolved_names_are_errors(tmp_path, case):
    files, message = ERRORS[case]
    with pytest.raises(InputError) as caught:
        load_split(write_files(tmp_path, files), "all")
    assert re.search(message, str(caught.value))


def test_a_missing_test_split_stops_testing_but_not_training(tmp_path):
    write_files(tmp_path, OWN | {"data.yaml": SPLIT_KEYS + "test: test/images\n" + YAML})
    assert len(load_split(tmp_path, "train").scans) == 2
    with pytest.raises(InputError, match="test/images' does not exist"):
        load_split(tmp_path, "test")


def test_a_moved_root_is_reported(tmp_path):
    label_set = read_labels(write_files(tmp_path, OWN | {"data.yaml": "path: /mnt/old\n" + SPLIT_KEYS + YAML}))
    assert [f"'mnt/old' is read as {tmp_path}" in entry.message for entry in label_set.diagnostics] == [True]


@pytest.mark.parametrize("name", ["IM0001", "IM0001.dicos"])
def test_images_are_recognized_by_content(tmp_path, name):
    write_files(tmp_path / "yolo", {f"images/{name}": IMAGE, "labels/IM0001.txt": make_yolo()})
    write_files(tmp_path / "coco", {f"images/{name}": IMAGE, "a.json": make_coco(name)})
    for root in (tmp_path / "yolo", tmp_path / "coco"):
        assert [scan.path for scan in load_split(root, "all").scans] == [root / "images" / name]
