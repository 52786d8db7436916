"""The stem's norm, ReLU and 3×3, stride-2 max pool."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    Comparison,
    Comparisons,
    close,
    widened,
)
from mid_fast.ops.bundles import (
    SCALE,
    Activation,
    Normed,
    Pooled,
)
from mid_fast.ops.common import as_maps, as_rows, channels_last
from mid_fast.ops.norm import (
    norm_act,
    norm_input_grad,
    norm_terms,
)


def _kernels() -> ModuleType:
    from mid_fast.fused.ops import stem_kernels  # imports Triton

    return stem_kernels


def _window_corners(pooled: Tensor) -> tuple[Tensor, Tensor]:
    top, left = (2 * torch.arange(size, device=pooled.device) - 1 for size in pooled.shape[2:])
    return top[:, None], left


@kernel_op(lambda: _kernels().norm_pool)
def norm_pool(x: Normed) -> Pooled:
    """The norm is monotonic, so the winners are found before it, and they alone are normalised."""
    assert x.stats is not None
    signed = as_rows(x.raw, x.stats.shape[0]) * x.stats[:, None, SCALE].sign().to(x.raw.dtype)
    _, index = F.max_pool2d(as_maps(signed, x.raw), 3, 2, 1, return_indices=True)
    raw = channels_last(x.raw.flatten(2).gather(2, index.flatten(2)).view(index.shape))
    (top, left), width = _window_corners(raw), x.raw.shape[3]
    winner = (index // width - top) * 3 + index % width - left
    return Pooled(norm_act(Normed(raw, x.stats), None).out, raw, channels_last(winner.to(torch.uint8)))


@kernel_op(lambda: _kernels().norm_pool_grad)
def norm_pool_grad(grad: Tensor, winner: Tensor, x: Normed, d_affine: Tensor) -> Tensor:
    """The gradient of the norm's input, from `grad`, which has been through the pooled maps' ReLU backward."""
    top, left = _window_corners(grad)
    index = (top + winner // 3) * x.raw.shape[3] + left + winner % 3
    index = channels_last(index.clamp(0, x.raw[0, 0].numel() - 1))  # while kernels compile, `winner` is unwritten
    spread = torch.ops.aten.max_pool2d_with_indices_backward(grad, x.raw, [3, 3], [2, 2], [1, 1], [1, 1], False, index)
    return norm_input_grad(spread, x, d_affine)


@kernel_op(lambda: _kernels().space_to_depth)
def space_to_depth(images: Tensor, padding: int) -> Tensor:
    """(N, 3, H, W), padded, as (N, 16, ⌈H / 2⌉ + padding, ⌈W / 2⌉ + padding): cells of 2×2 pixels of 4 channels."""
    height, width = images.shape[2:]
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 1, padding, padding + width % 2, padding, padding + height % 2))
    cells = padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)
    return channels_last(cells.permute(0, 3, 1, 2))


@norm_pool.checked_by
def _check_norm_pool(result: Pooled, x: Normed) -> Comparisons:
    exact = norm_pool.reference(widened(x))
    yield Comparison("the winners' values", result.raw, exact.raw)
    yield Comparison("the winners", result.winner, exact.winner)
    yield from norm_act.check(Activation(result.out), Normed(result.raw, x.stats), None)


@norm_pool_grad.checked_by
def _check_norm_pool_grad(result: Tensor, grad: Tensor, winner: Tensor, x: Normed, d_affine: Tensor) -> Comparisons:
    grad, x, d_affine = widened((grad, x, d_affine))
    terms = norm_pool_grad.reference(grad.abs(), winner, norm_terms(x), -d_affine.abs())
    yield close("the gradient", result, norm_pool_grad.reference(grad, winner, x, d_affine), terms)


@space_to_depth.checked_by
def _check_space_to_depth(result: Tensor, *args: Any) -> Comparisons:
    yield Comparison("the output", result, space_to_depth.reference(*args))
