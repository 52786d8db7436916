"""Times an op on a GPU."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

_CALLS = 7
_CYCLES_A_SECOND = 2e9


def time_on_gpu(call: Callable[[], object]) -> float:
    """The median seconds that the device spends on `call`, without the host's time to launch it.

    The device spins until the host has queued every call. A CUDA graph would do as well, but destroying one frees
    the cuBLAS workspace of any other that was captured on its stream, such as the user's (pytorch#193402).
    """
    call()
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda._sleep(int(2 * _CALLS * (time.perf_counter() - started) * _CYCLES_A_SECOND))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_CALLS + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1000
