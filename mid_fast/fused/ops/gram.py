"""A 1×1 convolution and its batch norm, without ever writing the convolution's output.

For Y = X Wᵀ over M pixels, Y's statistics follow from X's, so they are known before the GEMM. With m the mean of
X's rows, ∘ elementwise, and each vector scaling its output channel:

    T = W (XᵀX / M − m mᵀ)     the covariance of Y with X
    var = Σ W ∘ T     s = (var + ε)^-½     a = γ s     A = round(a W)
    out = relu(X Aᵀ + β − A m + shortcut)

Backward, with D the gradient at the ReLU's input:

    dβ = Σ D     P = DᵀX − dβ mᵀ     dγ = s Σ W ∘ P     dW = a (P − s dγ T)
    dX = (D + [X, 1] F) A     where F = −[s dγ W, dβ − s dγ W m]ᵀ / M is what the statistics feed back

F A is a small matrix, so dX is one GEMM over [D, X]. In a bottleneck block X is a quarter as wide as Y.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    OF_THE_TERMS,
    Comparisons,
    absolute,
    close,
    exact_and_terms,
    widened,
)
from mid_fast.ops.bundles import (
    BOOST,
    FLOOR_SAMPLES,
    INVERSE,
    SCALE,
    SHIFT,
    Activation,
    Centred,
    GramGrad,
    GramNorm,
    Moments,
    Normed,
    ReluBackward,
    ReluGrad,
    Term,
)
from mid_fast.ops.common import as_maps, as_rows, exact_float32, wide
from mid_fast.ops.norm import (
    compare_activation,
    compare_relu_grad,
    compare_stats,
    new_stats,
    norm_act,
    norm_terms,
    normalised,
    relu_grad,
)

_MOST_NARROW_CHANNELS = 128


def _kernels() -> ModuleType:
    from mid_fast.fused.ops import gram_kernels  # imports Triton

    return gram_kernels


def is_narrow(like: Tensor, *channels: int) -> bool:
    """Whether a program can hold whole rows of maps with these numbers of channels, as the merged kernels do."""
    return like.element_size() == 2 and max(channels) <= _MOST_NARROW_CHANNELS and not any(n % 8 for n in channels)


def group_pixels(x: Centred) -> int:
    """The number of pixels in each group."""
    return x.x.numel() // x.floor.numel()


@kernel_op(lambda: _kernels().centre)
def centre(x: Normed, stride: int, groups: int) -> Centred:
    """Every `stride`-th row and column of `x`, after its norm and a ReLU if it has stats, less a floor.

    XᵀX / M − m mᵀ has no digits left for a channel whose mean dwarfs its spread. The norm that follows removes any
    constant, so one may come off first: the least of a few pixels. That is 0 for an ordinary ReLU's output, which
    stays exact, and within a few spreads of the mean for a near-constant channel.
    """
    raw = x.raw[:, :, ::stride, ::stride]
    rows = normalised(Normed(raw, x.stats)).unflatten(0, (groups, -1))
    rows = rows if x.stats is None else rows.relu()
    samples = torch.arange(FLOOR_SAMPLES, device=raw.device) * (rows.shape[1] - 1) // (FLOOR_SAMPLES - 1)
    floor = rows.index_select(1, samples).amin(1)
    return Centred(as_maps((rows - floor[:, None]).to(raw.dtype), raw), floor)


@kernel_op(lambda: _kernels().pixel_moments)
def pixel_moments(left: Tensor, right: Tensor, groups: int) -> Moments:
    """Each group's sums over its pixels, in float32 or wider."""
    a, b, dtype = as_rows(left, groups), as_rows(right, groups), wide(left.dtype)
    with exact_float32(left.device):
        if left.is_cuda and left.dtype != dtype:  # one by one, since cuBLAS splits a long sum only outside a batch
            products = torch.stack([torch.mm(x.T, y, out_dtype=dtype) for x, y in zip(a, b, strict=True)])
        else:
            products = a.mT.to(dtype) @ b.to(dtype)
    return Moments(a.sum(1, dtype=dtype), products)


