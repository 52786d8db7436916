"""Argument checks and precision rules that the ops share."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Array = Tensor | np.ndarray


def as_tensor(array: Array) -> Tensor:
    """A tensor on an array's own memory, or on a copy if it is reversed, byte-swapped or unsigned. Only to be read."""
    if isinstance(array, Tensor):
        return array
    array = np.asarray(array)
    if array.dtype.kind == "u" or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(np.int64 if array.dtype.kind == "u" else array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)  # the first would warn


def check(op: str, name: str, tensor: Tensor, dims: int | None, dtypes: tuple[torch.dtype, ...], peer: Tensor) -> None:
    """Refuses a `tensor` of another rank or dtype, or on another device than `peer`."""
    if dims is not None and tensor.dim() != dims:
        raise ValueError(f"{op}: {name} must have {dims} dimensions, but its shape is {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}; expected {allowed}")
    if tensor.device != peer.device:
        raise ValueError(f"{op}: {name} is on device {tensor.device}, but the other inputs are on {peer.device}")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.promote_types(dtype, torch.float32)


def channels_last(x: Tensor) -> Tensor:
    """(N, C, H, W) with exactly the strides of NHWC, which `contiguous` leaves open for dimensions of size 1."""
    n, c, h, w = x.shape
    return x.permute(0, 2, 3, 1).contiguous().view(n * h * w * c).view(n, h, w, c).permute(0, 3, 1, 2)


def as_rows(maps: Tensor, groups: int) -> Tensor:
    """(N, C, H, W) → (G, pixels, C)."""
    return maps.permute(0, 2, 3, 1).reshape(groups, -1, maps.shape[1])


def as_maps(rows: Tensor, like: Tensor) -> Tensor:
    """(..., C) → (N, C, H, W), channels-last, for the pixels of `like`."""
    n, _, h, w = like.shape
    return channels_last(rows.reshape(n, h, w, rows.shape[-1]).permute(0, 3, 1, 2))


def by_modality(x: Tensor, modalities: range, layer: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`layer(m, images)` for each modality's equal group of the batch, joined again."""
    if len(modalities) == 1:
        return layer(modalities[0], x)
    return torch.cat([layer(m, group) for m, group in zip(modalities, x.chunk(len(modalities)), strict=True)])


def safe_for_onednn(x: Tensor, size: int, stride: int, padding: int) -> tuple[Tensor, int]:
    """The input and stride of an equal convolution whose filter gradient is safe to take on a CPU.

    For a strided 1×1 with fewer channels than a vector, oneDNN writes past its workspace.
    """
    if x.is_cpu and size == 1 and stride > 1 and padding == 0 and x.shape[1] < 16:
        return x[:, :, ::stride, ::stride], 1
    return x, stride


def has_onednn() -> bool:
    """Whether torch has oneDNN's fused operators for this CPU, as its own compiler uses them."""
    return platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def inner_products(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second.T`, without a gradient. On AMD's CPUs oneDNN is twice as fast as the MKL behind that."""
    if first.is_cpu and first.dtype == torch.float32 and min(len(first), len(second)) >= 64 and has_onednn():
        return torch.ops.mkldnn._linear_pointwise(first.contiguous(), second.contiguous(), None, "none", [], "")
    return first @ second.T


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """GEMMs and convolutions in true float32, whatever autocast and the TF32 switches say."""
    backends: Any = torch.backends
    own = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv]
    changed = []
    try:
        # Parents first, and only those that need it. A switch reads as what it inherits, so writing that back
        # afterwards would pin it there.
        for switch in backends, *(own if device.type == "cuda" else [backends.mkldnn.matmul, backends.mkldnn.conv]):
            if switch.fp32_precision != "ieee":
                changed.append((switch, switch.fp32_precision))
                switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in reversed(changed):
            switch.fp32_precision = precision
