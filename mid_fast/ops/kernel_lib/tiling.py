"""How a GEMM is cut into tiles. A launcher lists its tilings, and the tuner times them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import uses_tf32

LONGEST_SIDE = 256
ALL_REGISTERS = 255  # left to itself, ptxas spills a few values to stay at a round number
_MOST_FOR_INT32 = 1 << 30  # elements, which leaves room for offsets that overshoot a map
_LEAST = 16  # the tensor cores' smallest side
# Other GPUs than sm_90 may give a program as little as this, but keep one of the stages in the registers.
_SHARED_BYTES, _SM_90_SHARED_BYTES = 99 * 1024, 227 * 1024


class Tiling(NamedTuple):
    """The largest tile of an (m, k) × (k, n) GEMM."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    registers: int = ALL_REGISTERS  # of a thread, on sm_90


# Two such programs share an sm_90 multiprocessor, so that one's epilogue overlaps the other's main loop.
SQUARE = Tiling(128, 128, 64, 8, 3, registers=128)
# A quarter less traffic through L2. It is 256×128 for a narrow result, and 128×128 on other GPUs than sm_90.
LARGE = Tiling(128, LONGEST_SIDE, 64, 8, 4)
SMALL = Tiling(128, 64, 64, 4, 3)


class Blocks(NamedTuple):
    """A tiling fitted to one GEMM, as its kernel sees it."""

    M: int
    N: int
    K: int
    PRECISION: str  # of float32 operands
    INDEX: Any  # the dtype of offsets
    STAGES: int
    REGISTERS: int
    # The accumulator is N × M. A thread then holds long runs of each column, and a column sum needs few shuffles.
    TRANSPOSED: bool


def tilings(*options: Tiling) -> Callable[[Any], Any]:
    """Gives a launcher the tilings that the tuner is to choose among."""

    def attach(launcher: Any) -> Any:
        launcher.tilings = options
        return launcher

    return attach


def _on_sm_90() -> bool:
    target = tl.target_info.current_target()
    return target is not None and target.arch == 90


def _tile(tiling: Tiling, sides: tuple[int, int, int], dtype: torch.dtype) -> tuple[int, int, int]:
    # Float32 has twice the bytes, and channels that do not fill a vector are gathered one by one with an address
    # each. Both need smaller tiles to stay in the registers.
    if dtype == torch.float32 or any(side % 8 for side in sides):
        most = 64, 64, 32
    elif tiling.n < LONGEST_SIDE:
        most = tiling[:3]
    elif not _on_sm_90():
        most = 128, 128, tiling.k
    else:
        most = tiling[:3] if sides[1] > 128 else (tiling.n, tiling.m, tiling.k)
    m, n, k = (max(min(block, triton.next_power_of_2(side)), _LEAST) for block, side in zip(most, sides, strict=True))
    return m, n, k


def fit(
    tiling: Tiling, sides: tuple[int, int, int], *tensors: Tensor, exact: bool = False, column_sums: int = 0
) -> dict[str, Any]:
    """The launch options for a GEMM whose m, n and k are `sides`. The first of `tensors` is an operand.

    Float32 operands follow cuDNN's TF32 switch, unless `exact`. `column_sums` is the number of columns whose sums
    the epilogue makes.
    """
    dtype = tensors[0].dtype
    m, n, k = _tile(tiling, sides, dtype)
    precision = "tf32x3" if dtype == torch.float32 and (exact or not uses_tf32(dtype)) else "tf32"
    index = tl.int64 if max(tensor.numel() for tensor in tensors) >= _MOST_FOR_INT32 else tl.int32
    stage_bytes = (m + n) * k * dtype.itemsize
    stages = min(tiling.stages, (_SM_90_SHARED_BYTES if _on_sm_90() else _SHARED_BYTES + stage_bytes) // stage_bytes)
    registers = tiling.registers if _on_sm_90() and (m, n) == tiling[:2] and index == tl.int32 else ALL_REGISTERS
    transposed = _on_sm_90() and column_sums > 32  # `wgmma` takes 64 rows at a time
    return {
        "blocks": Blocks(m, n, k, precision, index, stages, registers, transposed),
        "maxnreg": registers,
        "num_warps": tiling.warps if m * n >= min(tiling.m * tiling.n, 128 * 128) else 4,
        "num_stages": stages,
    }
