"""Autotuning of the whole step: a GPU trains on the fused backend only if that agrees with cuDNN's and is faster.

Rounding flips ReLUs and rankings, and the effect on a gradient depends on the weights. So the comparison first makes
that effect small, and then measures it: the reference runs a second time, on images that round differently.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from mid_fast.fused import Fused
from mid_fast.model.backbone import Block
from mid_fast.model.backend import Backend
from mid_fast.model.eager import Eager
from mid_fast.ops.autotune.autotuner import FAILED, LIBRARY, Autotuner
from mid_fast.ops.autotune.cache import Choice
from mid_fast.ops.autotune.dispatch import use_kernels, uses_triton
from mid_fast.ops.bundles import uses_tf32
from mid_fast.runtime import processes
from mid_fast.settings.config import NETWORK_SETTINGS
from mid_fast.settings.groups import NetworkSettings
from mid_fast.training.feed import Feed
from mid_fast.training.objective import STEP_METRICS, Objective

log = logging.getLogger(__name__)

FUSED = "fused"
_SHAPING = (*NETWORK_SETTINGS, "height", "width", "identities", "instances", "mixup", "agent_channels", "graph")
# A plan may be this many times further from the reference than rounding takes it, plus a share of the value's size.
_TIMES_ROUNDING, _OF_A_LOSS, _OF_A_GRADIENT = 2, 0.02, 0.25


class Plan(NamedTuple):
    """How a step is computed: what makes its backend, and what chooses its ops' kernels."""

    backend: Callable[[], Backend[Any]]
    tuner: Autotuner

    def uses_triton(self, device: torch.device) -> bool:
        """Whether any of its ops may run a Triton kernel there."""
        with use_kernels(self.tuner):
            return uses_triton(device)


def default_plan(config: NetworkSettings, tuner: Autotuner, device: torch.device) -> Plan:
    """Fused where Triton runs, unless the backbone is timm's, whose layers the fused kernels do not know."""
    fused = Plan(Fused, tuner)
    return fused if fused.uses_triton(device) and not config.timm_name else Plan(Eager, tuner)


def cudnn_plan() -> Plan:
    """cuDNN and torch alone."""
    return Plan(Eager, Autotuner("library"))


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
class StepCheck:
    """Forward and backward passes on the batch that `feed` holds. They change the running statistics."""

    objective: Objective
    feed: Feed
    dtype: torch.dtype
    loss_scale: float

    def outcome(self, plan: Plan, pins: dict[str, list[Any]] | None = None, jitter: bool = False) -> dict[str, Tensor]:
        """The losses and the gradients. `pins` names the backend's methods whose results several passes share."""
        backend = plan.backend()
        for name, seen in (pins or {}).items():
            setattr(backend, name, _pinned(getattr(backend, name), seen))
        try:
            with use_kernels(plan.tuner):
                images, *rest = self.feed.inputs(self.dtype)
                if jitter:
                    rounding = max(torch.finfo(self.dtype).eps, 2.0**-9 * uses_tf32(self.dtype))
                    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images.device)
                    images.mul_(1 + rounding / 4 * noise)
                loss, metrics, *_ = self.objective(images, *rest, backend)
                (self.loss_scale * loss).backward()
            outcome: dict[str, Any] = dict(zip(STEP_METRICS[:4], metrics, strict=False))
            if pins and pins["summaries"]:
                outcome["the agent's state"] = torch.cat(tree_leaves(pins["summaries"][-1]))
            outcome |= {f"the gradient of {name}": p.grad for name, p in self.objective.named_parameters()}
            return outcome
        finally:
            self.objective.zero_grad()

    def disagreement(self, plan: Plan, reference: Plan) -> str | None:
        """The first loss or gradient on which the two differ by more than rounding explains."""
        # One flip in the reward's ranking, or among the agent's few hidden units, would change all its gradients.
        pins: dict[str, list[Any]] = {"reward": [], "summaries": []}
        with _damped(self.objective):
            expected, rounded = self.outcome(reference, pins), self.outcome(reference, pins, jitter=True)
            actual = self.outcome(plan, pins)
        for name, value in expected.items():
            size, noise, error = (t.norm().item() for t in (value, rounded[name] - value, actual[name] - value))
            allowed = _TIMES_ROUNDING * noise + (_OF_A_GRADIENT * size if value.dim() else _OF_A_LOSS * max(size, 1))
            if allowed < float("inf") and not error <= allowed:  # float16 may rightly overflow in the reference
                return f"{name} is off by {error:.3g} in {size:.3g}, where rounding explains {noise:.3g}"
        return None


@dataclass(frozen=True)
class StepAutotuner:
    """Its steps change the training state, which the caller restores."""

    check: StepCheck
    seconds_a_step: Callable[[Plan], float]

    def winner(self, plan: Plan) -> Plan:
        """`plan` with its kernels chosen, or else cuDNN's. The first process decides for all."""
        tuner = plan.tuner
        if plan.backend is Fused or plan.uses_triton(self.check.feed.device):
            tuner.choices = processes.on_first(lambda: self._choose(plan))
        tuner.frozen = True
        return cudnn_plan() if tuner.choices.get(self._key) in (LIBRARY, FAILED) else plan

    @property
    def _key(self) -> str:
        settings = " ".join(str(getattr(self.check.objective.config, name)) for name in _SHAPING)
        return f"step({settings} {self.check.dtype}){' tf32' * uses_tf32(self.check.dtype)}"

    def _choose(self, plan: Plan) -> dict[str, Choice]:
        tuner, device = plan.tuner, self.check.feed.device
        known = tuner.recall(self._key, device)
        if known in (LIBRARY, FAILED):
            return tuner.choices
        if device.type == "cuda":
            self._compile_ahead(plan)
        self.check.outcome(plan)  # checks and times each op
        if plan.backend is Fused and not known:
            tuner.frozen = True
            try:
                self._compare(plan)
            except torch.OutOfMemoryError:  # the fused step has just run, and its ops have passed their checks
                log.info("cuDNN's step does not fit on this GPU, so it was not compared with the fused one.")
                self.check.objective.zero_grad()
                tuner.choices[self._key] = FUSED
        return tuner.choices

    def _compile_ahead(self, plan: Plan) -> None:
        from mid_fast.ops.kernel_lib.compiling import compile_all, recorded_launches  # imports Triton

        log.info("Preparing the kernels. The first run on a GPU compiles, checks and times each one.")
        with recorded_launches() as launches, plan.tuner.dry_run():
            self.check.outcome(plan)
        compile_all(launches)

    def _compare(self, fused: Plan) -> None:
        tuner, library = fused.tuner, cudnn_plan()
        if fault := self.check.disagreement(fused, library):
            tuner.fail(self._key, f"KERNEL CHECK FAILED, so the fused step is not used. Please report: {fault}")
            return
        if tuner.mode == "custom":
            tuner.remember(self._key, self.check.feed.device, FUSED)
            return
        seconds = {FUSED: self.seconds_a_step(fused), LIBRARY: self.seconds_a_step(library)}
        log.info("A step takes %.1f ms fused and %.1f ms on cuDNN.", *(1000 * s for s in seconds.values()))
        tuner.remember(self._key, self.check.feed.device, min(seconds, key=seconds.__getitem__))
