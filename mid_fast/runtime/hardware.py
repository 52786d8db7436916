"""Choosing the device and the precision, and tuning the host's allocator."""

import ctypes
import functools
import logging
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mid_fast.runtime.errors import UserError

log = logging.getLogger(__name__)

_GPUS = Path("/proc/driver/nvidia/gpus")  # the driver lists them here, whatever torch makes of it
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_STATUS = Path("/proc/self/status")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from <malloc.h>
_WHICH_TORCH = (
    "PyPI's torch needs a driver of version 580 or later, and a GPU newer than a V100. For an older driver or GPU: "
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
)


def _why_no_gpu() -> str:
    """Empty where the machine has no NVIDIA GPU, or the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(_GPUS.glob("*")):
        return ""
    reason = f"is built for CUDA {torch.version.cuda} and cannot use it" if torch.version.cuda else "is a CPU build"
    return f"This machine has an NVIDIA GPU, but torch {torch.__version__} {reason}. {_WHICH_TORCH}"


@functools.cache
def _announce_cpu(reason: str) -> None:
    log.warning("Running on the CPU. %s", reason)


def _refuse_unsupported(device: torch.device) -> None:
    """torch would fail at its first kernel, with "no kernel image is available"."""
    major, minor = torch.cuda.get_device_capability(device)
    built = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    if built and 10 * major + minor < min(built):
        raise UserError(f"torch {torch.__version__} has no code for the {describe(device)}. {_WHICH_TORCH}")


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is this process's GPU if there is one, and otherwise the CPU."""
    try:
        device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        if name == "auto" and _why_no_gpu():
            _announce_cpu(_why_no_gpu())
        return device
    if device.type != "cuda":
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    seen = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it counts GPUs that it cannot use
    if index >= seen:
        advice = f". {why}" if not seen and (why := _why_no_gpu()) else ""
        raise UserError(f"device cuda:{index} was asked for, but torch sees {seen} GPUs{advice}")
    _refuse_unsupported(device := torch.device("cuda", index))
    return device


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware computes in it, float16 on older GPUs, and otherwise float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def describe(device: torch.device) -> str:
    """The GPU's name, or the CPU's number of threads."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def total_memory(device: torch.device) -> int:
    """In bytes. A container's limit counts, where there is one."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = _MEMORY_LIMIT.read_text().strip() if _MEMORY_LIMIT.exists() else ""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(int(limit), physical) if limit.isdecimal() else physical


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held there."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # Linux's getrusage starts from the peak of the parent, such as a notebook. Some sandboxes have nothing else.
    own = re.search(r"VmHWM:\s*(\d+)", _STATUS.read_text()) if _STATUS.exists() else None
    return 1024 * (int(own[1]) if own else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in options.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the system, whose pages would all fault in again next step."""
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """`keep_freed_memory` for a while, in a process that is the user's."""
    keep_freed_memory()
    try:
        yield
    finally:  # glibc no longer adapts its thresholds, so they are set to where they would have settled
        _set_allocator({_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20})
