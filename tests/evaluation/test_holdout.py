from pathlib import Path

import cv2
import numpy as np
import pytest

from crowd_yolo_mmdet.annotations.holdout import select_holdout


def list_paths(count):
    return [Path(f"clean/scan_{index}.png") for index in range(count)]


@pytest.mark.parametrize(
    ("count", "rate", "expected"),
    [
        (0, 0.05, 0),
        (1, 0.05, 0),
        (20, 0.05, 10),
        (40, 0.05, 32),  # the fewest that support the rate
        (300, 0.05, 150),
        (300, 0.2, 50),
        (300, 0.01, 161),
        (1000, 0.05, 200),
        (10_000, 0.05, 1000),
    ],
)
def test_the_holdout_size_follows_the_rate(count, rate, expected):
    assert select_holdout(list_paths(count), rate).sum() == expected


def test_the_holdout_is_contiguous_blocks_in_numeric_order_whatever_the_listing():
    paths = list_paths(300)
    mask = select_holdout(paths, 0.05)
    assert mask.tolist() == ([False] * 30 + [True] * 30) * 5
    order = np.random.default_rng(0).permutation(300)
    moved = [Path("/elsewhere/2024", paths[index]) for index in order]
    assert select_holdout(moved, 0.05).tolist() == mask[order].tolist()


def test_the_data_set_partitions_and_marks_the_clean_scans(parcels, tmp_path, mmdet_scope):
    from crowd_yolo_mmdet.datasets import CrowdDataset

    for index in range(40):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.full((40, 40), 200, np.uint8))
    paths = {}
    for part in ("train", "val", "all"):
        dataset = CrowdDataset([str(parcels)], split="val", clean=str(tmp_path), clean_part=part)
        infos = [dataset.get_data_info(index) for index in range(len(dataset))]
        assert [info["is_clean"] for info in infos] == [index >= 8 for index in range(len(infos))]
        assert len({info["img_id"] for info in infos}) == len(infos)
        paths[part] = {info["img_path"] for info in infos[8:]}
    assert (len(paths["train"]), len(paths["val"])) == (8, 32)
    assert paths["train"] | paths["val"] == paths["all"]
