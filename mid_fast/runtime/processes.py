"""The processes of a `torchrun` job. With one process, everything here does nothing."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mid_fast.runtime.errors import UserError

_host_group: Any = None  # gloo, so that agreeing on something never waits for a GPU


def number() -> int:
    """This process's, from 0: what torch calls its rank."""
    return dist.get_rank() if _host_group else 0


def rank() -> int:
    """`number` in a job that the user has set up, whether or not its process group exists yet."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def count() -> int:
    """How many there are."""
    return dist.get_world_size() if _host_group else 1


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Inside, the job's processes work together, each on its own `device`."""
    global _host_group
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield
            return
        # The job's group stays until the process ends, since torch cannot reliably make it a second time.
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.unregister(_leave)  # after an error, leaving would wait for the others, which wait for this one
        _host_group = dist.new_group(backend="gloo", timeout=timedelta(hours=2))  # decoding a dataset may be slow
        try:
            yield
            dist.barrier(_host_group)
        finally:
            _host_group = None
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def take_the_firsts(tensors: Iterable[Tensor]) -> None:
    """Overwrites each process's `tensors` with those of the first."""
    if _host_group:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Over the processes, for parameters that DistributedDataParallel does not know."""
    if _host_group:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad / count()
            dist.all_reduce(parameter.grad)


def gather[T](value: T) -> list[T]:
    """Every process's `value`, in every process."""
    values = [value] * count()
    if _host_group:
        dist.all_gather_object(values, value, _host_group)
    return values


def largest(value: int) -> int:
    """The largest of the processes' values."""
    if not _host_group:
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _host_group)
    return int(tensor)


def on_first[T](action: Callable[[], T]) -> T:
    """Runs `action` in the first process alone. Every process gets its result, or its UserError."""
    outcome: Any = None
    if number() == 0:
        try:
            outcome = action()
        except UserError as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
