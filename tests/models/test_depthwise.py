import copy

import pytest
import torch

from crowd_yolo_mmdet.models.depthwise import Float32Conv2d, use_float32_depthwise


@pytest.mark.parametrize(("size", "stride"), [(5, 1), (3, 2), (5, 2)])
def test_under_bfloat16_the_gradient_is_that_of_float32(size, stride):
    torch.manual_seed(0)
    reference = torch.nn.Conv2d(16, 16, size, stride, size // 2, groups=16, bias=False)
    converted = copy.deepcopy(reference)
    use_float32_depthwise(converted)
    x = torch.randn(2, 16, 9, 12).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = converted(x)
    assert torch.equal(y, reference(x.float()).bfloat16())
    y.sum().backward()
    reference(x.float()).sum().backward()
    torch.testing.assert_close(converted.weight.grad, reference.weight.grad)
    assert torch.equal(converted(x.float()), reference(x.float()))


@pytest.mark.parametrize(("size", "stride", "groups"), [(3, 1, 16), (5, 2, 1), (5, 2, 4)])
def test_other_convolutions_are_left_alone(size, stride, groups):
    conv = torch.nn.Conv2d(16, 16, size, stride, groups=groups)
    use_float32_depthwise(conv)
    assert not isinstance(conv, Float32Conv2d)
