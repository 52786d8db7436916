"""A hand-written backward pass that autograd runs as one node.

The fused kernels cut across the layers: one epilogue finishes a convolution's gradient, a shortcut's, a ReLU's and a
norm's sums. Autograd cannot pass such half-finished gradients on, and would spend several launches on each weight.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Tape:
    """The backward steps of the layers that use `weights`, each of which has a row for each of its groups.

    A weight's row may get a gradient from two steps: the pair's pass and the mixed images'.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = list(weights)
        self._steps: list[Callable[[], None]] = []
        self._gradients: dict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def record(self, step: Callable[[], None]) -> None:
        """Adds a backward step, which will run before all those recorded so far."""
        self._steps.append(step)

    def clear(self) -> None:
        """Forgets the steps recorded so far."""
        self._steps.clear()

    def add_gradient(self, weight: Tensor, rows: slice, gradient: Tensor) -> None:
        """Notes a gradient of those rows of `weight`."""
        for row, part in zip(range(len(weight))[rows], gradient, strict=True):
            self._gradients[id(weight), row].append(part)

    def link(self, earlier: Tensor | None) -> Tensor:
        """An empty tensor whose backward pass unwinds this tape, and then the one that gave `earlier`."""
        return _Unwind.apply(self, earlier, *self._weights)

    def unwind(self) -> list[Tensor]:
        """Runs the steps, last first, freeing what each kept. Returns the weights' gradients."""
        if not self._steps:
            raise RuntimeError("the fused backend's backward pass can run only once")
        while self._steps:
            self._steps.pop()()

        if twice := [parts for parts in self._gradients.values() if len(parts) > 1]:
            firsts, seconds = zip(*twice, strict=True)
            torch._foreach_add_(firsts, seconds)
        totals, targets, sources = [], [], []
        for weight in self._weights:
            rows = [self._gradients.pop((id(weight), row), None) for row in range(len(weight))]
            if len(rows) == 1 and rows[0]:
                totals.append(rows[0][0][None])
                continue
            totals.append(weight.new_empty(weight.shape) if all(rows) else weight.new_zeros(weight.shape))
            targets += [target for target, parts in zip(totals[-1], rows, strict=True) if parts]
            sources += [parts[0] for parts in rows if parts]
        if targets:
            torch._foreach_copy_(targets, sources)
        return totals


class _Unwind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, earlier: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.tape = tape
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, link if ctx.needs_input_grad[1] else None, *ctx.tape.unwind()


def attached(output: Tensor, link: Tensor, first_step: Callable[[Tensor], None]) -> Tensor:
    """`output`, made differentiable: its gradient goes to `first_step`, and then the tape of `link` unwinds."""
    return _Attach.apply(output, link, first_step)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, link: Tensor, first_step: Callable[[Tensor], None]) -> Tensor:
        ctx.steps = [first_step]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.steps:  # once: the loss keeps this node alive, and the step keeps the maps
            ctx.steps.pop()(grad)
        return None, grad.new_empty(0), None
