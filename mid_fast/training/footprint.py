"""Refuses settings whose step cannot fit in memory, before anything is allocated."""

import torch
from torch import Tensor

from mid_fast.model.eager import Eager
from mid_fast.runtime import hardware
from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import Config
from mid_fast.training.objective import Objective

_SIZES = "identities", "instances", "height", "width", "channels", "embedding", "stripes", "agent_channels"
_FUSED_SHARE = 0.4  # of the eager backend's saved maps, the least that the fused one keeps


def least_bytes(config: Config, device: torch.device) -> float:
    """The weights, their gradients and momenta, and what a forward pass saves. Counted on tensors with no data."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        saved[id(base)] = base
        return tensor

    pairs, dtype = config.identities * config.instances, hardware.training_dtype(config.precision, device)
    try:
        with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            objective = Objective(config, config.identities)
            weights = sum(parameter.nbytes for parameter in objective.parameters())
            objective.network.backbone.to(dtype)  # there is no autocast for tensors without data
            images, labels = torch.empty(2 * pairs, 3, *config.size, dtype=dtype), torch.empty(pairs, dtype=torch.int64)
            objective(images, labels, torch.empty(pairs, config.regions), Eager())
    except (OverflowError, RuntimeError, TypeError) as error:
        if "overflow" not in repr(error).lower():
            raise
        return float("inf")
    maps = sum(tensor.nbytes for tensor in saved.values() if not isinstance(tensor, torch.nn.Parameter))
    return 3 * weights + maps * (_FUSED_SHARE if device.type == "cuda" and not config.timm_name else 1)


def advice(config: Config) -> str:
    """Names the setting that is furthest above the paper's or, if none is, those that the memory depends on most."""
    excess = {name: getattr(config, name) / getattr(Config, name) for name in _SIZES}
    worst = max(excess, key=excess.__getitem__)
    names = [worst] if excess[worst] > 1 else _SIZES[:4]
    return "Lower " + " or ".join(f"--{name} (now {getattr(config, name)})" for name in names)


def refuse_too_large(config: Config, device: torch.device) -> None:
    """Raises if even `least_bytes` is more than the device has."""
    needed, total = least_bytes(config, device), hardware.total_memory(device)
    if needed > total:
        raise UserError(
            f"a step needs at least {needed / 2**30:,.1f} GiB, and the {'GPU' if device.type == 'cuda' else 'machine'} "
            f"has {total / 2**30:,.1f}. {advice(config)}"
        )
