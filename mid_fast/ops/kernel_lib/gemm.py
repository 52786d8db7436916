"""The main loops of GEMMs whose rows are pixels. Nothing stands between a load and the tensor cores."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Window
from mid_fast.ops.kernel_lib.tiles import Rows, below

# One binary serves every batch, so that the pairs and the mixed images do not each compile their own.
jit_gemm = triton.jit(do_not_specialize=["pixels", "share", "filter_groups", "norm_groups"])


class ConvShape(NamedTuple):
    """A convolution, as its kernels see it. Each of the STACK parts of its input has CIN channels."""

    H: int
    W: int
    CIN: int
    OH: int
    OW: int
    COUT: int
    S: int
    STRIDE: int
    PAD: int
    STACK: int
    POINTWISE: bool  # a plain GEMM of pixels
    WHOLE_ROWS: bool  # with no padding, a row of the window is one unbroken span of memory, however few the channels

    @classmethod
    def of(cls, x: Tensor, outputs: int, window: Window, keep_size: bool = False) -> "ConvShape":
        """For the input `x` and that many output channels."""
        pointwise = window == Window(1)
        height, width = (1, 1) if pointwise and not keep_size else x.shape[2:]  # so that one binary serves all sizes
        sizes = height, width, x.shape[1], *window.output_size(height, width), outputs
        return cls(*sizes, *window, pointwise, window.padding == 0 and window.stack == 1)


@triton.jit
def program_tile(N: tl.constexpr, blocks: tl.constexpr) -> tl.tuple:
    """This program's tile of rows, and the first of its N columns.

    Neighbouring programs share their rows, so that all but one find them in the cache.
    """
    COLUMNS: tl.constexpr = (N + blocks.N - 1) // blocks.N
    return (tl.program_id(0) // COLUMNS).to(blocks.INDEX), tl.program_id(0) % COLUMNS * blocks.N


@triton.jit
def opaque(end: tl.tensor) -> tl.tensor:
    """`end`, for a grid of depth 1, in a form that keeps LLVM from unrolling a loop up to it, and spilling."""
    return end * tl.num_programs(2)


@triton.jit
def oriented(total: tl.tensor, blocks: tl.constexpr) -> tl.tensor:
    """Turns a tile of pixels × channels into the main loop's accumulator, and back."""
    if blocks.TRANSPOSED:
        total = tl.trans(total)
    return total


@triton.jit
def accumulate(total: tl.tensor, values: tl.tensor, weights: tl.tensor, blocks: tl.constexpr) -> tl.tensor:
    """total + values · weights, where `total` is `oriented`."""
    if blocks.TRANSPOSED:
        total = tl.dot(tl.trans(weights), tl.trans(values), total, input_precision=blocks.PRECISION)
    else:
        total = tl.dot(values, weights, total, input_precision=blocks.PRECISION)
    return total


