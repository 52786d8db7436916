"""Two small linear layers with a ReLU between them, as one launch each way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.kernels.bundles import Perceptron, PerceptronOutput
from mid_fast.ops.choice.dispatch import kernel_op

_LONGEST_SIDE = 128  # a program holds a whole matrix


def _fits(x: Tensor, layers: Perceptron, *rest: Any) -> bool:
    return x.dtype == torch.float32 and max(*x.shape, *layers.out_weight.shape) <= _LONGEST_SIDE


@kernel_op("perceptron", _fits)
def perceptron(x: Tensor, layers: Perceptron) -> PerceptronOutput:
    """For `x` of (rows, inputs)."""
    hidden = F.linear(x, layers.weight, layers.bias).relu()
    return PerceptronOutput(hidden, F.linear(hidden, layers.out_weight, layers.out_bias))


@kernel_op("perceptron", _fits)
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
