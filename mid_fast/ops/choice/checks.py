"""Each op's comparison with its plain version in float64, under the op's name.

A check takes a kernel's result, then the op's arguments. An output that derives from another, as a mask or stats
do, is compared with what follows from the kernel's own first output, so that its bound can be tight. The terms'
magnitudes come from the plain version too, given inputs whose signs make every term add.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mid_fast.kernels.bundles import (
    BOOST,
    EPS,
    INVERSE,
    MEAN,
    SCALE,
    SHIFT,
    VARIANCE,
    Activation,
    Bypass,
    Gate,
    Gated,
    GramGrad,
    GramNorm,
    Lowered,
    Mining,
    Moments,
    Normed,
    Perceptron,
    PerceptronOutput,
    Pooled,
    Seam,
    SeamGrad,
    Term,
    Triplets,
    Window,
)
from mid_fast.ops import conv, gem, gram, images, losses, macd, norm, pool
from mid_fast.ops import perceptron as mlp
from mid_fast.ops.choice.bounds import OF_THE_RESULT, OF_THE_TERMS, Comparison, close, widened
from mid_fast.ops.common import as_maps, as_rows

Comparisons = Iterator[Comparison]


def _absolute(value: Any) -> Any:
    return tree_map_only(Tensor, torch.abs, value)


def _exact_and_terms(op: Any, *args: Any) -> tuple[Any, Any]:
    """For an op that only multiplies and adds."""
    args = widened(args)
    return op.reference(*args), op.reference(*_absolute(args))


def _norm_terms(x: Normed) -> Normed:
    """Normalising this adds up the magnitudes of the terms of normalising `x`."""
    if x.stats is None:
        return _absolute(x)
    stats = x.stats.abs()
    stats[:, MEAN] = 0
    return Normed(as_maps((as_rows(x.raw, len(stats)) - x.stats[:, None, MEAN]).abs(), x.raw), stats)


def _stats(actual: Tensor, expected: Tensor, mean_terms: Tensor, variance_error: Tensor) -> Comparisons:
    """All rows but SHIFT."""
    yield close("the means", actual[:, MEAN], expected[:, MEAN], mean_terms)
    error = OF_THE_RESULT * expected[:, VARIANCE] + variance_error
    yield Comparison("the variances", actual[:, VARIANCE], expected[:, VARIANCE], error + OF_THE_TERMS * EPS)
    share = OF_THE_RESULT + error * expected[:, INVERSE] ** 2
    for name, row in ("the scales", SCALE), ("the inverse spreads", INVERSE):
        yield Comparison(name, actual[:, row], expected[:, row], share * expected[:, row].abs())


def norm_stats(stats: Tensor, x: Tensor, affine: Tensor) -> Comparisons:
    expected = norm.norm_stats.reference(*widened((x, affine)))
    mean, spread = expected[:, MEAN].abs(), expected[:, VARIANCE].sqrt()
    blur = 2.0**-20 * mean  # float32 holds a tile's mean to a few units of its last place
    yield from _stats(stats, expected, mean + spread, blur * (2 * spread + blur))
    yield Comparison("the shifts", stats[:, SHIFT], expected[:, SHIFT])


def _activation(result: Activation, exact: Activation, terms: Activation, product: bool = False) -> Comparisons:
    yield close("the output", result.out, exact.out, terms.out, product)
    if result.mask is not None:
        yield Comparison("the mask", result.mask, norm.mask_of(result.out))


def norm_act(result: Activation, x: Normed, shortcut: Normed | None) -> Comparisons:
    x, shortcut = widened((x, shortcut))
    terms = norm.norm_act.reference(_norm_terms(x), shortcut and _norm_terms(shortcut))
    yield from _activation(result, norm.norm_act.reference(x, shortcut), terms)


def _gated(result: Gated, exact: Tensor, terms: Tensor, gate: Gate, product: bool = True) -> Comparisons:
    """`exact` and `terms` are the gradient's before the gate."""
    gate = widened(gate)
    comparison = close("the gradient", result.grad, norm.gate_grad.reference(exact, gate).grad, terms, product)
    if gate.mask is None and gate.raw is not None:  # an input within rounding of 0 may fall either way
        x = Normed(gate.raw, gate.stats)
        tied = as_maps(norm.normalised(x).abs() < OF_THE_TERMS * norm.normalised(_norm_terms(x)), exact)
        comparison = comparison._replace(allowed=comparison.allowed + 1.01 * tied * exact.abs())
    yield comparison
    norms = (result.d_affine, gate.raw, gate.stats), (result.shortcut_d_affine, gate.shortcut_raw, gate.shortcut_stats)
    for d_affine, raw, stats in norms:
        if d_affine is not None and raw is not None:
            g, x = result.grad.double(), Normed(raw, stats)
            yield close("dγ and dβ", d_affine, norm.affine_grad(g, x), norm.affine_grad(g.abs(), _norm_terms(x)))


