# The smallest model with all of the recommended config's components.
_base_ = "../small_config.py"

model = dict(
    backbone=dict(name="test_efficientnet"),
    neck=dict(in_channels=[64, 48, 32], out_channels=[16] * 3),
    bbox_head=dict(in_channels=[16] * 3, out_channels=[16] * 3),
)
