"""Starting the backbone from pretrained weights: ImageNet's, a hub's or a file's."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mid_fast.model.backbone import Backbone
from mid_fast.model.layers import ConvNorm, MACDConv2d
from mid_fast.model.timm_backbone import Renormalise, TimmBackbone
from mid_fast.model.weight_files import read_weights
from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import Config
from mid_fast.settings.groups import NetworkSettings, is_hub_name
from mid_fast.settings.modality import ALL, PAIR

log = logging.getLogger(__name__)

# torchvision's original weights, on which the field's SGD recipes were tuned. Pinned, so that a run cannot change.
_IMAGENET = {
    "resnet18": ("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"),
    "resnet50": ("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
}
_HUB_FILES = "model.safetensors", "pytorch_model.bin"
_HUB_CONFIG = "config.json"
_NORM_VECTORS = "weight", "bias", "running_mean", "running_var"


def _downloaded(name: str, revision: str = "main") -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        try:
            return Path(hf_hub_download(name, _HUB_FILES[0], revision=revision))
        except RemoteEntryNotFoundError:
            return Path(hf_hub_download(name, _HUB_FILES[1], revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UserError(
            f"weights: there is no file {name}, and it cannot be downloaded ({type(error).__name__}). If the name is "
            f"right, fetch https://huggingface.co/{name}/resolve/{revision}/{_HUB_FILES[0]} on a machine with a "
            "network, and pass it as --weights FILE"
        ) from None


def _weights_file(config: NetworkSettings, imagenet: tuple[str, ...]) -> Path:
    if config.weights == "imagenet":
        return _downloaded(*imagenet)
    return _downloaded(config.weights) if is_hub_name(config.weights) else Path(config.weights)


def _normalisation(config: NetworkSettings) -> dict[str, Any]:
    """The `mean` and `std` that those weights were trained with, if timm or a config.json beside them says."""
    name = config.weights
    if name == "imagenet":
        return {}
    if from_timm := is_hub_name(name) and name.startswith("timm/"):
        with suppress(ImportError, RuntimeError):  # timm may be absent, or too old to know the tag
            import timm

            if known := timm.get_pretrained_cfg(name.removeprefix("timm/")):
                return {"mean": known.mean, "std": known.std}
    if is_hub_name(name):
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(name, _HUB_CONFIG))
        except Exception as error:  # as in `_downloaded`
            if not from_timm:  # few others have one
                return {}
            raise UserError(
                f"weights: cannot download the {_HUB_CONFIG} of {name} ({type(error).__name__}), which has its mean "
                "and std. Fetch it and the weights into one folder, and pass those as --weights FILE"
            ) from None
    else:
        path = Path(name).with_name(_HUB_CONFIG)
    try:
        described = json.loads(path.read_bytes())["pretrained_cfg"]
        return {"mean": described["mean"], "std": described["std"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # it is not one of timm's
        return {}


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


def _by_modality(streams: Tensor, rows: int) -> Tensor:
    """From one or two streams to that many rows: one for all modalities, or visible, infrared and mixed."""
    mean = streams.mean(0, keepdim=True)
    return torch.cat([streams, mean]) if len(streams) > 1 and rows > 1 else mean


def _load_resnet(backbone: Backbone, config: NetworkSettings) -> None:
    units, shapes = list(torchvision_names(backbone, config)), {}
    for unit, conv, norm in units:
        shapes[f"{conv}.weight"] = unit.conv.filters(slice(0, 1))[0].permute(0, 3, 1, 2).shape
        shapes |= {f"{norm}.{name}": unit.affine.shape[2:] for name in _NORM_VECTORS}
    state = read_weights(_weights_file(config, _IMAGENET[config.backbone]), shapes, config.backbone)
    if normalisation := _normalisation(config):  # folded into the stem, which is exact but for its zero padding
        renormalise, stem = Renormalise(**normalisation), state["conv1.weight"]
        state["bn1.running_mean"] = state["bn1.running_mean"] - (stem * renormalise.shift).sum((2, 3, 4))
        state["conv1.weight"] = stem * renormalise.scale
    for unit, conv, norm in units:
        filters = state[f"{conv}.weight"]
        unit.conv.load_filter(filters.mean(0))
        if len(filters) > 1:
            if isinstance(unit.conv, MACDConv2d):
                unit.conv.fit_bases(_by_modality(filters, ALL.stop))
            error = (unit.conv.filters(PAIR).permute(0, 1, 4, 2, 3) - filters).norm() / filters.norm()
            log.info("The streams' %s filters are merged into one layer, with an error of %.1f%%.", conv, 100 * error)
        vectors = _by_modality(torch.stack([state[f"{norm}.{name}"] for name in _NORM_VECTORS], 1), len(unit.affine))
        unit.affine.copy_(vectors[:, :2])
        unit.running.copy_(vectors[:, 2:])


def _load_timm(model: Any, config: NetworkSettings) -> None:
    source = model.pretrained_cfg.get("hf_hub_id")
    if config.weights == "imagenet" and not source:
        raise UserError(f"weights: timm has none for {config.timm_name}; give a file, or --weights random")
    shapes = {name: t.shape for name, t in model.state_dict().items() if not name.endswith("num_batches_tracked")}
    state = read_weights(_weights_file(config, (source,)), shapes, config.backbone)
    if any(len(streams) > 1 for streams in state.values()):
        log.info("A timm backbone starts from the mean of the two streams. A built-in ResNet keeps them apart.")
    model.load_state_dict({name: streams.mean(0) for name, streams in state.items()}, strict=False)
    model.pretrained_cfg = model.pretrained_cfg | _normalisation(config)


@torch.no_grad()
def load_pretrained(backbone: Backbone | TimmBackbone, config: Config) -> None:
    """Loads the weights that `config.weights` names."""
    if isinstance(backbone, TimmBackbone):
        backbone.load_state_dict(TimmBackbone(config, lambda model: _load_timm(model, config)).state_dict())
    else:
        _load_resnet(backbone, config)
