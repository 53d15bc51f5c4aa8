"""YOLOv3 that trains in the channels-last layout, and whose results do not depend on the batch."""

from collections import defaultdict

import torch
from mmdet.models import YOLOV3
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from torch import Tensor, nn

from ..errors import InputError
from .backbone import TimmBackbone
from .depthwise import use_float32_depthwise


def _check_neck_channels(backbone: TimmBackbone, neck_config: object) -> None:
    """Necks differ in the order in which they list their inputs, and some take fewer than three."""
    in_channels = neck_config.get("in_channels") if isinstance(neck_config, dict) else None
    if isinstance(in_channels, list | tuple) and not set(in_channels) <= set(backbone.out_channels):
        raise InputError(
            f"model.neck.in_channels is {list(in_channels)}, but the maps of {backbone.name} have "
            f"{backbone.out_channels[::-1]} channels, coarse to fine, with model.backbone.last_stride="
            f"{backbone.last_stride}. Change one of the two settings"
        )


@MODELS.register_module()
class CrowdYOLOV3(YOLOV3):
    """Takes `YOLOV3`'s arguments. Losses and predictions are always computed in float32.

    Args:
        bf16: whether `Bfloat16OptimWrapper` trains the network in bfloat16; by default, where that is native.
        xavier: initialize every convolution with Xavier weights. An `init_cfg` cannot, as the head overrides it.
    """

    def __init__(self, bf16: bool | None = None, xavier: bool = False, **kwargs: dict) -> None:
        super().__init__(**kwargs)
        if isinstance(self.backbone, TimmBackbone):
            _check_neck_channels(self.backbone, kwargs.get("neck"))
        self.bf16 = bf16
        self.xavier = xavier
        self.to(memory_format=torch.channels_last)
        use_float32_depthwise(self)

    def init_weights(self) -> None:
        super().init_weights()
        if self.xavier:
            for module in self.modules():
                if isinstance(module, nn.Conv2d):
                    nn.init.xavier_uniform_(module.weight)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return super().extract_feat(batch_inputs.contiguous(memory_format=torch.channels_last))

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        outputs = self.bbox_head(self.extract_feat(batch_inputs))
        gt_instances, ignored_instances, img_metas = unpack_gt_instances(batch_data_samples)
        with torch.autocast(batch_inputs.device.type, enabled=False):
            return self.bbox_head.loss_by_feat(*outputs, gt_instances, img_metas, ignored_instances)

    def predict(self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True) -> SampleList:
        """Padding changes the network's outputs, so each image is run at its own padded shape."""
        indices_by_shape = defaultdict(list)
        for index, sample in enumerate(batch_data_samples):
            indices_by_shape[tuple(sample.get("pad_shape", batch_inputs.shape[2:]))].append(index)
        for (height, width, *_), indices in indices_by_shape.items():
            super().predict(
                batch_inputs[indices, :, :height, :width], [batch_data_samples[i] for i in indices], rescale
            )
        return batch_data_samples
