import pytest

from crowd_yolo_mmdet.apis.configs import iter_dicts, load_config


def test_the_baseline_differs_only_in_neck_and_alpha():
    paper, baseline = (load_config(name).to_dict() for name in ("crowd_yolov3", "yolov3_baseline"))
    changed = [
        (a[key], b[key])
        for a, b in zip(iter_dicts(paper), iter_dicts(baseline), strict=True)
        for key in a
        if a[key] != b[key] and not isinstance(a[key], dict)
    ]
    assert changed == [("NASFPNYOLOV3Neck", "YOLOV3Neck"), (1.10, 1.0)]


def test_the_papers_model_starts_from_xavier_weights_and_learns(mmdet_scope, parcels):
    from mmdet.registry import DATASETS, MODELS
    from mmengine.dataset import pseudo_collate
    from mmengine.optim import build_optim_wrapper
    from mmengine.runner import set_random_seed

    set_random_seed(0)
    cfg = load_config("crowd_yolov3", {"train_dataloader.dataset.pipeline.2.size": 96})
    model = MODELS.build(cfg.model)
    model.init_weights()
    for conv in (model.backbone.conv_res_block3.conv.conv, model.bbox_head.convs_bridge[0].conv):
        fans = (conv.in_channels + conv.out_channels) * 9
        assert conv.weight.std().item() == pytest.approx((2 / fans) ** 0.5, rel=0.02)
    dataset = DATASETS.build({**cfg.train_dataloader.dataset, "data_root": str(parcels)})
    batch, optimizer = pseudo_collate([dataset[0], dataset[1]]), build_optim_wrapper(model, cfg.optim_wrapper)
    losses = [model.train().train_step(batch, optimizer)["loss"].item() for _ in range(12)]
    assert losses[-1] < 0.8 * losses[0]
    assert model.backbone.conv1.bn.training
