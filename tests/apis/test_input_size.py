import numpy as np
import pytest

from crowd_yolo_mmdet.apis.configs import find_configs_by_type, load_config
from crowd_yolo_mmdet.apis.input_size import apply_input_size, fit_input_size, read_input_size
from crowd_yolo_mmdet.checkpoint.metadata import ModelCard
from crowd_yolo_mmdet.datasets import ImInfoResize, ItemCrop
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.ops.im_info import compute_im_scale
from crowd_yolo_mmdet.records import AnnotatedImage

WIDTHS = [400, 600, 800, 1200, 1600]


def make_images(get_object_size):
    """One small and one four times larger object in each image."""
    flags = np.zeros(2, bool)
    return [
        AnnotatedImage("a.png", w, 300, np.outer([1, 4], [0, 0, 1, 1]) * get_object_size(w), np.arange(2), flags, flags)
        for w in WIDTHS
    ]


def fit_config(images, options=None, name="crowd_yolov3_fast", stored_card=None):
    """Return the card, the crop size, and the distinct resize rules of all pipelines."""
    cfg = load_config(name, {"input_size.image_size": 0, **(options or {})})
    card = fit_input_size(cfg, images, read_input_size(cfg, "val_dataloader", ModelCard(("a",), (0,))), stored_card)
    apply_input_size(cfg, card)
    steps = find_configs_by_type(
        [cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader], (ImInfoResize, ItemCrop)
    )
    assert len(steps) == 3
    return card, steps[0]["size"], {tuple(step[key] for key in card.resize_rule()._fields) for step in steps}


def test_one_scanner_gets_one_factor_that_brings_small_objects_to_object_size():
    options = {"input_size.object_size": 30, "input_size.crop_context": 2.4, "input_size.max_crop_size": 320}
    card, crop_size, rules = fit_config(make_images(lambda width: 60), options)
    assert rules == {card.resize_rule()} and crop_size == 288
    assert [compute_im_scale(300, w, *card.resize_rule()) for w in (100, 9000)] == pytest.approx([0.5, 0.5])
    # A program that knows no `min_factor` gets the same factor for every training image.
    assert [compute_im_scale(300, w, *card.resize_rule()[:3]) for w in WIDTHS] == pytest.approx([0.5] * 5)


def test_mixed_resolutions_are_resized_to_one_size():
    card, _, rules = fit_config(make_images(lambda width: width / 10), {"input_size.object_size": 30})
    assert rules == {card.resize_rule()}
    sizes = [w / 10 * compute_im_scale(300, w, *card.resize_rule()) for w in WIDTHS]
    assert sizes == pytest.approx([30] * 5, rel=0.01)
    assert compute_im_scale(300, 9000, *card.resize_rule()) == pytest.approx(30 / 160, rel=0.01)


def test_large_objects_do_not_shrink_the_median_image_below_image_size():
    card = fit_config(make_images(lambda width: 200), {"input_size.image_size": 400})[0]
    assert card.max_factor**2 * 800 * 300 == pytest.approx(400**2)


def test_the_crop_size_is_limited():
    assert fit_config(make_images(lambda width: 200), {"input_size.object_size": 100})[1] == 160


def test_tiny_objects_are_not_enlarged_without_limit():
    assert fit_config(make_images(lambda width: 2))[0].max_factor == 1.5


def test_an_explicit_input_size_reaches_every_pipeline():
    options = {"input_size.scale": 640, "input_size.crop_size": 320}
    card, crop_size, rules = fit_config(make_images(lambda width: width / 10), options)
    assert (rules, crop_size) == ({(640, 640, None, 0.4)}, 320) and card.resize_rule() in rules


def test_sizes_written_into_the_pipelines_are_kept():
    steps = (
        "train_dataloader.dataset.pipeline.2",
        "val_dataloader.dataset.pipeline.1",
        "test_dataloader.dataset.pipeline.1",
    )
    options = {f"{step}.{key}": 800 for step in steps for key in ("scale", "max_size")}
    _, crop_size, rules = fit_config(make_images(lambda width: width / 10), options)
    assert (rules, crop_size) == ({(800, 800, None, 0.5)}, 192)


def test_the_papers_config_keeps_its_size_and_gets_a_lower_bound():
    assert fit_config(make_images(lambda width: 60), name="crowd_yolov3")[2] == {(416, 416, None, 416 / 1600)}


def test_a_resumed_run_keeps_its_rule():
    stored_card = ModelCard(("a",), (0,), scale=700, max_size=700, max_factor=0.6, min_factor=0.6)
    assert fit_config(make_images(lambda width: 10), stored_card=stored_card)[2] == {(700, 700, 0.6, 0.6)}


def test_an_unknown_key_is_named():
    with pytest.raises(InputError, match="no key 'size'"):
        fit_config(make_images(lambda width: 60), {"input_size.size": 3})
