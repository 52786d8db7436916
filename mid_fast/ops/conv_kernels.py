"""A convolution's output and input gradient, as implicit GEMMs with batch norm's sums in their epilogues.

One launch serves all groups, each tile reading its own group's filters and stats. An operand with one group is
shared: `group % 1` is 0.
"""

import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Bypass, Normed, ReluBackward, ReluGrad, Window
from mid_fast.ops.kernel_lib.gemm import (
    ConvShape,
    jit_gemm,
    pointwise_gemm,
    program_tile,
    transposed_window_gemm,
    window_gemm,
)
from mid_fast.ops.kernel_lib.launching import dense, group_count, launch, new_maps, pixel_count
from mid_fast.ops.kernel_lib.pixel_gemm import conv_filter_grad as conv_filter_grad  # a GEMM over pixels
from mid_fast.ops.kernel_lib.statistics import finish_relu_grad, finish_stats, new_partials, new_relu_grad_partials
from mid_fast.ops.kernel_lib.tiles import (
    Rows,
    channels,
    load_tile,
    store_moments,
    store_relu_grad,
    store_tile,
    tile_rows,
)
from mid_fast.ops.kernel_lib.tiling import ALL_REGISTERS, LARGE, LONGEST_SIDE, SMALL, SQUARE, Tiling, fit, tilings