def gate_grad(result: Gated, grad: Tensor, gate: Gate) -> Comparisons:
    yield from _gated(result, grad.double(), grad.double().abs(), gate, product=False)


def norm_input_grad(result: Tensor, grad: Tensor, x: Normed, d_affine: Tensor) -> Comparisons:
    grad, x, d_affine = widened((grad, x, d_affine))
    terms = norm.norm_input_grad.reference(grad.abs(), _norm_terms(x), -d_affine.abs())
    yield close("the gradient", result, norm.norm_input_grad.reference(grad, x, d_affine), terms)


def norm_pool(result: Pooled, x: Normed) -> Comparisons:
    exact = pool.norm_pool.reference(widened(x))
    yield Comparison("the winners' values", result.raw, exact.raw)
    yield Comparison("the winners", result.winner, exact.winner)
    yield from norm_act(Activation(result.out), Normed(result.raw, x.stats), None)


def norm_pool_grad(result: Tensor, grad: Tensor, winner: Tensor, x: Normed, d_affine: Tensor) -> Comparisons:
    grad, x, d_affine = widened((grad, x, d_affine))
    terms = pool.norm_pool_grad.reference(grad.abs(), winner, _norm_terms(x), -d_affine.abs())
    yield close("the gradient", result, pool.norm_pool_grad.reference(grad, winner, x, d_affine), terms)


def conv_forward(result: Normed, x: Tensor, filters: Tensor, affine: Tensor | None, window: Window) -> Comparisons:
    exact, terms = _exact_and_terms(conv.conv_forward, x, filters, None, window)
    yield close("the output", result.raw, exact.raw, terms.raw, product=True)
    if result.stats is not None and affine is not None:
        yield from norm_stats(result.stats, result.raw, affine)


def conv_input_grad(
    result: Gated, grad: Tensor, filters: Tensor, window: Window, size: list[int], bypass: Bypass, gate: Gate
) -> Comparisons:
    exact, terms = _exact_and_terms(conv.conv_input_grad, grad, filters, window, size, bypass, Gate())
    yield from _gated(result, exact.grad, terms.grad, gate)


def conv_filter_grad(result: Tensor, grad: Tensor, *rest: Any) -> Comparisons:
    yield close(
        "the gradient", result, *_exact_and_terms(conv.conv_filter_grad, grad, *rest), grad.dtype == torch.float32
    )


def lower(result: Lowered, x: Normed, stride: int, groups: int) -> Comparisons:
    x = widened(x)
    exact = gram.lower.reference(x, stride, groups)
    largest = as_rows(as_maps(norm.normalised(_norm_terms(x)), x.raw), groups).amax(1)
    yield close("the output", as_rows(result.x, groups), as_rows(exact.x, groups), largest[:, None])
    yield close("the floor", result.floor, exact.floor, largest)


def pixel_moments(result: Moments, *args: Any) -> Comparisons:
    exact, terms = _exact_and_terms(gram.pixel_moments, *args)
    yield close("the products", result.products, exact.products, terms.products)
    yield close("the sums", result.sums, exact.sums, terms.sums)


