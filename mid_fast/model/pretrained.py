"""Starting the backbone from pretrained weights: ImageNet's, a hub's or a file's."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mid_fast.model.backbone import Backbone
from mid_fast.model.layers import ConvNorm
from mid_fast.model.timm_backbone import Renormalise, TimmBackbone
from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import Config
from mid_fast.settings.groups import NetworkSettings, is_hub_name

# torchvision's original weights, on which the field's SGD recipes were tuned. Pinned, so that a run cannot change.
_IMAGENET = {
    "resnet18": ("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"),
    "resnet50": ("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
}
_HUB_FILES = "model.safetensors", "pytorch_model.bin"
_HUB_CONFIG = "config.json"
_NORM_VECTORS = "weight", "bias", "running_mean", "running_var"

Shapes = dict[str, torch.Size]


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


def _tensors(saved: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """All that a checkpoint holds, however it is nested, under dotted names."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        yield from [(f"{prefix}{key}", value)] if torch.is_tensor(value) else _tensors(value, f"{prefix}{key}.")


def _read(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # safetensors' header follows its length
                return load_file(path)
        return dict(_tensors(torch.load(path, "cpu", weights_only=True)))
    except pickle.UnpicklingError:
        if not zipfile.is_zipfile(path):
            raise UserError(
                f"weights: cannot read {path}. If it is in torch's format from before 1.6, which cannot be read "
                "safely, and you trust it, save it again: torch.save(torch.load(FILE, weights_only=False), FILE)"
            ) from None
        raise UserError(
            f"weights: {path} is not a file of tensors alone, and any other object in it could run code. "
            "Save just the weights: torch.save(model.state_dict(), FILE)"
        ) from None
    except (SafetensorError, OSError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise UserError(f"weights: cannot read {path} as a safetensors or a .pth file: {error}") from None


def _wanted_weights(path: Path, wanted: Shapes, backbone: str) -> dict[str, Tensor]:
    """Those of the file, under whichever prefix has them all, such as `module.` or `state_dict.backbone.`."""
    saved, first = _read(path), next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in saved if f".{name}".endswith(f".{first}")] or [""]
    lacking = {
        prefix: [name for name, shape in wanted.items() if getattr(saved.get(prefix + name), "shape", None) != shape]
        for prefix in prefixes
    }
    whole = [prefix for prefix in prefixes if not lacking[prefix]]
    if not whole:
        raise UserError(
            f"weights: {path} is not a {backbone}: {min(lacking.values(), key=len)[0]} is missing or misshapen"
        )
    if len(whole) > 1:
        raise UserError(f"weights: {path} holds a {backbone} under both {whole[0]!r} and {whole[1]!r}; save one alone")
    return {name: saved[whole[0] + name] for name in wanted}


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


def _load_resnet(backbone: Backbone, config: NetworkSettings) -> None:
    units, shapes = list(torchvision_names(backbone, config)), {}
    for unit, conv, norm in units:
        shapes[f"{conv}.weight"] = unit.conv.filters(slice(0, 1))[0].permute(0, 3, 1, 2).shape
        shapes |= {f"{norm}.{name}": unit.affine.shape[2:] for name in _NORM_VECTORS}
    state = _wanted_weights(_weights_file(config, _IMAGENET[config.backbone]), shapes, config.backbone)
    if normalisation := _normalisation(config):  # folded into the stem, which is exact but for its zero padding
        renormalise, stem = Renormalise(**normalisation), state["conv1.weight"].float()
        state["bn1.running_mean"] = state["bn1.running_mean"] - (stem * renormalise.shift).sum((1, 2, 3))
        state["conv1.weight"] = stem * renormalise.scale
    for unit, conv, norm in units:
        unit.conv.load_filter(state[f"{conv}.weight"])
        vectors = torch.stack([state[f"{norm}.{name}"] for name in _NORM_VECTORS])
        unit.affine.copy_(vectors[:2])
        unit.running.copy_(vectors[2:])


def _load_timm(model: Any, config: NetworkSettings) -> None:
    source = model.pretrained_cfg.get("hf_hub_id")
    if config.weights == "imagenet" and not source:
        raise UserError(f"weights: timm has none for {config.timm_name}; give a file, or --weights random")
    shapes = {name: t.shape for name, t in model.state_dict().items() if not name.endswith("num_batches_tracked")}
    model.load_state_dict(_wanted_weights(_weights_file(config, (source,)), shapes, config.backbone), strict=False)
    model.pretrained_cfg = model.pretrained_cfg | _normalisation(config)


@torch.no_grad()
def load_pretrained(backbone: Backbone | TimmBackbone, config: Config) -> None:
    """Gives every modality the weights that `config.weights` names."""
    if isinstance(backbone, TimmBackbone):
        backbone.load_state_dict(TimmBackbone(config, lambda model: _load_timm(model, config)).state_dict())
    else:
        _load_resnet(backbone, config)
