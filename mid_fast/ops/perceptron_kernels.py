"""Two small linear layers with a ReLU between them, in true float32. Each program makes matrix-vector products."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Perceptron, PerceptronOutput
from mid_fast.ops.kernel_lib.launching import dense, launch
from mid_fast.ops.kernel_lib.tiles import relu


class Sizes(NamedTuple):
    """Of the batch and of each layer."""

    ROWS: int
    INPUTS: int
    HIDDEN: int
    OUTPUTS: int


@triton.constexpr_function
def _padded(count: int) -> int:
    return triton.next_power_of_2(count)


@triton.jit
def _vector(start: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr = 1) -> tl.tensor:
    index = tl.arange(0, _padded(COUNT))
    return tl.load(start + index * STEP, index < COUNT, 0.0)


@triton.jit
def _matrix(start: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    row, column = tl.arange(0, _padded(HEIGHT))[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    return tl.load(start + row * WIDTH + column, (row < HEIGHT) & (column < WIDTH), 0.0)


@triton.jit
def _store(start: tl.tensor, vector: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr = 1) -> None:
    index = tl.arange(0, _padded(COUNT))
    tl.store(start + index * STEP, vector, index < COUNT)


@triton.jit
def perceptron_kernel(x: tl.tensor, layers: Perceptron, result: PerceptronOutput, n: tl.constexpr) -> None:
    """out = out_weight · relu(weight · x + bias) + out_bias, for one row."""
    row = tl.program_id(0)
    hidden = tl.sum(_matrix(layers.weight, n.HIDDEN, n.INPUTS) * _vector(x + row * n.INPUTS, n.INPUTS)[None, :], 1)
    hidden = relu(hidden + _vector(layers.bias, n.HIDDEN))
    out = tl.sum(_matrix(layers.out_weight, n.OUTPUTS, n.HIDDEN) * hidden[None, :], 1)
    _store(result.hidden + row * n.HIDDEN, hidden, n.HIDDEN)
    _store(result.out + row * n.OUTPUTS, out + _vector(layers.out_bias, n.OUTPUTS), n.OUTPUTS)


@triton.jit
def _input_grad(
    layers: Perceptron, hidden: tl.tensor, grad: tl.tensor, d_x: tl.tensor, row: tl.tensor, n: tl.constexpr
) -> None:
    g = _vector(grad + row * n.OUTPUTS, n.OUTPUTS)
    d_hidden = tl.sum(g[:, None] * _matrix(layers.out_weight, n.OUTPUTS, n.HIDDEN), 0)
    d_hidden = tl.where(_vector(hidden + row * n.HIDDEN, n.HIDDEN) > 0, d_hidden, 0.0)
    _store(d_x + row * n.INPUTS, tl.sum(d_hidden[:, None] * _matrix(layers.weight, n.HIDDEN, n.INPUTS), 0), n.INPUTS)


@triton.jit
def _weight_grads(
    x: tl.tensor, layers: Perceptron, hidden: tl.tensor, grad: tl.tensor, d: Perceptron, unit: tl.tensor,
    n: tl.constexpr,
) -> None:  # fmt: skip
    g, values = _matrix(grad, n.ROWS, n.OUTPUTS), _vector(hidden + unit, n.ROWS, n.HIDDEN)
    d_unit = tl.where(values > 0, tl.sum(g * _vector(layers.out_weight + unit, n.OUTPUTS, n.HIDDEN)[None, :], 1), 0.0)
    _store(d.weight + unit * n.INPUTS, tl.sum(d_unit[:, None] * _matrix(x, n.ROWS, n.INPUTS), 0), n.INPUTS)
    tl.store(d.bias + unit, tl.sum(d_unit, 0))
    _store(d.out_weight + unit, tl.sum(g * values[:, None], 0), n.OUTPUTS, n.HIDDEN)
    if unit == 0:
        _store(d.out_bias, tl.sum(g, 0), n.OUTPUTS)


@triton.jit
def perceptron_grad_kernel(
    x: tl.tensor, layers: Perceptron, hidden: tl.tensor, grad: tl.tensor, d_x: tl.tensor, d_layers: Perceptron,
    n: tl.constexpr,
) -> None:  # fmt: skip
    """A program gives the gradient of one row of x, or those of the weights into and out of one hidden unit."""
    program = tl.program_id(0)
    if program < n.ROWS:
        _input_grad(layers, hidden, grad, d_x, program, n)
    else:
        _weight_grads(x, layers, hidden, grad, d_layers, program - n.ROWS, n)


def _launch(kernel: Any, programs: int, x: Tensor, layers: Perceptron, *rest: Any) -> None:
    sizes = Sizes(len(x), x.shape[1], len(layers.bias), len(layers.out_bias))
    launch(kernel, (programs,), *map(dense, (x, layers, *rest)), n=sizes, num_warps=8)


def perceptron(x: Tensor, layers: Perceptron) -> PerceptronOutput:
    result = PerceptronOutput(x.new_empty(len(x), len(layers.bias)), x.new_empty(len(x), len(layers.out_bias)))
    _launch(perceptron_kernel, len(x), x, layers, result)
    return result


def perceptron_grad(x: Tensor, layers: Perceptron, hidden: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    d_x, *d_layers = (tensor.new_empty(tensor.shape) for tensor in (x, *layers))
    _launch(perceptron_grad_kernel, len(x) + len(layers.bias), x, layers, hidden, grad, d_x, Perceptron(*d_layers))
    return d_x, *d_layers
