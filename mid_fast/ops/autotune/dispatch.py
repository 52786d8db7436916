"""Registers an op from its reference, and sends each call to that or to its Triton kernel."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from mid_fast.ops.autotune.autotuner import Autotuner, Candidates, Check
from mid_fast.ops.autotune.schema import Schema
from mid_fast.ops.defining import define_op

# Not a context variable: autograd runs a GPU's backward pass on another thread.
_tuner = Autotuner("auto")


@contextmanager
def use_kernels(kernels: str | Autotuner) -> Iterator[Autotuner]:
    """Runs the ops, in the whole process, on `custom`, `library` or `auto` kernels.

    Example:
        with use_kernels("library"):
            y = layer(x)
    """
    global _tuner
    before, _tuner = _tuner, Autotuner(kernels) if isinstance(kernels, str) else kernels
    try:
        yield _tuner
    finally:
        _tuner = before


def current_tuner() -> Autotuner:
    """The one that `use_kernels` last set."""
    return _tuner


def library_only() -> bool:
    """Whether every custom kernel is switched off."""
    return _tuner.mode == "library"


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton can compile and run kernels for that device."""
    if device.type != "cuda" or not find_spec("triton") or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # builds and loads Triton's own C module
    except Exception as error:  # of any kind, down to a failed assertion
        logging.getLogger(__name__).warning(
            "Triton cannot start (%s), so mid_fast uses cuDNN, which is slower. Triton needs a C compiler, Python.h "
            "(Debian, Ubuntu: apt install gcc python3-dev) and a libcuda.so.1 that `ldconfig -p` lists, or whose "
            "folder is in TRITON_LIBCUDA_PATH.",
            " ".join(str(error).split()),
        )
        return False
    return True


def uses_triton(device: torch.device) -> bool:
    """A CPU runs torch's own kernels, unless its tuner says that something stands in for a GPU."""
    if device.type == "cpu":
        return _tuner.on_cpu
    return not library_only() and has_triton(device)


class KernelOp:
    """`torch.ops.mid_fast.<name>`, made from its reference implementation and called with the same arguments.

    The reference is also the fallback and the fake-tensor rule. `launcher` returns the function that starts the op's
    Triton kernel. It is called late, since importing Triton is slow and most commands do not need it.
    """

    check: Check
    cpu_kernel: Callable[..., Any] | None = None  # C++, for the few ops whose reference is slow on a CPU

    def __init__(
        self, reference: Callable[..., Any], launcher: Callable[[], Any], has_kernel: Callable[..., bool]
    ) -> None:
        self.reference, self.name = reference, reference.__name__
        self._launcher, self.has_kernel, self.schema = launcher, has_kernel, Schema(reference)
        self.registered = define_op(self.name, self._run, self._fake, self.schema.text)
        KERNEL_OPS[self.name] = self

    def __call__(self, *args: Any) -> Any:
        return self.schema.bundle_result(self.registered(*self.schema.flatten(args)))

    def checked_by(self, check: Check) -> Check:
        """A decorator for the function that compares a kernel's result with the reference's; see `tolerances`."""
        self.check = check
        return check

    @functools.cached_property
    def candidates(self) -> Candidates:
        """Imports Triton."""
        launcher = self._launcher()
        tilings = [functools.partial(launcher, tiling=tiling) for tiling in getattr(launcher, "tilings", ())]
        return Candidates(self.name, self.reference, tilings or [launcher], self.check)

    def _run(self, *flat: Any) -> Any:
        first, args = flat[0], self.schema.bundle_arguments(flat)
        with torch.autocast(first.device.type, enabled=False), torch.cuda.device_of(first):
            suits = first.dtype != torch.float64 and first.numel() and self.has_kernel(*args)
            if suits and uses_triton(first.device):
                return _tuner.call(self.candidates, args)
            if suits and self.cpu_kernel and first.is_cpu and not library_only():
                return self.cpu_kernel(*args)
            return self.reference(*args)

    def _fake(self, *flat: Any) -> Any:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            result = self.reference(*self.schema.bundle_arguments(flat))
        return tuple(result) if isinstance(result, tuple) else result


KERNEL_OPS: dict[str, KernelOp] = {}


def kernel_op(
    launcher: Callable[[], Any], has_kernel: Callable[..., bool] = lambda *args: True
) -> Callable[..., KernelOp]:
    """Makes the decorated reference a `KernelOp`. `has_kernel` says which arguments the Triton kernel can take."""
    return lambda reference: KernelOp(reference, launcher, has_kernel)
