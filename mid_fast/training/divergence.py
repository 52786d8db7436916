"""Stops a run that has diverged or collapsed, without making a step wait for the device."""

import math

import torch
from torch import Tensor

from mid_fast.runtime.errors import UserError
from mid_fast.training.step import Stepper

_STEPS_BETWEEN_LOOKS = 25  # on a GPU
_LEAST_SPREAD = 1e-5  # of unit descriptors; healthy runs are above 0.1


class DivergenceCheck:
    """Watches the running totals of the step's metrics. On a GPU it looks at a copy that was asked for a while ago."""

    def __init__(self, stepper: Stepper, step: int) -> None:
        self._stepper, self._totals, self._on_gpu = stepper, stepper.totals, stepper.device.type == "cuda"
        self._pending: tuple[int, Tensor, torch.cuda.Event] | None = None
        self.loss = math.nan  # the network's, over the last steps seen; known from the first step on
        self.restart(step)

    def restart(self, step: int) -> None:
        """Takes the totals as they now stand for a base."""
        self._pending, self._seen = None, (step, self._totals.to("cpu", copy=True))

    def after(self, step: int) -> None:
        """Call it after each step. It raises once it sees that the run has failed."""
        if not self._on_gpu or math.isnan(self.loss):  # a GPU is waited for once, so that there is a loss to show
            self._judge(step, self._totals.to("cpu", copy=True))
            return
        if step % _STEPS_BETWEEN_LOOKS:
            return
        if self._pending:
            # The device is many steps past this, or soon will be: it never idles, and the host cannot run away.
            self._pending[2].synchronize()
            self._judge(*self._pending[:2])
        copy = self._totals.to("cpu", non_blocking=True, copy=True)
        self._pending = step, copy, torch.cuda.current_stream().record_event()

    def check_state(self, step: int, tensors: dict[str, Tensor]) -> None:
        """Waits for the device, and raises unless the state is fit to be saved."""
        self._pending = None
        self._judge(step, self._totals.to("cpu", copy=True))
        floats = [tensor for tensor in tensors.values() if tensor.dtype == torch.float32 and tensor.numel()]
        if not torch.stack(torch._foreach_norm(floats)).isfinite().all():
            raise self._stop("the weights stopped being finite", step)

    def _judge(self, step: int, totals: Tensor) -> None:
        (since, base), self._seen = self._seen, (step, totals)
        if step == since:
            return
        mean = self._stepper.by_name((totals - base) / (step - since))
        if not totals.isfinite().all():
            extras = [name for name in self._stepper.extra_losses.names if not math.isfinite(mean[name])]
            raise self._stop(
                "the loss stopped being finite", step, *(f"the loss {name} is at fault" for name in extras)
            )
        if mean["spread"] < _LEAST_SPREAD:
            raise self._stop("the features collapsed to one point", step, "the images are blank or all alike")
        self.loss = mean["loss"]

    def _stop(self, what: str, step: int, *other_causes: str) -> UserError:
        config = self._stepper.objective.config
        causes = [f"lr {config.lr:g} is too high, or warmup_epochs {config.warmup_epochs:g} too short"]
        if config.triplet_reduction == "sum":
            causes.append("triplet_reduction is sum, which multiplies that loss by the number of anchors")
        if self._stepper.dtype == torch.float16:
            causes.append("float16 overflowed (try --precision float32)")
        likely = "; or ".join([*causes, *other_causes])
        return UserError(f"{what} by step {step}, so the run stopped without saving it. Likely cause: {likely}")
