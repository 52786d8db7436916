"""Stops a run that has diverged or collapsed, without making a step wait for the device."""

import torch
from torch import Tensor

from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import Config
from mid_fast.training.objective import STATISTICS

_LEAST_SPREAD = 1e-5  # of unit descriptors; healthy runs are above 0.1


def _stop(what: str, step: int, config: Config, dtype: torch.dtype) -> UserError:
    causes = [f"lr {config.lr:g} is too high, or warmup_epochs {config.warmup_epochs:g} too short"]
    if config.triplet_reduction == "sum":
        causes.append("triplet_reduction is sum, which multiplies that loss by the number of anchors")
    if dtype == torch.float16:
        causes.append("float16 overflowed (try --precision float32)")
    if "collapsed" in what:
        causes.append("the images are blank or all alike")
    return UserError(
        f"{what} by step {step}, so the run stopped without saving it. Likely cause: {'; or '.join(causes)}"
    )


class Health:
    """Watches the running totals of the statistics. On a GPU it looks at a copy that was asked for a while ago."""

    def __init__(self, config: Config, totals: Tensor, dtype: torch.dtype, step: int) -> None:
        self._config, self._totals, self._dtype = config, totals, dtype
        self._every = 25 if totals.is_cuda else 1
        self._pending: tuple[int, Tensor, torch.cuda.Event] | None = None
        self.loss = float("nan")  # the network's, over the last steps seen
        self.restart(step)

    def restart(self, step: int) -> None:
        """Takes the totals as they now stand for a base."""
        self._pending, self._seen = None, (step, self._totals.to("cpu", copy=True))

    def after(self, step: int) -> None:
        if step % self._every:
            return
        if not self._totals.is_cuda:
            self._judge(step, self._totals.clone())
            return
        if self._pending:
            # The device is 25 steps past this, or soon will be: it never idles, and the host cannot run away.
            self._pending[2].synchronize()
            self._judge(*self._pending[:2])
        self._pending = step, self._totals.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def vouch_for(self, step: int, tensors: dict[str, Tensor]) -> None:
        """Waits for the device, and raises unless the state is fit to be saved."""
        self._pending = None
        self._judge(step, self._totals.to("cpu", copy=True))
        floats = [tensor for tensor in tensors.values() if tensor.dtype == torch.float32]
        if not torch.stack(torch._foreach_norm(floats)).isfinite().all():
            raise _stop("the weights stopped being finite", step, self._config, self._dtype)

    def _judge(self, step: int, totals: Tensor) -> None:
        (since, base), self._seen = self._seen, (step, totals)
        if step == since:
            return
        mean = dict(zip(STATISTICS, ((totals - base) / (step - since)).tolist(), strict=False))
        if not totals.isfinite().all():
            raise _stop("the loss stopped being finite", step, self._config, self._dtype)
        if mean["spread"] < _LEAST_SPREAD:
            raise _stop("the features collapsed to one point", step, self._config, self._dtype)
        self.loss = mean["identity_loss"] + mean["triplet_loss"]
