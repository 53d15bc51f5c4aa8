import json

import cv2
import numpy as np
import pytest
import torch
from mmengine import Config

from crowd_yolo_mmdet.apis.configs import get_builtin_configs
from crowd_yolo_mmdet.checkpoint.metadata import ResizeRule
from crowd_yolo_mmdet.datasets import CrowdDataset, ItemCrop, OverlayCrops, RareClassSampler, VaryThickness
from crowd_yolo_mmdet.datasets.object_sizes import fit_anchors, fit_max_factor
from crowd_yolo_mmdet.datasets.synthetic import draw_parcel
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.ops import crowd_flags, iog, iou
from crowd_yolo_mmdet.records import AnnotatedImage

pytestmark = pytest.mark.usefixtures("mmdet_scope")

LOAD, PACK = [{"type": "LoadScan"}, {"type": "LoadCrowdAnnotations"}], [{"type": "PackCrowdInputs"}]


@pytest.fixture
def squares(tmp_path):
    """Two lone grey boxes on white, of which the file calls only the first crowded; an ignored box; a clean scan."""
    np.random.seed(0)
    image = np.full((200, 300, 3), 255, np.uint8)
    cv2.imwrite(str(tmp_path / "clean.png"), image)
    image[40:80, 50:110] = image[120:150, 200:220] = 128
    cv2.imwrite(str(tmp_path / "items.png"), image)
    boxes = [
        {"bbox": [50, 40, 60, 40], "category_id": 7, "crowd": 1},
        {"bbox": [200, 120, 20, 30], "category_id": 9, "crowd": 0},
        {"bbox": [0, 180, 20, 20], "category_id": 9, "crowd": 0, "iscrowd": 1},
    ]
    labels = {
        "images": [
            {"id": i, "file_name": f"{n}.png", "width": 300, "height": 200} for i, n in enumerate(["items", "clean"])
        ],
        "annotations": [{"id": i, "image_id": 0, **box} for i, box in enumerate(boxes)],
        "categories": [{"id": 7, "name": "knife"}, {"id": 9, "name": "lighter"}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))

    def build(pipeline=(), **options):
        dataset = CrowdDataset(ann_file=str(tmp_path / "labels.json"), pipeline=list(pipeline), **options)
        return dataset, next(i for i in range(len(dataset)) if dataset.get_data_info(i)["instances"])

    return build


def test_classes_are_matched_by_name_and_clean_scans_are_kept(squares):
    dataset, index = squares(metainfo={"classes": ("gun", "lighter", "knife")})
    assert len(dataset) == 2
    assert dataset.get_cat_ids(index) == [2, 1, 1]
    with pytest.raises(InputError, match="knife"):
        squares(metainfo={"classes": ("knive", "lighter")})


@pytest.mark.parametrize("name", ["crowd_yolov3", "crowd_yolov3_fast", "retinanet"])
def test_the_files_flags_come_through_the_shipped_pipelines(squares, name):
    pipeline = Config.fromfile(get_builtin_configs()[name]).train_dataloader.dataset.pipeline
    dataset, index = squares([step for step in pipeline if not step["type"].startswith("Overlay")])
    seen = set()
    for _ in range(20):
        instances = dataset[index]["data_samples"].gt_instances
        seen |= set(zip(instances.labels.tolist(), instances.crowd.tolist(), strict=True))
    assert seen == {(0, True), (1, False)}


def test_the_files_flags_survive_upstream_crops_and_mosaics(squares):
    from mmdet.datasets import MultiImageMixDataset

    cropped, index = squares([*LOAD, {"type": "RandomCrop", "crop_size": (120, 190)}, *PACK])
    mosaic = MultiImageMixDataset(squares(LOAD)[0], [{"type": "Mosaic", "img_scale": (300, 300)}, *PACK])
    for dataset in (cropped, mosaic):
        batch = [dataset[index]["data_samples"].gt_instances for _ in range(10)]
        seen = {pair for each in batch for pair in zip(each.labels.tolist(), each.crowd.tolist(), strict=True)}
        assert seen == {(0, True), (1, False)}


