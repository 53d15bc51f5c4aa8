import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment

from crowd_yolo_mmdet.annotations import read_labels
from crowd_yolo_mmdet.models import CrowdWeightedYOLOV3Head
from crowd_yolo_mmdet.models.heads.losses import compute_joint_logits, get_stacked_mask
from crowd_yolo_mmdet.models.task_modules.ground_truth import Assignment, BatchedGroundTruth
from crowd_yolo_mmdet.models.task_modules.unique_anchor_assigner import match_one_to_one
from crowd_yolo_mmdet.ops import iou
from crowd_yolo_mmdet.ops.im_info import compute_im_scale

pytestmark = pytest.mark.usefixtures("mmdet_scope")

GRID = ConfigDict(assigner={"type": "GridAssigner", "pos_iou_thr": 0.5, "neg_iou_thr": 0.5, "min_pos_iou": 0})
PILE = {
    "train_cfg": ConfigDict(assigner={"type": "PileAssigner"}),
    "bbox_coder": {"type": "SideBBoxCoder"},
    "loss_bbox": {"type": "GIoULoss"},
    "loss_stacked": {"type": "CrossEntropyLoss", "use_sigmoid": True},
}
JOINT = {**PILE, "joint_scores": True}
ORIENTED = {**JOINT, "loss_stacked": None, "loss_orientation": {"type": "L1Loss"}}
SUMS = {
    name: {"type": "CrossEntropyLoss", "use_sigmoid": True, "reduction": "sum"}
    for name in ("loss_cls", "loss_conf", "loss_xy")
}
SUMS["loss_wh"] = {"type": "MSELoss", "reduction": "sum", "loss_weight": 2}


def build_head(kind=CrowdWeightedYOLOV3Head, **options):
    return kind(num_classes=3, in_channels=[4] * 3, out_channels=[4] * 3, **options)


def make_outputs(head, batch=1, size=(416, 416)):
    torch.manual_seed(0)
    shapes = [(batch, 3 * head.num_attrib, size[0] // s, size[1] // s) for s in (32, 16, 8)]
    return [torch.randn(shape).requires_grad_() for shape in shapes]


def make_instances(boxes, **fields):
    boxes = torch.as_tensor(np.array(boxes), dtype=torch.float32).reshape(-1, 4)
    return InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)) % 3, **fields)


def make_random_instances(count, seed, limit=200):
    random = np.random.default_rng(seed)
    corner = random.uniform(0, limit, (count, 2))
    return make_instances(np.c_[corner, corner + random.uniform(4, 150, (count, 2))])


def compute_losses(head, maps, batch, ignored=None):
    result = head.loss_by_feat(maps, batch, [{}] * len(batch), ignored)
    return {name: torch.stack(levels) for name, levels in result.items()}


def assign(head, batch):
    raw, grid = head.flatten_predictions(make_outputs(head, len(batch)))
    gt = BatchedGroundTruth.from_instances(batch)
    assigned = head.assign(raw.detach(), grid, gt)
    if assigned.quality is not None:  # without the padding
        rows = assigned.quality > 0
        assigned = Assignment(
            assigned.pos_anchor_indices[rows],
            assigned.pos_gt_indices[rows],
            assigned.negative_mask,
            assigned.quality[rows],
        )
    return assigned, grid, gt


@pytest.mark.parametrize("options", [{}, SUMS, {"one_hot_smoother": 0.1}], ids=["mean", "sum", "smoothed"])
def test_without_its_changes_it_is_the_upstream_head(options):
    from mmdet.models import YOLOV3Head

    ours, upstream = (
        build_head(crowd_weight=1, train_cfg=GRID, **options),
        build_head(YOLOV3Head, train_cfg=GRID, **options),
    )
    maps, batch = (
        make_outputs(ours, 3, (352, 416)),
        [make_random_instances(30, 0), make_instances([]), make_random_instances(1, 1)],
    )
    torch.testing.assert_close(compute_losses(ours, maps, batch), compute_losses(upstream, maps, batch))


