"""Starting the backbone from ImageNet weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mid_fast.model.backbone import Backbone
from mid_fast.model.layers import ConvNorm
from mid_fast.runtime.errors import UserError
from mid_fast.settings.groups import NetworkSettings

# Pinned, so that a change on the hub cannot change a run.
_REVISIONS = {
    "resnet18": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet50": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}


def weights_file(config: NetworkSettings) -> Path:
    if config.weights != "imagenet":
        return Path(config.weights)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # torchvision's original weights: the field's SGD recipes were tuned on these.
    source, revision = (f"timm/{config.backbone}.tv_in1k", "model.safetensors"), _REVISIONS[config.backbone]
    if isinstance(cached := try_to_load_from_cache(*source, revision=revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(*source, revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UserError(
            f"cannot download the ImageNet weights ({type(error).__name__}). On a machine with a network, fetch "
            f"https://huggingface.co/{source[0]}/resolve/{revision}/{source[1]} and pass it as --weights FILE"
        ) from None


def torchvision_names(backbone: Backbone, config: NetworkSettings) -> Iterator[tuple[ConvNorm, str, str]]:
    """Each unit, with torchvision's names for its convolution and its norm."""
    blocks: Any = iter(backbone.blocks)
    yield next(blocks).unit, "conv1", "bn1"
    for layer, count in enumerate(config.layer_blocks, 1):
        for index in range(count):
            block, prefix = next(blocks), f"layer{layer}.{index}"
            for number, unit in enumerate(block.units, 1):
                yield unit, f"{prefix}.conv{number}", f"{prefix}.bn{number}"
            if block.shortcut is not None:
                yield block.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1"


@torch.no_grad()
def load_pretrained(backbone: Backbone, config: NetworkSettings) -> None:
    path = weights_file(config)
    try:
        state = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"weights: cannot read {path} as a safetensors file: {error}") from None
    for unit, conv, norm in torchvision_names(backbone, config):
        weight = state.get(f"{conv}.weight")
        shape = unit.conv.filters(slice(0, 1))[0].permute(0, 3, 1, 2).shape
        vectors = [state.get(f"{norm}.{name}") for name in ("weight", "bias", "running_mean", "running_var")]
        if weight is None or weight.shape != shape or any(vector is None for vector in vectors):
            raise UserError(f"weights: {path} is not a {config.backbone}: {conv} or {norm} is missing or misshapen")
        unit.conv.load_filter(weight)
        stacked = torch.stack([vector for vector in vectors if vector is not None])
        unit.affine.copy_(stacked[:2])
        unit.running.copy_(stacked[2:])
