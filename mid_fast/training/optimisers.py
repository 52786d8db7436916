"""SGD for the network and Adam for the agent, with every rate and counter on the device."""

import math

import torch
from torch import Tensor

from mid_fast.settings.config import Config
from mid_fast.training.objective import Objective


def rate_factor(config: Config, step: int, steps_per_epoch: int) -> float:
    """The schedule: the share of the full rate at `step`, counted from 0."""
    warmup = min((step + 1) / max(config.warmup_epochs * steps_per_epoch, 1), 1)
    if config.schedule == "cosine":
        return warmup * (1 + math.cos(math.pi * step / (config.epochs * steps_per_epoch))) / 2
    return warmup * 0.1 ** sum(step // steps_per_epoch >= milestone for milestone in config.milestones)


class Optimisers:
    """Fused, because foreach SGD reads a tensor rate back to the host, which a CUDA graph cannot hold."""

    def __init__(self, objective: Objective, device: torch.device, dtype: torch.dtype) -> None:
        config = self.config = objective.config
        self._objective = objective
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=dtype == torch.float16)
        self._head_rate, self._backbone_rate = torch.zeros((), device=device), torch.zeros((), device=device)

        network = dict(objective.network.named_parameters())
        backbone = {name for name in network if name.startswith("backbone.")}
        bases = {name for name in backbone if name.endswith(".bases")}
        groups = [
            {"params": [p for name, p in network.items() if name in names], "lr": rate, "weight_decay": decay}
            for names, rate, decay in (
                (network.keys() - backbone, self._head_rate, config.weight_decay),
                (backbone - bases, self._backbone_rate, config.weight_decay),
                (bases, self._backbone_rate, 0),
            )
            if names
        ]
        sgd = torch.optim.SGD(groups, momentum=config.momentum, nesterov=config.momentum > 0, fused=True)
        # The state exists from the start, so that it can be saved and restored in place.
        sgd.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in network.values()})
        self._optimisers: list[torch.optim.Optimizer] = [sgd]

        if agent := objective.agent:
            self._actor_rate = torch.tensor(config.actor_lr, device=device)
            groups = [
                {"params": list(agent.actor.parameters()), "lr": self._actor_rate},
                {"params": list(agent.critic.parameters()), "lr": config.critic_lr},
            ]
            adam = torch.optim.Adam(groups, fused=True, capturable=device.type == "cuda")
            # Adam warns that `capturable` slows a step outside a graph, as warm-up is. Fused, it is the same kernel.
            adam._warned_capturable_if_run_uncaptured = True
            for p in agent.parameters():
                adam.state[p] = {
                    "step": p.new_zeros(()),
                    "exp_avg": torch.zeros_like(p),
                    "exp_avg_sq": torch.zeros_like(p),
                }
            self._optimisers.append(adam)

    def set_rate(self, factor: float) -> None:
        self._head_rate.fill_(self.config.lr * factor)
        self._backbone_rate.fill_(self.config.lr * self.config.backbone_rate * factor)

    def minimise(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        if self._objective.agent and self.config.hold_actor:
            # Adam's momentum would carry the actor on with no gradient. The gradient is the same in every process.
            gradient = self._objective.agent.actor.unit.affine.grad
            assert gradient is not None
            self._actor_rate.copy_(gradient.any() * self.config.actor_lr)
        for optimiser in self._optimisers:
            self.scaler.step(optimiser)
        self.scaler.update()
        self._objective.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._objective.named_parameters()}
        return {
            f"optimiser.{names[parameter]}.{key}": tensor
            for optimiser in self._optimisers
            for parameter, state in optimiser.state.items()
            for key, tensor in state.items()
        }
