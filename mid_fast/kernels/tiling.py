"""How a product is cut into tiles. A launcher lists its tilings; the tuner times them, and the first serves untuned."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.kernels.bundles import uses_tf32

_MOST_FOR_INT32 = 1 << 30  # elements, which leaves room for offsets that overshoot a map
_LEAST = 16  # the tensor cores' smallest side
_ALL_REGISTERS = 255  # left to itself, ptxas spills a few values to stay at a round number
# The least that a card gives a program. Such cards keep one stage in registers; sm_90 does not, but has 227 KiB.
_SHARED_BYTES = 99 * 1024


class Tiling(NamedTuple):
    """The largest tile of an (m, k) × (k, n) product."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


class Blocks(NamedTuple):
    """A tiling fitted to one product, as its kernel sees it."""

    M: int
    N: int
    K: int
    PRECISION: str  # of float32 operands
    INDEX: Any  # the dtype of offsets
    STAGES: int


def tilings(*options: Tiling) -> Callable[[Any], Any]:
    """Gives a launcher the tilings that the tuner is to choose among."""

    def attach(launcher: Any) -> Any:
        launcher.tilings = options
        return launcher

    return attach


def fit(tiling: Tiling, sides: tuple[int, int, int], *tensors: Tensor, exact: bool = False) -> dict[str, Any]:
    """The launch options for a product whose m, n and k are `sides`. The first of `tensors` is an operand.

    Float32 operands follow cuDNN's TF32 switch, unless `exact`.
    """
    # Float32 has twice the bytes, and channels that do not fill a vector are gathered one by one with an address
    # each. Both need smaller tiles to stay in the registers.
    awkward = tensors[0].dtype == torch.float32 or any(side % 8 for side in sides)
    most = (64, 64, 32) if awkward else tiling[:3]
    m, n, k = (max(min(block, triton.next_power_of_2(side)), _LEAST) for block, side in zip(most, sides, strict=True))
    split = tensors[0].dtype == torch.float32 and (exact or not uses_tf32(torch.float32))
    index = tl.int64 if max(tensor.numel() for tensor in tensors) >= _MOST_FOR_INT32 else tl.int32
    stages = min(tiling.stages, 1 + _SHARED_BYTES // ((m + n) * k * tensors[0].element_size()))
    return {
        "blocks": Blocks(m, n, k, "tf32x3" if split else "tf32", index, stages),
        "maxnreg": _ALL_REGISTERS,
        "num_warps": tiling.warps if (m, n) == tiling[:2] else 4,
        "num_stages": stages,
    }
