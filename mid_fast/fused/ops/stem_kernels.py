"""Norm, ReLU and the 3×3, stride-2 max pool, so that the network's largest map is read once each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Normed, Pooled
from mid_fast.ops.images_kernels import image_grid
from mid_fast.ops.kernel_lib.launching import dense, group_count, launch, new_maps
from mid_fast.ops.kernel_lib.tiles import (
    SCALE,
    below,
    load_norm,
    load_raw_grad,
    normalised,
    relu,
    stats_row,
    store_tile,
)
from mid_fast.ops.norm_kernels import jit_pass, launch_pass, pass_tile

_HEIGHT = 32  # few pixels to a thread, since each has several loads in flight


@jit_pass
def norm_pool_kernel(
    x: Normed, result: Pooled, pixels: tl.int32, H: tl.constexpr, W: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = the largest relu(norm(x)) of each window.

    The norm is monotonic, so a window's winner is its first largest sign(scale) · x, and it alone is normalised.
    """
    rows, _, c = pass_tile(pixels, HEIGHT, WIDTH)
    top, left = rows.index // OW % OH * 2 - 1, rows.index % OW * 2 - 1
    corner = x.raw + ((rows.index // (OH * OW) * H + top) * W + left) * C + c
    scale = stats_row(x.stats, rows.group, SCALE, c, C)
    sign = tl.where(scale < 0, -1.0, tl.where(scale > 0, 1.0, 0.0))
    best, raw = tl.full((HEIGHT, WIDTH), -float("inf"), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    winner = tl.full((HEIGHT, WIDTH), 4, tl.int32)
    for tap in tl.static_range(9):
        y, across = top + tap // 3, left + tap % 3
        inside = rows.live & (y >= 0) & (y < H) & (across >= 0) & (across < W) & below(c, C)
        value = tl.load(corner + (tap // 3 * W + tap % 3) * C, inside, 0.0).to(tl.float32)
        better = inside & (sign * value > best)
        best, raw = tl.where(better, sign * value, best), tl.where(better, value, raw)
        winner = tl.where(better, tap, winner)
    store_tile(result.out, relu(normalised(raw, load_norm(x.stats, rows.group, c, C))), rows, c, C)
    store_tile(result.raw, raw, rows, c, C)
    store_tile(result.winner, winner, rows, c, C)


@jit_pass
def norm_pool_grad_kernel(
    grad: tl.tensor, winner: tl.tensor, x: Normed, d_affine: tl.tensor, out: tl.tensor, pixels: tl.int32,
    H: tl.constexpr, W: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = scale · (g − (dβ + dγ · x̂) / pixels), where g = Σ grad over the windows that the pixel won."""
    rows, _, c = pass_tile(pixels, HEIGHT, WIDTH)
    y, across = (rows.index // W % H).to(tl.int32), (rows.index % W).to(tl.int32)
    corner = ((rows.index // (H * W) * OH + y // 2) * OW + across // 2) * C + c
    g = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for window in tl.static_range(4):  # a pixel lies in at most two windows each way
        down, right = y // 2 + window // 2, across // 2 + window % 2
        tap_y, tap_x = y - 2 * down + 1, across - 2 * right + 1
        inside = rows.live & (tap_y >= 0) & (tap_x >= 0) & (down < OH) & (right < OW) & below(c, C)
        offsets = corner + (window // 2 * OW + window % 2) * C
        won = tl.load(winner + offsets, inside, 0).to(tl.int32) == tap_y * 3 + tap_x
        g += tl.where(won, tl.load(grad + offsets, inside, 0.0).to(tl.float32), 0.0)
    store_tile(out, load_raw_grad(g, x, d_affine, pixels, rows, c, C), rows, c, C)


def _sizes(x: Tensor) -> dict[str, int]:
    height, width = x.shape[2:]
    return {"H": height, "W": width, "OH": (height + 1) // 2, "OW": (width + 1) // 2, "height": _HEIGHT}


def norm_pool(x: Normed) -> Pooled:
    shape = x.raw[:, :, ::2, ::2].shape
    result = Pooled(new_maps(x.raw, shape), new_maps(x.raw, shape), new_maps(x.raw, shape, torch.uint8))
    launch_pass(norm_pool_kernel, result.out, group_count(x.stats), dense(x), result, **_sizes(x.raw))
    return result


def norm_pool_grad(grad: Tensor, winner: Tensor, x: Normed, d_affine: Tensor) -> Tensor:
    out = new_maps(grad, x.raw.shape)
    args = dense(grad), dense(winner), dense(x), dense(d_affine), out
    launch_pass(norm_pool_grad_kernel, out, len(d_affine), *args, **_sizes(x.raw))
    return out


@triton.jit
def space_to_depth_kernel(
    images: tl.tensor, out: tl.tensor, H: tl.constexpr, W: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    PAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[y, x, (i, j, c)] = images[2y + i − PAD, 2x + j − PAD, c], and 0 outside them and for c = 3."""
    image, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, x = index // (16 * OW) * 2 + index // 8 % 2 - PAD, index // 16 % OW * 2 + index // 4 % 2 - PAD
    inside = (y >= 0) & (y < H) & (x >= 0) & (x < W) & (index % 4 < 3)
    value = tl.load(images + image * (H * W * 3) + ((y * W + x) * 3 + index % 4), inside, 0.0)
    tl.store(out + image * (OH * OW * 16) + index, value, index < OH * OW * 16)


def space_to_depth(images: Tensor, padding: int) -> Tensor:
    height, width = images.shape[2:]
    down, across = (triton.cdiv(extent, 2) + padding for extent in (height, width))
    out = new_maps(images, (len(images), 16, down, across))
    constants = {"H": height, "W": width, "OH": down, "OW": across, "PAD": padding, "BLOCK": 1024}
    launch(space_to_depth_kernel, image_grid(out), dense(images), out, **constants)
    return out
