"""GEMMs that sum over pixels: a filter's gradient, and the moments behind a Gram matrix.

The sum is split into shares, enough to fill the GPU, whose parts `sums.py` then adds.
"""

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Moments, Window
from mid_fast.ops.kernel_lib.gemm import ConvShape, jit_gemm, program_tile
from mid_fast.ops.kernel_lib.launching import dense, launch, pixel_count
from mid_fast.ops.kernel_lib.sums import add_parts
from mid_fast.ops.kernel_lib.tiles import below, channels
from mid_fast.ops.kernel_lib.tiling import LARGE, Tiling, fit, tilings

_WAVE = 132  # the programs that run side by side: one on each of an H100's multiprocessors
_LEAST_FILL = 0.8
_LEAST_TRIPS = 8
_LEAST_LARGE_TRIPS = 32  # in a shorter share, a large tile costs more in partial sums than it saves in loads
_TILINGS = Tiling(128, 128, 64, 8, 4), Tiling(128, 64, 64, 4, 4), LARGE


@triton.jit
def share_of_pixels(pixels: tl.tensor, share: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    """The first of this program's pixels, their count, and the number of its part of the sum."""
    part, group = tl.program_id(1).to(INDEX), tl.program_id(2).to(INDEX)
    # It is never 0. Unless the compiler knows that, its way around the loop can make ptxas serialise the `wgmma`s.
    count = tl.maximum(tl.minimum(share, pixels - part * share).to(tl.int32), 1)
    return group * pixels + part * share, count, (group * tl.num_programs(1) + part).to(tl.int64)


@triton.jit
def store_part(
    out: tl.tensor, part: tl.tensor, total: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> None:
    """`m` is a column of row numbers, and `n` a row of column numbers."""
    tl.store(out + part * (M * N) + (m * N + n), total, below(m, M) & below(n, N))


@triton.jit
def add_column_sums(sums: tl.tensor, transposed: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Sums on the tensor cores, as a GEMM with ones. Each of the 16 columns of the result has the whole sum."""
    ones = tl.full((transposed.shape[1], 16), 1.0, transposed.dtype)
    return tl.dot(transposed, ones, sums, input_precision=PRECISION)


@triton.jit
def store_column_sums(out: tl.tensor, part: tl.tensor, sums: tl.tensor, m: tl.tensor, M: tl.constexpr) -> None:
    """Stores what `add_column_sums` gathered."""
    store_part(out, part, tl.sum(sums, 1, keep_dims=True) / 16, m, tl.zeros((1, 1), tl.int32), M, 1)


@triton.jit
def _load_under_taps(
    x: tl.tensor, pixel: tl.tensor, down: tl.tensor, across: tl.tensor, inside: tl.tensor,
    shape: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For a column of output pixels, the input at each column's tap. `x` is offset by the taps already."""
    if not shape.POINTWISE:
        if tl.int32 == INDEX:  # unsigned division by a constant is a multiplication and a shift
            pixel = pixel.to(tl.uint32)
        line = pixel // shape.OW
        top, left = (line % shape.OH * shape.STRIDE).to(tl.int32), (pixel % shape.OW * shape.STRIDE).to(tl.int32)
        if shape.PAD > 0:  # a negative number is a large unsigned one, and a select is cheaper than an `and`
            column = tl.where(inside & ((top + down).to(tl.uint32) < shape.H), left + across, -1)
            inside = column.to(tl.uint32) < shape.W
        if shape.STRIDE > 1 or shape.OH != shape.H:
            pixel = ((line // shape.OH).to(INDEX) * shape.H + top) * shape.W + left
    return tl.load(x + pixel.to(INDEX) * shape.CIN, inside, 0.0)


@jit_gemm
def conv_filter_grad_kernel(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, pixels: tl.int32, share: tl.int32, part_size: tl.int64,
    shape: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """out[m, tap, c] = Σ grad[pixel, m] · x[pixel · stride + tap − padding, c], over a share of a group's pixels."""
    TAP: tl.constexpr = shape.STACK * shape.CIN
    N: tl.constexpr = shape.S * shape.S * TAP
    tile, start = program_tile(N, blocks)
    first, count, part = share_of_pixels(pixels, share, blocks.INDEX)
    m, n, k = channels(tile * blocks.M, blocks.M), channels(start, blocks.N), tl.arange(0, blocks.K)[:, None]

    if TAP % blocks.N == 0:  # one tap for the whole tile, so that a pixel is tested once
        tap = start // TAP
    else:
        tap = n // TAP
    down, across = tap // shape.S - shape.PAD, tap % shape.S - shape.PAD
    a, b = grad + (first + k) * shape.COUT + m, x + (down * shape.W + across) * shape.CIN + n % shape.CIN
    if shape.STACK > 1:
        b += n // shape.CIN % shape.STACK * part_size

    # Every trip is masked. A ragged one by itself, outside the loop, would make ptxas serialise all the `wgmma`s.
    total = tl.zeros((blocks.M, blocks.N), tl.float32)
    for done in range(0, count, blocks.K):
        live = k < count - done
        g = tl.load(a + tl.cast(done, blocks.INDEX) * shape.COUT, live & below(m, shape.COUT), 0.0)
        values = _load_under_taps(b, first + done + k, down, across, live & below(n, N), shape, blocks.INDEX)
        total = tl.dot(tl.trans(g), values, total, input_precision=blocks.PRECISION)
    store_part(out, part, total, tl.trans(m), n, shape.COUT, N)


@jit_gemm
def pixel_moments_kernel(
    left: tl.tensor, right: tl.tensor, out: Moments, pixels: tl.int32, share: tl.int32,
    M: tl.constexpr, N: tl.constexpr, blocks: tl.constexpr,
) -> None:  # fmt: skip
    """Σ left[pixel, m] and Σ left[pixel, m] · right[pixel, n], over a share of a group's pixels."""
    tile, start = program_tile(N, blocks)
    first, count, part = share_of_pixels(pixels, share, blocks.INDEX)
    m, n, k = tile * blocks.M + tl.arange(0, blocks.M)[:, None], channels(start, blocks.N), tl.arange(0, blocks.K)
    # Transposed by its addresses: before sm_90, Triton does not pipeline a `tl.trans` that two GEMMs share.
    a, b = left + (first + k[None, :]) * M + m, right + (first + k[:, None]) * N + n
    total, sums = tl.zeros((blocks.M, blocks.N), tl.float32), tl.zeros((blocks.M, 16), tl.float32)
    for done in range(0, count, blocks.K):
        live, skip = k < count - done, tl.cast(done, blocks.INDEX)
        transposed = tl.load(a + skip * M, live[None, :] & below(m, M), 0.0)
        values = tl.load(b + skip * N, live[:, None] & below(n, N), 0.0)
        total = tl.dot(transposed, values, total, input_precision=blocks.PRECISION)
        sums = add_column_sums(sums, transposed, blocks.PRECISION)
    store_part(out.products, part, total, m, n, M, N)
    if start == 0:
        store_column_sums(out.sums, part, sums, m, M)


class Shares(NamedTuple):
    """A sum over each of `groups` of `pixels`, split into `parts` of `share` pixels."""

    tiles: int
    parts: int
    groups: int
    pixels: int
    share: int

    @classmethod
    def of(cls, maps: Tensor, groups: int, tiles: int, trip: int) -> "Shares":
        """For a result of that many `tiles`, whose loop takes `trip` pixels at a time."""
        pixels = pixel_count(maps) // groups
        # Every further share is more partial sums to write, so take the fewest waves that the shares nearly fill.
        programs = tiles * groups
        room = next(room for room in itertools.count(_WAVE, _WAVE) if room // programs * programs >= _LEAST_FILL * room)
        share = trip * max(triton.cdiv(pixels, trip * (room // programs)), _LEAST_TRIPS)
        return cls(tiles, triton.cdiv(pixels, share), groups, pixels, share)

    @property
    def grid(self) -> tuple[int, int, int]:
        """The launch's."""
        return self.tiles, self.parts, self.groups

    def new_parts(self, like: Tensor, *shape: int) -> Tensor:
        """Room for each part's partial sum of that shape."""
        return like.new_empty((self.groups, self.parts, *shape), dtype=torch.float32)


def _plan(
    tiling: Tiling, left: Tensor, right: Tensor, columns: int, groups: int, exact: bool = False
) -> tuple[Shares, dict[str, Any]]:
    """The shares and the launch options of leftᵀ · (that many columns made of `right`)."""
    options = fit(tiling, (left.shape[1], columns, tiling.k), left, right, exact=exact)
    m, n, k = options["blocks"][:3]
    shares = Shares.of(left, groups, triton.cdiv(left.shape[1], m) * triton.cdiv(columns, n), k)
    if m * n > 128 * 128 and shares.parts > 1 and shares.share < _LEAST_LARGE_TRIPS * k:
        return _plan(_TILINGS[0], left, right, columns, groups, exact)
    return shares, options


@tilings(*_TILINGS)
def conv_filter_grad(grad: Tensor, x: Tensor, window: Window, groups: int, *, tiling: Tiling) -> Tensor:
    shape = ConvShape.of(x, grad.shape[1], window)
    tap = shape.CIN * shape.STACK
    shares, options = _plan(tiling, grad, x, tap * shape.S**2, groups)
    parts = shares.new_parts(x, shape.COUT, shape.S, shape.S, tap)
    args = dense(grad), dense(x), parts, shares.pixels, shares.share, x.numel() // window.stack
    launch(conv_filter_grad_kernel, shares.grid, *args, shape=shape, **options)
    return add_parts(parts)[0]


@tilings(*_TILINGS)
def pixel_moments(left: Tensor, right: Tensor, groups: int, *, tiling: Tiling) -> Moments:
    m, n = left.shape[1], right.shape[1]
    # A variance is a small difference of these sums, so float32 never drops to TF32.
    shares, options = _plan(tiling, left, right, n, groups, exact=True)
    parts = Moments(shares.new_parts(left, m), shares.new_parts(left, m, n))
    args = dense(left), dense(right), parts, shares.pixels, shares.share
    launch(pixel_moments_kernel, shares.grid, *args, M=m, N=n, **options)
    return Moments(*add_parts(*parts))