@pytest.mark.parametrize(
    "steps",
    [
        [{"type": "ItemCrop", "size": 400, "scale": 200, "max_size": 200, "stretch": 1.3, "tilt": 45}],
        [{"type": "RandomFlip", "prob": 0.9, "direction": ["horizontal", "vertical", "diagonal"]}],
        [{"type": "Resize", "scale": (300, 260), "keep_ratio": False}, {"type": "Expand", "mean": (255,) * 3}],
        [
            {
                "type": "RandomAffine",
                "max_translate_ratio": 0,
                "scaling_ratio_range": (0.7, 0.9),
                "border_val": (255,) * 3,
            }
        ],
        [{"type": "Rotate", "img_border_value": 255}],
        [{"type": "OverlayItems", "on_item": 0}],
    ],
    ids=lambda steps: steps[0]["type"],
)
def test_outlines_stay_on_their_objects(steps):
    from mmcv.transforms import Compose

    np.random.seed(0)
    polygon = np.array([[60.0, 70], [70, 60], [140, 120]])
    image = cv2.fillPoly(np.full((200, 200, 3), 255, np.uint8), [polygon.astype(int)], (0, 0, 0))
    instance = {"bbox": [60, 60, 140, 120], "bbox_label": 0, "ignore_flag": 0, "polygon": polygon}
    pipeline = Compose([LOAD[1], *steps])
    for _ in range(10):
        results = pipeline({"img": image.copy(), "img_shape": (200, 200), "instances": [instance]})
        boxes, expected = results["gt_bboxes"], np.zeros(results["img"].shape[:2], np.uint8)
        for outline in boxes.outlines:
            cv2.fillPoly(expected, [outline.round().astype(int)], 1)
        actual = results["img"][..., 0] < 128
        assert (actual & (expected > 0)).sum() > 0.7 * (actual | (expected > 0)).sum()
        if steps[0]["type"] == "ItemCrop":
            np.testing.assert_allclose(boxes.numpy(), np.c_[boxes.outlines.min(1), boxes.outlines.max(1)], atol=1e-3)


def test_a_crops_boxes_lie_on_its_items(squares):
    dataset, index = squares([*LOAD, {"type": "ItemCrop", "size": 600, "stretch": 1.3}])
    for _ in range(30):
        results = dataset[index]
        darkness = (255 - results["img"][..., 0].astype(float)) / 127
        for x1, y1, x2, y2 in results["gt_bboxes"].numpy()[~results["gt_ignore_flags"]]:
            window = np.s_[max(int(y1) - 3, 0) : int(y2) + 4, max(int(x1) - 3, 0) : int(x2) + 4]
            weights, (rows, columns) = (
                darkness[window],
                np.mgrid[window][:, : darkness[window].shape[0], : darkness[window].shape[1]],
            )
            center = [np.average(axis + 0.5, weights=weights) for axis in (columns, rows)]
            assert center == pytest.approx([(x1 + x2) / 2, (y1 + y2) / 2], abs=0.1)
            assert weights.sum() == pytest.approx((x2 - x1) * (y2 - y1), rel=0.02)


def make_results(image, *boxes):
    return {
        "img": image,
        "gt_bboxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        "gt_bboxes_labels": np.arange(len(boxes)),
        "gt_ignore_flags": np.zeros(len(boxes), bool),
    }


def test_a_tilted_oval_stays_in_a_close_box():
    np.random.seed(0)
    image = cv2.ellipse(np.full((200, 200, 3), 255, np.uint8), (100, 100), (60, 20), 0, 0, 360, (0, 0, 0), -1)
    crop, ratios = ItemCrop(500, scale=200, max_size=200, tilt=20), []
    for _ in range(30):
        results = crop(make_results(image, [40, 80, 161, 121]))
        x, y, width, height = cv2.boundingRect(np.uint8(results["img"][..., 0] < 128))
        assert iou(results["gt_bboxes"].numpy()[0], np.array([x, y, x + width, y + height])) > 0.85
        ratios.append(max(width, height) / min(width, height))
    assert min(ratios) < 2.3  # upright, the stretch alone leaves 2.6 or more


@pytest.mark.parametrize(("dense_background", "expected_range"), [(False, (0, 10)), (True, (36, 40))])
def test_background_crops_can_be_placed_on_dense_material(dense_background, expected_range):
    np.random.seed(0)
    image = np.full((400, 600, 3), 235, np.uint8)
    image[300:370, 40:110] = 60
    crop = ItemCrop(96, scale=600, max_size=600, dense_background=dense_background)
    hit_count = sum(crop(make_results(image))["img"].min() < 100 for _ in range(40))
    assert expected_range[0] <= hit_count <= expected_range[1]


def test_thickness_is_one_power_of_the_transmission():
    np.random.seed(0)
    image = np.uint8([[[255] * 3, [128] * 3, [64] * 3]])
    powers = []
    for _ in range(20):
        white, half, quarter = VaryThickness(most=2, tint=1)(make_results(image))["img"][0] / 255
        assert (white == 1).all() and quarter == pytest.approx(half**2, abs=0.01)
        powers.append(-np.log2(half[0]))
    assert 0.49 < min(powers) < 0.8 and 1.25 < max(powers) < 2.01


