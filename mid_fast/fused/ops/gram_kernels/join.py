"""The end of a bottleneck block, forward and backward, with its norms folded into the weights by `gram.py`."""

import triton
import triton.language as tl
from torch import Tensor

from mid_fast.fused.ops.gram_kernels.norm import BOOST
from mid_fast.ops.bundles import Activation, Bypass, ReluBackward, ReluGrad, Term, Window
from mid_fast.ops.conv_kernels import conv_input_grad
from mid_fast.ops.kernel_lib.gemm import jit_gemm, pointwise_gemm, program_tile
from mid_fast.ops.kernel_lib.launching import dense, launch, new_maps, pixel_count
from mid_fast.ops.kernel_lib.statistics import finish_relu_grad, new_relu_grad_partials
from mid_fast.ops.kernel_lib.tiles import (
    SHIFT,
    Rows,
    below,
    channels,
    halves,
    has_right_half,
    load_tile,
    stats_row,
    store_activation,
    store_relu_grad,
    tile_rows,
)
from mid_fast.ops.kernel_lib.tiling import LARGE, LONGEST_SIDE, SMALL, SQUARE, Tiling, fit, tilings
from mid_fast.ops.norm_kernels import new_activation


@triton.jit
def _add_matmul(
    total: tl.tensor, term: Term, rows: Rows, n: tl.tensor, K: tl.constexpr, N: tl.constexpr, blocks: tl.constexpr
) -> tl.tensor:
    return pointwise_gemm(total, term.x, term.filters + rows.group * N * K, rows, n, K, N, True, blocks)


@triton.jit
def _store_sum(
    total: tl.tensor, main: Term, shortcut: Term, result: Activation, rows: Rows, start: tl.tensor, N: tl.constexpr
) -> None:
    if total.numel > (16384 if shortcut.filters is None else 8192):  # more at once would spill
        left, right = halves(total)
        _store_sum(left, main, shortcut, result, rows, start, N)
        if has_right_half(start, total.shape[1], N):
            _store_sum(right, main, shortcut, result, rows, start + left.shape[1], N)
    else:
        n = channels(start, total.shape[1])
        bias = stats_row(main.stats, rows.group, SHIFT, n, N)
        if shortcut.filters is None:
            total += load_tile(shortcut.x, rows, n, N)
        else:
            bias += stats_row(shortcut.stats, rows.group, SHIFT, n, N)
        store_activation(result.out, result.mask, total + bias, rows, start, N)


@jit_gemm
def gram_join_kernel(
    main: Term, shortcut: Term, result: Activation, pixels: tl.int32,
    K: tl.constexpr, SHORTCUT_K: tl.constexpr, N: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """out = relu(X Aᵀ + bias + the shortcut), which is either maps or another such GEMM."""
    tile, start = program_tile(N, blocks)
    rows, n = tile_rows(tile, pixels, blocks.M), channels(start, blocks.N)
    total = _add_matmul(tl.zeros((blocks.M, blocks.N), tl.float32), main, rows, n, K, N, blocks)
    if shortcut.filters is not None:
        total = _add_matmul(total, shortcut, rows, n, SHORTCUT_K, N, blocks)
    _store_sum(total, main, shortcut, result, rows, start, N)


@tilings(SQUARE, SMALL, LARGE)
def gram_join(main: Term, shortcut: Term, *, tiling: Tiling) -> Activation:
    assert main.filters is not None
    groups, n, k = main.filters.shape
    result, pixels = new_activation(main.x, n, masked=True), pixel_count(main.x) // groups
    options = fit(tiling, (LONGEST_SIDE, n, k), main.x, shortcut.x, result.out)
    grid = (groups * triton.cdiv(pixels, options["blocks"].M) * triton.cdiv(n, options["blocks"].N),)
    sizes = {"K": k, "SHORTCUT_K": shortcut.x.shape[1], "N": n}
    launch(gram_join_kernel, grid, dense(main), dense(shortcut), result, pixels, **sizes, **options)
    return result


# Small tiles and long trips: the result is small, and its sum runs over all the output channels.
@tilings(Tiling(64, 32, 128, 4, 4), Tiling(64, 64, 128, 4, 3))
def gram_correction(feedback: Tensor, filters: Tensor, *, tiling: Tiling) -> Tensor:
    """As the input gradient of a 1×1 convolution, with the feedback's rows for pixels."""
    pixels, filters = feedback.mT[..., None], filters[:, :, None, None]
    result = conv_input_grad(
        pixels, filters, Window(1), list(pixels.shape[2:]), Bypass(), ReluBackward(), tiling=tiling
    )
    return result.grad[..., 0].mT


@jit_gemm
def gram_input_grad_kernel(
    grad: tl.tensor, x: tl.tensor, filters: tl.tensor, correction: tl.tensor, relu_bwd: ReluBackward,
    out: tl.tensor, partials: tl.tuple, pixels: tl.int32, K: tl.constexpr, N: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """out = (D A + [X, 1] · correction / BOOST) ∘ (the ReLU's input > 0), with the sums of `store_relu_grad`."""
    tile, start = program_tile(N, blocks)
    rows, n = tile_rows(tile, pixels, blocks.M), channels(start, blocks.N)
    correction += rows.group * (N + 1) * N
    total = pointwise_gemm(tl.zeros((blocks.M, blocks.N), tl.float32), x, correction, rows, n, N, N, False, blocks)
    offset = tl.load(correction + N * N + n, below(n, N), 0.0).to(tl.float32)
    total = tl.where(rows.live, (total + offset) * (1 / BOOST), 0.0)
    total = pointwise_gemm(total, grad, filters + rows.group * K * N, rows, n, K, N, False, blocks)
    store_relu_grad(out, partials, total, relu_bwd, rows.group, rows, start, N, blocks.REGISTERS)


@tilings(SQUARE, SMALL, LARGE)
def gram_input_grad(
    grad: Tensor, x: Tensor, filters: Tensor, correction: Tensor, relu_bwd: ReluBackward, *, tiling: Tiling
) -> ReluGrad:
    groups, k, n = filters.shape
    out, relu_bwd, pixels = new_maps(x, x.shape), dense(relu_bwd), pixel_count(x) // groups
    options = fit(tiling, (LONGEST_SIDE, n, n), grad, x, column_sums=n * (relu_bwd.raw is not None))
    tiles = groups * triton.cdiv(pixels, options["blocks"].M)
    partials = new_relu_grad_partials(relu_bwd, tiles)
    args = *map(dense, (grad, x, filters, correction)), relu_bwd, out, partials, pixels
    launch(gram_input_grad_kernel, (tiles * triton.cdiv(n, options["blocks"].N),), *args, K=k, N=n, **options)
    return finish_relu_grad(out, partials, relu_bwd)
