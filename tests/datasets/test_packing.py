import numpy as np
import pytest

from crowd_yolo_mmdet.datasets.transforms import LoadCrowdAnnotations, PackCrowdInputs

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


@pytest.mark.parametrize("box_type", ["hbox", None])
@pytest.mark.parametrize("ignored", [[], [0, 1, 0], [1]])
@pytest.mark.parametrize("image", [PIXELS, PIXELS[:, ::-1], PIXELS[..., 0], PIXELS.astype("f4")])
def test_packing_gives_what_the_upstream_step_gives(image, ignored, box_type):
    from mmdet.datasets.transforms import PackDetInputs
    from mmdet.structures.bbox import get_box_tensor

    instances = [
        {"bbox": [i, 0, 5, 4], "bbox_label": i, "ignore_flag": flag, "crowd": i == 2} for i, flag in enumerate(ignored)
    ]
    results = LoadCrowdAnnotations(box_type=box_type)({"img": image, "instances": instances})
    ours, upstream = PackCrowdInputs()(results), PackDetInputs()(results)
    assert ours["inputs"].dtype == upstream["inputs"].dtype and ours["inputs"].equal(upstream["inputs"])
    for key in ("gt_instances", "ignored_instances"):
        actual, expected = ours["data_samples"].get(key), upstream["data_samples"].get(key)
        assert isinstance(expected.bboxes, type(actual.bboxes)) and actual.labels.equal(expected.labels)
        assert get_box_tensor(actual.bboxes).equal(get_box_tensor(expected.bboxes))
    assert ours["data_samples"].gt_instances.crowd.tolist() == [i == 2 for i, flag in enumerate(ignored) if not flag]