def test_overlaid_crops_multiply_and_keep_the_boxes_of_both():
    overlay = OverlayCrops(share=1, thickness=(1, 1))
    overlay(make_results(np.full((64, 64, 3), 128, np.uint8), [0, 0, 20, 20], [40, 0, 60, 20]))
    results = overlay(make_results(np.full((64, 64, 3), 100, np.uint8), [40, 40, 60, 60], [2, 2, 12, 12]))
    assert (results["img"] == 50).all()
    assert results["gt_bboxes"].numpy()[:, 0].tolist() == [40, 2, 0, 40]
    assert results["gt_bboxes"].crowd.tolist() == [False, True, True, False]
    assert len(OverlayCrops(share=1)(make_results(results["img"]))["gt_bboxes"]) == 0


def test_overlaid_items_multiply_and_their_piles_are_crowded(squares):
    dataset, index = squares([*LOAD, {"type": "OverlayItems", "items": 1, "on_item": 1}])
    piles = 0
    for _ in range(12):
        results = dataset[index]
        boxes, flags = results["gt_bboxes"].numpy(), results["gt_bboxes"].crowd
        if len(boxes) == 4:
            under = iog(boxes[:2], boxes[3]) > 0.6
            assert flags.tolist() == [True, under[1], False, under.any()]
            assert results["img"].min() in (64, 32)  # 128 / 255 of 128; a remembered item was never a pile
            piles += under.any()
    assert piles


def test_the_resize_records_im_info_and_scales_boxes(squares):
    dataset, index = squares([*LOAD, {"type": "ImInfoResize", "scale": 100, "max_size": 1000}, *PACK])
    packed = dataset[index]
    sample = packed["data_samples"]
    assert (sample.im_info.tolist(), sample.img_shape) == ([100, 150, 0.5], (100, 150))
    assert packed["inputs"].shape == (3, 128, 160)
    assert sample.gt_instances.bboxes.tensor[0].tolist() == [25, 20, 55, 40]
    assert sample.instances[0]["bbox"] == [50, 40, 110, 80]


def test_rare_classes_are_sampled_more_often():
    class Images(list):
        get_cat_ids = list.__getitem__

    sampler = RareClassSampler(Images([[0]] * 64 + [[1]] * 4 + [[]] * 20), power=0.5, seed=0)
    drawn = np.zeros(88)
    for epoch in range(100):
        sampler.set_epoch(epoch)
        np.add.at(drawn, list(sampler), 1)
    assert drawn.sum() == 8800
    assert [drawn[64:68].mean(), drawn[68:].mean()] / drawn[:64].mean() == pytest.approx([4, 1], rel=0.05)


@pytest.mark.parametrize(("sides", "anchors"), [([20, 60, 200] * 5, [100, 30, 10]), ([40], [20, 20, 20])])
def test_anchors_follow_the_resized_boxes(sides, anchors):
    none = np.zeros(len(sides), bool)
    scan = AnnotatedImage("scan.png", 832, 500, np.outer(sides, [0, 0, 1, 1]), none.astype(int), none, none)
    assert fit_anchors([scan], ResizeRule(416, 416, None), 3, 1) == [[[side, side]] for side in anchors]


@pytest.mark.parametrize(
    ("widths", "item_side", "cap"),
    [
        ([200, 300, 400, 800, 800], lambda width: 40, 0.5),
        ([200, 300, 400, 800, 800], lambda width: width / 10, None),
        ([800] * 5, lambda width: 40, None),
    ],
    ids=["one scanner", "several resolutions", "one size"],
)
def test_the_resize_is_capped_only_where_that_makes_items_more_alike(widths, item_side, cap):
    none = np.zeros(2, bool)
    scans = [
        AnnotatedImage(
            "scan.png", width, 150, np.outer([1, 3], [0, 0, 1, 1]) * item_side(width), np.array([0, 2]), none, none
        )
        for width in widths
    ]
    assert fit_max_factor(scans, 400, 400) == cap


def test_synthetic_parcels_are_as_crowded_as_the_papers_and_some_are_clean():
    random = np.random.default_rng(0)
    boxes = [draw_parcel(random)[1] for _ in range(300)]
    assert np.concatenate([crowd_flags(b) for b in boxes]).mean() == pytest.approx(0.29, abs=0.04)
    assert 10 < sum(not len(b) for b in boxes) < 60
