"""What the kernels and their references pass around. It imports without Triton.

Maps are (N, C, H, W) to torch and rows of channels, NHWC, to the kernels. A batch is G equal *groups* of images, each
with its own filters or its own norm; an operand with G = 1 is shared by all.

- A norm's *stats*, (G, 5, C), have the rows below. They map x to (x − MEAN) · SCALE + SHIFT.
- A norm's *affine gradient*, (G, 2, C), holds dγ and dβ, which are also the two sums that its backward pass needs.
- A *mask*, (N·H·W, ⌈C / 8⌉) bytes, has a bit for each positive output of a ReLU that follows a sum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

EPS = 1e-5
# The rows of a norm's stats: the mean, the unbiased variance, γ / σ, β and 1 / σ.
MEAN, VARIANCE, SCALE, SHIFT, INVERSE = range(5)
STATS_ROWS = 5
FLOOR_SAMPLES = 16  # the pixels of a group that `centre` looks at
BOOST = 256.0  # the Gram path's small gradient matrices are stored times this, or float16 would flush them to zero
LARGEST_FILTER = 15  # a kernel keeps a bit for each row and each column of the filter, in 32


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether GEMMs of this dtype drop to TF32: they follow cuDNN's switch."""
    return dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


class Window(NamedTuple):
    """How filters of shape (G, Cout, S, S, Cin) slide over their input."""

    size: int
    stride: int = 1
    padding: int = 0
    stack: int = 1  # the batch is this many equal parts, which are read as if joined along the channels

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """For an input of that size."""
        down, across = ((extent + 2 * self.padding - self.size) // self.stride + 1 for extent in (height, width))
        return down, across


class Normed(NamedTuple):
    """Maps and the stats of their norm, which is yet to be applied. With no stats, just the maps."""

    raw: Tensor
    stats: Tensor | None = None


class ReluBackward(NamedTuple):
    """The way back through relu(norm(raw) + shortcut). With no field set, there is no ReLU."""

    mask: Tensor | None = None  # absent where the ReLU follows a norm alone, whose output gives the signs
    raw: Tensor | None = None  # absent where the norm comes from a Gram matrix
    stats: Tensor | None = None
    shortcut_raw: Tensor | None = None  # where the shortcut has a norm like the first
    shortcut_stats: Tensor | None = None


class ReluGrad(NamedTuple):
    """A gradient taken back through a `ReluBackward`, and the affine gradients of the norms before the ReLU."""

    grad: Tensor
    d_affine: Tensor | None = None
    shortcut_d_affine: Tensor | None = None


class Bypass(NamedTuple):
    """The gradient that reaches a block's input through its shortcut, which read every `stride`-th row and column."""

    grad: Tensor | None = None
    stride: int = 1


class Activation(NamedTuple):
    """A ReLU's output and, if a sum came before it, its mask."""

    out: Tensor
    mask: Tensor | None = None


class Pooled(NamedTuple):
    """A max pool of relu(norm(x)): its output, each winner's x, and which of its window's nine pixels it was."""

    out: Tensor
    raw: Tensor
    winner: Tensor


class Centred(NamedTuple):
    """Maps less a `floor`, (G, C), that brings each channel's mean near to its spread."""

    x: Tensor
    floor: Tensor


class Moments(NamedTuple):
    """For maps A and B as rows of pixels: A's column sums, (G, Ca), and AᵀB, (G, Ca, Cb)."""

    sums: Tensor
    products: Tensor


class GramNorm(NamedTuple):
    """A 1×1 convolution of weights W, (Cout, Cin), with its batch norm folded in."""

    filters: Tensor  # (G, Cout, Cin): W times SCALE, rounded
    stats: Tensor  # their SHIFT is the bias of that GEMM
    covariance: Tensor  # (G, Cout, Cin): of the convolution's output with its input


class Term(NamedTuple):
    """x · filtersᵀ + the SHIFT of the stats, with a `GramNorm`'s filters and stats. With no filters, x itself."""

    x: Tensor
    filters: Tensor | None = None
    stats: Tensor | None = None


class GramGrad(NamedTuple):
    """The gradients of a `GramNorm`'s parameters, and what its statistics add to that of its output."""

    d_weight: Tensor
    d_affine: Tensor
    feedback: Tensor  # (G, Cin + 1, Cout): a pixel's gradient gains [x, 1] · feedback / BOOST


class CrossBlock(NamedTuple):
    """A block's `Activation`, and the `Normed` output of the next block's first 1×1."""

    out: Tensor
    mask: Tensor
    raw: Tensor
    stats: Tensor


class CrossBlockGrad(NamedTuple):
    """The gradients at a block's last ReLU and of the next 1×1, and the first's `Moments` with the join's input."""

    grad: Tensor
    d_filters: Tensor
    sums: Tensor
    products: Tensor
    shortcut_products: Tensor | None = None


class Mining(NamedTuple):
    """Which points may be each anchor's positive and negative, in several (points, points) masks of each kind."""

    positive: Tensor
    negative: Tensor
    margin: float


class Triplets(NamedTuple):
    """The (parts, points, points) distances, and each anchor's hardest triplet as (parts, masks, points)."""

    distances: Tensor
    furthest: Tensor
    nearest: Tensor
    terms: Tensor


class Perceptron(NamedTuple):
    """Two linear layers, as `torch.nn.Linear` holds them."""

    weight: Tensor
    bias: Tensor
    out_weight: Tensor
    out_bias: Tensor


class PerceptronOutput(NamedTuple):
    """A `Perceptron`'s hidden layer, after its ReLU, and its output."""

    hidden: Tensor
    out: Tensor
