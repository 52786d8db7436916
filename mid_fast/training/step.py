"""Takes training steps, as replays of a CUDA graph on a GPU, and owns all the state that they change."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mid_fast.ops.autotune.autotuner import Tuner
from mid_fast.ops.autotune.dispatch import use_kernels
from mid_fast.runtime import processes
from mid_fast.runtime.hardware import training_dtype
from mid_fast.runtime.torch_state import seed_generators
from mid_fast.training.agreement import Probe
from mid_fast.training.extra_losses import ExtraLosses, Loss
from mid_fast.training.feed import Feed
from mid_fast.training.graphs import captured, on_capture_stream
from mid_fast.training.objective import READINGS, Objective, Outcome
from mid_fast.training.optimisers import Optimisers, rate_factor
from mid_fast.training.race import Race
from mid_fast.training.routes import Route, default_route

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 2
_DISTRIBUTED_WARM_UP_STEPS = 11  # DistributedDataParallel times its first ten steps, which a graph cannot hold
_TIMED_STEPS = 10


Work = Callable[[], None]


class Stepper:
    """Steps are taken inside `with stepper.prepared()`. A `route` replaces the one that `tuner` would choose."""

    def __init__(
        self,
        objective: Objective,
        feed: Feed,
        tuner: Tuner,
        route: Route | None = None,
        losses: Mapping[str, Loss] | None = None,
    ) -> None:
        config, device = objective.config, feed.device
        self.objective, self.feed, self.tuner, self.device = objective.to(device).train(), feed, tuner, device
        self.route = route or default_route(config, tuner, device)
        self.dtype = training_dtype(config.precision, device)
        self.steps_per_epoch = len(feed.batches)
        self.optimisers = Optimisers(objective, device, self.dtype)
        self.extra_losses = ExtraLosses(losses or {}, objective, self.optimisers.head_rate)
        # The sums, since the epoch began, of the objective's readings and then of each extra loss.
        self._readings_count = len(READINGS) + config.regions
        self.totals = torch.zeros(self._readings_count + len(self.extra_losses), dtype=torch.float64, device=device)

        self._weights = {name: tensor.detach() for name, tensor in objective.state_dict().items()}
        averaged = (name for name, t in self._weights.items() if name.startswith("network.") and t.is_floating_point())
        self._average = {name: self._weights[name].clone() for name in averaged} if config.average else {}
        self._model: Callable[..., Outcome] = objective
        self._replays: Sequence[Work] = ()

    def _forward(self, route: Route) -> None:
        with use_kernels(route.tuner):
            backend = route.backend()
            self._outcome = self._model(*self.feed.inputs(self.dtype, backend.augment), backend)

    def _backward(self, route: Route) -> None:
        # Only the values are kept: autograd's nodes would outlive the stream that they were made on.
        outcome, self._outcome = self._outcome, Outcome(*map(Tensor.detach, self._outcome))
        loss = outcome.loss + self.extra_losses.stand_in(outcome) if self.extra_losses else outcome.loss
        with use_kernels(route.tuner):
            self.optimisers.minimise(loss)
        self.totals[: self._readings_count].add_(outcome.readings)

    def compute(self, route: Route) -> None:
        """The device's share of a step, launch by launch. It calls no extra loss."""
        self._forward(route)
        self._backward(route)

    def _parts(self, route: Route) -> list[Work]:
        """`compute`, in two halves if there are extra losses to run between them."""
        parts = (self._forward, self._backward) if self.extra_losses else (self.compute,)
        return [partial(part, route) for part in parts]

    def step(self, number: int) -> None:
        """Queues step `number`, counted from 0. It reads nothing back from the device."""
        config = self.objective.config
        self.feed.load(number)
        self.optimisers.set_rate(rate_factor(config, number, self.steps_per_epoch))
        parts = self._replays or self._parts(self.route)
        if self.extra_losses or config.timm_name:  # what their code draws then follows from the step's number too
            seed_generators(self.device, config.seed, processes.number(), number)
        parts[0]()
        if self.extra_losses:
            values = self.extra_losses.evaluate(self._outcome.features, self._outcome.logits, self.feed.batch["labels"])
            self.totals[self._readings_count :].add_(values)
            parts[1]()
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
            probe = Probe(self.objective, self.feed, self.dtype, self.optimisers.scaler.get_scale())
            self.route = Race(probe, self._seconds_a_step).winner(self.route)
            self._join_processes()
            for _ in range(_DISTRIBUTED_WARM_UP_STEPS if processes.count() > 1 else _WARM_UP_STEPS):
                self.compute(self.route)
        if self.extra_losses and self.objective.config.graph:
            log.info("The extra losses run without the CUDA graph, between its forward and backward halves.")
        with self._repeatable(self._parts(self.route)) as self._replays:
            self.restore(*before)
            try:
                yield
            finally:
                self._replays = ()

    def _repeatable(self, parts: list[Work]) -> AbstractContextManager[Sequence[Work]]:
        return captured(*parts) if self.objective.config.graph else nullcontext(parts)

    def _seconds_a_step(self, route: Route) -> float:
        """Times `route` as training would run it. This changes the state."""
        for _ in range(_WARM_UP_STEPS):
            self.compute(route)
        with self._repeatable([partial(self.compute, route)]) as (step,):
            step()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(_TIMED_STEPS):
                step()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / _TIMED_STEPS

    def _join_processes(self) -> None:
        if processes.count() > 1:
            # Each process's norms see its own batch; `share_statistics` aligns them when they are saved.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 has no other name
                self._model = DistributedDataParallel(self.objective, broadcast_buffers=False)

    def share_statistics(self) -> None:
        """Gives every process the first one's running statistics and buffers. The weights are equal already."""
        processes.take_the_firsts(t for name, t in self.tensors().items() if ".running" in name or "losses." in name)

    def by_name(self, totals: Tensor) -> dict[str, Any]:
        """Names a vector like `totals`. `loss` is the network's whole loss, and `ratios` a list by region."""
        values, count = totals.tolist(), self._readings_count
        named = dict(zip(READINGS, values, strict=False))
        extras = dict(zip(self.extra_losses.names, values[count:], strict=True))
        loss = named["identity_loss"] + named["triplet_loss"] + sum(extras.values())
        return {"loss": loss, **named, **extras, "ratios": values[len(READINGS) : count]}

    def model_tensors(self) -> dict[str, Tensor]:
        """What a user gets: the averaged weights, if there are any."""
        return self._weights | self._average

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that a step changes; with `loss_scale`, the whole state."""
        average = {f"average.{name}": tensor for name, tensor in self._average.items()}
        return (
            self._weights | average | self.optimisers.tensors() | self.extra_losses.tensors() | {"totals": self.totals}
        )

    def loss_scale(self) -> dict[str, Any]:
        """The state of float16's gradient scaler; empty in other precisions."""
        return self.optimisers.scaler.state_dict()

    def restore(self, tensors: dict[str, Tensor], loss_scale: dict[str, Any]) -> None:
        """In place, because a captured graph holds the addresses."""
        self.extra_losses.fit_shapes(tensors)
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])
        if loss_scale:
            self.optimisers.scaler.load_state_dict(loss_scale)
