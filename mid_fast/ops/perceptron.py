"""Two small linear layers with a ReLU between them, as one launch each way."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    Comparisons,
    close,
    exact_and_terms,
)
from mid_fast.ops.bundles import (
    Perceptron,
    PerceptronOutput,
)

_LONGEST_SIDE = 128  # a program holds a whole matrix


def _kernels() -> ModuleType:
    from mid_fast.ops import perceptron_kernels  # imports Triton

    return perceptron_kernels


def _fits(x: Tensor, layers: Perceptron, *rest: Any) -> bool:
    return x.dtype == torch.float32 and max(*x.shape, *layers.out_weight.shape) <= _LONGEST_SIDE


@kernel_op(lambda: _kernels().perceptron, _fits)
def perceptron(x: Tensor, layers: Perceptron) -> PerceptronOutput:
    """For `x` of (rows, inputs)."""
    hidden = F.linear(x, layers.weight, layers.bias).relu()
    return PerceptronOutput(hidden, F.linear(hidden, layers.out_weight, layers.out_bias))


@kernel_op(lambda: _kernels().perceptron_grad, _fits)
def perceptron_grad(
    x: Tensor, layers: Perceptron, hidden: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `x` and of each of the layers' tensors, from that of the output."""
    d_hidden = (grad @ layers.out_weight) * (hidden > 0)
    return d_hidden @ layers.weight, d_hidden.T @ x, d_hidden.sum(0), grad.T @ hidden, grad.sum(0)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[0])
    ctx.mark_non_differentiable(output[0])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, _: None, grad: Tensor) -> tuple[Tensor, ...]:
    x, *layers, hidden = ctx.saved_tensors
    return perceptron_grad(x, Perceptron(*layers), hidden, grad)


torch.library.register_autograd(perceptron.registered, _backward, setup_context=_save)


@perceptron.checked_by
def _check_perceptron(result: PerceptronOutput, x: Tensor, layers: Perceptron) -> Comparisons:
    yield from map(close, ("the hidden layer", "the output"), result, *exact_and_terms(perceptron, x, layers))


@perceptron_grad.checked_by
def _check_perceptron_grad(result: tuple[Tensor, ...], *args: Any) -> Comparisons:
    names = (f"the gradient of {name}" for name in ("x", *Perceptron._fields))
    yield from map(close, names, result, *exact_and_terms(perceptron_grad, *args))
