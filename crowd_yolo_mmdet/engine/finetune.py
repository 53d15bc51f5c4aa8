"""Initializes a new model from the weights of a trained one."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ..checkpoint.file import Checkpoint
from ..errors import InputError
from ..models import CrowdWeightedYOLOV3Head


def transfer_weights(model: nn.Module, classes: Sequence[str], trained: Checkpoint, source: object) -> None:
    """Copy every weight of matching shape. Our head also keeps the outputs of the classes of the same name."""
    initial = model.state_dict()
    stored = trained.weights
    # Unknown keys stay, because upstream modules rename those of their older checkpoints while loading.
    weights = {key: weight for key, weight in stored.items() if weight.shape == initial.get(key, weight).shape}
    head = getattr(model, "bbox_head", None)
    if isinstance(head, CrowdWeightedYOLOV3Head) and trained.classes is not None and tuple(classes) != trained.classes:
        if not set(classes) <= set(trained.classes):
            weights.pop("bbox_head.anchor_sizes", None)  # keep the anchors fitted to the new classes
        weights |= _remap_class_outputs(head, initial, stored, classes, trained.classes)
    missing = model.load_state_dict(weights, strict=False).missing_keys
    if (absent := next((key for key in missing if key.startswith("backbone.")), None)) is not None:
        raise InputError(
            f"{source}: its backbone is not this config's ({absent} is absent or has another shape). "
            "Fine-tune with the config that trained it"
        )


def _remap_class_outputs(
    head: CrowdWeightedYOLOV3Head,
    initial: Mapping[str, Tensor],
    stored: Mapping[str, Tensor],
    classes: Sequence[str],
    stored_classes: Sequence[str],
) -> dict[str, Tensor]:
    """Return the prediction layers' weights: the stored ones, except for the initial ones of new classes."""
    class_start = head.class_channels.start
    channels = list(range(head.num_attrib))
    stored_channel_count = head.num_attrib - len(classes) + len(stored_classes)
    # Pairs of a channel and its stored counterpart. Those after the classes are indexed from the end.
    pairs = [(channel, channel) for channel in channels[:class_start]]
    pairs += [(channel, channel - head.num_attrib) for channel in channels[head.class_channels.stop :]]
    pairs += [
        (class_start + label, class_start + stored_classes.index(name))
        for label, name in enumerate(classes)
        if name in stored_classes
    ]
    targets, sources = map(list, zip(*pairs, strict=True))
    anchor_count = head.num_base_priors
    remapped = {}
    for key in initial.keys() & stored.keys():
        if "convs_pred" in key and stored[key].shape == (anchor_count * stored_channel_count, *initial[key].shape[1:]):
            merged = initial[key].clone().unflatten(0, (anchor_count, -1))
            merged[:, targets] = stored[key].unflatten(0, (anchor_count, -1))[:, sources].to(merged)
            remapped[key] = merged.flatten(0, 1)
    return remapped
