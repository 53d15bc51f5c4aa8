"""`model.pth`: weights, a model card and the model's description, as tensors and plain data.

MMDetection is imported only to build a model. Importing it registers the package's hooks, which import this module.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat.checkpoints import load
from ..errors import InputError
from ..io.files import atomic_write
from ..ops.suppression import NMSConfig
from .metadata import ModelCard
from .migrations import VERSION

# What a stored description may take from MMDetection. Its other modules evaluate text, read configs or use the network.
_UPSTREAM_MODULES = (
    "backbones",
    "necks",
    "layers",
    "losses",
    "task_modules.coders",
    "task_modules.prior_generators",
    "data_preprocessors",
    "detectors.yolo",
)


def to_serializable(value: Any) -> Any:
    """Return a copy made of containers, numbers, strings and CPU tensors, which loads with `weights_only=True`."""
    if isinstance(value, Mapping):
        return {key: to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (
            [to_serializable(item) for item in value] if isinstance(value, list) else tuple(map(to_serializable, value))
        )
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous()
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value.__name__ if isinstance(value, type) else value


@dataclass
class Checkpoint:
    """The content of a checkpoint file.

    Attributes:
        card: None in a checkpoint of MMEngine's own format.
        description: The config's `model`, or None likewise.
        training: The state that resuming needs.
        recipe_version: The format version of the release whose config defined the layers. It is inherited by the files
            that are calibrated, resumed or fine-tuned from this one; see `apis.stored_layers`.
    """

    weights: dict[str, Tensor]
    card: ModelCard | None
    description: dict | None
    classes: tuple[str, ...] | None
    training: dict | None = None
    recipe_version: int = VERSION

    @classmethod
    def read(cls, path: str | Path) -> Checkpoint:
        """Read one of our files, or the weights and class names of any MMDetection checkpoint."""
        stored = load(path)
        weights = stored.get("state_dict", stored) if isinstance(stored, dict) else None
        if not isinstance(weights, dict) or not weights or not all(isinstance(x, Tensor) for x in weights.values()):
            raise InputError(f"{path}: holds no model weights")
        if "format" in stored:
            card = ModelCard.from_dict(stored, path)
            recipe_version = stored.get("recipe_version", stored["version"])
            return cls(weights, card, stored.get("model"), card.classes, stored.get("training"), recipe_version)
        classes = stored.get("meta", {}).get("dataset_meta", {}).get("classes")
        # MMDetection 2 left the prefix of its distributed wrapper, and kept an EMA hook's buffers in the model.
        weights = {key.removeprefix("module."): x for key, x in weights.items() if not key.startswith("ema_")}
        return cls(weights, None, None, classes and tuple(classes))

    def write(self, path: str | Path) -> None:
        assert self.card is not None
        content = {
            **self.card.to_dict(),
            "model": self.description,
            "anchors": to_serializable(self.weights.get("bbox_head.anchor_sizes", torch.zeros(0))).tolist(),
            "state_dict": self.weights,
            "meta": {"dataset_meta": {"classes": self.card.classes}},  # where MMDetection's APIs look
            "training": self.training,
            "recipe_version": self.recipe_version,
        }
        # Serialize in memory, because torch reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(to_serializable(content), buffer)
        with atomic_write(path) as partial:
            partial.write_bytes(buffer.getbuffer())

    def build(self, source: object) -> tuple[Any, ModelCard]:
        """Build the model in evaluation mode, from this file alone. `source` names the file in errors."""
        from mmdet.registry import MODELS
        from mmengine.registry import DefaultScope

        from ..models import CrowdWeightedYOLOV3Head

        if self.card is None or self.description is None:
            raise InputError(
                f"{source}: an MMDetection checkpoint, which does not describe its model. Convert it to a model.pth "
                "with the option `save` of `crowd-yolo test CONFIG CHECKPOINT`"
            )
        description = dict(self.description)
        head_type = (description.get("bbox_head") or {}).get("type")
        if head_type is None or not issubclass(_get_registered_class(head_type, source), CrowdWeightedYOLOV3Head):
            raise InputError(f"{source}: only models with CrowdWeightedYOLOV3Head, or a subclass, need no config")
        test_cfg = description.pop("test_cfg", None)
        NMSConfig.from_test_cfg(test_cfg)
        description = sanitize_model_config({**description, "train_cfg": None}, source)
        with DefaultScope.overwrite_default_scope("mmdet"):
            model = MODELS.build({**description, "test_cfg": test_cfg})
        load_state_dict_strict(model, self.weights, source)
        return model.eval(), self.card


def _get_registered_class(name: object, source: object) -> type:
    """Look `name` up without `Registry.get`, which would import a dotted one."""
    from mmdet.registry import MODELS, TASK_UTILS

    registered = {**MODELS.parent.module_dict, **TASK_UTILS.module_dict, **MODELS.module_dict}
    if (component := registered.get(str(name).removeprefix("mmdet."))) is None:
        raise InputError(f"{source}: {name!r} is not a registered component. Import its plugin first")
    return component


def sanitize_model_config(value: Any, source: object) -> Any:
    """Return a copy of a model config that can neither import a module nor fetch weights when it is built."""
    if isinstance(value, list | tuple):
        return type(value)(sanitize_model_config(item, source) for item in value)
    if not isinstance(value, dict):
        return value
    value = {
        k: sanitize_model_config(v, source) for k, v in value.items() if k not in ("init_cfg", "pretrained", "_scope_")
    }
    if "type" in value:
        value["type"] = str(value["type"]).removeprefix("mmdet.")
        module = _get_registered_class(value["type"], source).__module__
        if module.startswith("mmdet.") and not module.removeprefix("mmdet.models.").startswith(_UPSTREAM_MODULES):
            raise InputError(f"{source}: {value['type']!r} is not a component of a YOLOv3 detector")
    return value


def load_state_dict_strict(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load every weight or raise. MMEngine only warns, and continues with random ones."""
    initial = model.state_dict()
    # A checkpoint of upstream's YOLOV3Head holds no anchors, so the config's are kept.
    weights = {key: initial[key] for key in initial if key.endswith("anchor_sizes")} | dict(weights)
    mismatched = [key for key in initial if key in weights and weights[key].shape != initial[key].shape]
    if not mismatched:  # upstream modules rename the keys of their older checkpoints while loading
        incompatible = model.load_state_dict(weights, strict=False)
        mismatched = [*incompatible.missing_keys, *incompatible.unexpected_keys]
    if mismatched:
        key = mismatched[0]
        raise InputError(
            f"{source}: was not trained with this model config: {len(mismatched)} weights differ, such as {key} "
            f"({_describe_shape(weights, key)} in the file, {_describe_shape(initial, key)} in the model)"
        )


def _describe_shape(weights: Mapping[str, Tensor], key: str) -> str:
    return str(tuple(weights[key].shape)) if key in weights else "absent"
