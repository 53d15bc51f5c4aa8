import json
from dataclasses import replace

import pytest
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS, MODELS, TRANSFORMS

from crowd_yolo_mmdet.annotations import load_split
from crowd_yolo_mmdet.apis.adapt import adapt_config
from crowd_yolo_mmdet.apis.configs import find_configs_by_type, iter_dicts, load_config, resolve_class
from crowd_yolo_mmdet.checkpoint.file import Checkpoint
from crowd_yolo_mmdet.datasets import CrowdDataset, ImInfoResize
from crowd_yolo_mmdet.datasets.synthetic import write_parcels
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.models import CrowdWeightedYOLOV3Head

pytestmark = pytest.mark.usefixtures("mmdet_scope")

RETINANET = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"


@MODELS.register_module()
class SubclassedHead(CrowdWeightedYOLOV3Head):
    pass


@DATASETS.register_module()
class SubclassedDataset(CrowdDataset):
    pass


@TRANSFORMS.register_module()
class SubclassedResize(ImInfoResize):
    pass


def get_types(value):
    return [config["type"] for config in iter_dicts(value) if "type" in config]


def get_class_counts(value):
    return {config["num_classes"] for config in iter_dicts(value) if "num_classes" in config}


@pytest.fixture
def coco_options(parcels, tmp_path):
    """Config options that make an upstream config read the parcels through its own CocoDataset and CocoMetric."""
    split = load_split(parcels, "val")
    content = {
        "info": {},
        "categories": [{"id": 10 + index, "name": name} for index, name in enumerate(split.classes)],
        "images": [
            {"id": index, "file_name": str(image.path), "width": image.width, "height": image.height}
            for index, image in enumerate(split.scans)
        ],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 10, "bbox": [5, 5, 40, 40], "area": 1600}],
    }
    path = tmp_path / "labels.json"
    path.write_text(json.dumps(content))
    options = {"val_evaluator.ann_file": str(path), "test_evaluator.ann_file": str(path)}
    for stage in ("train", "val", "test"):
        options[f"{stage}_dataloader.dataset.ann_file"] = str(path)
        options[f"{stage}_dataloader.dataset.metainfo"] = {"classes": split.classes}
    return options


def test_subclasses_are_adapted_like_their_base_classes(parcels):
    base, derived = load_config("crowd_yolov3_fast"), load_config("crowd_yolov3_fast")
    subclasses = {CrowdWeightedYOLOV3Head: SubclassedHead, CrowdDataset: SubclassedDataset}
    subclasses[ImInfoResize] = SubclassedResize
    for parent, subclass in subclasses.items():
        for config in find_configs_by_type(dict(derived), parent):
            config["type"] = subclass.__name__
    default_anchors = base.model.bbox_head.anchor_generator.base_sizes

    assert adapt_config(derived, "train", data=parcels).card == adapt_config(base, "train", data=parcels).card
    assert derived.model.bbox_head.anchor_generator.base_sizes != default_anchors
    for parent, subclass in subclasses.items():
        configs = find_configs_by_type(dict(derived), subclass)
        assert configs
        for config in configs:
            config["type"] = parent.__name__
    assert derived.to_dict() == base.to_dict()


def test_resolving_a_class_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "unimported_plugin.py").write_text("class Head: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert resolve_class({"type": "unimported_plugin.Head"}) is None
    assert resolve_class({"type": "mmdet.CocoDataset"}) is resolve_class({"type": CocoDataset}) is CocoDataset

    (tmp_path / "config.py").write_text("model = dict(type='unimported_plugin.Head')")
    assert resolve_class(load_config(tmp_path / "config.py").model).__name__ == "Head"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("yolox/yolox_tiny_8xb8-300e_coco.py", ["MultiImageMixDataset", "CrowdDataset"]),
        ("pascal_voc/retinanet_r50_fpn_1x_voc0712.py", ["RepeatDataset", "ConcatDataset", "CrowdDataset"]),
        ("lvis/mask-rcnn_r50_fpn_sample1e-3_ms-1x_lvis-v1.py", ["ClassBalancedDataset", "CrowdDataset"]),
    ],
)
def test_data_replaces_the_data_set_inside_wrappers(name, expected, parcels):
    cfg = load_config(f"mmdet::{name}")
    adapted = adapt_config(cfg, "train", data=parcels)
    assert [each for each in get_types(cfg.train_dataloader) if each.endswith("Dataset")] == expected
    assert get_class_counts(cfg.model) == {len(adapted.card.classes)}
    assert {stage: len(split.scans) for stage, split in adapted.splits.items()} == {"train": 32, "val": 8}
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    assert dataset.metainfo["classes"] == adapted.card.classes
    assert dataset[0]["data_samples"].img_path.startswith(str(parcels))
    assert not any(metric.get("ann_file") for metric in cfg.val_evaluator + cfg.test_evaluator)


def test_the_pipeline_of_a_switch_hook_is_adapted(parcels):
    cfg = load_config("mmdet::rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py")
    adapt_config(cfg, "train", data=parcels)
    (hook,) = [hook for hook in cfg.custom_hooks if "switch_pipeline" in hook]
    assert get_types(hook.switch_pipeline)[:3] == ["LoadScan", "AddInstanceMasks", "LoadAnnotations"]