@pytest.mark.parametrize("options", [SUMS, PILE], ids=["paper", "recommended"])
def test_alpha_multiplies_position_and_confidence_of_crowded_boxes_only(options):
    batch = [make_instances([[20, 20, 80, 90], [250, 250, 330, 300]], crowd=torch.tensor([True, False]))]
    gradients = []
    for alpha in (1, 1.5):
        head = build_head(crowd_weight=alpha, **options)
        maps = make_outputs(head)
        sum(x.sum() for x in compute_losses(head, maps, batch).values()).backward()
        gradients.append(head.flatten_predictions([x.grad for x in maps])[0][0])
    assigned = assign(head, batch)[0]
    gradients[0][assigned.pos_anchor_indices[assigned.pos_gt_indices == 0], :5] *= 1.5
    torch.testing.assert_close(*gradients)


def test_joint_scores_learn_by_the_cross_entropy_of_the_score_that_is_reported():
    head, batch = build_head(crowd_weight=1.5, **JOINT), [make_random_instances(12, 0)]
    maps, (assigned, _, gt) = make_outputs(head), assign(head, batch)
    probs = head.flatten_predictions(maps)[0][0].double().sigmoid()
    scores = probs[:, 4:5] * probs[:, 5:8]
    target, weight = torch.zeros_like(scores), torch.ones_like(scores)
    for anchor, box, quality in zip(
        assigned.pos_anchor_indices, assigned.pos_gt_indices, assigned.quality, strict=True
    ):
        target[anchor, gt.labels[box]], weight[anchor] = quality, 1.5 if gt.crowd[box] else 1
    expected = torch.nn.functional.binary_cross_entropy(scores, target, weight, reduction="sum") / target.sum()
    result = compute_losses(head, maps, batch)
    assert "loss_cls" not in result and gt.crowd.any()
    assert result["loss_conf"].sum().item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_product_of_certainties_has_a_finite_logit():
    logits = compute_joint_logits(torch.tensor([200.0, 200, -200]), torch.tensor([150.0, -200, -200]))
    assert logits.tolist() == [150, -200, -400]


def test_absent_flags_are_computed_and_given_ones_are_used():
    head, boxes = build_head(), [[20, 20, 120, 120], [30, 30, 70, 70], [300, 300, 340, 340]]
    computed = compute_losses(head, make_outputs(head), [make_instances(boxes)])
    same, other = (
        compute_losses(head, make_outputs(head), [make_instances(boxes, crowd=torch.tensor(f))])
        for f in ([1, 1, 0], [0, 0, 0])
    )
    torch.testing.assert_close(computed, same)
    assert computed["loss_wh"].sum() > other["loss_wh"].sum()


@pytest.mark.parametrize("options", [{}, {"train_cfg": GRID}, JOINT], ids=["default", "upstream", "recommended"])
def test_with_no_boxes_all_is_background_but_for_ignored_regions(options):
    head = build_head(**options)
    maps = make_outputs(head, 2)
    result = compute_losses(
        head, maps, [make_instances([]), make_instances([])], [make_instances([[0, 0, 96, 64]]), make_instances([])]
    )
    assert [name for name, loss in result.items() if loss.any()] == ["loss_conf"]
    sum(x.sum() for x in result.values()).backward()
    untrained = maps[0].grad[:, 4] == 0
    assert untrained[0, :2, :3].all() and untrained.sum() == 6


