"""Each layer's forward computation and backward step."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mid_fast.fused.nodes import Join, Node
from mid_fast.fused.ops.gram import (
    centre_with_moments,
    gram_correction,
    gram_input_grad,
    gram_norm,
    gram_norm_grad,
    group_pixels,
    pixel_moments,
)
from mid_fast.fused.ops.stem import norm_pool, norm_pool_grad, space_to_depth
from mid_fast.fused.passes import Op, Passes, joined
from mid_fast.fused.tape import Tape, attached
from mid_fast.fused.weights import Layer, RunningStatistics, Weights, weights_of, window_of
from mid_fast.model.backend import Backend, Branch, region_means, region_means_grad
from mid_fast.model.layers import ConvNorm
from mid_fast.ops.bundles import Bypass, Centred, Moments, Normed, ReluBackward, ReluGrad, Term
from mid_fast.ops.conv import conv_filter_grad, conv_forward
from mid_fast.ops.gem import FLOOR, gem_forward, gem_grad
from mid_fast.ops.norm import norm_act, norm_input_grad, relu_grad
from mid_fast.settings.modality import ALL, PAIR


class Fused(Backend[Node]):
    """For training mode only. It runs on any device, since every op has a reference."""

    def __init__(self) -> None:
        self._weights: dict[ConvNorm, Weights] = {}
        self._statistics = RunningStatistics()
        self._link: Tensor | None = None
        self._passes: Passes | None = None
        self._call: Op = operator.call

    def expect_mixed_images(self) -> None:
        self._passes = Passes()

    def _run(self, op: Op, *args: Any) -> Any:
        """Every forward op of the backbone is called through this, so that `Passes` can place its outputs."""
        return self._call(op, *args)

    def through(self, blocks: Sequence[nn.Module], x: Any, modalities: slice) -> Node:
        if isinstance(x, Tensor):
            self._dtype = x.dtype
        # The early and the late stages each get a tape, so that several GPUs exchange the late ones' gradients,
        # which are most of the weights, while the early ones' are computed.
        units = [unit for block in blocks for unit in block.modules() if isinstance(unit, ConvNorm)]
        if units and units[0] not in self._weights:
            self._blocks, self._weights = blocks, weights_of(units, self._dtype)
            self._tape = Tape([tensor for weights in self._weights.values() for tensor in weights[:2]])
            self._link = self._tape.link(self._link)
        if self._passes:
            return self._early_pass(self._passes.first if modalities == PAIR else self._passes.second, x, modalities)
        x = super().through(blocks, x, modalities)
        self._statistics.update()
        return x

    def _early_pass(self, call: Op, images: Tensor | None, modalities: slice) -> Node:
        self._call = call
        x = super().through(self._blocks, images, modalities)
        x.values  # noqa: B018  (its op belongs to this pass)
        self._call = operator.call
        return x

    def _layer(self, unit: ConvNorm, modalities: slice) -> Layer:
        weights = self._weights[unit]
        filter_rows = modalities if len(weights.filters) > 1 else slice(1)
        return Layer(weights, self._tape, filter_rows, unit.norm_rows(modalities))

    def stem(self, unit: ConvNorm, images: Tensor, modalities: slice) -> Node:
        layer, cells = self._layer(unit, modalities), self._run(space_to_depth, images, unit.conv.padding)
        y = self._run(conv_forward, cells, layer.filters, layer.affine, layer.window)
        self._statistics.note(unit, modalities, y.stats)
        values, raw, winner = self._run(norm_pool, y)
        out = Node(self._run, ReluBackward(None, raw, y.stats), values)

        def backward() -> None:
            grad, d_affine = out.take_gradient()[:2]
            d_y = norm_pool_grad(grad, winner, y, d_affine)
            layer.add_gradients(conv_filter_grad(d_y, cells, layer.window, len(layer.filters)), d_affine)

        self._tape.record(backward)
        return out

    def _convolved(self, unit: ConvNorm, x: Node, modalities: slice) -> tuple[Normed, Callable[..., None]]:
        """The unit's output before its norm, and the step that takes a gradient from after that norm back to `x`."""
        layer = self._layer(unit, modalities)
        y = x.convolve(layer)
        self._statistics.note(unit, modalities, y.stats)

        def backward(grad: Tensor, d_affine: Tensor) -> None:
            layer.add_gradients(x.convolve_backward(layer, norm_input_grad(grad, y, d_affine)), d_affine)

        return y, backward

    def activated(self, unit: ConvNorm, x: Node, modalities: slice) -> Node:
        y, back_through_unit = self._convolved(unit, x, modalities)
        out = Node(self._run, ReluBackward(None, *y))
        self._tape.record(lambda: back_through_unit(*out.take_gradient()[:2]))
        return out

    def joined(self, main: Branch, shortcut: Branch, modalities: slice) -> Node:
        assert main.unit is not None
        join = self._joined_by_gram if main.unit.closes_bottleneck else self._joined_by_pass
        return join(main.unit, main.x, shortcut, modalities)

    def _joined_by_pass(self, unit: ConvNorm, x: Node, shortcut: Branch, modalities: slice) -> Node:
        """A basic block's end: its last convolution is a 3×3, whose output has to be written."""
        y, back_through_unit = self._convolved(unit, x, modalities)
        other, back_through_shortcut = Normed(shortcut.x.values), None
        ungated = Node(self._run, ReluBackward(), other.raw)
        if shortcut.unit is not None:
            other, back_through_shortcut = self._convolved(shortcut.unit, ungated, modalities)
        values, mask = self._run(norm_act, y, other)
        out = Node(self._run, ReluBackward(mask, *y, *(other if back_through_shortcut else (None, None))), values)

        def backward() -> None:
            grad, d_affine, shortcut_d_affine = out.take_gradient()
            back_through_unit(grad, d_affine)
            if back_through_shortcut:
                back_through_shortcut(grad, shortcut_d_affine)
                grad = ungated.take_gradient().grad
            shortcut.x.bypass = Bypass(grad)

        self._tape.record(backward)
        return out

    def _folded(self, unit: ConvNorm, source: Normed, modalities: slice) -> tuple[Term, Callable[..., ReluGrad]]:
        """A 1×1 unit as a term of a sum, and the step that takes the sum's gradient back through it and a ReLU."""
        layer = self._layer(unit, modalities)
        weight, groups = layer.filters[0].flatten(1), len(layer.affine)
        fields = self._run(centre_with_moments, source, layer.window.stride, groups)
        x, moments = Centred(*fields[:2]), Moments(*fields[2:])
        norm, sums = self._run(gram_norm, x, moments, weight, layer.affine), moments.sums
        self._statistics.note(unit, modalities, norm.stats)

        def backward(grad: Tensor, relu_bwd: ReluBackward, cross: Moments | None = None) -> ReluGrad:
            cross = cross or pixel_moments(grad, x.x, groups)
            d_weight, d_affine, feedback = gram_norm_grad(cross, sums, weight, norm, group_pixels(x))
            layer.add_gradients(d_weight.view(layer.filters.shape), d_affine)
            return gram_input_grad(grad, x.x, norm.filters, gram_correction(feedback, norm.filters), relu_bwd)

        return Term(x.x, norm.filters, norm.stats), backward

    def _joined_by_gram(self, unit: ConvNorm, x: Node, shortcut: Branch, modalities: slice) -> Node:
        """A bottleneck block's end, where neither its last 1×1's output nor its shortcut's is ever written."""
        term, back_through_unit = self._folded(unit, x.source, modalities)
        other, back_through_shortcut, stride = Term(shortcut.x.values), None, 1
        if shortcut.unit is not None:
            other, back_through_shortcut = self._folded(shortcut.unit, Normed(other.x), modalities)
            stride = shortcut.unit.conv.stride
        out = Join(self._run, term, other)

        def backward() -> None:
            grad = out.take_gradient().grad
            x.gradient = back_through_unit(grad, x.relu_bwd, out.cross)
            if back_through_shortcut:
                grad = back_through_shortcut(grad, ReluBackward(), out.shortcut_cross).grad
            shortcut.x.bypass = Bypass(grad, stride)

        self._tape.record(backward)
        return out

    def concatenated(self, first: Node, second: Node) -> Node:
        passes, self._passes = self._passes, None
        self._statistics.update()
        if passes and all(unit.own_norms for unit in self._weights):
            # The two passes computed what one over all the modalities would have. Its backward pass has half the
            # launches of theirs, so it takes their place on the tape.
            self._tape.clear()
            out = self._early_pass(passes.replay(), None, ALL)
            self._statistics = RunningStatistics()
            return out

        # Masks join, so that the next GEMM's epilogue can apply them. Norms' sums need a pass for each part.
        only_masks = first.relu_bwd.raw is None
        values, mask = joined(*((node.values, node.relu_bwd.mask if only_masks else None) for node in (first, second)))
        out, sizes = Node(self._run, ReluBackward(mask), values), [len(first.values), len(second.values)]
        gates = [ReluBackward() if only_masks else node.relu_bwd for node in (first, second)]

        def backward() -> None:
            first.gradient, second.gradient = map(relu_grad, out.take_gradient().grad.split(sizes), gates)

        self._tape.record(backward)
        return out

    def pooled(self, x: Node, stripes: int, p: float) -> Tensor:
        result = gem_forward(x.values, stripes, p, FLOOR)

        def backward(grad: Tensor) -> None:
            # GeM's floor stops the gradient wherever the ReLU would, so its backward serves only the norms' sums.
            x.gradient = relu_grad(
                gem_grad(x.values, result, grad, p, FLOOR), ReluBackward() if x.relu_bwd.raw is None else x.relu_bwd
            )

        assert self._link is not None
        return attached(result, self._link, backward)

    def summaries(self, units: Sequence[ConvNorm], pair: Node, regions: int) -> list[Tensor]:
        # One GEMM for all the units, which reads the two halves of the batch where they lie.
        filters = torch.cat([unit.conv.filters(PAIR) for unit in units], 1)
        affine = torch.cat([unit.affine for unit in units], 2)
        x, window, tape = pair.values, window_of(units[0])._replace(stack=2), Tape([filters, affine])
        layer = Layer(Weights(filters, affine, filters.detach().to(x.dtype), window), tape)
        y = conv_forward(x, layer.filters, layer.affine, window)
        # Contiguous, or torch would update every norm of the list in a launch of its own.
        for unit, stats in zip(units, torch.stack(y.stats.chunk(len(units), 2)), strict=True):
            self._statistics.note(unit, PAIR, stats)
        if not self._passes:  # or else with those of the mixed images
            self._statistics.update()
        out = Node(self._run, ReluBackward(None, *y))

        def spread(grad: Tensor) -> None:
            out.gradient = relu_grad(region_means_grad(grad, y.raw, regions), out.relu_bwd)

        def backward() -> None:
            grad, d_affine = out.take_gradient()[:2]
            layer.add_gradients(conv_filter_grad(norm_input_grad(grad, y, d_affine), x, window, 1), d_affine)

        tape.record(backward)
        means = region_means(norm_act(y, None).out, regions, affine.dtype)
        return list(attached(means, tape.link(None), spread).chunk(len(units), 1))
