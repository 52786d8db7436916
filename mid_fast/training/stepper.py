"""Takes training steps, as replays of a CUDA graph on a GPU, and owns all the state that they change."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mid_fast.data.feed import Feed
from mid_fast.ops.choice.dispatch import use_kernels
from mid_fast.ops.choice.tuner import Tuner
from mid_fast.runtime import processes
from mid_fast.runtime.hardware import training_dtype
from mid_fast.training.agreement import Trial
from mid_fast.training.graphs import captured, on_capture_stream
from mid_fast.training.objective import STATISTICS, Objective
from mid_fast.training.optimisers import Optimisers, rate_factor
from mid_fast.training.race import Race
from mid_fast.training.routes import Route, default_route

_WARM_UP_STEPS = 2
_DISTRIBUTED_WARM_UP_STEPS = 11  # DistributedDataParallel times its first ten steps, which a graph cannot hold
_TIMED_STEPS = 10


class Stepper:
    """Steps are taken inside `with stepper.prepared()`. A `route` replaces the one that `tuner` would choose."""

    def __init__(self, objective: Objective, feed: Feed, tuner: Tuner, route: Route | None = None) -> None:
        config, device = objective.config, feed.device
        self.objective, self.feed, self.tuner, self.device = objective.to(device).train(), feed, tuner, device
        self.route = route or default_route(tuner, device)
        self.dtype = training_dtype(config.precision, device)
        self.steps_per_epoch = config.steps_per_epoch or feed.sampler.steps_per_epoch
        self.optimisers = Optimisers(objective, device, self.dtype)
        self.totals = torch.zeros(len(STATISTICS) + config.regions, dtype=torch.float64, device=device)

        self._weights = {name: tensor.detach() for name, tensor in objective.state_dict().items()}
        averaged = (name for name, t in self._weights.items() if name.startswith("network.") and t.is_floating_point())
        self._average = {name: self._weights[name].clone() for name in averaged} if config.average else {}
        self._forward: Callable[..., tuple[Tensor, Tensor]] = objective
        self._replay: Callable[[], None] | None = None

    def compute(self, route: Route) -> None:
        """The device's share of a step, launch by launch."""
        with use_kernels(route.tuner):
            backend = route.backend()
            loss, statistics = self._forward(*self.feed.inputs(self.dtype, backend.augment), backend)
            self.optimisers.minimise(loss)
        self.totals += statistics

    def step(self, number: int) -> None:
        """Queues step `number`, counted from 0. It reads nothing back from the device."""
        config = self.objective.config
        self.feed.load(number)
        self.optimisers.set_rate(rate_factor(config, number, self.steps_per_epoch))
        if self._replay:
            self._replay()
        else:
            self.compute(self.route)
        if self._average:
            # A short memory at first, so that the starting weights do not linger.
            decay = min(config.average, (1 + number) / (10 + number))
            torch._foreach_lerp_(list(self._average.values()), [self._weights[n] for n in self._average], 1 - decay)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Chooses the kernels, joins the processes and captures the graph. The training state is left as it was.

        The graph is released on the way out, however that is taken: NCCL hangs if one outlives its process group.
        """
        if self.device.type != "cuda":
            self._join_processes()
            yield
            return
        torch.backends.cudnn.benchmark = True
        before = {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors().items()}, self.loss_scale()
        with on_capture_stream() if self.objective.config.graph else nullcontext():
            trial = Trial(self.objective, self.feed, self.dtype, self.optimisers.scaler.get_scale())
            self.route = Race(trial, self._seconds_a_step).winner(self.route)
            self._join_processes()
            for _ in range(_DISTRIBUTED_WARM_UP_STEPS if processes.count() > 1 else _WARM_UP_STEPS):
                self.compute(self.route)
        with self._repeatable(self.route) as self._replay:
            self.restore(*before)
            try:
                yield
            finally:
                self._replay = None

    def _repeatable(self, route: Route) -> AbstractContextManager[Callable[[], None]]:
        step = partial(self.compute, route)
        return captured(step) if self.objective.config.graph else nullcontext(step)

    def _seconds_a_step(self, route: Route) -> float:
        """Times `route` as training would run it. This changes the state."""
        for _ in range(_WARM_UP_STEPS):
            self.compute(route)
        with self._repeatable(route) as step:
            step()
            self.totals.cpu()  # waits for the device
            started = time.perf_counter()
            for _ in range(_TIMED_STEPS):
                step()
            self.totals.cpu()
            return (time.perf_counter() - started) / _TIMED_STEPS

    def _join_processes(self) -> None:
        if processes.count() > 1:
            # Each process's norms see its own batch; `share_statistics` aligns them when they are saved.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 has no other name
                self._forward = DistributedDataParallel(self.objective, broadcast_buffers=False)

    def share_statistics(self) -> None:
        """Gives every process the first one's running statistics. The weights are equal already."""
        if processes.count() > 1:
            for tensor in (tensor for name, tensor in self.tensors().items() if ".running" in name):
                torch.distributed.broadcast(tensor, 0)

    def model_tensors(self) -> dict[str, Tensor]:
        """What a user gets: the averaged weights, if there are any."""
        return self._weights | self._average

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that a step changes; with `loss_scale`, the whole state."""
        average = {f"average.{name}": tensor for name, tensor in self._average.items()}
        return self._weights | average | self.optimisers.tensors() | {"totals": self.totals}

    def loss_scale(self) -> dict[str, Any]:
        return self.optimisers.scaler.state_dict()

    def restore(self, tensors: dict[str, Tensor], loss_scale: dict[str, Any]) -> None:
        """In place, because a captured graph holds the addresses."""
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])
        if loss_scale:
            self.optimisers.scaler.load_state_dict(loss_scale)
