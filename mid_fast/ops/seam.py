"""Where one bottleneck block ends and the next begins: the plain versions of `kernels/seam.py`.

Each is the ops that its kernel merges, so the tuner keeps a merged kernel only where it beats them.
"""

from torch import Tensor

from mid_fast.kernels.bundles import Activation, Bypass, Gate, Seam, SeamGrad, Term, Window
from mid_fast.ops.choice.dispatch import kernel_op
from mid_fast.ops.conv import conv_filter_grad, conv_forward, conv_input_grad
from mid_fast.ops.gram import gram_join, pixel_moments

_MOST_CHANNELS = 128  # of the narrow maps on either side, whose whole rows a program holds


def _fits(like: Tensor, *narrow: int) -> bool:
    return like.element_size() == 2 and max(narrow) <= _MOST_CHANNELS and not any(count % 8 for count in narrow)


def _has_forward_kernel(main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> bool:
    projected = 0 if shortcut.filters is None else shortcut.x.shape[1]
    return _fits(main.x, main.x.shape[1] + projected, main.x.shape[1], filters.shape[1])


@kernel_op("seam", _has_forward_kernel)
def seam_forward(main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> Seam:
    """`gram_join`, and `conv_forward` of its output with a 1×1 that all groups share."""
    out, mask = gram_join(main, shortcut)
    return Seam(out, mask, *conv_forward(out, filters, affine, Window(1)))


@kernel_op("seam", lambda d_y, filters, bypass, joined, main: _fits(d_y, d_y.shape[1], main.x.shape[1]))
def seam_grad(d_y: Tensor, filters: Tensor, bypass: Bypass, joined: Activation, main: Term) -> SeamGrad:
    """Both gradients of that 1×1, from `d_y`, and the moments of the first with the `main` term's input."""
    assert main.filters is not None
    (out, mask), groups = joined, main.filters.shape[0]
    grad = conv_input_grad(d_y, filters, Window(1), list(out.shape[2:]), bypass, Gate(mask)).grad
    return SeamGrad(grad, conv_filter_grad(d_y, out, Window(1), 1), *pixel_moments(grad, main.x, groups))