@triton.jit
def pointwise_gemm(
    total: tl.tensor, x: tl.tensor, matrix: tl.tensor, rows: Rows, n: tl.tensor,
    K: tl.constexpr, N: tl.constexpr, TRANSPOSE: tl.constexpr, blocks: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """total + x · matrix for the columns `n`. The matrix is stored as (K, N) or, with TRANSPOSE, as (N, K)."""
    k = tl.arange(0, blocks.K)
    a = x + rows.index * K + k[None, :]
    if TRANSPOSE:
        b = matrix + n * K + k[:, None]
    else:
        b = matrix + k[:, None] * N + n
    total = oriented(total, blocks)
    for first in range(0, K if K <= blocks.K else opaque(K), blocks.K):
        real = below(first + k, K)
        values = tl.load(a + first, rows.live & real[None, :], 0.0)
        weights = tl.load(b + (first if TRANSPOSE else first * N), real[:, None] & below(n, N), 0.0)
        total = accumulate(total, values, weights, blocks)
    return oriented(total, blocks)


@triton.jit
def _divmod(number: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """Unsigned, which takes half the instructions."""
    quotient = (tl.cast(number, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def _bits_between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Bits low to high − 1, of the lowest 15."""
    return ((1 << tl.minimum(tl.maximum(high, 0), 15)) - 1) & (-1 << tl.minimum(tl.maximum(low, 0), 15))


@triton.jit
def _live_taps(y: tl.tensor, x: tl.tensor, live: tl.tensor, H: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Bit d says that row y + d is inside the map, and bit 16 + d that column x + d is."""
    y, x = y.to(tl.int32), x.to(tl.int32)
    return tl.where(live, _bits_between(-y, H - y) | _bits_between(-x, W - x) << 16, 0)


@triton.jit
def _has_tap(taps: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    return (~taps & (1 << down | 65536 << across)) == 0


@triton.jit
def window_gemm(
    x: tl.tensor, filters: tl.tensor, rows: Rows, n: tl.tensor, part_size: tl.tensor,
    shape: tl.constexpr, blocks: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Σ x[pixel · stride + tap − padding, c] · filters[n, tap, c], over taps and channels."""
    ACROSS: tl.constexpr = 1 if shape.WHOLE_ROWS else shape.S
    SPAN: tl.constexpr = shape.S * shape.CIN if shape.WHOLE_ROWS else shape.CIN
    CHUNKS: tl.constexpr = (SPAN + blocks.K - 1) // blocks.K
    SPANS: tl.constexpr = shape.S * ACROSS * shape.STACK

    top = rows.index // shape.OW % shape.OH * shape.STRIDE - shape.PAD
    left = rows.index % shape.OW * shape.STRIDE - shape.PAD
    taps, k = _live_taps(top, left, rows.live, shape.H, shape.W), tl.arange(0, blocks.K)
    a = x + ((rows.index // (shape.OH * shape.OW) * shape.H + top) * shape.W + left) * shape.CIN + k[None, :]
    b = filters + n * (SPANS * SPAN) + k[:, None]
    total = oriented(tl.zeros((blocks.M, blocks.N), tl.float32), blocks)
    for trip in range(opaque(SPANS * CHUNKS)):
        span, chunk = _divmod(trip, CHUNKS)
        tap, part = _divmod(span, shape.STACK)
        down, across = _divmod(tap, ACROSS)
        first = chunk * blocks.K
        real, offset = below(first + k, SPAN), (down * shape.W + across) * shape.CIN + first
        inside = rows.live if shape.WHOLE_ROWS else _has_tap(taps, down, across)
        if shape.STACK > 1:
            offset += part * part_size
        values = tl.load(a + offset, inside & real[None, :], 0.0)
        weights = tl.load(b + (span * SPAN + first), real[:, None] & below(n, shape.COUT), 0.0)
        total = accumulate(total, values, weights, blocks)
    return oriented(total, blocks)


@triton.jit
def transposed_window_gemm(
    grad: tl.tensor, filters: tl.tensor, cells: Rows, n: tl.tensor, phase_y: tl.tensor, phase_x: tl.tensor,
    shape: tl.constexpr, blocks: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Σ grad[(pixel + padding − tap) / stride, c] · filters[c, tap, n], over the taps that divide, and channels.

    The input is cut into cells of stride × stride, and the pixel is at (phase_y, phase_x) in its cell.
    """
    PH: tl.constexpr = (shape.H + shape.STRIDE - 1) // shape.STRIDE
    PW: tl.constexpr = (shape.W + shape.STRIDE - 1) // shape.STRIDE
    CHUNKS: tl.constexpr = (shape.COUT + blocks.K - 1) // blocks.K
    first_y, first_x = (phase_y + shape.PAD) % shape.STRIDE, (phase_x + shape.PAD) % shape.STRIDE
    taps_down, taps_across = tl.cdiv(shape.S - first_y, shape.STRIDE), tl.cdiv(shape.S - first_x, shape.STRIDE)

    # The outputs are walked forwards from the one that the last tap reaches, and so the filter backwards.
    top = cells.index // PW % PH + (phase_y + shape.PAD) // shape.STRIDE - taps_down + 1
    left = cells.index % PW + (phase_x + shape.PAD) // shape.STRIDE - taps_across + 1
    last_tap = (first_y + (taps_down - 1) * shape.STRIDE) * shape.S + first_x + (taps_across - 1) * shape.STRIDE
    taps, k = _live_taps(top, left, cells.live, shape.OH, shape.OW), tl.arange(0, blocks.K)
    a = grad + ((cells.index // (PH * PW) * shape.OH + top) * shape.OW + left) * shape.COUT + k[None, :]
    b = filters + (k[:, None] * shape.S * shape.S + last_tap) * shape.CIN + n
    total = oriented(tl.zeros((blocks.M, blocks.N), tl.float32), blocks)
    for trip in range(opaque(taps_down * taps_across * CHUNKS)):
        tap, chunk = _divmod(trip, CHUNKS)
        down, across = _divmod(tap, taps_across)
        first = chunk * blocks.K
        real = below(first + k, shape.COUT)
        offset = (down * shape.OW + across) * shape.COUT + first
        values = tl.load(a + offset, _has_tap(taps, down, across) & real[None, :], 0.0)
        offset = (first * shape.S * shape.S - (down * shape.S + across) * shape.STRIDE) * shape.CIN
        weights = tl.load(b + offset, real[:, None] & below(n, shape.CIN), 0.0)
        total = accumulate(total, values, weights, blocks)
    return oriented(total, blocks)
