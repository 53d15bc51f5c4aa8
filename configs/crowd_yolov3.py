# The paper's model and recipe: Darknet-53 from Xavier weights, a NAS-FPN neck and the crowd-weighted loss.
_base_ = ["_base_/scans.py", "_base_/runtime.py"]

model = dict(
    type="CrowdYOLOV3",
    xavier=True,
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True, pad_size_divisor=32
    ),
    # Darknet freezes its normalization by default, which only suits pretrained weights.
    backbone=dict(type="Darknet", depth=53, out_indices=(3, 4, 5), norm_eval=False),
    neck=dict(type="NASFPNYOLOV3Neck", num_scales=3, in_channels=[1024, 512, 256], out_channels=[512, 256, 128]),
    bbox_head=dict(
        type="CrowdWeightedYOLOV3Head",
        crowd_weight=1.10,
        num_classes=5,
        in_channels=[512, 256, 128],
        out_channels=[1024, 512, 256],
        anchor_generator=dict(
            type="YOLOAnchorGenerator",
            base_sizes=[
                [(116, 90), (156, 198), (373, 326)],
                [(30, 61), (62, 45), (59, 119)],
                [(10, 13), (16, 30), (33, 23)],
            ],
            strides=[32, 16, 8],
        ),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True, reduction="sum"),
        loss_conf=dict(type="CrossEntropyLoss", use_sigmoid=True, reduction="sum"),
        loss_xy=dict(type="CrossEntropyLoss", use_sigmoid=True, loss_weight=2.0, reduction="sum"),
        loss_wh=dict(type="MSELoss", loss_weight=2.0, reduction="sum"),
    ),
    train_cfg=dict(assigner=dict(type="UniqueAnchorAssigner")),
    test_cfg=dict(
        score_thr=0.001,
        min_bbox_size=0,
        nms=dict(type="nms", iou_threshold=0.5),
        max_per_class=50,
        max_per_img=100,
    ),
)

train_cfg = dict(type="TimeBudgetTrainLoop", max_epochs=100, val_interval=10)
# The losses are sums over the batch, so gradients are clipped as in MMDetection's YOLOv3.
optim_wrapper = dict(
    type="Bfloat16OptimWrapper",
    optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=0.0005),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [dict(type="MultiStepLR", by_epoch=True, milestones=[70, 90], gamma=0.1)]
