"""The bridge to csrc/."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch  # before the extension, so that both use one OpenMP
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from mid_fast.ops.autotune.autotuner import Check
from mid_fast.ops.autotune.dispatch import current_tuner, library_only

try:
    from mid_fast._native import augment, cuda_obstacle, mixup_reward, rank_metrics, score_all, score_pairs, shortlist
except ImportError:
    raise ImportError("mid_fast's compiled module is missing or old: run `pip install -e .` in the checkout") from None

__all__ = ["augment", "call", "mixup_reward", "rank_metrics", "score_all", "score_pairs", "serves", "shortlist"]

log = logging.getLogger(__name__)


def call(function: Callable[..., None], first: Tensor, *rest: Any) -> None:
    """Calls `function` with tensors as DLPack capsules, then the thread count and the current stream."""
    args = [to_dlpack(arg.detach()) if isinstance(arg, Tensor) else arg for arg in (first, *rest)]
    with torch.cuda.device_of(first):
        function(*args, torch.get_num_threads(), torch.cuda.current_stream().cuda_stream if first.is_cuda else 0)


def serves(name: str, device: torch.device, check: Check) -> bool:
    """Whether to use the compiled kernel of that op. On a GPU it must first pass `check`."""
    if library_only() or device.type not in ("cpu", "cuda"):
        return False
    return device.type == "cpu" or (_usable(device) and current_tuner().trusts(name, device, check))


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
