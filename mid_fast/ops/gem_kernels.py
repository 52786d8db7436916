"""Generalised-mean pooling of every stripe and the whole map, in one reading of it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.kernel_lib.launching import dense, launch, new_maps

_CHANNELS = 128


@triton.jit
def _power(x: tl.tensor, p: tl.tensor) -> tl.tensor:
    return tl.exp2(p * tl.log2(x))


@triton.jit
def _pixel_power(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A small whole exponent, as the usual 3 is, needs no logarithm."""
    if P == 1 or P == 2 or P == 3 or P == 4:
        result = x
        for factors in tl.static_range(2, 5):
            if factors <= P:
                result *= x
    else:
        result = _power(x, P)
    return result


@triton.jit
def _row(
    row: tl.tensor, H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, STRIPES: tl.constexpr,
    BW: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The offsets and mask of one row of this program's image and channels, and the row's weight in each part."""
    column, c = tl.arange(0, BW)[:, None], tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    part = tl.arange(0, BP)[:, None]
    first = tl.where(part < STRIPES, part * H // tl.maximum(STRIPES, 1), 0)
    end = tl.where(part < STRIPES, tl.cdiv((part + 1) * H, tl.maximum(STRIPES, 1)), H)
    weight = tl.where((row >= first) & (row < end), 1.0 / ((end - first) * W), 0.0)
    return ((tl.program_id(0).to(tl.int64) * H + row) * W + column) * C + c, (column < W) & (c < C), weight


@triton.jit
def _parts(C: tl.constexpr, STRIPES: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> tl.tuple:
    part, c = tl.arange(0, BP)[:, None], tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    return (tl.program_id(0).to(tl.int64) * (STRIPES + 1) + part) * C + c, (part <= STRIPES) & (c < C)


@triton.jit
def gem_forward_kernel(
    x: tl.tensor, out: tl.tensor, floor: tl.float32, p: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    C: tl.constexpr, STRIPES: tl.constexpr, BW: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """out[part, c] = (the mean over the part's pixels of max(x, floor)^p)^(1 / p)."""
    total = tl.zeros((BP, BC), tl.float32)
    for row in range(H):
        offsets, live, weight = _row(row, H, W, C, STRIPES, BW, BP, BC)
        value = tl.load(x + offsets, live, 0.0).to(tl.float32)
        powers = _pixel_power(tl.where(value < floor, floor, value), p)
        total += weight * tl.sum(tl.where(live, powers, 0.0), 0)[None, :]
    parts, real = _parts(C, STRIPES, BP, BC)
    tl.store(out + parts, _power(tl.where(real, total, 1.0), 1.0 / p), real)


@triton.jit
def gem_grad_kernel(
    x: tl.tensor, out: tl.tensor, grad: tl.tensor, d_x: tl.tensor, floor: tl.float32, p: tl.constexpr,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, STRIPES: tl.constexpr,
    BW: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """d_x = x^(p − 1) · Σ grad · out^(1 − p) / the part's pixels, over the pixel's parts; 0 below the floor."""
    parts, real = _parts(C, STRIPES, BP, BC)
    factor = tl.load(grad + parts, real, 0.0) * _power(tl.load(out + parts, real, 1.0), 1.0 - p)
    for row in range(H):
        offsets, live, weight = _row(row, H, W, C, STRIPES, BW, BP, BC)
        value = tl.load(x + offsets, live, 0.0).to(tl.float32)
        slope = tl.where(value >= floor, _pixel_power(tl.maximum(value, floor), p - 1.0), 0.0)
        tl.store(d_x + offsets, (slope * tl.sum(weight * factor, 0)[None, :]).to(d_x.dtype.element_ty), live)


def _launch(kernel: Any, x: Tensor, stripes: int, p: float, *args: Any) -> None:
    images, channels, height, width = x.shape
    blocks = {"BW": triton.next_power_of_2(width), "BP": triton.next_power_of_2(stripes + 1), "BC": _CHANNELS}
    grid = images, triton.cdiv(channels, _CHANNELS)
    launch(kernel, grid, dense(x), *args, p=p, H=height, W=width, C=channels, STRIPES=stripes, **blocks)


def gem_forward(x: Tensor, stripes: int, p: float, floor: float) -> Tensor:
    out = x.new_empty((len(x), stripes + 1, x.shape[1]), dtype=torch.float32)
    _launch(gem_forward_kernel, x, stripes, p, out, floor)
    return out


def gem_grad(x: Tensor, out: Tensor, grad: Tensor, p: float, floor: float) -> Tensor:
    d_x = new_maps(x, x.shape)
    _launch(gem_grad_kernel, x, out.shape[1] - 1, p, dense(out), dense(grad), d_x, floor)
    return d_x
