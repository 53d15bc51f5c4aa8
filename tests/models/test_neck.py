import pytest
import torch

from crowd_yolo_mmdet.models import NASFPNYOLOV3Neck
from crowd_yolo_mmdet.models.neck import merge_features


def make_feature_maps(height, width):
    sizes = zip((8, 16, 24), (8, 16, 32), strict=True)
    return [torch.randn(2, n, height // stride, width // stride, requires_grad=True) for n, stride in sizes]


@pytest.mark.parametrize("size", [(416, 416), (32, 96), (352, 608)])
@pytest.mark.parametrize("stack_times", [1, 3])
def test_gives_the_shapes_of_the_stock_neck_and_links_every_level(size, stack_times):
    from mmdet.models import YOLOV3Neck

    arguments = {"num_scales": 3, "in_channels": [24, 16, 8], "out_channels": [32, 16, 8]}
    neck, inputs = NASFPNYOLOV3Neck(**arguments, stack_times=stack_times), make_feature_maps(*size)
    outputs = neck(inputs)
    assert [x.shape for x in outputs] == [x.shape for x in YOLOV3Neck(**arguments)(inputs)]
    for output in outputs:
        assert all(g.any() for g in torch.autograd.grad(output.square().sum(), inputs, retain_graph=True))
    sum(x.sum() for x in outputs).backward()
    assert all(parameter.grad is not None for parameter in neck.parameters())


def test_a_feature_stays_in_its_place_between_26_and_13_cells():
    fine = torch.zeros(1, 1, 26, 26)
    fine[..., 25, 3] = 1
    coarse = merge_features("sum", fine, torch.zeros(1, 1, 13, 13), -1)
    assert coarse.nonzero()[:, 2:].tolist() == [[12, 1]]
    assert merge_features("sum", coarse, 0 * fine, 1).nonzero()[:, 2:].tolist() == [[24, 2], [24, 3], [25, 2], [25, 3]]


def test_the_pooling_cell_is_mmcvs():
    from mmcv.ops.merge_cells import GlobalPoolingCell

    source, base = torch.randn(2, 4, 4, 6), torch.randn(2, 4, 8, 12)
    torch.testing.assert_close(
        merge_features("pool", source, base, 1), GlobalPoolingCell(with_out_conv=False)(source, base)
    )


def test_other_numbers_of_levels_are_refused():
    with pytest.raises(ValueError, match="three levels"):
        NASFPNYOLOV3Neck(in_channels=[8, 8], out_channels=[8, 8], num_scales=2)
