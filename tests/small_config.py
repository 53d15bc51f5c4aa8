# The recommended config on a backbone that needs no download and learns a few parcels in seconds.
_base_ = "../configs/crowd_yolov3_fast.py"

model = dict(
    backbone=dict(name="test_resnet", pretrained=False, frozen=(), last_stride=32),
    neck=dict(in_channels=[96, 192, 48], out_channels=[32] * 3),
    bbox_head=dict(in_channels=[32] * 3, out_channels=[32] * 3),
)
crop = dict(type="ItemCrop", size=128, scale=256, max_size=256, zoom=(0.9, 1.1))
resize = dict(type="ImInfoResize", scale=256, max_size=256)
load = [dict(type="LoadScan", keep_mb=64), dict(type="LoadCrowdAnnotations")]
pack = dict(type="PackCrowdInputs")
train_dataloader = dict(
    batch_size=8, num_workers=0, persistent_workers=False, dataset=dict(pipeline=[*load, crop, pack])
)
val_dataloader = dict(num_workers=0, dataset=dict(pipeline=[load[0], resize, pack]))
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=200, val_interval=1000)
optim_wrapper = dict(paramwise_cfg=None)
param_scheduler = [dict(type="LinearLR", start_factor=1, end_factor=0.01, begin=60, end=200)]