def test_a_proposal_head_keeps_its_single_class(parcels):
    cfg = load_config("mmdet::faster_rcnn/faster-rcnn_r50_fpn_fcos-rpn_1x_coco.py")
    card = adapt_config(cfg, "train", data=parcels).card
    assert (cfg.model.rpn_head.num_classes, cfg.model.roi_head.bbox_head.num_classes) == (1, len(card.classes))


def test_without_data_a_config_keeps_its_data_set_and_metric(coco_options):
    cfg, original = load_config(RETINANET, coco_options), load_config(RETINANET, coco_options)
    adapted = adapt_config(cfg, "train")
    assert (cfg.model, cfg.train_dataloader) == (original.model, original.train_dataloader)
    assert cfg.val_evaluator == [original.val_evaluator, {"type": "CrowdMetric"}]
    assert adapted.splits == {}
    assert adapted.card.category_ids == tuple(range(10, 10 + len(adapted.card.classes)))


def test_data_keeps_the_configured_class_order_if_it_has_the_same_classes(parcels):
    classes = load_split(parcels, "train").classes
    for configured, expected in ((classes[::-1], classes[::-1]), (("person",), classes)):
        cfg = load_config(RETINANET, {"train_dataloader.dataset.metainfo": {"classes": configured}})
        assert adapt_config(cfg, "train", data=parcels).card.classes == expected


def test_several_data_sets_are_merged_and_their_appearance_is_stored(parcels, tmp_path):
    write_parcels(tmp_path, {"train": 3, "val": 2}, seed=5)
    cfg = load_config(RETINANET)
    adapted = adapt_config(cfg, "train", data=[parcels, tmp_path])
    assert len(adapted.splits["train"].scans) == len(DATASETS.build(cfg.train_dataloader.dataset)) == 35
    assert adapted.card.appearance is not None


def test_a_missing_upstream_data_set_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"instances_val2017\.json, which does not exist.*`data`"):
        adapt_config(load_config(RETINANET), "train")


def test_a_config_without_validation_is_adapted(parcels):
    cfg = load_config(RETINANET, {"val_dataloader": None, "val_evaluator": None, "val_cfg": None})
    assert list(adapt_config(cfg, "train", data=parcels).splits) == ["train"]
    assert cfg.val_evaluator is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py", "LoadProposals needs a file of precomputed region proposals"),
        ("glip/glip_atss_swin-t_a_fpn_dyhead_16xb2_ms-2x_funtune_coco.py", "BertModel needs text captions"),
        ("solo/solo_r50_fpn_1x_coco.py", "SOLO needs instance masks"),
        ("crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py", "supports only one class"),
    ],
)
def test_what_boxes_cannot_supply_is_named(name, message, parcels):
    with pytest.raises(InputError, match=message):
        adapt_config(load_config(f"mmdet::{name}"), "train", data=parcels)


def test_testing_keeps_the_stored_card_and_downloads_nothing(parcels):
    card = adapt_config(load_config("crowd_yolov3_fast"), "train", data=parcels).card
    card = replace(card, classes=card.classes[::-1], scale=320, max_size=640, min_factor=0.5, threshold=0.3)
    cfg = load_config("crowd_yolov3_fast")
    adapted = adapt_config(cfg, "test", data=parcels, checkpoint=Checkpoint({}, card, None, card.classes))
    assert adapted.card == replace(card, category_ids=card.category_ids[::-1])
    (resize,) = find_configs_by_type(cfg.test_dataloader, ImInfoResize)
    assert (resize.scale, resize.max_size, resize.min_factor) == (320, 640, 0.5)
    assert cfg.model.backbone.pretrained is False


@pytest.mark.parametrize("name", [RETINANET, "mmdet::pvt/retinanet_pvtv2-b0_fpn_1x_coco.py"])
def test_fine_tuning_downloads_no_pretrained_backbone(name, parcels):
    cfg = load_config(name)
    assert "://" in str(cfg.model)
    adapt_config(cfg, "train", data=parcels, checkpoint=Checkpoint({}, None, None, None))
    assert "://" not in str(cfg.model)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_a_config_that_is_not_utf8_is_named(encoding, tmp_path):
    (tmp_path / "base.py").write_text("classes = ('剪刀',)", encoding=encoding)
    (tmp_path / "child.py").write_text("_base_ = 'base.py'")
    for name in ("base.py", "child.py"):
        with pytest.raises(InputError, match=rf"{name}: .* is not UTF-8"):
            load_config(tmp_path / name)


def test_a_config_may_start_with_a_byte_order_mark(tmp_path):
    (tmp_path / "base.py").write_text("classes = ('剪刀',)", encoding="utf-8-sig")
    (tmp_path / "child.py").write_text("_base_ = 'base.py'", encoding="utf-8-sig")
    assert load_config(tmp_path / "child.py").classes == ("剪刀",)


def test_a_missing_custom_import_is_named(tmp_path):
    (tmp_path / "config.py").write_text("custom_imports = dict(imports=['absent_plugin.models'])")
    with pytest.raises(InputError, match="needs the Python package absent_plugin"):
        load_config(tmp_path / "config.py")
