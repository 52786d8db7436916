"""`gem_pool`: generalised-mean pooling over horizontal stripes and the whole map."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    OF_THE_TERMS,
    Comparisons,
    close,
    widened,
)
from mid_fast.ops.common import FLOATS, channels_last, check, wide

FLOOR = 1e-6  # keeps the root's gradient finite for a channel that is all zeros


def _kernels() -> ModuleType:
    from mid_fast.ops import gem_kernels  # imports Triton

    return gem_kernels


def gem_pool(x: Tensor, stripes: int, p: float = 3.0) -> Tensor:
    """(N, C, H, W) → (N, stripes + 1, C) in float32 or wider; the last part is the whole map.

    Stripe s covers rows ⌊sH / stripes⌋ to ⌈(s + 1)H / stripes⌉, as in adaptive pooling.

    Args:
        x: maps that are not negative, as a ReLU's are. Lower values count as 1e-6.
        stripes: the number of horizontal parts, which may be 0.
        p: the exponent; 1 is the mean, and a large one nears the maximum.

    Example:
        descriptors = gem_pool(maps, stripes=6).flatten(1)
    """
    check("gem_pool", "x", x, 4, FLOATS, x)
    if stripes < 0 or p < 1:
        raise ValueError(f"gem_pool: stripes must not be negative and p must be at least 1, not {stripes} and {p}")
    return gem_forward(x, stripes, p, FLOOR)


def part_weights(x: Tensor, stripes: int) -> Tensor:
    """(stripes + 1, H): each row's weight in each part's mean."""
    height, width = x.shape[2:]
    row, part = torch.arange(height, device=x.device), torch.arange(stripes + 1, device=x.device)[:, None]
    inside = ((row + 1) * stripes > part * height) & (row * stripes < (part + 1) * height) | (part == stripes)
    weights = inside.to(wide(x.dtype))
    return weights / (weights.sum(1, keepdim=True) * width)


@kernel_op(lambda: _kernels().gem_forward)
def gem_forward(x: Tensor, stripes: int, p: float, floor: float) -> Tensor:
    """`gem_pool`, without the checks."""
    rows = x.permute(0, 2, 3, 1).to(wide(x.dtype)).clamp(min=floor).pow(p).sum(2)
    return (part_weights(x, stripes) @ rows).pow(1 / p).contiguous()


@kernel_op(lambda: _kernels().gem_grad)
def gem_grad(x: Tensor, out: Tensor, grad: Tensor, p: float, floor: float) -> Tensor:
    """The gradient of `x`, from that of `out`."""
    rows = part_weights(x, out.shape[1] - 1).T @ (grad * out.pow(1 - p))
    values = x.permute(0, 2, 3, 1).to(out.dtype)
    d_x = torch.where(values >= floor, values.pow(p - 1) * rows[:, :, None], 0)
    return channels_last(d_x.permute(0, 3, 1, 2).to(x.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)
    ctx.options = inputs[2:]


torch.library.register_autograd(
    gem_forward.registered,
    lambda ctx, grad: (gem_grad(*ctx.saved_tensors, grad, *ctx.options), None, None, None),
    setup_context=_save,
)


@gem_forward.checked_by
def _check_gem_forward(result: Tensor, x: Tensor, stripes: int, p: float, floor: float) -> Comparisons:
    underflow = torch.finfo(result.dtype).tiny ** (1 / p)  # the value whose power float32 just holds
    yield close("the output", result, gem_forward.reference(x.double(), stripes, p, floor), underflow / OF_THE_TERMS)


@gem_grad.checked_by
def _check_gem_grad(result: Tensor, x: Tensor, out: Tensor, grad: Tensor, p: float, floor: float) -> Comparisons:
    exact, terms = (gem_grad.reference(*widened((x, out, g)), p, floor) for g in (grad, grad.abs()))
    yield close("the gradient", result, exact, terms)
