"""What a caller may tell the launchers, to save a launch or a copy. No hint changes a value.

This module imports without Triton.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

Allocator = Callable[[Tensor, Sequence[int], torch.dtype], Tensor]


class Hints(NamedTuple):
    """By default there are none."""

    allocate: Allocator = lambda like, shape, dtype: like.new_empty(shape, dtype=dtype)
    pending_sums: list[tuple[Tensor, Tensor]] | None = None  # the partial sums of each, and where its result goes


_NONE = Hints()
_hints = ContextVar("hints", default=_NONE)


def current() -> Hints:
    """This thread's."""
    return _hints.get()


@contextmanager
def _applied(hints: Hints) -> Iterator[None]:
    token = _hints.set(hints)
    try:
        yield
    finally:
        _hints.reset(token)


def ignored() -> AbstractContextManager[None]:
    """For the tuner, which reads each result at once and then discards it."""
    return _applied(_NONE)


def allocated_by(allocate: Allocator) -> AbstractContextManager[None]:
    """Inside, the kernels' outputs are the contiguous tensors that `allocate` gives."""
    return _applied(current()._replace(allocate=allocate))


@contextmanager
def merged_sums() -> Iterator[None]:
    """The partial sums of all the ops inside are added up by one launch, at the end. Read no such sum before then."""
    pending: list[tuple[Tensor, Tensor]] = []
    with _applied(current()._replace(pending_sums=pending)):
        yield
    if pending:
        from mid_fast.ops.kernel_lib.sums import launch_sums  # imports Triton

        launch_sums(pending)
