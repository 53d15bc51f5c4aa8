import pytest

from crowd_yolo_mmdet.annotations import load_split, read_labels
from crowd_yolo_mmdet.errors import InputError

from .samples import (
    CLASSES,
    COCO_2017,
    EXPECTED,
    IMAGE,
    OBJECTS,
    list_instances,
    make_coco,
    make_flat_dataset,
    make_voc,
    make_yolo,
    write_files,
)


def write_datasets(directory, *datasets):
    return [write_files(directory / str(index), files) for index, files in enumerate(datasets)]


def test_classes_are_matched_by_name_across_formats(tmp_path):
    names = ("gun", *CLASSES[::-1])
    yolo = {"b.txt": make_yolo(classes=names), "b.png": IMAGE, "classes.txt": "\n".join(names)}
    paths = write_datasets(tmp_path, COCO_2017, yolo, make_flat_dataset("LabelMe"))
    train, val = load_split(paths, "train"), load_split(paths, "val")
    assert train.classes == val.classes == (*CLASSES, "gun")
    assert [list_instances(scan, train.classes) for scan in train.scans] == [EXPECTED] * 3
    assert [scan.image_id for scan in train.scans] == [0, 1, 2]
    assert [scan.path for scan in val.scans] == [paths[0] / "val2017/a.png"]


def test_unsplit_data_sets_share_one_held_out_tenth(tmp_path):
    datasets = [{"all.json": make_coco(*(f"{prefix}{index}.png" for index in range(10)))} for prefix in "ab"]
    paths = write_datasets(tmp_path, *datasets)
    assert [len(load_split(paths, split).scans) for split in ("train", "val", "test")] == [18, 2, 20]


def test_images_are_not_repeated_or_leaked(tmp_path):
    first, second = write_datasets(tmp_path, COCO_2017, {"a.xml": make_voc(), "b.xml": make_voc("b.png")})
    (second / "a.png").symlink_to(first / "train2017/a.png")
    (second / "b.png").symlink_to(first / "val2017/a.png")
    assert [scan.path for scan in load_split([first, second, first], "train").scans] == [first / "train2017/a.png"]
    write_files(second, {"a.xml": make_voc(objects=OBJECTS[:1])})
    with pytest.raises(InputError, match="different labels"):
        load_split([first, second], "train")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": make_voc(objects=[("Knife", 1, 1, 9, 9)])}, "'Knife' .* misspelling of 'knife'"),
        ({"a.txt": make_yolo(), "a.png": IMAGE}, "its classes are numbers"),
        ({"a.xml": make_voc(), "b.xml": "<"}, "not valid XML"),
    ],
)
def test_errors_of_any_data_set_are_raised(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_split(write_datasets(tmp_path, COCO_2017, files), "train")


def test_a_label_set_is_not_read_again(tmp_path):
    label_set = read_labels(write_files(tmp_path, {"a.json": make_coco()}))
    (tmp_path / "a.json").unlink()
    split = load_split(label_set, "all")
    assert list_instances(split.scans[0], split.classes) == EXPECTED
