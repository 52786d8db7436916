"""Whether a GPU trains on the fused backend or on the library: the two whole steps are compared and timed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mid_fast.fused import Fused
from mid_fast.ops.autotune.autotuner import FAILED, LIBRARY
from mid_fast.ops.autotune.cache import Choice
from mid_fast.ops.bundles import uses_tf32
from mid_fast.runtime import processes
from mid_fast.settings.config import NETWORK_SETTINGS
from mid_fast.training.agreement import Probe
from mid_fast.training.routes import Route, library_route

log = logging.getLogger(__name__)

FUSED = "fused"
_SHAPING = (*NETWORK_SETTINGS, "height", "width", "identities", "instances", "mixup", "agent_channels", "graph")


@dataclass(frozen=True)
class Race:
    """Its steps change the training state, which the caller restores."""

    probe: Probe
    seconds_a_step: Callable[[Route], float]

    def winner(self, route: Route) -> Route:
        """`route` with its kernels chosen, or else the library's. The first process decides for all."""
        tuner = route.tuner
        if route.backend is Fused or route.uses_triton(self.probe.feed.device):
            tuner.choices = processes.on_first(lambda: self._choose(route))
        tuner.frozen = True
        return library_route() if tuner.choices.get(self._key) in (LIBRARY, FAILED) else route

    @property
    def _key(self) -> str:
        settings = " ".join(str(getattr(self.probe.objective.config, name)) for name in _SHAPING)
        return f"step({settings} {self.probe.dtype}){' tf32' * uses_tf32(self.probe.dtype)}"

    def _choose(self, route: Route) -> dict[str, Choice]:
        tuner, device = route.tuner, self.probe.feed.device
        known = tuner.recall(self._key, device)
        if known in (LIBRARY, FAILED):
            return tuner.choices
        if device.type == "cuda":
            self._compile_ahead(route)
        self.probe.outcome(route)  # checks and times each op
        if route.backend is Fused and not known:
            tuner.frozen = True
            try:
                self._compare(route)
            except torch.OutOfMemoryError:  # the fused step has just run, and its ops have passed their checks
                log.info("The library's step does not fit on this GPU, so it was not compared with the fused one.")
                self.probe.objective.zero_grad()
                tuner.choices[self._key] = FUSED
        return tuner.choices

    def _compile_ahead(self, route: Route) -> None:
        from mid_fast.ops.kernel_lib.compiling import compile_all, recorded_launches  # imports Triton

        log.info("Preparing the kernels. The first run on a card compiles, checks and times each one.")
        with recorded_launches() as launches, route.tuner.rehearsing():
            self.probe.outcome(route)
        compile_all(launches)

    def _compare(self, fused: Route) -> None:
        tuner, library = fused.tuner, library_route()
        if fault := self.probe.disagreement(fused, library):
            tuner.fail(self._key, f"KERNEL CHECK FAILED, so the fused step is not used. Please report: {fault}")
            return
        if tuner.mode == "custom":
            tuner.remember(self._key, self.probe.feed.device, FUSED)
            return
        seconds = {FUSED: self.seconds_a_step(fused), LIBRARY: self.seconds_a_step(library)}
        log.info("A step takes %.1f ms fused and %.1f ms on the library.", *(1000 * s for s in seconds.values()))
        tuner.remember(self._key, self.probe.feed.device, min(seconds, key=seconds.__getitem__))