@pytest.mark.parametrize("options", [{}, PILE], ids=["default", "recommended"])
def test_every_box_of_a_pile_gets_its_own_anchor_that_can_reach_it(options):
    head = build_head(**options)
    batch = [
        make_instances([[100, 100, 150, 140]] * 9),
        make_random_instances(200, 0),
        make_instances([[8, 8, 9, 9], [0, 410, 416, 416]]),
    ]
    assigned, grid, gt = assign(head, batch)
    assert assigned.pos_gt_indices.unique().tolist() == list(range(211))
    assert len((gt.batch_indices[assigned.pos_gt_indices] * 10**6 + assigned.pos_anchor_indices).unique()) == len(
        assigned.pos_anchor_indices
    )
    anchors, boxes, stride = (
        grid.anchors[assigned.pos_anchor_indices],
        gt.boxes[assigned.pos_gt_indices],
        grid.strides[assigned.pos_anchor_indices],
    )
    centers = (anchors[:, :2] + anchors[:, 2:]) / 2
    if options:
        assert (boxes[:, :2] < centers + stride / 2).all() and (boxes[:, 2:] > centers - stride / 2).all()
    else:
        decoded = head.bbox_coder.decode(anchors, head.bbox_coder.encode(anchors, boxes, stride[:, 0]), stride)
        torch.testing.assert_close(decoded, boxes, atol=1e-2, rtol=0)


