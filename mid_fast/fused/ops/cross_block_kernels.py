"""Cross-block fusion: one bottleneck block's end with the next one's start, in one pass over the wide maps each way.

A program holds whole rows of the narrow maps on both sides, so these kernels serve only the first two layers. Those
have most of the bytes.
"""

import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Activation, Bypass, CrossBlock, CrossBlockGrad, Term, Window
from mid_fast.ops.conv_kernels import load_bypass
from mid_fast.ops.kernel_lib.gemm import ConvShape, accumulate, jit_gemm, opaque, oriented
from mid_fast.ops.kernel_lib.launching import dense, launch, new_maps, pixel_count
from mid_fast.ops.kernel_lib.pixel_gemm import Shares, add_column_sums, share_of_pixels, store_column_sums, store_part
from mid_fast.ops.kernel_lib.statistics import finish_stats, new_partials
from mid_fast.ops.kernel_lib.sums import add_parts
from mid_fast.ops.kernel_lib.tiles import (
    SHIFT,
    Rows,
    below,
    channels,
    load_operand,
    load_tile,
    rounded_for,
    stats_row,
    store_activation,
    store_moments,
    store_tile,
    tile_rows,
)
from mid_fast.ops.kernel_lib.tiling import Tiling, fit, tilings
from mid_fast.ops.norm_kernels import new_activation