@jit_gemm
def conv_forward_kernel(
    x: tl.tensor, filters: tl.tensor, y: tl.tensor, partials: tl.tensor, pixels: tl.int32, filter_groups: tl.int32,
    part_size: tl.int64, shape: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """y = x ∗ filters, and each tile's mean and squared deviations."""
    tile, start = program_tile(shape.COUT, blocks)
    rows, n = tile_rows(tile, pixels, blocks.M), channels(start, blocks.N)
    filters += rows.group % filter_groups * (shape.COUT * shape.S * shape.S * shape.CIN * shape.STACK)
    if shape.POINTWISE:
        total = tl.zeros((blocks.M, blocks.N), tl.float32)
        total = pointwise_gemm(total, x, filters, rows, n, shape.CIN, shape.COUT, True, blocks)
    else:
        total = window_gemm(x, filters, rows, n, part_size, shape, blocks)
    value = total.to(y.dtype.element_ty)
    store_tile(y, value, rows, n, shape.COUT)
    if partials is not None:
        store_moments(partials, value.to(tl.float32), rows, n, shape.COUT)


@tilings(SQUARE, SMALL, LARGE)
def conv_forward(x: Tensor, filters: Tensor, affine: Tensor | None, window: Window, *, tiling: Tiling) -> Normed:
    shape, groups = ConvShape.of(x, filters.shape[1], window), group_count(filters, affine)
    y = new_maps(x, (len(x) // window.stack, shape.COUT, *window.output_size(*x.shape[2:])))
    span = shape.CIN * (window.size if shape.WHOLE_ROWS else 1)
    options = fit(
        tiling, (LONGEST_SIDE, shape.COUT, span), x, y, filters, column_sums=shape.COUT * (affine is not None)
    )
    blocks, pixels = options["blocks"], pixel_count(y) // groups
    tiles = groups * triton.cdiv(pixels, blocks.M)

    partials = None if affine is None else new_partials(y, tiles)
    args = dense(x), dense(filters), y, partials, pixels, len(filters), x.numel() // window.stack
    launch(conv_forward_kernel, (tiles * triton.cdiv(shape.COUT, blocks.N),), *args, shape=shape, **options)
    return Normed(
        y, None if affine is None or partials is None else finish_stats(partials, y, affine, groups, blocks.M)
    )


@triton.jit
def load_bypass(bypass: tl.tensor, rows: Rows, n: tl.tensor, STRIDE: tl.constexpr, shape: tl.constexpr) -> tl.tensor:
    """The shortcut's gradient at the input's pixels `rows`: 0 at those that its stride skipped."""
    if STRIDE > 1:
        H: tl.constexpr = (shape.H + STRIDE - 1) // STRIDE
        W: tl.constexpr = (shape.W + STRIDE - 1) // STRIDE
        y, x = rows.index // shape.W % shape.H, rows.index % shape.W
        index = (rows.index // (shape.H * shape.W) * H + y // STRIDE) * W + x // STRIDE
        rows = Rows(rows.tile, rows.group, index, rows.live & (y % STRIDE == 0) & (x % STRIDE == 0), rows.count)
    return load_tile(bypass, rows, n, shape.CIN)


@jit_gemm
def conv_input_grad_kernel(
    grad: tl.tensor, filters: tl.tensor, bypass: tl.tensor, relu_bwd: ReluBackward, out: tl.tensor, partials: tl.tuple,
    pixels: tl.int32, filter_groups: tl.int32, norm_groups: tl.int32,
    BYPASS_STRIDE: tl.constexpr, shape: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """out = (grad ∗ᵀ filters + bypass) ∘ (the ReLU's input > 0), with the sums of `store_relu_grad`.

    Pixels at the same place in their cell of stride × stride meet the same taps. Tiling each such phase by itself
    spends no arithmetic on the taps that a strided convolution skips.
    """
    STRIDE: tl.constexpr = shape.STRIDE
    tile, start = program_tile(shape.CIN, blocks)
    rows, n = tile_rows(tile // (STRIDE * STRIDE), pixels, blocks.M), channels(start, blocks.N)
    filters += rows.group % filter_groups * (shape.COUT * shape.S * shape.S * shape.CIN)
    if shape.POINTWISE:
        total = tl.zeros((blocks.M, blocks.N), tl.float32)
        total = pointwise_gemm(total, grad, filters, rows, n, shape.COUT, shape.CIN, False, blocks)
    else:
        phase_y, phase_x = (tile // STRIDE % STRIDE).to(tl.int32), (tile % STRIDE).to(tl.int32)
        total = transposed_window_gemm(grad, filters, rows, n, phase_y, phase_x, shape, blocks)
        if STRIDE > 1:
            PH: tl.constexpr = (shape.H + STRIDE - 1) // STRIDE
            PW: tl.constexpr = (shape.W + STRIDE - 1) // STRIDE
            y, x = rows.index // PW % PH * STRIDE + phase_y, rows.index % PW * STRIDE + phase_x
            index = (rows.index // (PH * PW) * shape.H + y) * shape.W + x
            rows = Rows(tile, rows.group, index, rows.live & (y < shape.H) & (x < shape.W), rows.count)
            if shape.H % STRIDE + shape.W % STRIDE > 0:  # the last cells overhang the map
                total = tl.where(rows.live, total, 0.0)
    if bypass is not None:
        total += load_bypass(bypass, rows, n, BYPASS_STRIDE, shape)
    store_relu_grad(out, partials, total, relu_bwd, rows.group % norm_groups, rows, start, shape.CIN, blocks.REGISTERS)


@tilings(SQUARE, SMALL, LARGE)
def conv_input_grad(
    grad: Tensor,
    filters: Tensor,
    window: Window,
    size: list[int],
    bypass: Bypass,
    relu_bwd: ReluBackward,
    *,
    tiling: Tiling,
) -> ReluGrad:
    out, relu_bwd = new_maps(grad, (len(grad), filters.shape[4], *size)), dense(relu_bwd)
    shape, groups = ConvShape.of(out, filters.shape[1], window, bypass.stride > 1), group_count(filters, relu_bwd.stats)
    if (
        relu_bwd.mask is not None and relu_bwd.raw is not None and tiling in (SQUARE, LARGE)
    ):  # this epilogue would spill
        tiling = SQUARE._replace(registers=ALL_REGISTERS)
    summed = shape.CIN * (relu_bwd.raw is not None)
    options = fit(tiling, (LONGEST_SIDE, shape.CIN, shape.COUT), grad, out, filters, column_sums=summed)
    if summed and shape.POINTWISE and options["blocks"].K >= shape.COUT:
        options["num_warps"] = 8  # with no loop, ptxas starts the epilogue's loads at once, and four warps would spill
    blocks, cells = options["blocks"], pixel_count(out[:, :, :: window.stride, :: window.stride]) // groups
    tiles = groups * triton.cdiv(cells, blocks.M) * window.stride**2

    partials = new_relu_grad_partials(relu_bwd, tiles)
    args = dense(grad), dense(filters), dense(bypass.grad), relu_bwd, out, partials, cells, len(filters)
    grid = (tiles * triton.cdiv(shape.CIN, blocks.N),)
    launch(
        conv_input_grad_kernel,
        grid,
        *args,
        group_count(relu_bwd.stats),
        BYPASS_STRIDE=bypass.stride,
        shape=shape,
        **options,
    )
    return finish_relu_grad(out, partials, relu_bwd)
