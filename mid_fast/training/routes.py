"""Whether a GPU trains on the fused backend or on the library: the two whole steps are compared and timed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mid_fast import ranks
from mid_fast.config import NETWORK_SETTINGS
from mid_fast.data.feed import Feed
from mid_fast.kernels.bundles import uses_tf32
from mid_fast.model.backbone import Block
from mid_fast.model.backends.base import Backend
from mid_fast.model.backends.eager import Eager
from mid_fast.model.backends.fused import Fused
from mid_fast.ops.choice.cache import Choice
from mid_fast.ops.choice.dispatch import use_kernels, uses_triton
from mid_fast.ops.choice.tuner import FAILED, LIBRARY, Tuner
from mid_fast.training.step import STATISTICS, Objective

log = logging.getLogger(__name__)

FUSED = "fused"
_SHAPING = (*NETWORK_SETTINGS, "height", "width", "identities", "instances", "mixup", "agent_channels", "graph")
# The fused step may be this many times further from the library's than rounding takes it, plus a share of its size.
_TIMES_ROUNDING, _OF_A_LOSS, _OF_A_GRADIENT = 2, 0.02, 0.25


class Route(NamedTuple):
    """How a step is computed: what makes its backend, and what chooses its ops' kernels."""

    backend: Callable[[], Backend[Any]]
    tuner: Tuner


def default_route(tuner: Tuner, device: torch.device) -> Route:
    with use_kernels(tuner):
        return Route(Fused if uses_triton(device) else Eager, tuner)


def library_route() -> Route:
    return Route(Eager, Tuner("library"))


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


@dataclass(frozen=True)
class Race:
    """Runs trial steps on the batch that `feed` holds. They change the training state, which the caller restores."""

    objective: Objective
    feed: Feed
    dtype: torch.dtype
    loss_scale: float
    seconds_a_step: Callable[[Route], float]

    def winner(self, route: Route) -> Route:
        """`route` with its kernels chosen, or else the library's. The first rank decides for all."""
        tuner = route.tuner
        if route.backend is Fused:
            tuner.choices = ranks.on_first(lambda: self._choose(route))
        tuner.frozen = True
        return library_route() if tuner.choices.get(self._key) in (LIBRARY, FAILED) else route

    @property
    def _key(self) -> str:
        settings = " ".join(str(getattr(self.objective.config, name)) for name in _SHAPING)
        return f"step({settings} {self.dtype}){' tf32' * uses_tf32(self.dtype)}"

    def _choose(self, fused: Route) -> dict[str, Choice]:
        tuner, device = fused.tuner, self.feed.device
        known = tuner.recall(self._key, device)
        if known in (LIBRARY, FAILED):
            return tuner.choices
        if device.type == "cuda":
            self._compile_ahead(fused)
        self._outcome(fused)  # checks and times each op
        if tuner.mode == "auto" and not known:
            tuner.frozen = True
            try:
                self._compare(fused)
            except torch.OutOfMemoryError:  # the fused step has just run, and its ops have passed their checks
                log.info("The library's step does not fit on this GPU, so it was not compared with the fused one.")
                self.objective.zero_grad()
                tuner.choices[self._key] = FUSED
        return tuner.choices

    def _compile_ahead(self, fused: Route) -> None:
        from mid_fast.kernels.compiling import compile_all, recorded_launches  # imports Triton

        log.info("Preparing the kernels. The first run on a card compiles, checks and times each one.")
        with recorded_launches() as launches, fused.tuner.rehearsing():
            self._outcome(fused)
        compile_all(launches)

    def _compare(self, fused: Route) -> None:
        tuner, library = fused.tuner, library_route()
        if fault := self.disagreement(fused, library):
            tuner.fail(self._key, f"KERNEL CHECK FAILED, so training takes the library path. Please report: {fault}")
            return
        seconds = {FUSED: self.seconds_a_step(fused), LIBRARY: self.seconds_a_step(library)}
        log.info("A step takes %.1f ms fused and %.1f ms on the library.", *(1000 * s for s in seconds.values()))
        tuner.remember(self._key, self.feed.device, min(seconds, key=seconds.__getitem__))

    def disagreement(self, route: Route, reference: Route) -> str | None:
        """The first loss or gradient on which the two routes differ by more than rounding explains.

        Rounding flips ReLUs, and what that does to a gradient depends on the weights. So it is measured: the
        reference runs again, on images that are off by enough to round differently.
        """
        rewards: list[Tensor] = []
        with _damped(self.objective):
            expected = self._outcome(reference, rewards)
            rounded, actual = self._outcome(reference, rewards, jitter=True), self._outcome(route, rewards)
        for name, value in expected.items():
            size, noise, error = (t.norm().item() for t in (value, rounded[name] - value, actual[name] - value))
            allowed = _TIMES_ROUNDING * noise + (_OF_A_GRADIENT * size if value.dim() else _OF_A_LOSS * max(size, 1))
            if allowed < float("inf") and not error <= allowed:  # float16 may rightly overflow in the reference
                return f"{name} is off by {error:.3g} in {size:.3g}, where rounding explains {noise:.3g}"
        return None

    def _outcome(self, route: Route, rewards: list[Tensor] | None = None, jitter: bool = False) -> dict[str, Tensor]:
        """The losses and the gradients. Runs that share `rewards` all take the first one's, since it is a ranking."""
        backend: Any = route.backend()
        if rewards is not None:
            reward = backend.reward

            def first_reward(*args: Any, **rules: bool) -> Tensor:
                rewards.append(reward(*args, **rules))
                return rewards[0]

            backend.reward = first_reward
        with use_kernels(route.tuner):
            images, *rest = self.feed.inputs(self.dtype)
            if jitter:
                rounding = max(torch.finfo(self.dtype).eps, 2.0**-9 * uses_tf32(self.dtype))
                noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images.device)
                images = images.mul_(1 + rounding / 4 * noise)
            loss, statistics = self.objective(images, *rest, backend)
            (self.loss_scale * loss).backward()
        outcome = dict(zip(STATISTICS[:4], statistics, strict=False))
        outcome |= {f"the gradient of {name}": p.grad for name, p in self.objective.named_parameters()}
        self.objective.zero_grad()
        return outcome
