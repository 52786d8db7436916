"""Gather + augment + normalise, and the row-wise blend of two batches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.kernel_lib.launching import dense, launch, new_maps


@triton.jit
def augment_images_kernel(
    pixels: tl.tensor, rows: tl.tensor, geometry: tl.tensor, colour: tl.tensor, norm: tl.tensor, out: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[y, x] = (clip(colour · [pixels[y + down, ±x + across] / 255, 1]) − mean) / std, and 0 in the erased box."""
    image = tl.program_id(0).to(tl.int64)
    geometry += image * 7
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, x, channel, live = index // (3 * W), index // 3 % W, index % 3, index < H * W * 3
    from_y, from_x = y + tl.load(geometry), tl.where(tl.load(geometry + 2) > 0, W - 1 - x, x) + tl.load(geometry + 1)
    inside = live & (from_y >= 0) & (from_y < H) & (from_x >= 0) & (from_x < W)

    source, weights = (
        pixels + ((tl.load(rows + image) * H + from_y) * W + from_x) * 3,
        colour + image * 12 + channel * 4,
    )
    value = tl.load(weights + 3)
    for k in tl.static_range(3):
        value += tl.load(weights + k) * (tl.load(source + k, inside, 0).to(tl.float32) / 255)
    value = tl.where(inside, tl.minimum(tl.maximum(value, 0.0), 1.0), 0.0)
    value = (value - tl.load(norm + channel)) / tl.load(norm + 3 + channel)

    erased = (y >= tl.load(geometry + 3)) & (y < tl.load(geometry + 4))
    erased &= (x >= tl.load(geometry + 5)) & (x < tl.load(geometry + 6))
    tl.store(out + image * (H * W * 3) + index, tl.where(erased, 0.0, value).to(out.dtype.element_ty), live)


@triton.jit
def mix_regions_kernel(
    pairs: tl.tensor, ratios: tl.tensor, out: tl.tensor,
    H: tl.constexpr, ROW: tl.constexpr, REGIONS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = r · first + (1 − r) · second, with r the ratio of the row's region."""
    image, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = index < H * ROW
    ratio = tl.load(ratios + image * REGIONS + ((index // ROW + 1) * REGIONS - 1) // H, live, 0.0).to(tl.float32)
    first = tl.load(pairs + image * (H * ROW) + index, live, 0.0).to(tl.float32)
    second = tl.load(pairs + (image + tl.num_programs(0)) * (H * ROW) + index, live, 0.0).to(tl.float32)
    tl.store(out + image * (H * ROW) + index, (ratio * first + (1 - ratio) * second).to(out.dtype.element_ty), live)


def image_grid(out: Tensor) -> tuple[int, int]:
    """A program for each 1,024 values of each image."""
    return len(out), triton.cdiv(out[0].numel(), 1024)


def augment_images(
    pixels: Tensor, rows: Tensor, geometry: Tensor, colour: Tensor, norm: Tensor, dtype: torch.dtype
) -> Tensor:
    _, height, width, _ = pixels.shape
    out = new_maps(pixels, (len(rows), 3, height, width), dtype)
    args = pixels.contiguous(), *map(dense, (rows, geometry, colour, norm)), out
    launch(augment_images_kernel, image_grid(out), *args, H=height, W=width, BLOCK=1024)
    return out


def mix_regions(pairs: Tensor, ratios: Tensor) -> Tensor:
    _, channels, height, width = pairs.shape
    out = new_maps(pairs, (len(ratios), channels, height, width))
    constants = {"H": height, "ROW": width * channels, "REGIONS": ratios.shape[1], "BLOCK": 1024}
    launch(mix_regions_kernel, image_grid(out), dense(pairs), dense(ratios), out, **constants)
    return out
