"""SGD or AdamW for the network and Adam for the agent, with every learning rate and counter on the device.

All are fused, because the others read a tensor `lr` back to the host, which a CUDA graph cannot hold. Their state
exists from the start, so that it can be saved and restored in place.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mid_fast.settings.groups import OptimiserSettings
from mid_fast.training.objective import Objective


def lr_factor(config: OptimiserSettings, step: int, steps_per_epoch: int) -> float:
    """The schedule: the share of the full learning rate at `step`, counted from 0."""
    warmup = min((step + 1) / max(config.warmup_epochs * steps_per_epoch, 1), 1)
    if config.schedule == "cosine":
        return warmup * (1 + math.cos(math.pi * step / (config.epochs * steps_per_epoch))) / 2
    return warmup * 0.1 ** sum(step // steps_per_epoch >= milestone for milestone in config.milestones)


def _adam(groups: list[dict[str, Any]], **options: Any) -> Optimizer:
    parameters = [parameter for group in groups for parameter in group["params"]]
    adam = torch.optim.Adam(groups, fused=True, capturable=parameters[0].is_cuda, **options)
    # Adam warns that `capturable` slows a step outside a graph, as warm-up is. Fused, it is the same kernel.
    adam._warned_capturable_if_run_uncaptured = True
    for p in parameters:
        step = p.new_zeros((), dtype=torch.float32)
        adam.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
    return adam


def network_optimiser(config: OptimiserSettings, groups: list[dict[str, Any]]) -> Optimizer:
    """The kind that `config` names, for groups that each give their `params`, `lr` and `weight_decay`."""
    if config.optimiser == "adamw":
        return _adam(groups, betas=(config.momentum, 0.999), decoupled_weight_decay=True)
    sgd = torch.optim.SGD(groups, momentum=config.momentum, nesterov=config.momentum > 0, fused=True)
    sgd.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for group in groups for p in group["params"]})
    return sgd


def optimiser_tensors(optimiser: Optimizer, names: Mapping[Any, str]) -> dict[str, Tensor]:
    """Its state, under the `names` of its parameters."""
    return {
        f"optimiser.{names[p]}.{key}": tensor for p, state in optimiser.state.items() for key, tensor in state.items()
    }


class Optimisers:
    """The network's optimiser, the agent's, and the gradient scaler for float16."""

    def __init__(self, objective: Objective, device: torch.device, dtype: torch.dtype) -> None:
        config = self.config = objective.config
        self._objective = objective
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=dtype == torch.float16)
        self.head_lr, self._backbone_lr = torch.zeros((), device=device), torch.zeros((), device=device)

        network = dict(objective.network.named_parameters())
        backbone = {name for name in network if name.startswith("backbone.")}
        bases = {name for name in backbone if name.endswith(".bases")}
        groups = [
            {"params": [p for name, p in network.items() if name in names], "lr": lr, "weight_decay": decay}
            for names, lr, decay in (
                (network.keys() - backbone, self.head_lr, config.weight_decay),
                (backbone - bases, self._backbone_lr, config.weight_decay),
                (bases, self._backbone_lr, 0),
            )
            if names
        ]
        self.network = network_optimiser(config, groups)
        self.agent: Optimizer | None = None
        if agent := objective.agent:
            self._actor_lr = torch.tensor(config.actor_lr, device=device)
            actor = {"params": list(agent.actor.parameters()), "lr": self._actor_lr}
            self.agent = _adam([actor, {"params": list(agent.critic.parameters()), "lr": config.critic_lr}])

    def set_lr(self, factor: float) -> None:
        """Sets the network's learning rates to that share of their full values."""
        self.head_lr.fill_(self.config.lr * factor)
        self._backbone_lr.fill_(self.config.lr * self.config.backbone_rate * factor)

    def pause_actor_without_gradient(self) -> None:
        """Adam's momentum would otherwise move an actor whose loss is zero. Every process sees the same gradient."""
        gradient = self._objective.agent.actor.unit.affine.grad  # type: ignore[union-attr]
        torch.mul(gradient.any(), self.config.actor_lr, out=self._actor_lr)  # type: ignore[union-attr]

    def tensors(self) -> dict[str, Tensor]:
        """All their state, by name."""
        names = {parameter: name for name, parameter in self._objective.named_parameters()}
        return optimiser_tensors(self.network, names) | (optimiser_tensors(self.agent, names) if self.agent else {})
