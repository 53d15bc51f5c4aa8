# The most accurate model, for a GPU or a night: the recommended one on a strong backbone and larger images.
_base_ = "crowd_yolov3_fast.py"

widths = [128] * 3
model = dict(
    # The frozen layers are those that cost the most time for each parameter.
    backbone=dict(name="convnext_tiny.in12k_ft_in1k", frozen=("stem", "stages_0.", "*.conv_dw")),
    neck=dict(in_channels=[384, 384, 192], out_channels=widths),
    bbox_head=dict(in_channels=widths, out_channels=widths),
)

input_size = dict(object_size=28, image_size=570, max_crop_size=192)

# This backbone learns, and so memorizes, in fewer passes over the data.
default_hooks = dict(augmentation_ramp=dict(pass_count=60))
epochs = 100
train_cfg = dict(max_epochs=epochs, val_interval=10)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, end=3, convert_to_iter_based=True),
    dict(type="LinearLR", start_factor=1, end_factor=0.01, begin=30, end=epochs, convert_to_iter_based=True),
]
