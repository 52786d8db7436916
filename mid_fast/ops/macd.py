"""`macd_conv2d`: the modality-adaptive decomposed convolution (Eq. 5).

Bases and coefficients are multiplied out in weight space, where the product is tiny. The two-stage form's
K·Cin-channel intermediate never exists, so any number of bases costs the same.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    Comparisons,
    close,
    exact_and_terms,
)
from mid_fast.ops.bundles import (
    Bypass,
    ReluBackward,
    Window,
)
from mid_fast.ops.common import FLOATS, channels_last, check, wide
from mid_fast.ops.conv import conv_filter_grad, conv_forward, conv_input_grad
from mid_fast.ops.defining import define_op


def _kernels() -> ModuleType:
    from mid_fast.ops import macd_kernels  # imports Triton

    return macd_kernels


def macd_conv2d(x: Tensor, bases: Tensor, coeff: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    """Convolves each modality's images with Σ_k bases[m, k] ⊗ coeff[k]. There is no bias.

    Args:
        x: (M·n, Cin, H, W), M equal groups; group m uses bases[m]. Channels-last is fastest.
        bases: (M, K, S, S), in the dtype of `x` or in float32.
        coeff: (K, Cin, Cout), likewise.

    Returns:
        (M·n, Cout, H', W'), channels-last, in the dtype of `x` or of autocast.

    Example:
        y = macd_conv2d(torch.cat([visible, infrared]), torch.randn(2, 9, 3, 3), torch.randn(9, 3, 64), padding=1)
    """
    if x.dtype in FLOATS[:3] and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
        bases, coeff = bases.float(), coeff.float()
    return _op(x, bases, coeff, stride, padding)


def macd_conv2d_reference(x: Tensor, bases: Tensor, coeff: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    """The paper's two stages: each basis filters each channel, and a 1×1 convolution weighs the results."""
    channels = x.shape[1]
    filtered = [
        F.conv2d(group, basis.repeat(channels, 1, 1)[:, None], None, stride, padding, groups=channels)
        for group, basis in zip(x.tensor_split(len(bases)), bases, strict=True)
    ]
    pointwise = coeff.permute(2, 1, 0).flatten(1)[..., None, None]
    return torch.cat([F.conv2d(group, pointwise) for group in filtered])


def _has_kernel(*args: Tensor) -> bool:
    bases = args[-2]
    return bases.shape[2] * bases.shape[3] <= 64  # a program holds all the taps


@kernel_op(lambda: _kernels().fold_filters, _has_kernel)
def fold_filters(bases: Tensor, coeff: Tensor) -> Tensor:
    """The filters of Eq. 5, (M, Cout, S, S, Cin), in float32 or wider."""
    dtype = wide(bases.dtype)
    return torch.einsum("mkyx,kio->moyxi", bases.to(dtype), coeff.to(dtype)).contiguous()


@kernel_op(lambda: _kernels().fold_filters_grad, _has_kernel)
def fold_filters_grad(grad: Tensor, bases: Tensor, coeff: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `bases` and `coeff`, from that of the filters."""
    d_bases = torch.einsum("moyxi,kio->mkyx", grad, coeff.to(grad.dtype))
    d_coeff = torch.einsum("moyxi,mkyx->kio", grad, bases.to(grad.dtype))
    return d_bases.to(bases.dtype).contiguous(), d_coeff.to(coeff.dtype).contiguous()


torch.library.register_autograd(
    fold_filters.registered,
    lambda ctx, grad: fold_filters_grad(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _check(x: Tensor, bases: Tensor, coeff: Tensor, stride: int, padding: int) -> None:
    check("macd_conv2d", "x", x, 4, FLOATS, x)
    check("macd_conv2d", "bases", bases, 4, (x.dtype, wide(x.dtype)), x)
    check("macd_conv2d", "coeff", coeff, 3, (x.dtype, wide(x.dtype)), x)
    modalities, count, size, width = bases.shape
    if size != width or 0 in bases.shape:
        raise ValueError(f"macd_conv2d: bases must have shape (M, K, S, S), not {tuple(bases.shape)}")
    if coeff.shape[0] != count or coeff.shape[1] != x.shape[1] or 0 in coeff.shape:
        raise ValueError(f"macd_conv2d: coeff must have shape ({count}, {x.shape[1]}, Cout), not {tuple(coeff.shape)}")
    if x.shape[0] % modalities:
        raise ValueError(f"macd_conv2d: a batch of {x.shape[0]} does not split into {modalities} equal modalities")
    if stride < 1 or padding < 0:
        raise ValueError(f"macd_conv2d: stride must be positive and padding not negative, not {stride} and {padding}")
    if min(x.shape[2:]) + 2 * padding < size:
        raise ValueError(
            f"macd_conv2d: x of shape {tuple(x.shape)} is smaller, once padded, than a {size}×{size} filter"
        )


def _forward(x: Tensor, bases: Tensor, coeff: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    _check(x, bases, coeff, stride, padding)
    return conv_forward(x, fold_filters(bases, coeff).to(x.dtype), None, Window(bases.shape[2], stride, padding)).raw


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.window = Window(inputs[1].shape[2], *inputs[3:])


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, bases, coeff = ctx.saved_tensors
    grad = channels_last(grad)
    d_x = d_bases = d_coeff = None
    if ctx.needs_input_grad[0]:
        filters = fold_filters(bases, coeff).to(x.dtype)
        d_x = conv_input_grad(grad, filters, ctx.window, list(x.shape[2:]), Bypass(), ReluBackward()).grad
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        d_bases, d_coeff = fold_filters_grad(conv_filter_grad(grad, x, ctx.window, bases.shape[0]), bases, coeff)
    return d_x, d_bases, d_coeff, None, None


_op = define_op("macd_conv2d", _forward, _forward)
torch.library.register_autograd(_op, _backward, setup_context=_save)


@fold_filters.checked_by
def _check_fold_filters(result: Tensor, *args: Tensor) -> Comparisons:
    yield close("the filters", result, *exact_and_terms(fold_filters, *args))


@fold_filters_grad.checked_by
def _check_fold_filters_grad(result: tuple[Tensor, Tensor], *args: Tensor) -> Comparisons:
    yield from map(close, ("the bases", "the coefficients"), result, *exact_and_terms(fold_filters_grad, *args))
