"""A 3×3 convolution in 25 products for each 3×3 of outputs, in place of 81: Winograd's F(3×3, 3×3), as torch products.

A CPU runs this network at its arithmetic limit, so only less arithmetic makes it faster.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_CHANNELS = 256  # with fewer, the transforms cost as much as the products saved


def _evaluation(terms: int) -> np.ndarray:
    """Evaluates a polynomial of that many terms at 0, 1, -1, 2 and infinity."""
    return np.vstack([np.vander([0, 1, -1, 2], terms, increasing=True), np.eye(terms)[-1]])


# Along both axes: (25, 9) for filters and outputs, and (25, 25) for inputs.
_SMALL, _INPUT = (torch.from_numpy(np.kron(m, m)).float() for m in (_evaluation(3), np.linalg.inv(_evaluation(5)).T))


def suits(filters: Tensor, stride: int, dtype: torch.dtype) -> bool:
    """Whether (Cout, S, S, Cin) `filters`, padded by 1, are faster this way."""
    outputs, size, _, inputs = filters.shape
    return (
        filters.is_cpu
        and dtype == torch.float32
        and (size, stride) == (3, 1)
        and min(outputs, inputs) >= _LEAST_CHANNELS
    )


def _transformed(filters: Tensor) -> Tensor:
    """(Cout, 3, 3, Cin) → (25, Cin, Cout)."""
    return (_SMALL @ filters.permute(1, 2, 0, 3).reshape(9, -1)).view(25, len(filters), -1).mT


def _tiles(x: Tensor, border: int) -> Tensor:
    """(N, C, H, W) → (25, tiles, C): each 3×3 tile, with a border of 1 for inputs and of 0 for outputs."""
    _, channels, height, width = x.shape
    side = 3 + 2 * border
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, border, border + -width % 3, border, border + -height % 3))
    tiles = padded.unfold(1, side, 3).unfold(2, side, 3).permute(4, 5, 0, 1, 2, 3).reshape(side * side, -1)
    return ((_INPUT if border else _SMALL) @ tiles).view(25, -1, channels)


def _convolve_transformed(x: Tensor, filters: Tensor) -> Tensor:
    count, _, height, width = x.shape
    down, across = -(-height // 3), -(-width // 3)
    blocks = (_SMALL.T @ (_tiles(x, 1) @ filters).flatten(1)).view(3, 3, count, down, across, -1)
    y = blocks.permute(2, 3, 0, 4, 1, 5).reshape(count, 3 * down, 3 * across, -1)
    return y[:, :height, :width].contiguous().permute(0, 3, 1, 2)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(x, filters)
        return _convolve_transformed(x, _transformed(filters))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, filters = ctx.saved_tensors
        d_x = _convolve_transformed(grad, _transformed(filters.flip(1, 2)).mT)
        d_filters = _SMALL.T @ (_tiles(grad, 0).mT @ _tiles(x, 1)).flatten(1)
        return d_x, d_filters.view(3, 3, len(filters), -1).permute(2, 0, 1, 3)


def convolve(x: Tensor, filters: Tensor) -> Tensor:
    """(N, Cin, H, W) and (Cout, 3, 3, Cin) → (N, Cout, H, W), with both gradients."""
    return _Convolve.apply(x, filters)
