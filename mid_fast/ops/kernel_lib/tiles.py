"""The pieces that kernels share, on one tile of pixels × channels. A pointer that is None switches its part off."""

from typing import NamedTuple

import triton
import triton.language as tl

from mid_fast.ops import bundles

MEAN, VARIANCE, SCALE, SHIFT, INVERSE, STATS_ROWS, EPS = map(
    tl.constexpr,
    (bundles.MEAN, bundles.VARIANCE, bundles.SCALE, bundles.SHIFT, bundles.INVERSE, bundles.STATS_ROWS, bundles.EPS),
)


class Rows(NamedTuple):
    """A tile's pixels. A tile never straddles two groups."""

    tile: tl.tensor  # its number, under which its partial sums are stored
    group: tl.tensor
    index: tl.tensor  # a column of pixel numbers
    live: tl.tensor  # which of them exist
    count: tl.tensor  # and how many


@triton.jit
def tile_rows(tile: tl.tensor, pixels: tl.tensor, HEIGHT: tl.constexpr) -> Rows:
    """The rows of tile number `tile`, where each group has that many `pixels`."""
    tiles = tl.cdiv(pixels, HEIGHT)
    group, first = tile // tiles, tile % tiles * HEIGHT
    within = first + tl.arange(0, HEIGHT)[:, None]
    return Rows(tile, group, group * pixels + within, within < pixels, tl.minimum(pixels - first, HEIGHT))


