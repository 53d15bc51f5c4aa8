# Our data set, resize and metric under MMDetection's RetinaNet.
# It downloads ImageNet weights; to skip that, add --cfg-options model.backbone.init_cfg=None
_base_ = [
    "mmdet::_base_/models/retinanet_r50_fpn.py",
    "mmdet::_base_/schedules/schedule_1x.py",
    "../_base_/caffe_scans.py",
    "../_base_/runtime.py",
]

model = dict(bbox_head=dict(num_classes=5))
# The upstream learning rate, scaled to a batch size of 2.
optim_wrapper = dict(optimizer=dict(lr=0.00125), clip_grad=dict(max_norm=35))
