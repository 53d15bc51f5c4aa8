# The paper's baseline: the same in everything but the neck and alpha.
_base_ = "crowd_yolov3.py"

model = dict(neck=dict(type="YOLOV3Neck"), bbox_head=dict(crowd_weight=1.0))
