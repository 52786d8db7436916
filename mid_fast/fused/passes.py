"""The pairs and the mixed images go through the early stages one after the other, and come out as one batch.

The first pass leaves room behind each of its output maps and the second fills it, so joining them copies nothing.
What an op's reference implementation returns has no such room, and is copied.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from mid_fast.ops.kernel_lib import hints

Op = Callable[..., Any]


class Passes:
    """Calls the forward ops of the two passes, which must be the same ones in the same order."""

    def __init__(self) -> None:
        self._firsts: list[Any] = []
        self._seconds: list[Any] = []
        self._rooms: deque[list[Tensor]] = deque()  # for each op of the second pass

    def first(self, op: Op, *args: Any) -> Any:
        """For the pairs, which are two groups."""
        rooms = {}

        def with_room(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if shape[0] % 2:  # of a norm that the pairs share, which is never joined
                return like.new_empty(shape, dtype=dtype)
            own, room = like.new_empty((shape[0] * 3 // 2, *shape[1:]), dtype=dtype).split(shape[0])
            rooms[own.data_ptr()] = room
            return own

        with hints.allocated_by(with_room):
            self._firsts.append(result := op(*args))
        outputs = {leaf.data_ptr() for leaf in tree_leaves(result) if leaf is not None}
        self._rooms.append([room for address, room in rooms.items() if address in outputs])
        return result

    def second(self, op: Op, *args: Any) -> Any:
        """For the mixed images, which are one."""
        rooms = self._rooms.popleft()

        def in_room(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if rooms and (rooms[0].shape, rooms[0].dtype) == (tuple(shape), dtype):
                return rooms.pop(0)
            return like.new_empty(shape, dtype=dtype)

        with hints.allocated_by(in_room):
            self._seconds.append(result := op(*args))
        return result

    def replay(self) -> Op:
        """Stands for the ops of a pass over all three groups. It computes nothing, and gives their joined results."""
        results = deque(joined(self._firsts, self._seconds))
        return lambda op, *args: results.popleft()


def _follows(first: Tensor, second: Tensor) -> bool:
    same_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return same_storage and second.data_ptr() == first.data_ptr() + first.nbytes and first.stride() == second.stride()


def joined(firsts: Any, seconds: Any) -> Any:
    """`torch.cat` of each two dense tensors in these: a view where they are neighbours, else a launch for many."""
    copies: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def join(first: Tensor | None, second: Tensor) -> Tensor | None:
        if first is None:
            return None
        shape, strides = (len(first) + len(second), *first.shape[1:]), (first[0].numel(), *first.stride()[1:])
        if _follows(first, second):
            return first.as_strided(shape, strides)
        whole = first.new_empty_strided(shape, strides)
        copies[first.dtype] += zip(whole.split([len(first), len(second)]), (first, second), strict=True)
        return whole

    result = tree_map(join, firsts, seconds)
    for pairs in copies.values():
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)
    return result
