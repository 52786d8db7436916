"""The fused backend's feature maps. They are computed when first needed, so that their reader can take a share."""

from torch import Tensor

from mid_fast.fused.ops.cross_block import also_sums_shortcut, cross_block_forward, cross_block_grad
from mid_fast.fused.ops.gram import gram_join
from mid_fast.fused.passes import Op
from mid_fast.fused.weights import Layer
from mid_fast.ops.bundles import Activation, Bypass, Moments, Normed, ReluBackward, ReluGrad, Term
from mid_fast.ops.conv import conv_filter_grad, conv_forward, conv_input_grad
from mid_fast.ops.kernel_lib import hints
from mid_fast.ops.norm import norm_act


class Node:
    """A ReLU's output, and the way back through it.

    One convolution reads it, and perhaps a shortcut. Backward, the shortcut leaves its gradient in `bypass`; the
    convolution adds its own, takes the sum through `relu_bwd` and leaves it in `gradient`, for the layer before.
    """

    def __init__(self, run: Op, relu_bwd: ReluBackward, values: Tensor | None = None) -> None:
        self._run, self.relu_bwd, self._values = run, relu_bwd, values  # `run` calls a forward op
        self.bypass = Bypass()
        self.gradient: ReluGrad | None = None

    @property
    def source(self) -> Normed:
        """The maps or, if nothing has needed them yet, what their norm and ReLU are to be applied to."""
        if self._values is None and self.relu_bwd.raw is not None:
            return Normed(self.relu_bwd.raw, self.relu_bwd.stats)
        return Normed(self.values)

    @property
    def values(self) -> Tensor:
        """The maps, computed now if nothing has needed them yet."""
        if self._values is None:
            self._values = self._compute()
        return self._values

    def _compute(self) -> Tensor:
        return self._run(norm_act, self.source, None).out

    def convolve(self, layer: Layer) -> Normed:
        """The layer's output before its norm."""
        return self._run(conv_forward, self.values, layer.filters, layer.affine, layer.window)

    def convolve_backward(self, layer: Layer, d_y: Tensor) -> Tensor:
        """Leaves the `gradient`, and returns that of the layer's filters."""
        size = list(self.values.shape[2:])
        with hints.merged_sums():  # the larger partial sums come last, so that they are still in the cache
            self.gradient = conv_input_grad(d_y, layer.filters, layer.window, size, self._take_bypass(), self.relu_bwd)
            d_filters = conv_filter_grad(d_y, self.values, layer.window, len(layer.filters))
        return d_filters

    def _take_bypass(self) -> Bypass:
        bypass, self.bypass = self.bypass, Bypass()
        return bypass

    def take_gradient(self) -> ReluGrad:
        """Hands the `gradient` over, and lets go of it."""
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        return gradient


class Join(Node):
    """A bottleneck block's output. The next block's first 1×1 shares a pass over it each way, with a cross-block op."""

    def __init__(self, run: Op, main: Term, shortcut: Term) -> None:
        super().__init__(run, ReluBackward())
        self._main, self._shortcut = main, shortcut
        self.cross: Moments | None = None  # of the gradient with the main term's input, once they are summed
        self.shortcut_cross: Moments | None = None

    def _compute(self) -> Tensor:
        values, mask = self._run(gram_join, self._main, self._shortcut)
        self.relu_bwd = ReluBackward(mask)
        return values

    def convolve(self, layer: Layer) -> Normed:
        if self._values is not None:
            return super().convolve(layer)
        self._values, mask, *y = self._run(cross_block_forward, self._main, self._shortcut, layer.filters, layer.affine)
        self.relu_bwd = ReluBackward(mask)
        return Normed(*y)

    def convolve_backward(self, layer: Layer, d_y: Tensor) -> Tensor:
        bypass, joined = self._take_bypass(), Activation(self.values, self.relu_bwd.mask)
        shortcut_x = self._shortcut.x if also_sums_shortcut(self._main, self._shortcut) else None
        with hints.merged_sums():
            result = cross_block_grad(d_y, layer.filters, bypass, joined, self._main, shortcut_x)
        self.gradient, self.cross = ReluGrad(result.grad), Moments(result.sums, result.products)
        if shortcut_x is not None:
            self.shortcut_cross = Moments(result.sums, result.shortcut_products)
        return result.d_filters
