"""Batch norm, residual and ReLU as passes of their own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Activation, Normed, ReluBackward, ReluGrad
from mid_fast.ops.kernel_lib.launching import dense, group_count, launch, new_maps, new_output, pixel_count
from mid_fast.ops.kernel_lib.statistics import finish_relu_grad, finish_stats, new_partials, new_relu_grad_partials
from mid_fast.ops.kernel_lib.tiles import (
    Rows,
    channels,
    load_norm,
    load_raw_grad,
    load_tile,
    normalised,
    store_activation,
    store_moments,
    store_relu_grad,
    store_tile,
    tile_rows,
)

_HEIGHT = 128
# One binary serves every batch, so that the pairs and the mixed images do not each compile their own.
jit_pass = triton.jit(do_not_specialize=["pixels"])


@triton.jit
def pass_tile(pixels: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's rows, its first channel and its channels."""
    start = tl.program_id(1) * WIDTH
    return tile_rows(tl.program_id(0).to(tl.int64), pixels, HEIGHT), start, channels(start, WIDTH)


def tile_count(maps: Tensor, groups: int, height: int = _HEIGHT) -> int:
    """Of a pass over `maps`, in which no tile straddles two groups."""
    return groups * triton.cdiv(pixel_count(maps) // groups, height)


def launch_pass(kernel: Any, over: Tensor, groups: int, *args: Any, height: int = _HEIGHT, **options: Any) -> None:
    """Runs a `jit_pass` on each tile of the maps `over`."""
    count = over.shape[1]
    width = min(max(triton.next_power_of_2(count), 8), 64)
    grid = tile_count(over, groups, height), triton.cdiv(count, width)
    sizes = {"C": count, "HEIGHT": height, "WIDTH": width, "num_warps": 8}
    launch(kernel, grid, *args, pixel_count(over) // groups, **sizes, **options)


@jit_pass
def norm_stats_kernel(
    x: tl.tensor, partials: tl.tensor, pixels: tl.int32, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Each tile's mean m = Σ x / its pixels, and its Σ (x − m)²."""
    rows, _, c = pass_tile(pixels, HEIGHT, WIDTH)
    store_moments(partials, load_tile(x, rows, c, C), rows, c, C)


def norm_stats(x: Tensor, affine: Tensor) -> Tensor:
    partials = new_partials(x, tile_count(x, len(affine)))
    launch_pass(norm_stats_kernel, x, len(affine), dense(x), partials)
    return finish_stats(partials, x, affine, len(affine), _HEIGHT)


@triton.jit
def _load_normed(x: Normed, rows: Rows, c: tl.tensor, C: tl.constexpr) -> tl.tensor:
    value = load_tile(x.raw, rows, c, C)
    if x.stats is not None:
        value = normalised(value, load_norm(x.stats, rows.group, c, C))
    return value


@jit_pass
def norm_act_kernel(
    x: Normed, shortcut: Normed, result: Activation, pixels: tl.int32,
    C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = relu(norm(x) + shortcut)."""
    rows, start, c = pass_tile(pixels, HEIGHT, WIDTH)
    total = _load_normed(x, rows, c, C)
    if shortcut.raw is not None:
        total += _load_normed(shortcut, rows, c, C)
    store_activation(result.out, result.mask, total, rows, start, C)


def new_activation(like: Tensor, count: int, masked: bool) -> Activation:
    """For the pixels of `like`, with `count` channels."""
    mask = new_output(like, (pixel_count(like), triton.cdiv(count, 8)), torch.uint8) if masked else None
    return Activation(new_maps(like, (len(like), count, *like.shape[2:])), mask)


def norm_act(x: Normed, shortcut: Normed | None) -> Activation:
    result = new_activation(x.raw, x.raw.shape[1], shortcut is not None)
    other = dense(shortcut) or Normed._make((None, None))  # Triton 3.6 cannot ask whether a whole bundle is None
    launch_pass(norm_act_kernel, x.raw, group_count(x.stats), dense(x), other, result)
    return result


@jit_pass
def relu_backward_kernel(
    grad: tl.tensor, relu_bwd: ReluBackward, out: tl.tensor, partials: tl.tuple, pixels: tl.int32,
    C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """g = grad ∘ (the ReLU's input > 0), with Σ g and Σ g ∘ (raw − mean), where no GEMM's epilogue can do it."""
    rows, start, c = pass_tile(pixels, HEIGHT, WIDTH)
    store_relu_grad(out, partials, load_tile(grad, rows, c, C), relu_bwd, rows.group, rows, start, C)


def relu_backward(grad: Tensor, relu_bwd: ReluBackward) -> ReluGrad:
    relu_bwd, groups = dense(relu_bwd), group_count(relu_bwd.stats)
    out, partials = new_maps(grad, grad.shape), new_relu_grad_partials(relu_bwd, tile_count(grad, groups))
    launch_pass(relu_backward_kernel, grad, groups, dense(grad), relu_bwd, out, partials)
    return finish_relu_grad(out, partials, relu_bwd)


@jit_pass
def norm_input_grad_kernel(
    grad: tl.tensor, x: Normed, d_affine: tl.tensor, out: tl.tensor, pixels: tl.int32,
    C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = scale · (grad − (dβ + dγ · x̂) / pixels), where x̂ = (raw − mean) / σ."""
    rows, _, c = pass_tile(pixels, HEIGHT, WIDTH)
    store_tile(out, load_raw_grad(load_tile(grad, rows, c, C), x, d_affine, pixels, rows, c, C), rows, c, C)


def norm_input_grad(grad: Tensor, x: Normed, d_affine: Tensor) -> Tensor:
    out = new_maps(grad, grad.shape)
    launch_pass(norm_input_grad_kernel, grad, len(d_affine), dense(grad), dense(x), dense(d_affine), out)
    return out
