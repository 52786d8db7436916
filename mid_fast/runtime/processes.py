"""The processes of a `torchrun` job. With one process, everything here does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mid_fast.runtime.errors import UserError

T = TypeVar("T")

_host_group: Any = None  # gloo, so that agreeing on something never waits for a GPU


def number() -> int:
    """This process's, from 0: what torch calls its rank."""
    return dist.get_rank() if _host_group else 0


def count() -> int:
    return dist.get_world_size() if _host_group else 1


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    global _host_group
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _host_group = dist.new_group(backend="gloo", timeout=timedelta(hours=2))  # decoding a dataset may be slow
    yield
    dist.barrier(_host_group)
    _host_group = None
    dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every process's `value`, in every process."""
    values = [value] * count()
    if _host_group:
        dist.all_gather_object(values, value, _host_group)
    return values


def largest(value: int) -> int:
    if not _host_group:
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _host_group)
    return int(tensor)


def on_first(action: Callable[[], T]) -> T:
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
