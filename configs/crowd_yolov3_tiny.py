# The fastest model: the recommended one, narrower and on smaller images.
_base_ = "crowd_yolov3_fast.py"

widths = [64] * 3
model = dict(neck=dict(out_channels=widths), bbox_head=dict(in_channels=widths, out_channels=widths))

input_size = dict(object_size=16, image_size=320, crop_context=1.6)
# With the ramp and smaller crops, this model scores clean scans higher, so its threshold passes more parcels.
default_hooks = dict(augmentation_ramp=None)
