"""The stem's norm, ReLU and 3×3, stride-2 max pool: the plain versions of `kernels/pool.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.kernels.bundles import SCALE, Normed, Pooled
from mid_fast.ops.choice.dispatch import kernel_op
from mid_fast.ops.common import as_maps, as_rows, channels_last
from mid_fast.ops.norm import norm_act, norm_input_grad


def _window_corners(pooled: Tensor) -> tuple[Tensor, Tensor]:
    top, left = (2 * torch.arange(size, device=pooled.device) - 1 for size in pooled.shape[2:])
    return top[:, None], left


@kernel_op("pool")
def norm_pool(x: Normed) -> Pooled:
    """The norm is monotonic, so the winners are found before it, and they alone are normalised."""
    assert x.stats is not None
    signed = as_rows(x.raw, x.stats.shape[0]) * x.stats[:, None, SCALE].sign().to(x.raw.dtype)
    _, index = F.max_pool2d(as_maps(signed, x.raw), 3, 2, 1, return_indices=True)
    raw = channels_last(x.raw.flatten(2).gather(2, index.flatten(2)).view(index.shape))
    (top, left), width = _window_corners(raw), x.raw.shape[3]
    winner = (index // width - top) * 3 + index % width - left
    return Pooled(norm_act(Normed(raw, x.stats), None).out, raw, channels_last(winner.to(torch.uint8)))


@kernel_op("pool")
def norm_pool_grad(grad: Tensor, winner: Tensor, x: Normed, d_affine: Tensor) -> Tensor:
    """The gradient of the norm's input, from `grad`, which has been through the pooled maps' gate."""
    top, left = _window_corners(grad)
    index = (top + winner // 3) * x.raw.shape[3] + left + winner % 3
    index = channels_last(index.clamp(0, x.raw[0, 0].numel() - 1))  # while kernels compile, `winner` is unwritten
    spread = torch.ops.aten.max_pool2d_with_indices_backward(grad, x.raw, [3, 3], [2, 2], [1, 1], [1, 1], False, index)
    return norm_input_grad(spread, x, d_affine)