@triton.jit
def _transposed(matrix: tl.tensor, n: tl.tensor, k: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """From an (N, K) matrix, the tile whose rows are the `k` and whose columns are the `n`. Both come as rows."""
    k = tl.trans(k)
    return tl.load(matrix + n * K + k, below(k, K) & below(n, N), 0.0)


@triton.constexpr_function
def _whole(count: int) -> int:
    """The side of a tile that holds that many channels."""
    return triton.next_power_of_2(max(count, 16))


@jit_gemm
def cross_block_forward_kernel(
    main: Term, shortcut: Term, filters: tl.tensor, result: CrossBlock, partials: tl.tensor, pixels: tl.int32,
    NARROW: tl.constexpr, SHORTCUT: tl.constexpr, WIDE: tl.constexpr, NEXT: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """out = relu(X Aᵀ + bias + the shortcut), a few channels at a time, and y = out · filtersᵀ with its moments."""
    rows = tile_rows(tl.program_id(0).to(blocks.INDEX), pixels, blocks.M)
    k, n = channels(0, _whole(NARROW)), channels(0, _whole(NEXT))
    x = load_operand(main.x, rows, k, NARROW)
    if shortcut.filters is not None:
        j = channels(0, _whole(SHORTCUT))
        z = load_operand(shortcut.x, rows, j, SHORTCUT)

    y = oriented(tl.zeros((blocks.M, _whole(NEXT)), tl.float32), blocks)
    for start in tl.range(0, opaque(WIDE), blocks.N, num_stages=blocks.STAGES):
        c = channels(start, blocks.N)
        total = tl.dot(x, _transposed(main.filters + rows.group * WIDE * NARROW, c, k, WIDE, NARROW))
        bias = stats_row(main.stats, rows.group, SHIFT, c, WIDE)
        if shortcut.filters is None:
            total += load_tile(shortcut.x, rows, c, WIDE)
        else:
            total = tl.dot(z, _transposed(shortcut.filters + rows.group * WIDE * SHORTCUT, c, j, WIDE, SHORTCUT), total)
            bias += stats_row(shortcut.stats, rows.group, SHIFT, c, WIDE)
        out = store_activation(result.out, result.mask, total + bias, rows, start, WIDE)
        y = accumulate(y, out, _transposed(filters, n, c, NEXT, WIDE), blocks)

    value = rounded_for(result.raw, tl.where(rows.live, oriented(y, blocks), 0.0))
    store_tile(result.raw, value, rows, n, NEXT)
    store_moments(partials, value.to(tl.float32), rows, n, NEXT)


@tilings(Tiling(64, 32, 64, 4, 3), Tiling(128, 32, 64, 8, 3))
def cross_block_forward(main: Term, shortcut: Term, filters: Tensor, affine: Tensor, *, tiling: Tiling) -> CrossBlock:
    assert main.filters is not None
    (groups, wide, narrow), following = main.filters.shape, filters.shape[1]
    out, mask = new_activation(main.x, wide, masked=True)
    raw, pixels = new_maps(out, (len(out), following, *out.shape[2:])), pixel_count(out) // groups
    options = fit(tiling, tiling[:3], out, column_sums=following)
    height = options["blocks"].M
    partials = new_partials(raw, groups * triton.cdiv(pixels, height))

    args = dense(main), dense(shortcut), dense(filters), CrossBlock._make((out, mask, raw, None)), partials, pixels
    sizes = {"NARROW": narrow, "SHORTCUT": shortcut.x.shape[1], "WIDE": wide, "NEXT": following}
    launch(cross_block_forward_kernel, (len(partials),), *args, **sizes, **options)
    return CrossBlock._make((out, mask, raw, finish_stats(partials, raw, affine, groups, height)))


@jit_gemm
def cross_block_grad_kernel(
    d_y: tl.tensor, filters: tl.tensor, bypass: tl.tensor, out: tl.tensor, x: tl.tensor, z: tl.tensor,
    result: CrossBlockGrad, pixels: tl.int32, share: tl.int32,
    NARROW: tl.constexpr, SHORTCUT: tl.constexpr, BYPASS_STRIDE: tl.constexpr, shape: tl.constexpr,
    blocks: tl.constexpr,
) -> None:  # fmt: skip
    """D = (dY · filters + bypass) ∘ (out > 0), and the sums of outᵀ dY, Dᵀ X, Dᵀ Z and D, over a share of pixels.

    Z, if there is one, is the input of the join's shortcut. The wide maps' tiles are transposed, channels by
    pixels, so that D goes from the registers into its GEMMs.
    """
    WIDE: tl.constexpr = shape.CIN
    NEXT: tl.constexpr = shape.COUT
    first, count, part = share_of_pixels(pixels, share, blocks.INDEX)
    c = tl.program_id(0) * blocks.M + tl.arange(0, blocks.M)[:, None]
    k, n, step = channels(0, _whole(NARROW)), channels(0, _whole(NEXT)), tl.arange(0, blocks.K)
    weights = tl.load(filters + n * WIDE + c, below(n, NEXT) & below(c, WIDE), 0.0)

    d_filters, sums = tl.zeros((blocks.M, _whole(NEXT)), tl.float32), tl.zeros((blocks.M, 16), tl.float32)
    products = tl.zeros((blocks.M, _whole(NARROW)), tl.float32)
    j, shortcut_products = channels(0, _whole(SHORTCUT)), tl.zeros((blocks.M, _whole(SHORTCUT)), tl.float32)
    for done in tl.range(0, count, blocks.K, num_stages=blocks.STAGES):
        index, live = first + done + step, step < count - done
        down = Rows(part, part, index[:, None], live[:, None], count)
        across = Rows(part, part, index[None, :], live[None, :], count)
        # dY is loaded once each way up: before sm_90, Triton does not pipeline a tile that is used both ways.
        total = tl.dot(weights, load_operand(d_y, across, tl.trans(n), NEXT))
        total += load_bypass(bypass, across, c, BYPASS_STRIDE, shape)
        values = load_operand(out, across, c, WIDE)
        d_filters = tl.dot(values, load_operand(d_y, down, n, NEXT), d_filters)
        relu_grad = rounded_for(result.grad, tl.where(values > 0, total, 0.0))
        store_tile(result.grad, relu_grad, across, c, WIDE)
        products = tl.dot(relu_grad, load_operand(x, down, k, NARROW), products)
        if z is not None:
            shortcut_products = tl.dot(relu_grad, load_operand(z, down, j, SHORTCUT), shortcut_products)
        # Using the sums ends the trip with one wait for its `wgmma`s. Without it, ptxas waits after each of them.
        sums = tl.fma(add_column_sums(sums, relu_grad, blocks.PRECISION), 1.0, 0.0)
    tl.store(result.d_filters + part * (NEXT * WIDE) + (n * WIDE + c), d_filters, below(n, NEXT) & below(c, WIDE))
    store_part(result.products, part, products, c, k, WIDE, NARROW)
    if z is not None:
        store_part(result.shortcut_products, part, shortcut_products, c, j, WIDE, SHORTCUT)
    store_column_sums(result.sums, part, sums, c, WIDE)


def cross_block_grad(
    d_y: Tensor, filters: Tensor, bypass: Bypass, joined: Activation, main: Term, shortcut_x: Tensor | None
) -> CrossBlockGrad:
    assert main.filters is not None
    out, x, (groups, wide, narrow) = joined.out, main.x, main.filters.shape
    projected = 0 if shortcut_x is None else shortcut_x.shape[1]
    trip = 32 if max(narrow + projected, d_y.shape[1]) <= 64 else 16  # wider sums leave fewer registers for the pixels
    options = fit(Tiling(128, 16, trip, 8, 5), (wide, 16, trip), out)
    shares = Shares.of(out, groups, triton.cdiv(wide, options["blocks"].M), options["blocks"].K)
    grad, d_filters = new_maps(out, out.shape), shares.new_parts(out, *filters.shape[1:]).flatten(0, 1)[None]
    cross = [shares.new_parts(out, wide), *(shares.new_parts(out, wide, n) for n in (narrow, projected) if n)]

    args = *map(dense, (d_y, filters, bypass.grad, out, x, shortcut_x)), CrossBlockGrad(grad, d_filters, *cross)
    shape = ConvShape.of(out, d_y.shape[1], Window(1), keep_size=bypass.stride > 1)
    sizes = {"NARROW": narrow, "SHORTCUT": projected, "BYPASS_STRIDE": bypass.stride, "shape": shape}
    launch(cross_block_grad_kernel, shares.grid, *args, shares.pixels, shares.share, **sizes, **options)
    return CrossBlockGrad(grad, *add_parts(d_filters, *cross))
