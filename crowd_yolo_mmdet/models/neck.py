"""NAS-FPN for YOLOv3's three levels."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

# One stage, as cells of (merge, source, base). A cell merges the source into the base, which its result replaces.
# p3, p4 and p5 are the maps at strides 8, 16 and 32.
WIRING = (
    ("pool", "p5", "p4"),
    ("sum", "p4", "p3"),
    ("sum", "p3", "p4"),
    ("pool", "p4", "p5"),
)
LEVELS = ("p5", "p4", "p3")


def merge_features(kind: str, source: Tensor, base: Tensor, octaves: int) -> Tensor:
    """Add `source` to `base`, whose sides are 2**octaves times as long.

    A "pool" cell first weighs each of the source's channels by the base's mean in that channel.
    """
    if octaves < 0:
        source = F.max_pool2d(source, 2**-octaves)
    if kind == "pool":
        source = source * base.mean((2, 3), keepdim=True).sigmoid()
    if octaves > 0:
        source = F.interpolate(source, scale_factor=2.0**octaves, mode="nearest")
    return base + source


@MODELS.register_module()
class NASFPNYOLOV3Neck(BaseModule):
    """Replaces `YOLOV3Neck`, with its arguments: maps come in fine to coarse, and go out coarse to fine.

    Levels are resized by exact factors of two and never padded, so the image's sides must be multiples of 32.

    Args:
        in_channels: of the backbone's maps, coarse to fine.
        out_channels: of the outputs, coarse to fine.
        width: channels inside the stages; by default the smallest of `out_channels`.
        stack_times: how many stages follow one another.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: Sequence[int],
        num_scales: int = 3,
        width: int | None = None,
        stack_times: int = 1,
        conv_cfg: dict | None = None,
        norm_cfg: dict | None = {"type": "BN"},  # noqa: B006 (None means no normalization, as in YOLOV3Neck)
        act_cfg: dict | None = {"type": "LeakyReLU", "negative_slope": 0.1},  # noqa: B006
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if not num_scales == len(in_channels) == len(out_channels) == len(LEVELS):
            raise ValueError(f"the neck has three levels, but got {num_scales=}, {in_channels=}, {out_channels=}")
        if stack_times < 1:
            raise ValueError(f"stack_times must be at least 1, not {stack_times}")
        width = width or min(out_channels)

        def make_conv(source: int, target: int, size: int) -> ConvModule:
            return ConvModule(
                source, target, size, padding=size // 2, conv_cfg=conv_cfg, norm_cfg=norm_cfg, act_cfg=act_cfg
            )

        self.laterals = nn.ModuleList(make_conv(channels, width, 1) for channels in in_channels)
        self.cells = nn.ModuleList(make_conv(width, width, 3) for _ in WIRING * stack_times)
        self.outputs = nn.ModuleList(nn.Identity() if n == width else make_conv(width, n, 1) for n in out_channels)

    def forward(self, feats: Sequence[Tensor]) -> tuple[Tensor, ...]:
        maps = {name: conv(x) for name, conv, x in zip(LEVELS, self.laterals, reversed(feats), strict=True)}
        for index, cell in enumerate(self.cells):
            kind, source, base = WIRING[index % len(WIRING)]
            maps[base] = cell(merge_features(kind, maps[source], maps[base], LEVELS.index(base) - LEVELS.index(source)))
        return tuple(conv(maps[name]) for name, conv in zip(LEVELS, self.outputs, strict=True))
