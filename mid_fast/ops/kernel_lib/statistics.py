"""A batch norm's statistics and affine gradient, from the tiles' partial sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops import bundles
from mid_fast.ops.bundles import ReluBackward, ReluGrad
from mid_fast.ops.kernel_lib.launching import group_count, launch, new_output, pixel_count
from mid_fast.ops.kernel_lib.sums import add_parts
from mid_fast.ops.kernel_lib.tiles import SHIFT, STATS_ROWS, below, store_stats

_CHANNELS = 8  # one 32-byte sector: narrow layers have the most tiles, and need the programs
_TILES = 256


@triton.jit
def _load_partials(
    partials: tl.tensor, tile: tl.tensor, tiles: tl.tensor, c: tl.tensor, ROW: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    slot = tl.program_id(1).to(tl.int64) * tiles + tile
    return tl.load(partials + (slot * 2 + ROW) * C + c[None, :], (tile < tiles) & below(c, C)[None, :], 0.0)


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
        total += _load_partials(partials, tile, tiles, c, 0, C) * _tile_sizes(tile, tiles, tiled, height)
    mean = tl.sum(total, 0) / pixels

    total = tl.zeros((TILES, WIDTH), tl.float32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        between = _load_partials(partials, tile, tiles, c, 0, C) - mean[None, :]
        total += between * between * _tile_sizes(tile, tiles, tiled, height)
        total += _load_partials(partials, tile, tiles, c, 1, C)
    _, beta = store_stats(stats, affine, group, mean, tl.sum(total, 0) / pixels, pixels, c, C)
    tl.store(stats + (group * STATS_ROWS + SHIFT) * C + c, beta, below(c, C))


def new_partials(maps: Tensor, tiles: int) -> Tensor:
    """Room for two sums of each tile and channel."""
    return maps.new_empty((tiles, 2, maps.shape[1]), dtype=torch.float32)


def finish_stats(partials: Tensor, raw: Tensor, affine: Tensor, groups: int, height: int) -> Tensor:
    """`raw` was cut into `groups`, and each into tiles of `height`. A shared norm spans several such groups."""
    norms, pixels, count = len(affine), pixel_count(raw), raw.shape[1]
    stats, grid = new_output(partials, (norms, bundles.STATS_ROWS, count)), (triton.cdiv(count, _CHANNELS), norms)
    sizes = len(partials) // norms, pixels // groups, height, pixels // norms
    launch(stats_kernel, grid, partials, affine.contiguous(), stats, *sizes, C=count, TILES=_TILES, WIDTH=_CHANNELS)
    return stats


def new_relu_grad_partials(relu_bwd: ReluBackward, tiles: int) -> tuple[Tensor | None, ...]:
    """Room for the sums that `store_relu_grad` makes, for each of the two norms before the ReLU that it has."""
    return tuple(None if raw is None else new_partials(raw, tiles) for raw in (relu_bwd.raw, relu_bwd.shortcut_raw))


def finish_relu_grad(grad: Tensor, partials: tuple[Tensor | None, ...], relu_bwd: ReluBackward) -> ReluGrad:
    """`grad`, with the affine gradients that the tiles' sums add up to."""
    groups = group_count(relu_bwd.stats)
    return ReluGrad(grad, *add_parts(*(each.unflatten(0, (groups, -1)) for each in partials if each is not None)))
