"""Adds up the tiles' partial sums, in a fixed order and without atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.kernels import bundles
from mid_fast.kernels.bundles import Gate, Gated
from mid_fast.kernels.launching import launch, pixel_count
from mid_fast.kernels.tiles import INVERSE, SHIFT, STATS_ROWS, below, stats_row, store_stats

_CHANNELS = 8  # one 32-byte sector: narrow layers have the most tiles, and need the programs
_TILES = 256


@triton.jit
def _load_partials(
    partials: tl.tensor, tile: tl.tensor, tiles: tl.tensor, c: tl.tensor,
    ROW: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    slot = tl.program_id(1).to(tl.int64) * tiles + tile
    return tl.load(partials + (slot * ROWS + ROW) * C + c[None, :], (tile < tiles) & below(c, C)[None, :], 0.0)


@triton.jit
def _tile_sizes(tile: tl.tensor, tiles: tl.tensor, tiled: tl.tensor, height: tl.tensor) -> tl.tensor:
    return tl.where(tile < tiles, tl.minimum(tiled - tile % tl.cdiv(tiled, height) * height, height), 0).to(tl.float32)


@triton.jit(do_not_specialize=["tiles", "tiled", "height", "pixels"])
def stats_kernel(
    partials: tl.tensor, affine: tl.tensor, stats: tl.tensor,
    tiles: tl.int32, tiled: tl.int32, height: tl.int32, pixels: tl.int32,
    C: tl.constexpr, TILES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Chan's rule: variance = Σ (a tile's squares + its size · (its mean − the mean)²) / pixels."""
    group, c = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((TILES, WIDTH), tl.float32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        total += _load_partials(partials, tile, tiles, c, 0, 2, C) * _tile_sizes(tile, tiles, tiled, height)
    mean = tl.sum(total, 0) / pixels

    total = tl.zeros((TILES, WIDTH), tl.float32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        between = _load_partials(partials, tile, tiles, c, 0, 2, C) - mean[None, :]
        total += between * between * _tile_sizes(tile, tiles, tiled, height)
        total += _load_partials(partials, tile, tiles, c, 1, 2, C)
    _, beta = store_stats(stats, affine, group, mean, tl.sum(total, 0) / pixels, pixels, c, C)
    tl.store(stats + (group * STATS_ROWS + SHIFT) * C + c, beta, below(c, C))


@triton.jit(do_not_specialize=["tiles"])
def affine_grad_kernel(
    partials: tl.tensor, stats: tl.tensor, d_affine: tl.tensor, tiles: tl.int32,
    ROW: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr, TILES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """dγ = Σ g ∘ (raw − mean) / σ, from row ROW of the partial sums, and dβ = Σ g, from row 0."""
    group, c = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    sums, products = tl.zeros((TILES, WIDTH), tl.float32), tl.zeros((TILES, WIDTH), tl.float32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        sums += _load_partials(partials, tile, tiles, c, 0, ROWS, C)
        products += _load_partials(partials, tile, tiles, c, ROW, ROWS, C)
    out = d_affine + 2 * group * C + c
    tl.store(out, tl.sum(products, 0) * stats_row(stats, group, INVERSE, c, C), below(c, C))
    tl.store(out + C, tl.sum(sums, 0), below(c, C))


def _over_channels(partials: Tensor, groups: int) -> tuple[tuple[int, int], dict[str, Any]]:
    channels = partials.shape[2]
    return (triton.cdiv(channels, _CHANNELS), groups), {"C": channels, "TILES": _TILES, "WIDTH": _CHANNELS}


def new_partials(maps: Tensor, tiles: int, rows: int = 2) -> Tensor:
    """Room for that many sums of each tile and channel."""
    return maps.new_empty((tiles, rows, maps.shape[1]), dtype=torch.float32)


def finish_stats(partials: Tensor, raw: Tensor, affine: Tensor, groups: int, height: int) -> Tensor:
    """`raw` was cut into `groups`, and each into tiles of `height`. A shared norm spans several such groups."""
    norms, pixels = len(affine), pixel_count(raw)
    stats, (grid, options) = (
        partials.new_empty(norms, bundles.STATS_ROWS, raw.shape[1]),
        _over_channels(partials, norms),
    )
    sizes = len(partials) // norms, pixels // groups, height, pixels // norms
    launch(stats_kernel, grid, partials, affine.contiguous(), stats, *sizes, **options)
    return stats


def new_gate_partials(gate: Gate, tiles: int) -> Tensor | None:
    """Room for the sums that `store_gated` makes, if the gate has a norm."""
    return None if gate.raw is None else new_partials(gate.raw, tiles, 2 if gate.shortcut_raw is None else 3)


def finish_gate(grad: Tensor, partials: Tensor | None, gate: Gate) -> Gated:
    """`grad`, with the affine gradients that the tiles' sums add up to."""

    def finish(stats: Tensor | None, row: int) -> Tensor | None:
        if stats is None or partials is None:
            return None
        d_affine, (grid, options) = stats.new_empty(len(stats), 2, stats.shape[2]), _over_channels(partials, len(stats))
        args = partials, stats, d_affine, len(partials) // len(stats)
        launch(affine_grad_kernel, grid, *args, ROW=row, ROWS=partials.shape[1], **options)
        return d_affine

    return Gated(grad, finish(gate.stats, 1), finish(gate.shortcut_stats, 2))