def lower_with_moments(result: tuple[Tensor, ...], x: Normed, stride: int, groups: int) -> Comparisons:
    yield from lower(Lowered(*result[:2]), x, stride, groups)
    yield from pixel_moments(Moments(*result[2:]), result[0], result[0], groups)


def gram_norm(result: GramNorm, x: Lowered, moments: Moments, weight: Tensor, affine: Tensor) -> Comparisons:
    floor, moments, weight, affine = widened((x.floor, moments, weight, affine))
    exact, pixels = gram.gram_norm.reference(Lowered(x.x, floor), moments, weight, affine), gram.group_pixels(x)
    m = moments.sums[..., None] / pixels
    terms = weight.abs() @ (moments.products.abs() / pixels + (m * m.mT).abs())
    yield close("the covariance", result.covariance, exact.covariance, terms)
    mean_terms = (m[..., 0].abs() + floor.abs()) @ weight.abs().T
    yield from _stats(result.stats, exact.stats, mean_terms, OF_THE_TERMS * (weight.abs() * terms).sum(2))
    yield close("the filters", result.filters, result.stats[:, SCALE, :, None] * weight, 0.0)
    offsets = result.filters.double() * m.mT
    bias_terms = affine[:, 1].abs() + offsets.abs().sum(2)
    yield close("the bias", result.stats[:, SHIFT], affine[:, 1] - offsets.sum(2), bias_terms)


def gram_norm_grad(result: GramGrad, *args: Any) -> Comparisons:
    cross, sums, weight, folded, pixels = _absolute(widened(args))
    cross, folded = cross._replace(sums=-cross.sums), folded._replace(covariance=-folded.covariance)
    exact = gram.gram_norm_grad.reference(*widened(args))
    terms = _absolute(gram.gram_norm_grad.reference(cross, sums, weight, folded, pixels))
    yield from map(close, ("dW", "dγ and dβ"), result[:2], exact[:2], terms[:2])
    slopes, offset = result.feedback[:, :-1], result.feedback[:, -1]
    yield close("the feedback's slopes", slopes, exact.feedback[:, :-1], terms.feedback[:, :-1])
    parts = torch.cat([slopes.double() * args[1][..., None], BOOST * exact.d_affine[:, 1:]], 1) / -pixels
    yield close("the feedback's offset", offset, parts.sum(1), parts.abs().sum(1))


def gram_join(result: Activation, main: Term, shortcut: Term) -> Comparisons:
    yield from _activation(result, *_exact_and_terms(gram.gram_join, main, shortcut), product=True)


def gram_correction(result: Tensor, *args: Tensor) -> Comparisons:
    yield close("the correction", result, *_exact_and_terms(gram.gram_correction, *args), product=True)


def gram_input_grad(result: Gated, *args: Any) -> Comparisons:
    exact, terms = _exact_and_terms(gram.gram_input_grad, *args[:-1], Gate())
    yield from _gated(result, exact.grad, terms.grad, args[-1])


def seam_forward(result: Seam, main: Term, shortcut: Term, filters: Tensor, affine: Tensor) -> Comparisons:
    yield from gram_join(Activation(result.out, result.mask), main, shortcut)
    yield from conv_forward(Normed(result.raw, result.stats), result.out, filters, affine, Window(1))


def seam_grad(
    result: SeamGrad, d_y: Tensor, filters: Tensor, bypass: Bypass, joined: Activation, main: Term,
    shortcut_x: Tensor | None,
) -> Comparisons:  # fmt: skip
    size, window = list(joined.out.shape[2:]), Window(1)
    yield from conv_input_grad(Gated(result.grad), d_y, filters, window, size, bypass, Gate(joined.mask))
    yield from conv_filter_grad(result.d_filters, d_y, joined.out, window, 1)
    yield from pixel_moments(Moments(result.sums, result.products), result.grad, main.x, len(result.sums))
    if result.shortcut_products is not None:
        yield from pixel_moments(
            Moments(result.sums, result.shortcut_products), result.grad, shortcut_x, len(result.sums)
        )