@triton.jit
def channels(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A row of channel numbers, from `start`."""
    return start + tl.arange(0, WIDTH)[None, :]


@triton.jit
def below(index: tl.tensor, END: tl.constexpr) -> tl.tensor:
    """index < END for an aligned block of indices that starts below END. Where no block is ragged, it costs nothing."""
    if END // index.numel * index.numel == END:
        inside = tl.full(index.shape, 1, tl.int1)
    else:
        inside = index < END
    return inside


@triton.jit
def rounded_for(out: tl.tensor, value: tl.tensor) -> tl.tensor:
    """`value` in the dtype that `out` points to."""
    return value.to(out.dtype.element_ty)


@triton.jit
def load_operand(x: tl.tensor, rows: Rows, c: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A tile of (pixels, C) maps in their own dtype, with 0 outside them."""
    return tl.load(x + rows.index * C + c, rows.live & below(c, C), 0.0)


@triton.jit
def load_tile(x: tl.tensor, rows: Rows, c: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`load_operand`, in float32."""
    return load_operand(x, rows, c, C).to(tl.float32)


@triton.jit
def store_tile(out: tl.tensor, value: tl.tensor, rows: Rows, c: tl.tensor, C: tl.constexpr) -> None:
    """Rounds the tile, and stores what lies inside the maps."""
    tl.store(out + rows.index * C + c, rounded_for(out, value), rows.live & below(c, C))


@triton.jit
def stats_row(stats: tl.tensor, group: tl.tensor, ROW: tl.constexpr, c: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """One row of a group's stats, at the channels `c`."""
    return tl.load(stats + (group * STATS_ROWS + ROW) * C + c, below(c, C), 0.0)


@triton.jit
def _load_deviation(
    raw: tl.tensor, stats: tl.tensor, group: tl.tensor, rows: Rows, c: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return load_tile(raw, rows, c, C) - stats_row(stats, group, MEAN, c, C)


@triton.jit
def load_norm(stats: tl.tensor, group: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A group's mean, scale and shift, at the channels `c`."""
    mean = stats_row(stats, group, MEAN, c, C)
    return mean, stats_row(stats, group, SCALE, c, C), stats_row(stats, group, SHIFT, c, C)


@triton.jit
def normalised(raw: tl.tensor, norm: tl.tuple) -> tl.tensor:
    """(raw − mean) · scale + shift."""
    # The mean comes off first: x·scale + constant would lose a small spread beside a large mean.
    return (raw - norm[0]) * norm[1] + norm[2]


@triton.jit
def relu(value: tl.tensor) -> tl.tensor:
    """max(value, 0), which keeps a NaN."""
    return tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _mask_bytes(mask: tl.tensor, rows: Rows, start: tl.tensor, C: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    byte = channels(tl.multiple_of(start // 8, WIDTH // 8), WIDTH // 8)
    return mask + rows.index * ((C + 7) // 8) + byte, rows.live & below(byte, (C + 7) // 8)


@triton.jit
def store_activation(
    out: tl.tensor, mask: tl.tensor, total: tl.tensor, rows: Rows, start: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Stores and returns relu(total), rounded. The tile's first channel is `start`."""
    HEIGHT: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    value = rounded_for(out, relu(total))
    store_tile(out, value, rows, channels(start, WIDTH), C)
    if mask is not None:
        bits = tl.where(tl.reshape(value, (HEIGHT, WIDTH // 8, 8)) > 0, 1 << tl.arange(0, 8)[None, None, :], 0)
        pointers, inside = _mask_bytes(mask, rows, start, C, WIDTH)
        tl.store(pointers, tl.sum(bits, 2).to(tl.uint8), inside)
    return value


@triton.jit
def _store_sum(partials: tl.tensor, row: tl.tensor, sums: tl.tensor, c: tl.tensor, C: tl.constexpr) -> None:
    tl.store(partials + row * C + c, sums, below(c, C))


@triton.jit
def store_moments(partials: tl.tensor, value: tl.tensor, rows: Rows, c: tl.tensor, C: tl.constexpr) -> None:
    """The tile's mean, and its squared deviations from that mean. `value` is 0 in the dead rows."""
    mean = tl.sum(value, 0, keep_dims=True) / rows.count
    live = tl.arange(0, value.shape[0])[:, None] < rows.count  # `rows.live` would take more registers
    deviation = tl.where(live, value - mean, 0.0)
    _store_sum(partials, 2 * rows.tile, mean, c, C)
    _store_sum(partials, 2 * rows.tile + 1, tl.sum(deviation * deviation, 0, keep_dims=True), c, C)


@triton.jit
def _store_affine_grad(
    partials: tl.tensor, grad: tl.tensor, deviation: tl.tensor, stats: tl.tensor, group: tl.tensor, tile: tl.tensor,
    c: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """The tile's share of dγ = Σ grad ∘ (raw − mean) / σ and of dβ = Σ grad."""
    g = grad.to(tl.float32)
    d_gamma, d_beta = tl.split(tl.sum(tl.join(g * deviation, g), 0, keep_dims=True))
    _store_sum(partials, 2 * tile, d_gamma * stats_row(stats, group, INVERSE, c, C), c, C)
    _store_sum(partials, 2 * tile + 1, d_beta, c, C)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """Its left and its right columns."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def has_right_half(start: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Whether that half of a tile starts inside the maps, as `below` takes for granted."""
    if C // WIDTH * WIDTH == C:
        inside = True
    else:
        inside = start + WIDTH // 2 < C
    return inside


@triton.jit
def store_relu_grad(
    out: tl.tensor, partials: tl.tuple, grad: tl.tensor, relu_bwd: bundles.ReluBackward, group: tl.tensor,
    rows: Rows, start: tl.tensor, C: tl.constexpr, REGISTERS: tl.constexpr = 255,
) -> None:  # fmt: skip
    """Stores g = grad ∘ (the ReLU's input > 0), and the tile's share of dγ and dβ of the norms before the ReLU.

    `grad` is 0 in the dead rows. `group` is the tile's in the gate's stats. A tile whose sums would not fit in a
    thread's `REGISTERS` is done in halves.
    """
    grad = rounded_for(out, grad)  # first, which halves the registers that it takes
    if (relu_bwd.raw is not None or relu_bwd.mask is not None) and grad.numel > 64 * (REGISTERS + 1):
        left, right = halves(grad)
        store_relu_grad(out, partials, left, relu_bwd, group, rows, start, C, REGISTERS)
        if has_right_half(start, grad.shape[1], C):
            store_relu_grad(out, partials, right, relu_bwd, group, rows, start + left.shape[1], C, REGISTERS)
    else:
        _store_relu_grad(out, partials, grad, relu_bwd, group, rows, start, C)


@triton.jit
def _store_relu_grad(
    out: tl.tensor, partials: tl.tuple, grad: tl.tensor, relu_bwd: bundles.ReluBackward, group: tl.tensor,
    rows: Rows, start: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = grad.shape[1]
    c = channels(start, WIDTH)
    if relu_bwd.raw is not None:
        deviation = _load_deviation(relu_bwd.raw, relu_bwd.stats, group, rows, c, C)
    if relu_bwd.mask is not None:
        pointers, inside = _mask_bytes(relu_bwd.mask, rows, start, C, WIDTH)
        bits = tl.load(pointers, inside, 0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8)[None, None, :])
        grad = tl.where(tl.reshape(bits, grad.shape) != 0, grad, 0.0)
    elif relu_bwd.raw is not None:
        _, scale, shift = load_norm(relu_bwd.stats, group, c, C)
        grad = tl.where(deviation * scale + shift > 0, grad, 0.0)
    store_tile(out, grad, rows, c, C)

    if relu_bwd.raw is not None:
        _store_affine_grad(partials[0], grad, deviation, relu_bwd.stats, group, rows.tile, c, C)
    if relu_bwd.shortcut_raw is not None:
        deviation = _load_deviation(relu_bwd.shortcut_raw, relu_bwd.shortcut_stats, group, rows, c, C)
        _store_affine_grad(partials[1], grad, deviation, relu_bwd.shortcut_stats, group, rows.tile, c, C)


@triton.jit
def load_raw_grad(
    g: tl.tensor, normed: bundles.Normed, d_affine: tl.tensor, pixels: tl.tensor, rows: Rows, c: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of a norm's input, scale · (g − (dβ + dγ · x̂) / pixels), from `g`, that of its output."""
    d_gamma = tl.load(d_affine + 2 * rows.group * C + c, below(c, C), 0.0)
    d_beta = tl.load(d_affine + (2 * rows.group + 1) * C + c, below(c, C), 0.0)
    slope = d_gamma * stats_row(normed.stats, rows.group, INVERSE, c, C) / pixels
    deviation = _load_deviation(normed.raw, normed.stats, rows.group, rows, c, C)
    return stats_row(normed.stats, rows.group, SCALE, c, C) * (g - d_beta / pixels - slope * deviation)


@triton.jit
def store_stats(
    stats: tl.tensor, affine: tl.tensor, group: tl.tensor, mean: tl.tensor, variance: tl.tensor, pixels: tl.tensor,
    c: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Stores all of a norm's stats but the SHIFT, from the biased `variance`. Returns the scale and β."""
    inside, out = below(c, C), stats + group * STATS_ROWS * C + c
    inverse = tl.rsqrt(variance + EPS)
    scale = inverse * tl.load(affine + 2 * group * C + c, inside, 0.0)
    tl.store(out + MEAN * C, mean, inside)
    tl.store(out + VARIANCE * C, variance * pixels / tl.maximum(pixels - 1, 1), inside)
    tl.store(out + SCALE * C, scale, inside)
    tl.store(out + INVERSE * C, inverse, inside)
    return scale, tl.load(affine + (2 * group + 1) * C + c, inside, 0.0)
