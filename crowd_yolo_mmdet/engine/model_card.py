"""The model card of a run, which hooks share through the runner's message hub."""

from dataclasses import replace
from typing import Any

from ..checkpoint.metadata import ModelCard, ResizeRule
from ..datasets.inspection import iter_transforms

_KEY = "model_card"


def get_model_card(runner: Any) -> ModelCard | None:
    """The card that the run's model files will store. None if the run writes no such files."""
    return runner.message_hub.get_info(_KEY)


def set_model_card(runner: Any, card: ModelCard) -> None:
    # Not `resumed`, or MMEngine would pickle the object into its own checkpoints.
    runner.message_hub.update_info(_KEY, card, resumed=False)


def ensure_model_card(runner: Any) -> None:
    """If the run has no card, as under MMDetection's train.py, derive one from its data set and its resize."""
    if get_model_card(runner) is not None:
        return
    dataset = (runner.val_loop or runner.train_loop).dataloader.dataset
    metainfo = getattr(dataset, "metainfo", {})
    classes = tuple(metainfo.get("classes") or ())
    category_ids = tuple(metainfo.get("category_ids") or getattr(dataset, "cat_ids", None) or range(len(classes)))
    card = ModelCard(classes, category_ids, bit_depth=getattr(dataset, "bit_depth", ModelCard.bit_depth))
    resize = next((transform for transform in iter_transforms(dataset) if getattr(transform, "scale", None)), None)
    if hasattr(resize, "max_size"):
        card = replace(card, **{key: getattr(resize, key) for key in ResizeRule._fields if hasattr(resize, key)})
    elif resize is not None:  # upstream's Resize
        card = replace(card, scale=min(resize.scale), max_size=max(resize.scale))
    set_model_card(runner, card)
