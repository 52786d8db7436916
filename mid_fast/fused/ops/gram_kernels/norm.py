"""A 1×1 convolution whose batch norm comes from the Gram matrix of its input. `gram.py` derives the formulas.

These kernels work on the weights alone; `join.py` has those that pass over the maps.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops import bundles
from mid_fast.ops.bundles import Centred, GramGrad, GramNorm, Moments
from mid_fast.ops.kernel_lib.gemm import program_tile
from mid_fast.ops.kernel_lib.launching import dense, launch, new_output, pixel_count
from mid_fast.ops.kernel_lib.tiles import (
    INVERSE,
    SCALE,
    SHIFT,
    STATS_ROWS,
    Rows,
    below,
    channels,
    load_tile,
    rounded_for,
    stats_row,
    store_stats,
    store_tile,
    tile_rows,
)
from mid_fast.ops.kernel_lib.tiling import Tiling, fit

BOOST = tl.constexpr(bundles.BOOST)
_WEIGHTS_AT_ONCE = 4096


@triton.jit
def _weight_rows(tile: tl.tensor, group: tl.tensor, COUT: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tuple:
    """Some output channels as rows of the weights, and as rows of a (G, COUT, ...) matrix."""
    rows = tile_rows(tile, COUT, HEIGHT)
    return rows, Rows(rows.tile, group, group * COUT + rows.index, rows.live, rows.count)


@triton.jit
def _per_input(vectors: tl.tensor, group: tl.tensor, c: tl.tensor, CIN: tl.constexpr) -> tl.tensor:
    return tl.load(vectors + group * CIN + c, below(c, CIN), 0.0)


@triton.jit
def _fold(
    spread: tl.tensor, weight: tl.tensor, sums: tl.tensor, floor: tl.tensor, affine: tl.tensor, out: GramNorm,
    pixels: tl.tensor, rows: Rows, own: Rows, CIN: tl.constexpr, COUT: tl.constexpr,
) -> None:  # fmt: skip
    """From whole rows of W · XᵀX: T = W · XᵀX / M − (W m) mᵀ, var = Σ W ∘ T, A = round(a W) and bias = β − A m."""
    c = channels(0, spread.shape[1])
    w, m = load_tile(weight, rows, c, CIN), _per_input(sums, own.group, c, CIN) / pixels
    centred_mean = tl.sum(w * m, 1, keep_dims=True)
    covariance = spread / pixels - centred_mean * m
    variance = tl.maximum(tl.sum(w * covariance, 1, keep_dims=True), 0.0, propagate_nan=tl.PropagateNan.ALL)
    mean = centred_mean + tl.sum(w * _per_input(floor, own.group, c, CIN), 1, keep_dims=True)
    scale, beta = store_stats(out.stats, affine, own.group, mean, variance, pixels, rows.index, COUT)

    filters = rounded_for(out.filters, scale * w)
    bias = beta - tl.sum(filters.to(tl.float32) * m, 1, keep_dims=True)
    tl.store(out.stats + (own.group * STATS_ROWS + SHIFT) * COUT + rows.index, bias, rows.live)
    store_tile(out.filters, filters, own, c, CIN)
    store_tile(out.covariance, covariance, own, c, CIN)


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """Float32 as the sum of two TF32 numbers, in half the instructions of Triton's own `tf32x3`."""
    large = (x.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    return large, x - large


@triton.jit(do_not_specialize=["pixels"])
def gram_norm_kernel(
    weight: tl.tensor, moments: Moments, floor: tl.tensor, affine: tl.tensor, out: GramNorm, pixels: tl.int32,
    CIN: tl.constexpr, COUT: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """W · XᵀX, which is symmetric in its second factor. A tile of whole rows goes straight on to `_fold`."""
    tile, start = program_tile(CIN, blocks)
    rows, own = _weight_rows(tile, tl.program_id(1), COUT, blocks.M)
    n, gram = channels(start, blocks.N), moments.products + own.group * CIN * CIN
    spread = tl.zeros((blocks.M, blocks.N), tl.float32)
    for first in range(0, CIN, blocks.K):
        k = first + tl.arange(0, blocks.K)
        a, small_a = _split(load_tile(weight, rows, k[None, :], CIN))
        b, small_b = _split(tl.load(gram + n * CIN + k[:, None], below(k, CIN)[:, None] & below(n, CIN), 0.0))
        spread = tl.dot(a, b, tl.dot(a, small_b, tl.dot(small_a, b, spread)))
    if CIN <= blocks.N:
        _fold(spread, weight, moments.sums, floor, affine, out, pixels, rows, own, CIN, COUT)
    else:
        store_tile(out.covariance, spread, own, n, CIN)


@triton.jit(do_not_specialize=["pixels"])
def gram_fold_kernel(
    weight: tl.tensor, sums: tl.tensor, floor: tl.tensor, affine: tl.tensor, out: GramNorm, pixels: tl.int32,
    CIN: tl.constexpr, COUT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A = round(γ W / σ) and bias = β − A m, by `_fold`, for rows too long for one tile of the GEMM."""
    rows, own = _weight_rows(tl.program_id(0), tl.program_id(1), COUT, HEIGHT)
    spread = load_tile(out.covariance, own, channels(0, WIDTH), CIN)
    _fold(spread, weight, sums, floor, affine, out, pixels, rows, own, CIN, COUT)


def _whole_rows(weight: Tensor) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the options, of a kernel that takes whole rows of `weight`."""
    (cout, cin), width = weight.shape, triton.next_power_of_2(weight.shape[1])
    height = min(max(_WEIGHTS_AT_ONCE // width, 1), 16)
    return triton.cdiv(cout, height), {"CIN": cin, "COUT": cout, "HEIGHT": height, "WIDTH": width, "num_warps": 8}


def gram_norm(x: Centred, moments: Moments, weight: Tensor, affine: Tensor) -> GramNorm:
    groups, (cout, cin) = len(affine), weight.shape
    stats = new_output(weight, (groups, bundles.STATS_ROWS, cout))
    out = GramNorm(new_output(x.x, (groups, cout, cin)), stats, new_output(weight, (groups, cout, cin)))
    weight, moments = dense(weight), dense(moments)
    rest = dense(x.floor), dense(affine), out, pixel_count(x.x) // groups

    options = fit(Tiling(64, 64, 32, 4, 3), (cout, cin, cin), weight)
    blocks = options["blocks"]
    grid = triton.cdiv(cout, blocks.M) * triton.cdiv(cin, blocks.N), groups
    launch(gram_norm_kernel, grid, weight, moments, *rest, CIN=cin, COUT=cout, **options)
    if cin > blocks.N:
        programs, options = _whole_rows(weight)
        launch(gram_fold_kernel, (programs, groups), weight, moments.sums, *rest, **options)
    return out


@triton.jit(do_not_specialize=["pixels", "groups"])
def gram_norm_grad_kernel(
    cross: Moments, sums: tl.tensor, weight: tl.tensor, stats: tl.tensor, covariance: tl.tensor, out: GramGrad,
    pixels: tl.int32, groups: tl.int32,
    CIN: tl.constexpr, COUT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """P = DᵀX − dβ mᵀ, dγ = s Σ W ∘ P, dW = a (P − s dγ T), and the feedback −[s dγ W, dβ − s dγ W m] / M."""
    c, d_weight = channels(0, WIDTH), tl.zeros((HEIGHT, WIDTH), tl.float32)
    rows = tile_rows(tl.program_id(0), COUT, HEIGHT)
    w, j = load_tile(weight, rows, c, CIN), rows.index
    for group in range(groups):
        own = _weight_rows(tl.program_id(0), group, COUT, HEIGHT)[1]
        m, d_beta = _per_input(sums, group, c, CIN) / pixels, tl.load(cross.sums + own.index, rows.live, 0.0)
        inverse, centred = (
            stats_row(stats, group, INVERSE, j, COUT),
            load_tile(cross.products, own, c, CIN) - d_beta * m,
        )
        d_gamma = inverse * tl.sum(w * centred, 1, keep_dims=True)
        pull = inverse * d_gamma
        d_weight += stats_row(stats, group, SCALE, j, COUT) * (centred - pull * load_tile(covariance, own, c, CIN))
        tl.store(out.d_affine + 2 * group * COUT + j, d_gamma, rows.live)
        tl.store(out.d_affine + (2 * group + 1) * COUT + j, d_beta, rows.live)

        feedback = out.feedback + group * (CIN + 1) * COUT + j
        slopes = rounded_for(feedback, pull / pixels * -BOOST * w)
        offset = d_beta / pixels * -BOOST - tl.sum(slopes.to(tl.float32) * m, 1, keep_dims=True)
        tl.store(feedback + c * COUT, slopes, rows.live & below(c, CIN))
        tl.store(feedback + CIN * COUT, rounded_for(feedback, offset), rows.live)
    store_tile(out.d_weight, d_weight, rows, c, CIN)


def gram_norm_grad(cross: Moments, sums: Tensor, weight: Tensor, norm: GramNorm, pixels: int) -> GramGrad:
    groups, cout, cin = norm.filters.shape
    feedback = norm.filters.new_empty(groups, cin + 1, cout)
    out = GramGrad(weight.new_empty(cout, cin), weight.new_empty(groups, 2, cout), feedback)
    programs, options = _whole_rows(weight)
    args = map(dense, (cross, sums, weight, norm.stats, norm.covariance))
    launch(gram_norm_grad_kernel, (programs,), *args, out, pixels, groups, **options)
    return out