def test_a_large_batch_is_matched_as_well_as_a_dense_solver_does_it():
    random = np.random.default_rng(0)
    candidate_indices = np.array([100 * (row // 70) + random.choice(100, 6, replace=False) for row in range(490)])
    metric, dense = random.random(candidate_indices.shape).round(3), np.full((490, 700), -1e6)
    np.put_along_axis(dense, candidate_indices, metric, 1)
    matched = match_one_to_one(torch.tensor(candidate_indices), torch.tensor(metric)).numpy()
    assert (matched.sum(1) == 1).all() and len(set(candidate_indices[matched])) == 490
    assert metric[matched].sum() == pytest.approx(dense[linear_sum_assignment(dense, maximize=True)].sum())


def test_more_boxes_in_a_cell_than_it_has_anchors_fill_them_all():
    assigned = assign(build_head(), [make_instances([[100, 100, 150, 140]] * 12)])[0]
    assert (
        len(assigned.pos_anchor_indices.unique())
        == len(assigned.pos_gt_indices.unique())
        == len(assigned.pos_gt_indices)
        == 9
    )


def test_background_is_what_overlaps_no_box_by_more_than_half():
    batch = [make_random_instances(40, 0), make_random_instances(3, 1)]
    assigned, grid, _ = assign(build_head(), batch)
    for background, instances in zip(assigned.negative_mask, batch, strict=True):
        assert torch.equal(background, iou(grid.anchors[:, None], instances.bboxes).amax(1) <= 0.5)


def test_no_box_of_the_jinnan_labels_goes_without_an_anchor(shared):
    scans = [scan for split in read_labels(shared / "data/jinnan").splits.values() for scan in split]
    head, boxes, crowded, with_anchor = build_head(), 0, 0, 0
    for start in range(0, len(scans), 64):
        batch = [
            make_instances(s.boxes * compute_im_scale(s.height, s.width, 416, 416)) for s in scans[start : start + 64]
        ]
        with_anchor += len(assign(head, batch)[0].pos_gt_indices.unique())
    for scan in scans:
        boxes, crowded = boxes + len(scan.boxes), crowded + scan.crowd.sum()
    assert (boxes, crowded, with_anchor) == (5315, 1537, 5315)


def test_anchors_travel_with_the_weights():
    sizes = [[(90, 70)] * 3, [(41.5, 33)] * 3, [(9, 12)] * 3]
    fitted = build_head(anchor_generator={"type": "YOLOAnchorGenerator", "base_sizes": sizes, "strides": [32, 16, 8]})
    other = build_head()
    other.load_state_dict(fitted.state_dict())
    assert torch.equal(
        other.flatten_predictions(make_outputs(other))[1].anchors,
        fitted.flatten_predictions(make_outputs(fitted))[1].anchors,
    )


def test_under_a_upstream_pipeline_it_predicts_the_upstream_heads_boxes_clipped():
    from mmdet.models import YOLOV3Head

    cfg = ConfigDict(score_thr=0.001, nms_pre=1000, nms={"type": "nms", "iou_threshold": 0.5}, max_per_img=100)
    ours, upstream = build_head(test_cfg=cfg), build_head(YOLOV3Head, test_cfg=cfg)
    maps = [torch.full_like(x, -20.0) for x in make_outputs(ours, size=(128, 160))]
    maps[1][0, :8, 7, 9] = torch.tensor([0.3, -0.4, 0.2, -0.1, 2, -20, 1, -20])
    meta = {"img_shape": (125, 157), "scale_factor": (0.5, 0.25), "ori_shape": (500, 314)}
    (actual,), (expected,) = (
        h.predict_by_feat([x.clone() for x in maps], [meta], rescale=True) for h in (ours, upstream)
    )
    assert expected.bboxes[0, 2] > 314
    torch.testing.assert_close(actual.bboxes, expected.bboxes[:1].minimum(torch.tensor([314.0, 500, 314, 500])))
    torch.testing.assert_close(actual.scores, expected.scores[:1])


def test_the_score_threshold_applies_after_objectness():
    head = build_head(test_cfg=ConfigDict(score_thr=0.3))
    maps = [torch.zeros_like(x) for x in make_outputs(head, size=(64, 64))]  # 0.5 times 0.5 everywhere
    assert len(head.predict_by_feat(maps, [{"img_shape": (64, 64)}])[0]) == 0
    assert len(head.predict_by_feat(maps, [{"img_shape": (64, 64)}], ConfigDict(score_thr=0.25))[0]) > 0


def test_stacked_boxes_are_those_of_one_class_and_image():
    overlapping = [[0, 0, 100, 10], [0, 0, 100, 10], [50, 50, 60, 60], [0, 0, 46, 10], [0, 0, 45, 10]]
    gt = BatchedGroundTruth.from_instances([make_instances(overlapping), make_instances(overlapping[:1])])
    assert get_stacked_mask(gt).tolist() == [True, False, False, True, False, False]


def test_orientation_is_predicted_only_after_training_on_outlines():
    head, boxes, meta = build_head(**ORIENTED), [[20, 20, 80, 90]], [{"img_shape": (416, 416)}]
    maps = make_outputs(head)
    assert compute_losses(head, maps, [make_instances(boxes)])["loss_orientation"] == 0
    assert "oriented_boxes" not in head.predict_by_feat(maps, meta, rescale=True)[0]
    assert (
        compute_losses(head, maps, [make_instances(boxes, corner_extents=torch.tensor([[1, 0.2, 1, 0.2]]))])[
            "loss_orientation"
        ]
        > 0
    )
    reloaded = build_head(**ORIENTED)
    reloaded.load_state_dict(head.state_dict())
    assert reloaded.predict_by_feat(maps, meta, rescale=True)[0].oriented_boxes.shape == (100, 5)


def test_crossed_objects_with_one_box_take_the_anchors_that_predict_their_orientation():
    head = build_head(**ORIENTED)
    extents = torch.tensor([[1, 0.1, 1, 0.1], [0.1, 1, 0.1, 1]])
    crossed = InstanceData(bboxes=torch.tensor([[100.0, 100, 180, 180]] * 2), labels=torch.zeros(2, dtype=torch.long))
    crossed.corner_extents = extents
    raw, grid = head.flatten_predictions([torch.zeros_like(x) for x in make_outputs(head)])
    predicted_objects = torch.arange(raw.shape[1]) // 3 % 2
    raw[0, :, -4:] = extents[predicted_objects].logit(1e-3)
    assigned = head.assign(raw, grid, BatchedGroundTruth.from_instances([crossed]))
    rows = assigned.quality > 0
    assert assigned.pos_gt_indices[rows].bincount().min() >= 5
    assert predicted_objects[assigned.pos_anchor_indices[rows]].equal(assigned.pos_gt_indices[rows])
