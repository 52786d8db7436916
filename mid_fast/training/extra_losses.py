"""A user's own losses.

They run between a step's forward and backward passes, and never inside a CUDA graph. A graph replays the kernels that
it saw once, so a weight set by a callback, a counter or a random choice would freeze, and no test beforehand can show
that a function has none. Only their gradient, with respect to the features and the logits, enters the graph.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError
from mid_fast.training.objective import Objective, Outcome
from mid_fast.training.optimisers import network_optimiser, optimiser_tensors

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """What a loss is given: a row for each of a step's M·b images, the b visible ones first.

    M is 3, or 2 with `mixup="none"`. Rows i, b + i and 2b + i are a pair and its mix, and a person's K are adjacent.

    Attributes:
        features: (M·b, parts, D) float32, not normalised. The last part is the whole map's.
        logits: (M·b, parts, classes) float32.
        labels: (M·b,) int64, from 0 to the number of training identities less 1.
        modality: (M·b,) int64: 0 for visible, 1 for infrared and 2 for mixed.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    modality: Tensor


Loss = Callable[[Batch], Tensor]


def _leaves(value: Tensor) -> Iterator[Tensor]:
    """The tensors that `value`'s gradient would reach."""
    waiting: list[Any] = [value.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class ExtraLosses:
    """Evaluates the losses, and trains those that are modules at the head's learning rate."""

    def __init__(self, losses: Mapping[str, Loss], objective: Objective, lr: Tensor) -> None:
        config, device = objective.config, lr.device
        self._losses, self._modalities = dict(losses), objective.loss.modalities
        self._modules = {name: loss.to(device).train() for name, loss in losses.items() if isinstance(loss, nn.Module)}
        for name, module in self._modules.items():
            if any(
                nn.parameter.is_lazy(t) or not torch.is_tensor(t) for t in module.state_dict(keep_vars=True).values()
            ):
                raise UserError(
                    f"the loss {name} cannot be checkpointed: give it parameters and buffers of known shape"
                )
        self._trained = {
            parameter: f"losses.{name}.{key}"
            for name, module in self._modules.items()
            for key, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        group = {"params": list(self._trained), "lr": lr, "weight_decay": config.weight_decay}
        self._optimiser = network_optimiser(config, [group]) if self._trained else None

        parts, width, classes = objective.network.classifiers.shape
        rows = self._modalities * config.identities * config.instances
        # Laid out as the objective's own gradients are, so that a loss of 0 changes no bit of a run.
        d_logits = torch.zeros(parts, rows, classes, device=device).transpose(0, 1)
        self._gradients = [torch.zeros(rows, parts, width, device=device), d_logits]
        self._vetted: set[str] = set()
        self._untrained: set[str] = set()
        processes.take_the_firsts(self.tensors().values())

    def __len__(self) -> int:
        return len(self._losses)

    @property
    def names(self) -> tuple[str, ...]:
        """In the order of `evaluate`'s values."""
        return tuple(sorted(self._losses))

    def evaluate(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Each loss's value. It steps their own weights, and keeps their gradient for `stand_in`."""
        # Copies, since a loss may keep what it is given, and a graph writes each step's into the same memory.
        inputs = [tensor.detach().clone().requires_grad_() for tensor in (features, logits)]
        modality = torch.arange(len(features), device=labels.device) // len(labels)
        batch = Batch(inputs[0], inputs[1], labels.repeat(self._modalities), modality)
        values = torch.stack([self._value(name, batch) for name in self.names])
        if values.requires_grad:
            values.sum().backward(inputs=[*inputs, *self._trained])
        for gradient, tensor in zip(self._gradients, inputs, strict=True):
            gradient.zero_() if tensor.grad is None else gradient.copy_(tensor.grad)
        if self._optimiser:
            processes.average_gradients(self._trained)
            self._optimiser.step()
            self._optimiser.zero_grad()
        return values.detach()

    def _value(self, name: str, batch: Batch) -> Tensor:
        value: Any = self._losses[name](batch)
        if isinstance(value, int | float) and value == 0:  # as a loss that starts late may give
            value = batch.features.new_zeros(())
        if not torch.is_tensor(value) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
            raise UserError(f"the loss {name} must return a scalar tensor, not {got}")
        if value.requires_grad and name not in self._vetted:
            self._vetted.add(name)
            if any(isinstance(leaf, nn.Parameter) and leaf not in self._trained for leaf in _leaves(value)):
                raise UserError(
                    f"the loss {name} uses parameters that would be neither trained nor saved. Pass a Module that "
                    "holds them, or freeze them with requires_grad_(False)"
                )
        elif name not in self._vetted | self._untrained:
            self._untrained.add(name)
            log.warning("The loss %s has no gradient. Until it has one, it is logged and trains nothing.", name)
        return value.reshape(()).to(batch.features)

    def stand_in(self, outcome: Outcome) -> Tensor:
        """A scalar whose gradient is that which `evaluate` last found. Unlike the losses, it can be captured."""
        return (outcome.features * self._gradients[0]).sum() + (outcome.logits * self._gradients[1]).sum()

    def _state(self) -> dict[str, Tensor]:
        """Read afresh, since a module may replace a buffer."""
        modules = self._modules.items()
        return {f"losses.{name}.{key}": t for name, m in modules for key, t in m.state_dict(keep_vars=True).items()}

    def tensors(self) -> dict[str, Tensor]:
        """The modules' parameters and buffers, and their optimiser's state."""
        optimiser = optimiser_tensors(self._optimiser, self._trained) if self._optimiser else {}
        return {name: tensor.detach() for name, tensor in self._state().items()} | optimiser

    def fit_shapes(self, saved: dict[str, Tensor]) -> None:
        """Before `saved` is restored: gives each buffer its saved shape, since a queue grows. Refuses other changes."""
        state = self._state()
        for name in sorted(state.keys() | {name for name in saved if name.startswith("losses.")}):
            ours, theirs = state.get(name), saved.get(name)
            if ours is None or theirs is None or (isinstance(ours, nn.Parameter) and ours.shape != theirs.shape):
                raise UserError(f"cannot resume with another loss: {name} is not as it was in the checkpoint")
            if ours.shape != theirs.shape:
                ours.data = ours.new_empty(theirs.shape)
