"""From stored bytes to the network's input. None of these ops has a gradient."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mid_fast.ops import native
from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    Comparisons,
    close,
    widened,
)
from mid_fast.ops.common import FLOATS, channels_last, check, wide


def _kernels() -> ModuleType:
    from mid_fast.ops import images_kernels  # imports Triton

    return images_kernels


def augment(pixels: Tensor, rows: Tensor, geometry: Tensor, colour: Tensor, norm: Tensor, dtype: torch.dtype) -> Tensor:
    """Gathers, recolours, flips, shifts, normalises and erases in one pass: (n, 3, H, W), channels-last.

    Args:
        pixels: (N, H, W, 3) uint8.
        rows: (n,) int64, which images to take.
        geometry: (n, 7) int32: the crop's offset down and across (black fills the gap), 1 to flip, and the erased
            box's top, bottom, left and right. The box is set to 0 after normalising.
        colour: (n, 3, 4) float32: an affine map of RGB in [0, 1], whose result is clipped to that range.
        norm: (2, 3) float32: each channel's mean and standard deviation.
        dtype: of the result.

    Example:
        flipped = torch.tensor([[0, 0, 1, 0, 0, 0, 0]], dtype=torch.int32)
        images = augment(pixels, torch.tensor([5]), flipped, torch.eye(3, 4)[None], norm, torch.float32)
    """
    check("augment", "pixels", pixels, 4, (torch.uint8,), pixels)
    check("augment", "rows", rows, 1, (torch.int64,), pixels)
    count = rows.shape[0]
    for name, tensor, shape, kind in (
        ("pixels", pixels, (*pixels.shape[:3], 3), torch.uint8),
        ("geometry", geometry, (count, 7), torch.int32),
        ("colour", colour, (count, 3, 4), torch.float32),
        ("norm", norm, (2, 3), torch.float32),
    ):
        check("augment", name, tensor, None, (kind,), pixels)
        if tensor.shape != shape:
            raise ValueError(f"augment: {name} must have shape {shape}, not {tuple(tensor.shape)}")
    return augment_images(pixels, rows, geometry, colour, norm, dtype)


def regional_mix(pairs: Tensor, ratios: Tensor) -> Tensor:
    """Eq. 1. `pairs` is (2b, C, H, W), visible then infrared; `ratios`, (b, G), is the visible share of each region.

    Region g covers rows ⌊gH / G⌋ to ⌊(g + 1)H / G⌋.

    Example:
        mixed = regional_mix(torch.cat([visible, infrared]), torch.rand(len(visible), 6))
    """
    check("regional_mix", "pairs", pairs, 4, FLOATS, pairs)
    check("regional_mix", "ratios", ratios, 2, FLOATS, pairs)
    if pairs.shape[0] != 2 * ratios.shape[0] or not 1 <= ratios.shape[1] <= pairs.shape[2]:
        raise ValueError(f"regional_mix: ratios of shape {tuple(ratios.shape)} do not suit {tuple(pairs.shape)}")
    return mix_regions(pairs.detach(), ratios.detach())


@kernel_op(lambda: _kernels().augment_images)
def augment_images(
    pixels: Tensor, rows: Tensor, geometry: Tensor, colour: Tensor, norm: Tensor, dtype: torch.dtype
) -> Tensor:
    """`augment`, without the checks."""
    _, height, width, _ = pixels.shape
    down, across, flip, top, bottom, left, right = geometry.T[..., None, None]
    y, x = torch.arange(height, device=rows.device)[:, None], torch.arange(width, device=rows.device)
    from_y, from_x = y + down, torch.where(flip > 0, width - 1 - x, x) + across
    inside = (from_y >= 0) & (from_y < height) & (from_x >= 0) & (from_x < width)
    erased = (y >= top) & (y < bottom) & (x >= left) & (x < right)

    source = (rows[:, None, None] * height + from_y.clamp(0, height - 1)) * width + from_x.clamp(0, width - 1)
    rgb = pixels.flatten(0, 2).index_select(0, source.flatten()).view(rows.shape[0], -1, 3).to(colour.dtype) / 255
    rgb = torch.baddbmm(colour[:, None, :, 3], rgb, colour[:, :, :3].mT).clamp(0, 1).unflatten(1, (height, width))
    images = (rgb * inside[..., None] - norm[0]) / norm[1] * ~erased[..., None]
    return channels_last(images.permute(0, 3, 1, 2).to(dtype))


def _augment_on_cpu(
    pixels: Tensor, rows: Tensor, geometry: Tensor, colour: Tensor, norm: Tensor, dtype: torch.dtype
) -> Tensor:
    images = torch.empty(len(rows), *pixels.shape[1:], dtype=torch.float32, device="cpu")
    arrays = (np.from_dlpack(tensor.detach()) for tensor in (pixels, rows, geometry, colour, norm, images))
    native.augment(*arrays, torch.get_num_threads())
    return channels_last(images.permute(0, 3, 1, 2).to(dtype))


augment_images.cpu_kernel = _augment_on_cpu


@kernel_op(lambda: _kernels().mix_regions)
def mix_regions(pairs: Tensor, ratios: Tensor) -> Tensor:
    """`regional_mix`, without the checks."""
    height, dtype = pairs.shape[2], wide(pairs.dtype)
    region = (torch.arange(1, height + 1, device=pairs.device) * ratios.shape[1] - 1) // height
    visible, infrared = pairs.to(dtype).chunk(2)
    return channels_last(infrared.lerp(visible, ratios[:, None, region, None].to(dtype)).to(pairs.dtype))


@augment_images.checked_by
def _check_augment_images(result: Tensor, *args: Any) -> Comparisons:
    exact = augment_images.reference(*widened(args[:-1]), torch.float64)
    yield close("the images", result, exact, exact.abs().max())


@mix_regions.checked_by
def _check_mix_regions(result: Tensor, pairs: Tensor, ratios: Tensor) -> Comparisons:
    exact = mix_regions.reference(*widened((pairs, ratios)))
    yield close("the images", result, exact, pairs.abs().max().double() * (1 + ratios.abs().max()))