def fold_filters(result: Tensor, *args: Tensor) -> Comparisons:
    yield close("the filters", result, *_exact_and_terms(macd.fold_filters, *args))


def fold_filters_grad(result: tuple[Tensor, Tensor], *args: Tensor) -> Comparisons:
    yield from map(close, ("the bases", "the coefficients"), result, *_exact_and_terms(macd.fold_filters_grad, *args))


def gem_forward(result: Tensor, x: Tensor, stripes: int, p: float, floor: float) -> Comparisons:
    underflow = torch.finfo(result.dtype).tiny ** (1 / p)  # the value whose power float32 just holds
    yield close(
        "the output", result, gem.gem_forward.reference(x.double(), stripes, p, floor), underflow / OF_THE_TERMS
    )


def gem_grad(result: Tensor, x: Tensor, out: Tensor, grad: Tensor, p: float, floor: float) -> Comparisons:
    exact, terms = (gem.gem_grad.reference(*widened((x, out, g)), p, floor) for g in (grad, grad.abs()))
    yield close("the gradient", result, exact, terms)


def identity_terms(result: Tensor, logits: Tensor, *rest: Any) -> Comparisons:
    exact = losses.identity_terms.reference(logits.double(), *rest)
    yield close("the terms", result, exact, 1 + logits.double().abs().amax(2))


def identity_terms_grad(result: Tensor, grad: Tensor, logits: Tensor, *rest: Any) -> Comparisons:
    exact = losses.identity_terms_grad.reference(grad.double(), logits.double(), *rest)
    yield close("the gradient", result, exact, grad.double().abs()[..., None])


def triplet_terms(result: Triplets, features: Tensor, instances: int, mining: Mining) -> Comparisons:
    exact, size = losses.triplet_terms.reference(features.double(), instances, mining), features.norm(dim=2).max()
    yield close("the distances", result.distances, exact.distances, size)
    exact = losses.hardest_triplets(result.distances.double(), mining)
    yield Comparison("the furthest positives", result.furthest, exact.furthest)
    yield Comparison("the nearest negatives", result.nearest, exact.nearest)
    yield close("the terms", result.terms, exact.terms, size + mining.margin)


def triplet_terms_grad(result: Tensor, grad: Tensor, features: Tensor, triplets: Triplets) -> Comparisons:
    exact = losses.triplet_terms_grad.reference(*widened((grad, features, triplets)))
    closest = torch.where(triplets.distances > 0, triplets.distances, torch.inf).min()
    yield close("the gradient", result, exact, 4 * grad.abs().max() * features.abs().max() / closest)


def perceptron(result: PerceptronOutput, x: Tensor, layers: Perceptron) -> Comparisons:
    yield from map(close, ("the hidden layer", "the output"), result, *_exact_and_terms(mlp.perceptron, x, layers))


def perceptron_grad(result: tuple[Tensor, ...], *args: Any) -> Comparisons:
    names = (f"the gradient of {name}" for name in ("x", *Perceptron._fields))
    yield from map(close, names, result, *_exact_and_terms(mlp.perceptron_grad, *args))


def augment_images(result: Tensor, *args: Any) -> Comparisons:
    exact = images.augment_images.reference(*widened(args[:-1]), torch.float64)
    yield close("the images", result, exact, exact.abs().max())


def mix_regions(result: Tensor, pairs: Tensor, ratios: Tensor) -> Comparisons:
    exact = images.mix_regions.reference(*widened((pairs, ratios)))
    yield close("the images", result, exact, pairs.abs().max().double() * (1 + ratios.abs().max()))


def space_to_depth(result: Tensor, *args: Any) -> Comparisons:
    yield Comparison("the output", result, images.space_to_depth.reference(*args))
