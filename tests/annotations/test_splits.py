import pytest

from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.errors import InputError

from .samples import COCO_2017, EXPECTED, OBJECTS, list_instances, make_coco, make_flat_dataset, make_voc, write_files

THIRTY_NAMES = [f"{index}.png" for index in range(30)]


def list_file_names(split):
    return [scan.path.name for scan in split.scans]


@pytest.mark.parametrize("file", ["labels.json", "train.json"])
def test_a_tenth_is_held_out_by_name_alone(tmp_path, file):
    first = write_files(tmp_path / "here", {file: make_coco(*THIRTY_NAMES)})
    second = write_files(tmp_path / "there", {file: make_coco(*THIRTY_NAMES[::-1])})
    train, val = load_split(first, "train"), load_split(first, "valid")
    assert list_file_names(val) == ["8.png", "9.png", "29.png"] == list_file_names(load_split(second, "val"))[::-1]
    assert sorted(list_file_names(train) + list_file_names(val)) == sorted(THIRTY_NAMES)
    assert "3 of 30 images are held out" in str(train.notices[0])
    assert list_file_names(load_split(first, "all")) == THIRTY_NAMES


def test_unsplit_data_is_all_test(tmp_path):
    assert (
        list_file_names(load_split(write_files(tmp_path, {"a.json": make_coco(*THIRTY_NAMES)}), "test")) == THIRTY_NAMES
    )


def test_data_that_holds_one_split(tmp_path):
    write_files(tmp_path, {"test.json": make_coco()})
    assert list_file_names(load_split(tmp_path, "test")) == ["a.png"]
    with pytest.raises(InputError, match="no 'train' split; those present are: test"):
        load_split(tmp_path, "train")


def test_one_image_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match="too few"):
        load_split(write_files(tmp_path, make_flat_dataset("VOC")), "train")


def test_validating_on_training_images_is_noticed(tmp_path):
    split = load_split(write_files(tmp_path, {"train.json": make_coco(), "val.json": make_coco()}), "val")
    assert [notice.message for notice in split.notices] == ["the val split shares 1 image with the train split"]


def test_classes_are_matched_by_name(tmp_path):
    write_files(tmp_path, COCO_2017)
    for name, ids in {"train": (2, 3, 1), "val": (1, 3, 2)}.items():
        split = load_split(tmp_path, name, ["scissors", "gun", "knife"])
        assert list_instances(split.scans[0], split.classes) == EXPECTED
        assert split.category_ids == ids


def test_only_a_class_with_boxes_must_be_known(tmp_path):
    write_files(tmp_path, {"a.json": make_coco(objects=OBJECTS[:1])})
    assert load_split(tmp_path, "all", ["knife"]).classes == ("knife",)
    with pytest.raises(InputError, match="'knife' is not among the classes of the model; did you mean 'knives'"):
        load_split(tmp_path, "all", ["gun", "knives"])


def test_image_ids(tmp_path):
    write_files(
        tmp_path,
        {"c/train.json": make_coco("a.png", "b.png", first_id=7), "c/val.json": make_coco("c.png", first_id=7)},
    )
    write_files(tmp_path, {f"v/{index}.xml": make_voc(f"{index}.png") for index in range(20)})
    for path, split, ids in [("c", "train", [7, 8]), ("c", "all", [0, 1, 2]), ("v", "val", [0, 1])]:
        assert [scan.image_id for scan in load_split(tmp_path / path, split).scans] == ids


def test_errors_of_one_split_do_not_stop_another(tmp_path):
    write_files(tmp_path, {"train.json": make_coco(), "val.json": make_coco("b.png"), "test.json": "{"})
    assert list_file_names(load_split(tmp_path, "val")) == ["b.png"]
    with pytest.raises(InputError, match=r"test\.json: not valid JSON"):
        load_split(tmp_path, "test")
