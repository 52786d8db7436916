"""What every launcher needs. All launches pass through `launch`, where they can be diverted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor, dtype
from torch.utils._pytree import tree_map

from mid_fast.ops.kernel_lib import hints


class Launch(NamedTuple):
    """One call of a kernel, not yet made."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]  # compile-time arguments, and Triton's own

    def run(self) -> None:
        """Queues it on the current stream."""
        self.kernel[self.grid](*self.args, **self.options)

    def compile(self) -> Any:
        """Compiles the kernel for these very arguments, and does not run it."""
        return self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.options)


# Not a context variable: autograd runs a GPU's backward pass on another thread.
_handle: Callable[[Launch], object] = Launch.run


@contextmanager
def diverted(handle: Callable[[Launch], object]) -> Iterator[None]:
    """Gives each launch to `handle` and runs none, so that outputs stay as they were allocated."""
    global _handle
    before, _handle = _handle, handle
    try:
        yield
    finally:
        _handle = before


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """A bundle among `options` holds compile-time constants."""
    if not triton.knobs.runtime.interpret:  # Triton 3.6 compiles a bundle of constants only if each is marked as one
        options = {name: tree_map(tl.constexpr, v) if isinstance(v, tuple) else v for name, v in options.items()}
    _handle(Launch(kernel, grid, args, options | {"enable_fp_fusion": True}))


def dense[T](value: T) -> T:
    """Maps as NHWC and other tensors as contiguous, in a bundle too. Filters have five dimensions."""
    if isinstance(value, Tensor):
        return value.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if value.dim() == 4 else value.contiguous()  # type: ignore[return-value]
    return type(value)(*map(dense, value)) if isinstance(value, tuple) else value


def new_output(like: Tensor, shape: Sequence[int], kind: dtype | None = None) -> Tensor:
    """Uninitialised and contiguous, where the caller's hint wants it. Its first dimension grows with the groups."""
    return hints.current().allocate(like, shape, kind or like.dtype)


def new_maps(like: Tensor, shape: Sequence[int], kind: dtype | None = None) -> Tensor:
    """Uninitialised (N, C, H, W) maps, laid out as NHWC."""
    n, c, h, w = shape
    return new_output(like, (n, h, w, c), kind).permute(0, 3, 1, 2)


def pixel_count(maps: Tensor) -> int:
    """N · H · W."""
    return maps.numel() // maps.shape[1]


def group_count(*tensors: Tensor | None) -> int:
    """The most groups that any of these filters or stats has."""
    return max(1 if tensor is None else len(tensor) for tensor in tensors)
