# The recommended model: our neck and head on a small pretrained backbone.
_base_ = ["_base_/scans.py", "_base_/runtime.py"]

width = 96
activation = dict(type="ReLU")
model = dict(
    type="CrowdYOLOV3",
    data_preprocessor=dict(
        type="AbsorbancePreprocessor",
        mean=[176.5] * 3,
        std=[49.1] * 3,
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="TimmBackbone",
        name="mobilenetv4_conv_small.e2400_r224_in1k",
        pretrained=True,
        # The first layers cost the most to train, and depthwise layers amplify small updates under fixed statistics.
        frozen=("conv_stem", "bn1", "blocks.0.", "*.dw_", "*.pw_exp.bn"),
        norm_eval=True,
        last_stride=16,
    ),
    neck=dict(type="NASFPNYOLOV3Neck", in_channels=[96, 96, 64], out_channels=[width] * 3, act_cfg=activation),
    bbox_head=dict(
        type="CrowdWeightedYOLOV3Head",
        crowd_weight=1.10,
        joint_scores=True,
        num_classes=5,
        in_channels=[width] * 3,
        out_channels=[width] * 3,
        act_cfg=activation,
        anchor_generator=dict(
            type="YOLOAnchorGenerator", base_sizes=[[(112, 112)], [(56, 56)], [(28, 28)]], strides=[32, 16, 8]
        ),
        bbox_coder=dict(type="SideBBoxCoder"),
        loss_conf=dict(type="CrossEntropyLoss", use_sigmoid=True),
        loss_bbox=dict(type="GIoULoss", loss_weight=4),
        loss_orientation=dict(type="L1Loss", loss_weight=0.5),
    ),
    train_cfg=dict(assigner=dict(type="PileAssigner")),
    test_cfg=dict(
        score_thr=0.001,
        min_bbox_size=0,
        nms=dict(type="nms", iou_threshold=0.5),
        diagonal_iou=0.4,
        diagonal_score_factor=0.9,
        max_per_class=50,
        max_per_img=100,
    ),
)

# `crowd-yolo train` replaces the pipelines' sizes of 512 and 192 with ones that it fits to the data by these settings.
input_size = dict(object_size=22, image_size=450, crop_context=1.1, max_crop_size=160)
fit_max_factor = True

train_pipeline = [
    dict(type="LoadScan", keep_mb=2048),
    dict(type="LoadCrowdAnnotations"),
    dict(
        type="ItemCrop",
        size=192,
        scale=512,
        max_size=512,
        zoom=(0.77, 1.3),
        stretch=1.2,
        tilt=20,
        dense_background=True,
    ),
    dict(type="OverlayCrops"),
    dict(type="OverlayItems", items=2),
    dict(type="VaryThickness"),
    dict(type="PackCrowdInputs"),
]
train_dataloader = dict(sampler=dict(type="RareClassSampler"), dataset=dict(pipeline=train_pipeline))
test_pipeline = [
    dict(type="LoadScan"),
    dict(type="ImInfoResize", scale=512, max_size=512),
    dict(type="LoadAnnotations"),
    dict(type="PackCrowdInputs"),
]
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
default_hooks = dict(
    augmentation_ramp=dict(type="AugmentationRampHook"),
    hard_negative_mining=dict(type="HardNegativeMiningHook"),
)
custom_hooks = [dict(type="LastPhaseHook")]

epochs = 300
train_cfg = dict(type="TimeBudgetTrainLoop", max_epochs=epochs, val_interval=30)
optim_wrapper = dict(
    type="Bfloat16OptimWrapper",
    optimizer=dict(type="MuonAdamW", lr=4e-3, weight_decay=0.1),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.17)), norm_decay_mult=0, bias_decay_mult=0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=9, convert_to_iter_based=True),
    dict(type="LinearLR", start_factor=1, end_factor=0.01, begin=90, end=epochs, convert_to_iter_based=True),
]
