"""Compiles ahead, on every core, the kernels that some code is going to launch."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import triton
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from mid_fast.ops.kernel_lib.launching import Launch, diverted


@dataclass(frozen=True)
class Buffer:
    """What Triton needs to know of a tensor in order to compile. It keeps no memory alive."""

    dtype: torch.dtype
    nbytes: int
    address: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Buffer":
        """The description of `tensor`."""
        return cls(tensor.dtype, tensor.nbytes, tensor.data_ptr())

    def data_ptr(self) -> int:
        """Triton reads the alignment from it."""
        return self.address


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Lists the launches, with a Buffer for each tensor, and runs none: their outputs hold whatever was there."""
    launches: list[Launch] = []

    def record(launch: Launch) -> None:
        launches.append(launch._replace(args=tree_map_only(torch.Tensor, Buffer.of, launch.args)))

    with diverted(record):
        yield launches


def compile_all(launches: Sequence[Launch]) -> None:
    """Fills Triton's cache. A kernel that fails to compile is left to fail where it is launched."""
    # Threads suffice: the compiler's passes release the GIL, and ptxas is a process.
    with (
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True) as compiling,
    ):
        for launch in launches:
            launch.compile()
        futures = compiling.raw_futures
        for _ in tqdm(as_completed(futures), "Compiling kernels", len(futures), leave=False, disable=None, delay=1):
            pass
