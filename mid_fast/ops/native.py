"""The bridge to csrc/."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch  # before the extension, so that both use one OpenMP
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from mid_fast.ops.choice.dispatch import kernel_mode, library_only
from mid_fast.runtime.errors import UserError

try:
    from mid_fast._native import cuda_obstacle, mixup_reward, rank_metrics, score_all, score_pairs, shortlist
except ImportError:
    raise ImportError("mid_fast's compiled module is missing or old: run `pip install -e .` in the checkout") from None

__all__ = ["call", "mixup_reward", "rank_metrics", "score_all", "score_pairs", "serves", "shortlist"]

log = logging.getLogger(__name__)


def call(function: Callable[..., None], first: Tensor, *rest: Any) -> None:
    """Calls `function` with tensors as DLPack capsules, then the thread count and the current stream."""
    args = [to_dlpack(arg.detach()) if isinstance(arg, Tensor) else arg for arg in (first, *rest)]
    with torch.cuda.device_of(first):
        function(*args, torch.get_num_threads(), torch.cuda.current_stream().cuda_stream if first.is_cuda else 0)


def serves(device: torch.device, self_check: Callable[[torch.device], bool]) -> bool:
    """Whether to use the compiled kernel. A GPU must pass `self_check` once, which waits for the device."""
    if library_only() or device.type not in ("cpu", "cuda"):
        return False
    if device.type == "cpu":
        return True
    if (device, self_check) not in _verdicts and torch.cuda.is_current_stream_capturing():
        return False
    return _usable(device) and _passes(device, self_check)


_verdicts: dict[tuple[torch.device, object], bool] = {}


@functools.cache
def _usable(device: torch.device) -> bool:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        obstacle = cuda_obstacle()
    if obstacle:
        log.warning(
            "mid_fast cannot run its CUDA ranking kernels (%s), so it ranks by sorting in torch: the same results, "
            "more slowly. To build them, reinstall with an nvcc that suits your driver on the PATH.",
            obstacle,
        )
    return not obstacle


def _passes(device: torch.device, self_check: Callable[[torch.device], bool]) -> bool:
    first = (device, self_check) not in _verdicts
    if first:
        _verdicts[device, self_check] = self_check(device)
    if not _verdicts[device, self_check]:
        name = self_check.__module__
        if kernel_mode() == "custom":
            raise UserError(f"kernel check failed for {name}'s CUDA kernel. Use --kernels auto or library")
        if first:
            log.error("KERNEL CHECK FAILED: %s ranks by sorting in torch instead. Please report this.", name)
    return _verdicts[device, self_check]
