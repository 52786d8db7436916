"""A convolution's three GEMMs.

`filters` is (G, Cout, S, S, Cin), and group g of the batch uses filters[g]. Where a kernel has an epilogue, its
reference calls a norm op, so that choosing cuDNN for a GEMM costs one pass and no more.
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
    LARGEST_FILTER,
    Bypass,
    Normed,
    ReluBackward,
    ReluGrad,
    Window,
)
from mid_fast.ops.common import channels_last, safe_for_onednn, wide
from mid_fast.ops.norm import (
    compare_relu_grad,
    norm_stats,
    relu_grad,
)


def _kernels() -> ModuleType:
    from mid_fast.ops import conv_kernels  # imports Triton

    return conv_kernels


def _has_kernel(*args: Any) -> bool:
    return all(arg.size <= LARGEST_FILTER for arg in args if isinstance(arg, Window))


def _groups(x: Tensor, groups: int, stack: int = 1) -> tuple[Tensor, ...]:
    return channels_last(x if stack == 1 else torch.cat(x.chunk(stack), 1)).tensor_split(groups)


def _joined(groups: list[Tensor]) -> Tensor:
    return channels_last(groups[0] if len(groups) == 1 else torch.cat(groups))


def _backward(grad: Tensor, x: Tensor, weight: Tensor, window: Window, which: int) -> Tensor:
    """The gradient of `x` (`which` = 0) or of `weight` (1). That one is there only for its shape and layout."""
    geometry = [window.stride] * 2, [window.padding] * 2, [1, 1], False, [0, 0], 1, [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(grad, x, weight.permute(0, 3, 1, 2), None, *geometry)[which]


@kernel_op(lambda: _kernels().conv_forward, _has_kernel)
def conv_forward(x: Tensor, filters: Tensor, affine: Tensor | None, window: Window) -> Normed:
    """The output and, given a norm's `affine`, its stats."""
    groups = zip(_groups(x, filters.shape[0], window.stack), filters.permute(0, 1, 4, 2, 3), strict=True)
    y = _joined([F.conv2d(group, weight, None, window.stride, window.padding) for group, weight in groups])
    return Normed(y, None if affine is None else norm_stats(y, affine))


@kernel_op(lambda: _kernels().conv_input_grad, _has_kernel)
def conv_input_grad(
    grad: Tensor, filters: Tensor, window: Window, size: list[int], bypass: Bypass, relu_bwd: ReluBackward
) -> ReluGrad:
    """Takes `grad` back to an input of that height and width, adds the `bypass`, and goes on through the `relu_bwd`."""
    count = filters.shape[0]
    x = grad.new_empty(grad.shape[0] // count, *size, filters.shape[4]).permute(0, 3, 1, 2)
    d_x = _joined([_backward(g, x, weight, window, 0) for g, weight in zip(_groups(grad, count), filters, strict=True)])
    if bypass.grad is not None:
        d_x[:, :, :: bypass.stride, :: bypass.stride].add_(bypass.grad)
    return relu_grad(d_x, relu_bwd)


@kernel_op(lambda: _kernels().conv_filter_grad)
def conv_filter_grad(grad: Tensor, x: Tensor, window: Window, groups: int) -> Tensor:
    """The gradient of that many groups' filters, in float32 or wider."""
    x, stride = safe_for_onednn(x, window.size, window.stride, window.padding)
    weight = x.new_empty(grad.shape[1], window.size, window.size, x.shape[1] * window.stack)
    pairs = zip(_groups(grad, groups), _groups(x, groups, window.stack), strict=True)
    grads = [_backward(*pair, weight, window._replace(stride=stride), 1).permute(0, 2, 3, 1) for pair in pairs]
    return (grads[0][None] if groups == 1 else torch.stack(grads)).to(wide(x.dtype)).contiguous()


@conv_forward.checked_by
def _check_conv_forward(
    result: Normed, x: Tensor, filters: Tensor, affine: Tensor | None, window: Window
) -> Comparisons:
    exact, terms = exact_and_terms(conv_forward, x, filters, None, window)
    yield close("the output", result.raw, exact.raw, terms.raw, gemm=True)
    if result.stats is not None and affine is not None:
        yield from norm_stats.check(result.stats, result.raw, affine)


@conv_input_grad.checked_by
def _check_conv_input_grad(
    result: ReluGrad,
    grad: Tensor,
    filters: Tensor,
    window: Window,
    size: list[int],
    bypass: Bypass,
    relu_bwd: ReluBackward,
) -> Comparisons:
    exact, terms = exact_and_terms(conv_input_grad, grad, filters, window, size, bypass, ReluBackward())
    yield from compare_relu_grad(result, exact.grad, terms.grad, relu_bwd)


@conv_filter_grad.checked_by
def _check_conv_filter_grad(result: Tensor, grad: Tensor, *rest: Any) -> Comparisons:
    yield close("the gradient", result, *exact_and_terms(conv_filter_grad, grad, *rest), grad.dtype == torch.float32)
