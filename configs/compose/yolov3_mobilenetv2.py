# Our neck and head in MMDetection's YOLOv3-MobileNetV2, with its own pipelines and schedule.
# It downloads ImageNet weights; to skip that, add --cfg-options model.backbone.init_cfg=None
_base_ = "mmdet::yolo/yolov3_mobilenetv2_8xb24-ms-416-300e_coco.py"
custom_imports = dict(imports=["crowd_yolo_mmdet"])

model = dict(
    neck=dict(type="NASFPNYOLOV3Neck"),
    bbox_head=dict(type="CrowdWeightedYOLOV3Head", crowd_weight=1.10, num_classes=5),
    train_cfg=dict(assigner=dict(_delete_=True, type="UniqueAnchorAssigner")),
    test_cfg=dict(score_thr=0.001),
)

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="RepeatDataset",
        times=10,
        dataset=dict(type="CrowdDataset", data_root=None, pipeline=_base_.train_pipeline),
    )
)
val_dataloader = dict(
    batch_size=1,  # the upstream detector pads a batch to its largest image, which changes the others' results
    dataset=dict(_delete_=True, type="CrowdDataset", data_root=None, test_mode=True, pipeline=_base_.test_pipeline),
)
test_dataloader = val_dataloader
val_evaluator = dict(_delete_=True, type="CrowdMetric")
test_evaluator = val_evaluator
