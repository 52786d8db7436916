"""Cross-block fusion: the end of one bottleneck block with the start of the next.

Each is the ops that its kernel merges, so the tuner keeps a merged kernel only where it beats them.
"""

from types import ModuleType

from torch import Tensor

from mid_fast.fused.ops.gram import gram_join, is_narrow, pixel_moments
from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    Comparisons,
)
from mid_fast.ops.bundles import (
    Activation,
    Bypass,
    CrossBlock,
    CrossBlockGrad,
    Moments,
    Normed,
    ReluBackward,
    ReluGrad,
    Term,
    Window,
)
from mid_fast.ops.conv import conv_filter_grad, conv_forward, conv_input_grad


def _kernels() -> ModuleType:
    from mid_fast.fused.ops import cross_block_kernels  # imports Triton

    return cross_block_kernels


def _has_forward_kernel(main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> bool:
    projected = 0 if shortcut.filters is None else shortcut.x.shape[1]
    return is_narrow(main.x, main.x.shape[1] + projected, main.x.shape[1], filters.shape[1])


@kernel_op(lambda: _kernels().cross_block_forward, _has_forward_kernel)
def cross_block_forward(main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> CrossBlock:
    """`gram_join`, and `conv_forward` of its output with a 1×1 that all groups share."""
    out, mask = gram_join(main, shortcut)
    return CrossBlock(out, mask, *conv_forward(out, filters, affine, Window(1)))


@kernel_op(
    lambda: _kernels().cross_block_grad,
    lambda d_y, filters, bypass, joined, main, other: is_narrow(d_y, d_y.shape[1], main.x.shape[1]),
)
def cross_block_grad(
    d_y: Tensor, filters: Tensor, bypass: Bypass, joined: Activation, main: Term, shortcut_x: Tensor | None
) -> CrossBlockGrad:
    """Both gradients of that 1×1, from `d_y`, and the first's moments with the inputs of the join's terms.

    `shortcut_x` is given only where `also_sums_shortcut`.
    """
    assert main.filters is not None
    (out, mask), groups = joined, main.filters.shape[0]
    grad = conv_input_grad(d_y, filters, Window(1), list(out.shape[2:]), bypass, ReluBackward(mask)).grad
    of_shortcut = None if shortcut_x is None else pixel_moments(grad, shortcut_x, groups).products
    sums, products = pixel_moments(grad, main.x, groups)
    return CrossBlockGrad(grad, conv_filter_grad(d_y, out, Window(1), 1), sums, products, of_shortcut)


def also_sums_shortcut(main: Term, shortcut: Term) -> bool:
    """Whether the shortcut is a 1×1 whose moments fit in `cross_block_grad`'s registers, beside the main term's."""
    counts = main.x.shape[1], shortcut.x.shape[1]
    return shortcut.filters is not None and is_narrow(main.x, sum(counts), *counts)


@cross_block_forward.checked_by
def _check_cross_block_forward(
    result: CrossBlock, main: Term, shortcut: Term, filters: Tensor, affine: Tensor
) -> Comparisons:
    yield from gram_join.check(Activation(result.out, result.mask), main, shortcut)
    yield from conv_forward.check(Normed(result.raw, result.stats), result.out, filters, affine, Window(1))


@cross_block_grad.checked_by
def _check_cross_block_grad(
    result: CrossBlockGrad, d_y: Tensor, filters: Tensor, bypass: Bypass, joined: Activation, main: Term,
    shortcut_x: Tensor | None,
) -> Comparisons:  # fmt: skip
    size, window = list(joined.out.shape[2:]), Window(1)
    yield from conv_input_grad.check(
        ReluGrad(result.grad), d_y, filters, window, size, bypass, ReluBackward(joined.mask)
    )
    yield from conv_filter_grad.check(result.d_filters, d_y, joined.out, window, 1)
    yield from pixel_moments.check(Moments(result.sums, result.products), result.grad, main.x, len(result.sums))
    if result.shortcut_products is not None:
        yield from pixel_moments.check(
            Moments(result.sums, result.shortcut_products), result.grad, shortcut_x, len(result.sums)
        )