@kernel_op(lambda: _kernels().centre_with_moments, lambda x, stride, groups: is_narrow(x.raw, x.raw.shape[1]))
def centre_with_moments(x: Normed, stride: int, groups: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `centre`'s result, and of its `pixel_moments` with itself."""
    centred = centre(x, stride, groups)
    return *centred, *pixel_moments(centred.x, centred.x, groups)


@kernel_op(lambda: _kernels().gram_norm)
def gram_norm(x: Centred, moments: Moments, weight: Tensor, affine: Tensor) -> GramNorm:
    """Folds the norm of x · weightᵀ into the (Cout, Cin) `weight`, given the `moments` of x with itself."""
    pixels = group_pixels(x)
    m = moments.sums[:, None] / pixels
    with exact_float32(weight.device):
        covariance = weight @ (moments.products / pixels - m.mT * m)
    mean = (weight * (m + x.floor[:, None])).sum(2)
    stats = new_stats(mean, (weight * covariance).sum(2).clamp(min=0), affine, pixels)
    filters = (stats[:, SCALE, :, None] * weight).to(x.x.dtype)
    stats[:, SHIFT] -= (filters * m).sum(2)
    return GramNorm(filters.contiguous(), stats, covariance.contiguous())


def _value(term: Term) -> Tensor:
    if term.filters is None or term.stats is None:
        return term.x
    bias = term.stats[:, None, SHIFT].to(term.x.dtype)
    return as_maps(torch.baddbmm(bias, as_rows(term.x, term.filters.shape[0]), term.filters.mT), term.x)


@kernel_op(lambda: _kernels().gram_join)
def gram_join(main: Term, shortcut: Term) -> Activation:
    """relu(main + shortcut)."""
    return norm_act(Normed(_value(main)), Normed(_value(shortcut)))


@kernel_op(lambda: _kernels().gram_norm_grad)
def gram_norm_grad(cross: Moments, sums: Tensor, weight: Tensor, norm: GramNorm, pixels: int) -> GramGrad:
    """From the moments of D with X, and X's own `sums` over each group's `pixels`."""
    m, d_beta = sums[:, None] / pixels, cross.sums[..., None]
    inverse, scale = norm.stats[:, INVERSE, :, None], norm.stats[:, SCALE, :, None]
    centred = cross.products - d_beta * m
    d_gamma = inverse * (weight * centred).sum(2, keepdim=True)
    d_weight = (scale * (centred - inverse * d_gamma * norm.covariance)).sum(0)
    slopes = (-BOOST / pixels * inverse * d_gamma * weight).to(norm.filters.dtype)
    offset = -BOOST / pixels * d_beta - (slopes * m).sum(2, keepdim=True)
    feedback = torch.cat([slopes, offset.to(slopes.dtype)], 2).mT.contiguous()
    return GramGrad(d_weight, torch.stack([d_gamma[..., 0], cross.sums], 1), feedback)


@kernel_op(lambda: _kernels().gram_correction)
def gram_correction(feedback: Tensor, filters: Tensor) -> Tensor:
    """F A, (G, Cin + 1, Cin)."""
    return feedback @ filters


@kernel_op(lambda: _kernels().gram_input_grad)
def gram_input_grad(grad: Tensor, x: Tensor, filters: Tensor, correction: Tensor, relu_bwd: ReluBackward) -> ReluGrad:
    """dX, taken on through the `relu_bwd`."""
    groups = filters.shape[0]
    rows = torch.baddbmm(correction[:, -1:], as_rows(x, groups), correction[:, :-1], beta=1 / BOOST, alpha=1 / BOOST)
    return relu_grad(as_maps(rows.baddbmm_(as_rows(grad, groups), filters), x), relu_bwd)


@centre.checked_by
def _check_centre(result: Centred, x: Normed, stride: int, groups: int) -> Comparisons:
    x = widened(x)
    exact = centre.reference(x, stride, groups)
    largest = as_rows(as_maps(normalised(norm_terms(x)), x.raw), groups).amax(1)
    yield close("the output", as_rows(result.x, groups), as_rows(exact.x, groups), largest[:, None])
    yield close("the floor", result.floor, exact.floor, largest)


@pixel_moments.checked_by
def _check_pixel_moments(result: Moments, *args: Any) -> Comparisons:
    exact, terms = exact_and_terms(pixel_moments, *args)
    yield close("the products", result.products, exact.products, terms.products)
    yield close("the sums", result.sums, exact.sums, terms.sums)


@centre_with_moments.checked_by
def _check_centre_with_moments(result: tuple[Tensor, ...], x: Normed, stride: int, groups: int) -> Comparisons:
    yield from centre.check(Centred(*result[:2]), x, stride, groups)
    yield from pixel_moments.check(Moments(*result[2:]), result[0], result[0], groups)


@gram_norm.checked_by
def _check_gram_norm(result: GramNorm, x: Centred, moments: Moments, weight: Tensor, affine: Tensor) -> Comparisons:
    floor, moments, weight, affine = widened((x.floor, moments, weight, affine))
    exact, pixels = gram_norm.reference(Centred(x.x, floor), moments, weight, affine), group_pixels(x)
    m = moments.sums[..., None] / pixels
    terms = weight.abs() @ (moments.products.abs() / pixels + (m * m.mT).abs())
    yield close("the covariance", result.covariance, exact.covariance, terms)
    mean_terms = (m[..., 0].abs() + floor.abs()) @ weight.abs().T
    yield from compare_stats(result.stats, exact.stats, mean_terms, OF_THE_TERMS * (weight.abs() * terms).sum(2))
    yield close("the filters", result.filters, result.stats[:, SCALE, :, None] * weight, 0.0)
    offsets = result.filters.double() * m.mT
    bias_terms = affine[:, 1].abs() + offsets.abs().sum(2)
    yield close("the bias", result.stats[:, SHIFT], affine[:, 1] - offsets.sum(2), bias_terms)


@gram_norm_grad.checked_by
def _check_gram_norm_grad(result: GramGrad, *args: Any) -> Comparisons:
    cross, sums, weight, folded, pixels = absolute(widened(args))
    cross, folded = cross._replace(sums=-cross.sums), folded._replace(covariance=-folded.covariance)
    exact = gram_norm_grad.reference(*widened(args))
    terms = absolute(gram_norm_grad.reference(cross, sums, weight, folded, pixels))
    yield from map(close, ("dW", "dγ and dβ"), result[:2], exact[:2], terms[:2])
    slopes, offset = result.feedback[:, :-1], result.feedback[:, -1]
    yield close("the feedback's slopes", slopes, exact.feedback[:, :-1], terms.feedback[:, :-1])
    parts = torch.cat([slopes.double() * args[1][..., None], BOOST * exact.d_affine[:, 1:]], 1) / -pixels
    yield close("the feedback's offset", offset, parts.sum(1), parts.abs().sum(1))


@gram_join.checked_by
def _check_gram_join(result: Activation, main: Term, shortcut: Term) -> Comparisons:
    yield from compare_activation(result, *exact_and_terms(gram_join, main, shortcut), gemm=True)


@gram_correction.checked_by
def _check_gram_correction(result: Tensor, *args: Tensor) -> Comparisons:
    yield close("the correction", result, *exact_and_terms(gram_correction, *args), gemm=True)


@gram_input_grad.checked_by
def _check_gram_input_grad(result: ReluGrad, *args: Any) -> Comparisons:
    exact, terms = exact_and_terms(gram_input_grad, *args[:-1], ReluBackward())
    yield from compare_relu_grad(result, exact.grad, terms.grad, args[-1])
