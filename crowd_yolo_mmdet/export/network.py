"""The detector as a plain module with Caffe's two inputs."""

from pathlib import Path

import torch
from mmdet.models import SingleStageDetector
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..checkpoint.file import Checkpoint
from ..checkpoint.metadata import ModelCard
from ..models.preprocessor import AbsorbancePreprocessor
from ..ops.suppression import NMSConfig
from .graph import CORNER_EXTENTS, DENSE

_PACKAGE = __name__.partition(".")[0]


class DenseNetwork(nn.Module):
    """Normalizes, runs the network, decodes, clips, drops small boxes and undoes the resize."""

    mean: Tensor
    gain: Tensor

    def __init__(self, model: SingleStageDetector) -> None:
        super().__init__()
        self.model = model
        self.suppression = NMSConfig.from_test_cfg(model.test_cfg)
        self.output_names = [*DENSE, CORNER_EXTENTS] if model.bbox_head.predicts_orientation else list(DENSE)
        preprocessor = model.data_preprocessor
        self.swaps_channels = preprocessor._channel_conversion
        self.register_buffer("mean", getattr(preprocessor, "mean", torch.zeros(3, 1, 1)).clone())
        self.register_buffer("gain", 1 / getattr(preprocessor, "std", torch.ones(3, 1, 1)))

    def forward(self, data: Tensor, im_info: Tensor) -> tuple[Tensor, ...]:
        """
        Args:
            data: (B, 3, H, W) BGR from 0 to 255, resized and then padded to multiples of 32.
            im_info: (B, 3) rows of resized height, resized width and scale.

        Returns:
            The outputs of `CrowdWeightedYOLOV3Head.decode`, for every anchor.
        """
        if isinstance(self.model.data_preprocessor, AbsorbancePreprocessor):
            data = self.model.data_preprocessor.to_log_scale(data)
        images = ((data[:, [2, 1, 0]] if self.swaps_channels else data) - self.mean) * self.gain
        head = self.model.bbox_head
        (maps,) = head(self.model.extract_feat(images))
        return head.decode(maps, im_info[:, :2], im_info[:, 2:], self.suppression.min_size)


class TwoInputNetwork(DenseNetwork):
    """Returns the three outputs that every model has: boxes, class scores and probabilities of being stacked."""

    def forward(self, data: Tensor, im_info: Tensor) -> tuple[Tensor, ...]:
        return super().forward(data, im_info)[: len(DENSE)]


def load_network(path: str | Path) -> tuple[DenseNetwork, ModelCard]:
    """Build a `model.pth`, with batch normalization folded into the convolutions."""
    model, card = Checkpoint.read(path).build(path)
    for block in list(model.modules()):
        # MMCV's and timm's blocks. timm keeps the activation inside the normalization layer.
        is_conv_norm = type(block).__name__ == "ConvNormAct" or getattr(block, "order", ())[:2] == ("conv", "norm")
        if is_conv_norm and _is_linear_conv(block.conv) and isinstance(getattr(block, "bn", None), nn.BatchNorm2d):
            block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), getattr(block.bn, "act", nn.Identity())
    return DenseNetwork(model).eval().requires_grad_(False), card


def _is_linear_conv(conv: nn.Module) -> bool:
    """Whether the output is linear in the weight. Other packages' subclasses may standardize the weight first."""
    return type(conv) is nn.Conv2d or (isinstance(conv, nn.Conv2d) and type(conv).__module__.startswith(_PACKAGE))
