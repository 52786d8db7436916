"""Whether two ways to compute a step give the same losses and gradients, as far as rounding lets one tell.

Rounding flips ReLUs and rankings, and the effect on a gradient depends on the weights. So it is first made small, and
then measured: the reference runs a second time, on images that are off by enough to round differently.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from mid_fast.model.backbone import Block
from mid_fast.ops.autotune.dispatch import use_kernels
from mid_fast.ops.bundles import uses_tf32
from mid_fast.training.feed import Feed
from mid_fast.training.objective import READINGS, Objective
from mid_fast.training.routes import Route

# A route may be this many times further from the reference than rounding takes it, plus a share of the value's size.
_TIMES_ROUNDING, _OF_A_LOSS, _OF_A_GRADIENT = 2, 0.02, 0.25


@contextmanager
def _damped(objective: Objective) -> Iterator[None]:
    """Weakens each residual branch for a while.

    At full strength, bfloat16's rounding alone changes a random ResNet-50's gradients by more than their size, which
    would excuse any fault. Damped, it changes them by a fifth.
    """
    gammas = [block.units[-1].affine.data[:, 0] for block in objective.modules() if isinstance(block, Block)]  # type: ignore[index]
    torch._foreach_mul_(gammas, 1 / 8)  # a power of two, so that it can be undone exactly
    try:
        yield
    finally:
        torch._foreach_mul_(gammas, 8)


def _pinned(method: Callable[..., Any], seen: list[Any]) -> Callable[..., Any]:
    """Adds the method's result to `seen`, and returns the values of the first there, with this one's gradient."""

    def call(*args: Any, **options: Any) -> Any:
        result = method(*args, **options)
        seen.append(tree_map(Tensor.detach, result))
        return tree_map(lambda own, first: first + (own - own.detach()), result, seen[0])

    return call


@dataclass(frozen=True)
class Probe:
    """Forward and backward passes on the batch that `feed` holds. They change the running statistics."""

    objective: Objective
    feed: Feed
    dtype: torch.dtype
    loss_scale: float

    def outcome(
        self, route: Route, pins: dict[str, list[Any]] | None = None, jitter: bool = False
    ) -> dict[str, Tensor]:
        """The losses and the gradients. `pins` names the backend's methods whose results several passes share."""
        backend = route.backend()
        for name, seen in (pins or {}).items():
            setattr(backend, name, _pinned(getattr(backend, name), seen))
        try:
            with use_kernels(route.tuner):
                images, *rest = self.feed.inputs(self.dtype)
                if jitter:
                    rounding = max(torch.finfo(self.dtype).eps, 2.0**-9 * uses_tf32(self.dtype))
                    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images.device)
                    images.mul_(1 + rounding / 4 * noise)
                loss, readings, *_ = self.objective(images, *rest, backend)
                (self.loss_scale * loss).backward()
            outcome: dict[str, Any] = dict(zip(READINGS[:4], readings, strict=False))
            if pins and pins["summaries"]:
                outcome["the agent's state"] = torch.cat(tree_leaves(pins["summaries"][-1]))
            outcome |= {f"the gradient of {name}": p.grad for name, p in self.objective.named_parameters()}
            return outcome
        finally:
            self.objective.zero_grad()

    def disagreement(self, route: Route, reference: Route) -> str | None:
        """The first loss or gradient on which the two differ by more than rounding explains."""
        # One flip in the reward's ranking, or among the agent's few hidden units, would change all its gradients.
        pins: dict[str, list[Any]] = {"reward": [], "summaries": []}
        with _damped(self.objective):
            expected, rounded = self.outcome(reference, pins), self.outcome(reference, pins, jitter=True)
            actual = self.outcome(route, pins)
        for name, value in expected.items():
            size, noise, error = (t.norm().item() for t in (value, rounded[name] - value, actual[name] - value))
            allowed = _TIMES_ROUNDING * noise + (_OF_A_GRADIENT * size if value.dim() else _OF_A_LOSS * max(size, 1))
            if allowed < float("inf") and not error <= allowed:  # float16 may rightly overflow in the reference
                return f"{name} is off by {error:.3g} in {size:.3g}, where rounding explains {noise:.3g}"
        return None
