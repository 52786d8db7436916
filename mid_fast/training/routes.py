"""The ways that a step can be computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mid_fast.fused import Fused
from mid_fast.model.backend import Backend
from mid_fast.model.eager import Eager
from mid_fast.ops.autotune.autotuner import Tuner
from mid_fast.ops.autotune.dispatch import use_kernels, uses_triton
from mid_fast.settings.groups import NetworkSettings


class Route(NamedTuple):
    """How a step is computed: what makes its backend, and what chooses its ops' kernels."""

    backend: Callable[[], Backend[Any]]
    tuner: Tuner

    def uses_triton(self, device: torch.device) -> bool:
        """Whether any of its ops may run a Triton kernel there."""
        with use_kernels(self.tuner):
            return uses_triton(device)


def default_route(config: NetworkSettings, tuner: Tuner, device: torch.device) -> Route:
    """Fused where Triton runs, unless the backbone is timm's, whose layers the fused kernels do not know."""
    fused = Route(Fused, tuner)
    return fused if fused.uses_triton(device) and not config.timm_name else Route(Eager, tuner)


def library_route() -> Route:
    """cuDNN and torch alone."""
    return Route(Eager, Tuner("library"))
