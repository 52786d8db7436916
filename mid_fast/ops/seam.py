"""Where one bottleneck block ends and the next begins: the plain versions of `kernels/seam.py`.

Each is the ops that its kernel merges, so the tuner keeps a merged kernel only where it beats them.
"""

from torch import Tensor

from mid_fast.kernels.bundles import Activation, Bypass, Gate, Seam, SeamGrad, Term, Window
from mid_fast.ops.choice.dispatch import kernel_op
from mid_fast.ops.conv import conv_filter_grad, conv_forward, conv_input_grad
from mid_fast.ops.gram import gram_join, is_narrow, pixel_moments


def _has_forward_kernel(main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> bool:
    projected = 0 if shortcut.filters is None else shortcut.x.shape[1]
    return is_narrow(main.x, main.x.shape[1] + projected, main.x.shape[1], filters.shape[1])


@kernel_op("seam", _has_forward_kernel)
def seam_forward(main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> Seam:
    """`gram_join`, and `conv_forward` of its output with a 1×1 that all groups share."""
    out, mask = gram_join(main, shortcut)
    return Seam(out, mask, *conv_forward(out, filters, affine, Window(1)))


@kernel_op("seam", lambda d_y, filters, bypass, joined, main, other: is_narrow(d_y, d_y.shape[1], main.x.shape[1]))
def seam_grad(
    d_y: Tensor, filters: Tensor, bypass: Bypass, joined: Activation, main: Term, shortcut_x: Tensor | None
) -> SeamGrad:
    """Both gradients of that 1×1, from `d_y`, and the first's moments with the inputs of the join's terms.

    `shortcut_x` is given only where `also_sums_shortcut`.
    """
    assert main.filters is not None
    (out, mask), groups = joined, main.filters.shape[0]
    grad = conv_input_grad(d_y, filters, Window(1), list(out.shape[2:]), bypass, Gate(mask)).grad
    of_shortcut = None if shortcut_x is None else pixel_moments(grad, shortcut_x, groups).products
    sums, products = pixel_moments(grad, main.x, groups)
    return SeamGrad(grad, conv_filter_grad(d_y, out, Window(1), 1), sums, products, of_shortcut)


def also_sums_shortcut(main: Term, shortcut: Term) -> bool:
    """Whether the join's shortcut is a 1×1 whose moments fit in `seam_grad`'s registers beside the main term's."""
    counts = main.x.shape[1], shortcut.x.shape[1]
    return shortcut.filters is not None and is_narrow(main.x, sum(counts), *counts)
