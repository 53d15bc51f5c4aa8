"""Any hierarchical timm network as a three-level backbone."""

import logging
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import InputError

STRIDES = (8, 16, 32)
# timm removes the stages that no output needs, except in these classes.
_UNPRUNED_CLASSES = ("EfficientNetFeatures", "MobileNetV3Features")
# Not square, and not a size that a network was pretrained at.
_PROBE_SHAPE = (1, 3, 64, 96)


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Returns the (N, C, H, W) feature maps at strides 8, 16 and 32, also of channels-last networks such as Swin.

    Args:
        name: timm's name for the network and its weights.
        pretrained: True downloads timm's weights, and a path reads them from that file. Either happens only in
            `init_weights`, so building a model to load a checkpoint into needs no network access.
        frozen: Prefixes of the names of the parameters that are not trained; `*` matches any text.
        last_stride: 16 removes the network's last stage, and pools the map at stride 32 from the one at 16.
        norm_eval: Batch normalization keeps its pretrained statistics: those of a few crops are noisy, and differ
            from those of whole scans. A randomly initialized network has none to keep, and learns them.

    Raises:
        InputError: If the network is unknown, lacks one of the strides, or needs a fixed input size.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool | str = True,
        frozen: tuple[str, ...] = (),
        last_stride: int = 32,
        norm_eval: bool = False,
    ) -> None:
        super().__init__()
        if last_stride not in STRIDES[1:]:
            raise ValueError(f"last_stride must be 16 or 32, not {last_stride}")
        self.name = name
        self.pretrained = pretrained
        self.last_stride = last_stride
        self.norm_eval = norm_eval
        self._has_statistics = False
        self._network_options: dict[str, Any] = {}
        self.body = self._create_random_network()
        available = self.body.feature_info.reduction()
        required = [stride for stride in STRIDES if stride <= last_stride]
        if not set(required) <= set(available):
            raise InputError(f"TimmBackbone needs feature maps at strides {required}, but {name} has {available}")
        self.levels = [available.index(stride) for stride in required]
        if any(getattr(module, "strict_img_size", False) for module in self.body.modules()):
            self._network_options["strict_img_size"] = False
            self.body = self._create_random_network()
        if last_stride < STRIDES[-1]:
            self.body = self._create_random_network(out_indices=range(self.levels[-1] + 1))
            if type(self.body).__name__ in _UNPRUNED_CLASSES:
                self.body.blocks = self.body.blocks[: self.body.feature_info.info[self.levels[-1]]["stage"]]
        self._is_channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        self.out_channels = self._probe_output_channels()
        for key, parameter in self.body.named_parameters():
            parameter.requires_grad_(not any(fnmatchcase(key, f"{prefix}*") for prefix in frozen))

    def _create_network(self, **options: Any) -> Any:
        import timm

        return timm.create_model(self.name, features_only=True, **self._network_options, **options)

    def _create_random_network(self, **options: Any) -> Any:
        if ":" in self.name:
            raise InputError(f"{self.name} is not a timm model's name. To use a file, pass it as `pretrained`")
        try:
            return self._create_network(pretrained=False, **options)
        except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
            cause = "it needs a fixed input size" if self._network_options else f"timm reports: {error}"
            raise InputError(f"TimmBackbone cannot take {self.name}: {cause}") from error

    @torch.no_grad()
    def _probe_output_channels(self) -> list[int]:
        """Return the maps' channel counts, fine to coarse, and check that the network takes any input size."""
        self.body.eval()
        size = "×".join(map(str, _PROBE_SHAPE[2:]))
        try:
            maps = self.forward(torch.zeros(_PROBE_SHAPE))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(
                f"TimmBackbone cannot take {self.name}: scans vary in size, and it fails on an input of {size}: {error}"
            ) from error
        shapes = [tuple(features.shape[2:]) for features in maps]
        if shapes != [(_PROBE_SHAPE[2] // stride, _PROBE_SHAPE[3] // stride) for stride in STRIDES]:
            raise InputError(
                f"TimmBackbone cannot take {self.name}: for an input of {size} its feature maps have the sizes "
                f"{shapes}, which are not those of the strides {STRIDES}"
            )
        self.body.train()
        return [features.shape[1] for features in maps]

    def init_weights(self) -> None:
        if not self.pretrained:
            return
        source = {"file": self.pretrained} if isinstance(self.pretrained, str) else None
        # timm warns about the classifier's weights, which a backbone does not use.
        logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
        try:
            weights = self._create_network(pretrained=True, pretrained_cfg_overlay=source).state_dict()
        except Exception as error:  # the hub client raises many exception types
            if source:
                raise InputError(
                    f"model.backbone.pretrained={self.pretrained} is not a readable file of the weights of "
                    f"{self.name}: {type(error).__name__}: {error}"
                ) from error
            raise InputError(
                f"could not get the weights of {self.name}: {error}\nWithout a network, download its model.safetensors "
                "elsewhere and set model.backbone.pretrained=PATH in `cfg_options`"
            ) from error
        self.load_state_dict({key: weights[key.removeprefix("body.")] for key in self.state_dict()})

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._has_statistics = True

    def train(self, mode: bool = True) -> TimmBackbone:
        super().train(mode)
        for module in self.modules():
            if self.norm_eval and self._has_statistics and isinstance(module, _BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.body(images)
        maps = tuple(outputs[level] for level in self.levels)
        if self._is_channels_last:
            maps = tuple(features.permute(0, 3, 1, 2) for features in maps)
        return maps if len(maps) == len(STRIDES) else (*maps, F.max_pool2d(maps[-1], 2))
