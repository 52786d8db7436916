"""The input of a Gram matrix: maps less a floor. For narrow maps the same pass also sums that matrix."""

import triton
import triton.language as tl
from torch import Tensor, float32

from mid_fast.ops.bundles import FLOOR_SAMPLES, Centred, Moments, Normed
from mid_fast.ops.kernel_lib.gemm import jit_gemm
from mid_fast.ops.kernel_lib.launching import dense, launch, new_maps, new_output
from mid_fast.ops.kernel_lib.pixel_gemm import Shares, share_of_pixels, store_part
from mid_fast.ops.kernel_lib.sums import add_parts
from mid_fast.ops.kernel_lib.tiles import (
    Rows,
    below,
    channels,
    load_norm,
    load_tile,
    normalised,
    relu,
    rounded_for,
    store_tile,
)
from mid_fast.ops.kernel_lib.tiling import Tiling, fit
from mid_fast.ops.norm_kernels import jit_pass, launch_pass, pass_tile

_SAMPLES = tl.constexpr(FLOOR_SAMPLES)


@triton.jit
def _norm_of(x: Normed, group: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tl.tuple:
    if x.stats is not None:
        norm = load_norm(x.stats, group, c, C)
    else:
        norm = (c, c, c)  # never used
    return norm


@triton.jit
def _load_strided(
    x: Normed, norm: tl.tuple, rows: Rows, c: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` number the pixels that the stride keeps."""
    if STRIDE > 1:
        OH: tl.constexpr = (H + STRIDE - 1) // STRIDE
        OW: tl.constexpr = (W + STRIDE - 1) // STRIDE
        index = (rows.index // (OH * OW) * H + rows.index // OW % OH * STRIDE) * W + rows.index % OW * STRIDE
        rows = Rows(rows.tile, rows.group, index, rows.live, rows.count)
    value = load_tile(x.raw, rows, c, C)
    if x.stats is not None:
        value = relu(normalised(value, norm))
    return value


@triton.jit
def _floor(
    x: Normed, norm: tl.tuple, group: tl.tensor, pixels: tl.tensor, c: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Every program finds the same floor for itself, which costs less than another launch."""
    sample = tl.arange(0, _SAMPLES)[:, None].to(tl.int64) * (pixels - 1) // (_SAMPLES - 1)
    sampled = Rows(group, group, group * pixels + sample, sample >= 0, pixels)
    return tl.min(_load_strided(x, norm, sampled, c, H, W, STRIDE, C), 0, keep_dims=True)


@jit_pass
def centre_kernel(
    x: Normed, result: Centred, pixels: tl.int32, H: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr,
    C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = x − floor."""
    rows, _, c = pass_tile(pixels, HEIGHT, WIDTH)
    norm = _norm_of(x, rows.group, c, C)
    floor = _floor(x, norm, rows.group, pixels, c, H, W, STRIDE, C)
    store_tile(result.x, _load_strided(x, norm, rows, c, H, W, STRIDE, C) - floor, rows, c, C)
    if rows.tile % tl.cdiv(pixels, HEIGHT) == 0:
        tl.store(result.floor + rows.group * C + c, floor, below(c, C))


def _new_centred(x: Normed, stride: int, groups: int) -> tuple[Centred, dict[str, int]]:
    out = new_maps(x.raw, x.raw[:, :, ::stride, ::stride].shape)
    height, width = x.raw.shape[2:] if stride > 1 else (1, 1)
    return Centred(out, new_output(out, (groups, out.shape[1]), float32)), {"H": height, "W": width, "STRIDE": stride}


def centre(x: Normed, stride: int, groups: int) -> Centred:
    result, sizes = _new_centred(x, stride, groups)
    launch_pass(centre_kernel, result.x, groups, dense(x), result, **sizes)
    return result


@jit_gemm
def centre_with_moments_kernel(
    x: Normed, result: Centred, moments: Moments, pixels: tl.int32, share: tl.int32,
    H: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr, C: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """X = x − floor, and the sums of X and XᵀX, over a share of a group's pixels."""
    first, count, part = share_of_pixels(pixels, share, blocks.INDEX)
    group, c, step = tl.program_id(2), channels(0, blocks.N), tl.arange(0, blocks.K)[:, None]
    norm = _norm_of(x, group, c, C)
    floor = _floor(x, norm, group, pixels, c, H, W, STRIDE, C)
    sums, products = tl.zeros((blocks.K, blocks.N), tl.float32), tl.zeros((blocks.N, blocks.N), tl.float32)
    for done in tl.range(0, count, blocks.K, num_stages=blocks.STAGES):
        rows = Rows(part, group, first + done + step, step < count - done, count)
        values = rounded_for(result.x, _load_strided(x, norm, rows, c, H, W, STRIDE, C) - floor)
        values = tl.where(rows.live, values, 0.0)
        store_tile(result.x, values, rows, c, C)
        sums += values.to(tl.float32)
        products = tl.dot(tl.trans(values), values, products)
    store_part(moments.products, part, products, tl.trans(c), c, C, C)
    tl.store(moments.sums + part * C + c, tl.sum(sums, 0, keep_dims=True), below(c, C))
    if tl.program_id(1) == 0:
        tl.store(result.floor + group * C + c, floor, below(c, C))


def centre_with_moments(x: Normed, stride: int, groups: int) -> tuple[Tensor, ...]:
    (result, sizes), count = _new_centred(x, stride, groups), x.raw.shape[1]
    side = max(triton.next_power_of_2(count), 16)
    options = fit(Tiling(side, side, 8192 // max(side, 64), 8, 4), (side, side, 128), x.raw)
    shares = Shares.of(result.x, groups, 1, options["blocks"].K)
    parts = Moments(shares.new_parts(x.raw, count), shares.new_parts(x.raw, count, count))
    args = dense(x), result, parts, shares.pixels, shares.share
    launch(centre_with_moments_kernel, shares.grid, *args, C=count, **sizes, **options)
    return *result, *add_parts(*parts)
