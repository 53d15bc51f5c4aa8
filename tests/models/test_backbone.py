import pytest
import timm
import torch
from mmdet.registry import MODELS

from crowd_yolo_mmdet.apis.configs import load_config
from crowd_yolo_mmdet.errors import InputError
from crowd_yolo_mmdet.models import TimmBackbone


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "mobilenetv4_conv_small"])
def test_last_stride_16_loads_the_same_weights_and_gives_the_same_finer_maps(name, tmp_path):
    torch.save(timm.create_model(name).state_dict(), tmp_path / "weights.pth")
    full, pruned = (TimmBackbone(name, str(tmp_path / "weights.pth"), last_stride=s).eval() for s in (32, 16))
    full.init_weights()
    pruned.init_weights()
    images = torch.randn(1, 3, 64, 96)
    maps = pruned(images)
    torch.testing.assert_close(maps[:2], full(images)[:2])
    assert maps[2].shape[2:] == (2, 3)
    sum(x.sum() for x in maps).backward()
    assert all(weight.grad is not None for weight in pruned.parameters())  # DDP rejects unused parameters


def test_a_neck_that_does_not_fit_the_backbone_is_refused_with_the_expected_channels(mmdet_scope):
    options = {"model.backbone.name": "test_resnet", "model.neck.in_channels": [96, 192, 48]}
    with pytest.raises(InputError, match=r"have \[192, 192, 48\] channels.*last_stride=16"):
        MODELS.build(load_config("crowd_yolov3_fast", options).model)
    model = MODELS.build(load_config("crowd_yolov3_fast", {**options, "model.backbone.last_stride": 32}).model)
    assert len(model.extract_feat(torch.zeros(2, 3, 64, 64))) == 3


def test_frozen_takes_prefixes_and_wildcards():
    backbone = TimmBackbone("mobilenetv4_conv_small", pretrained=False, frozen=("conv_stem", "*.dw_"))
    frozen = {key for key, weight in backbone.body.named_parameters() if not weight.requires_grad}
    assert frozen == {"conv_stem.weight", *(key for key, _ in backbone.body.named_parameters() if ".dw_" in key)}
    assert "blocks.2.0.dw_mid.conv.weight" in frozen


@pytest.mark.parametrize(("norm_eval", "loaded"), [(False, True), (True, False), (True, True)])
def test_norm_eval_keeps_the_statistics_that_were_loaded(norm_eval, loaded):
    backbone = TimmBackbone("test_resnet", pretrained=False, norm_eval=norm_eval)
    if loaded:
        backbone.load_state_dict(backbone.state_dict())
    backbone.train()(torch.randn(2, 3, 64, 64))
    updated = any(x.any() for key, x in backbone.state_dict().items() if key.endswith("running_mean"))
    assert updated != (norm_eval and loaded)


def test_swin_gives_channels_first_maps_at_any_input_size(tmp_path):
    name = "swin_tiny_patch4_window7_224"
    reference = timm.create_model(name).eval()
    torch.save(reference.state_dict(), tmp_path / "weights.pth")
    backbone = TimmBackbone(name, str(tmp_path / "weights.pth")).eval()
    backbone.init_weights()
    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = reference.forward_intermediates(images, indices=[1, 2, 3], intermediates_only=True)
        torch.testing.assert_close(list(backbone(images)), expected, atol=1e-4, rtol=1e-4)
        shapes = [features.shape[1:] for features in backbone(torch.randn(1, 3, 96, 160))]
    assert shapes == [(192, 12, 20), (384, 6, 10), (768, 3, 5)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test_vit", r"needs feature maps at strides \[8, 16, 32\], but test_vit has \[16, 16, 16\]"),
        ("maxvit_pico_rw_256", "scans vary in size, and it fails on an input of 64×96"),
        ("no_such_network", "Unknown model"),
    ],
)
def test_an_unsuitable_network_is_refused_with_the_cause(name, cause):
    with pytest.raises(InputError, match=cause):
        TimmBackbone(name, pretrained=False)


def test_the_weights_of_another_network_are_refused_with_both_names(tmp_path):
    torch.save(timm.create_model("test_efficientnet").state_dict(), tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"other\.pth is not a readable file of the weights of test_convnext"):
        TimmBackbone("test_convnext", str(tmp_path / "other.pth")).init_weights()
