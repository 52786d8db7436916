"""The training step, which a GPU replays as a CUDA graph, and all the state that it changes."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.ops.autotune.dispatch import use_kernels
from mid_fast.runtime import processes
from mid_fast.runtime.hardware import training_dtype
from mid_fast.runtime.torch_state import seed_generators
from mid_fast.training.autotune import Plan, StepAutotuner, StepCheck, default_plan
from mid_fast.training.extra_losses import ExtraLosses, Loss
from mid_fast.training.feed import Feed
from mid_fast.training.graphs import captured, on_capture_stream
from mid_fast.training.objective import STEP_METRICS, Objective, Outcome
from mid_fast.training.optimisers import Optimisers, lr_factor

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 2
_DISTRIBUTED_WARM_UP_STEPS = 11  # DistributedDataParallel times its first ten steps, which a graph cannot hold
_TIMED_STEPS = 10


Work = Callable[[], None]


class Stepper:
    """Steps are taken inside `with stepper.prepared()`. A `plan` replaces the one that `tuner` would choose."""

    def __init__(
        self,
        objective: Objective,
        feed: Feed,
        tuner: Autotuner,
        plan: Plan | None = None,
        losses: Mapping[str, Loss] | None = None,
    ) -> None:
        config, device = objective.config, feed.device
        self.objective, self.feed, self.tuner, self.device = objective.to(device).train(), feed, tuner, device
        self.plan = plan or default_plan(config, tuner, device)
        self.dtype = training_dtype(config.precision, device)
        self.steps_per_epoch = len(feed.batches)
        self.optimisers = Optimisers(objective, device, self.dtype)
        self.extra_losses = ExtraLosses(losses or {}, objective, self.optimisers.head_lr)
        # The sums, since the epoch began, of the objective's metrics and then of each extra loss.
        self._metrics_count = len(STEP_METRICS) + config.regions
        self.totals = torch.zeros(self._metrics_count + len(self.extra_losses), dtype=torch.float64, device=device)

        self._weights = {name: tensor.detach() for name, tensor in objective.state_dict().items()}
        averaged = (name for name, t in self._weights.items() if name.startswith("network.") and t.is_floating_point())
        self._ema = {name: self._weights[name].clone() for name in averaged} if config.average else {}
        self._model: Callable[..., Outcome] = objective
        self._replays: Sequence[Work] = ()

    def train_step(self, number: int) -> None:
        """Queues step `number`, counted from 0. It reads nothing back from the device."""
        config = self.objective.config
        self.feed.load(number)
        self.optimisers.set_lr(lr_factor(config, number, self.steps_per_epoch))
        if self.extra_losses or config.timm_name:  # what their code draws then follows from the step's number too
            seed_generators(self.device, config.seed, processes.number(), number)
        if self._replays:
            self._replays[0]()
            for second_half in self._replays[1:]:
                self._run_extra_losses()
                second_half()
        else:
            self.forward_backward(self.plan, self._run_extra_losses)
        if self._ema:
            # A low decay at first, so that the starting weights do not linger.
            decay = min(config.average, (1 + number) / (10 + number))
            torch._foreach_lerp_(list(self._ema.values()), [self._weights[name] for name in self._ema], 1 - decay)

    def forward_backward(self, plan: Plan, at_extra_losses: Work = lambda: None) -> None:
        """The whole step on the loaded batch, from pixels to new weights. This is what a CUDA graph records.

        If there are extra losses, `at_extra_losses` is called after the forward pass. It runs them or, while a graph
        is recorded, cuts that graph in two.
        """
        objective, optimisers, scaler = self.objective, self.optimisers, self.optimisers.scaler
        with use_kernels(plan.tuner):
            backend = plan.backend()
            images, labels, chance = self.feed.inputs(self.dtype, backend.augment)
            outcome = self._model(images, labels, chance, backend)

        loss = outcome.loss
        if self.extra_losses:
            # Only the values are kept: autograd's nodes would outlive the stream that they were made on.
            self._outputs = outcome.features.detach(), outcome.logits.detach(), labels
            at_extra_losses()
            loss = loss + self.extra_losses.stand_in(outcome)
        with use_kernels(plan.tuner):
            scaler.scale(loss).backward()

        if objective.config.clip_grad:
            scaler.unscale_(optimisers.network)
            torch.nn.utils.clip_grad_norm_(objective.network.parameters(), objective.config.clip_grad)
        scaler.step(optimisers.network)
        if optimisers.agent:
            optimisers.pause_actor_without_gradient()
            scaler.step(optimisers.agent)
        scaler.update()
        objective.zero_grad()
        self.totals[: self._metrics_count].add_(outcome.metrics.detach())

    def _run_extra_losses(self) -> None:
        self.totals[self._metrics_count :].add_(self.extra_losses.evaluate(*self._outputs))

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
            check = StepCheck(self.objective, self.feed, self.dtype, self.optimisers.scaler.get_scale())
            self.plan = StepAutotuner(check, self._seconds_a_step).winner(self.plan)
            self._join_processes()
            for _ in range(_DISTRIBUTED_WARM_UP_STEPS if processes.count() > 1 else _WARM_UP_STEPS):
                self.forward_backward(self.plan)
        if self.extra_losses and self.objective.config.graph:
            log.info("The extra losses run without the CUDA graph, between its forward and backward halves.")
        step = partial(self.forward_backward, self.plan)
        with captured(step) if self.objective.config.graph else nullcontext(()) as self._replays:
            self.restore(*before)
            try:
                yield
            finally:
                self._replays = ()

    def _seconds_a_step(self, plan: Plan) -> float:
        """Times `plan` as training would run it. This changes the state."""
        eager: Work = partial(self.forward_backward, plan)
        for _ in range(_WARM_UP_STEPS):
            eager()
        with captured(lambda _: eager()) if self.objective.config.graph else nullcontext([eager]) as (step,):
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
        values, count = totals.tolist(), self._metrics_count
        named = dict(zip(STEP_METRICS, values, strict=False))
        extras = dict(zip(self.extra_losses.names, values[count:], strict=True))
        loss = named["identity_loss"] + named["triplet_loss"] + sum(extras.values())
        return {"loss": loss, **named, **extras, "ratios": values[len(STEP_METRICS) : count]}

    def model_tensors(self) -> dict[str, Tensor]:
        """What a user gets: the averaged weights, if there are any."""
        return self._weights | self._ema

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that a step changes; with `loss_scale`, the whole state."""
        average = {f"average.{name}": tensor for name, tensor in self._ema.items()}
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
