"""Batch norm, residual and ReLU: the reference implementations, and the public `batch_norm_act`.

`bundles.py` describes the stats and masks. The primitives have no autograd.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op, uses_triton
from mid_fast.ops.autotune.tolerances import (
    OF_THE_RESULT,
    OF_THE_TERMS,
    Comparison,
    Comparisons,
    absolute,
    close,
    widened,
)
from mid_fast.ops.bundles import (
    EPS,
    INVERSE,
    MEAN,
    SCALE,
    SHIFT,
    VARIANCE,
    Activation,
    Normed,
    ReluBackward,
    ReluGrad,
)
from mid_fast.ops.common import FLOATS, as_maps, as_rows, by_modality, check, wide


def _kernels() -> ModuleType:
    from mid_fast.ops import norm_kernels  # imports Triton

    return norm_kernels


def _wide_rows(x: Tensor, groups: int) -> Tensor:
    return as_rows(x, groups).to(wide(x.dtype))


def _deviations(x: Normed) -> tuple[Tensor, Tensor]:
    """Each group's rows less their mean, and the stats with their rows ready to broadcast over them."""
    assert x.stats is not None
    stats = x.stats.transpose(0, 1)[:, :, None]
    return _wide_rows(x.raw, x.stats.shape[0]) - stats[MEAN], stats


def normalised(x: Normed) -> Tensor:
    """(pixels, C), in float32 or wider."""
    if x.stats is None:
        return _wide_rows(x.raw, 1)[0]
    deviations, stats = _deviations(x)
    return (deviations * stats[SCALE] + stats[SHIFT]).flatten(0, 1)


def _bits(x: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=x.device)


def mask_of(out: Tensor) -> Tensor:
    """A bit for each positive value."""
    positive = F.pad((as_rows(out, 1)[0] > 0).to(torch.uint8), (0, -out.shape[1] % 8)).unflatten(1, (-1, 8))
    return (positive << _bits(out)).sum(2, dtype=torch.uint8)


def affine_grad(grad: Tensor, x: Normed) -> Tensor:
    """dγ and dβ, from the gradient of the norm's output."""
    deviations, stats = _deviations(x)
    g = _wide_rows(grad, deviations.shape[0])
    return torch.stack([(g * deviations).sum(1) * stats[INVERSE, :, 0], g.sum(1)], 1)


def new_stats(mean: Tensor, variance: Tensor, affine: Tensor, pixels: int) -> Tensor:
    """From each group's mean and biased variance over that many `pixels`."""
    inverse, unbiased = (variance + EPS).rsqrt(), variance * (pixels / max(pixels - 1, 1))
    return torch.stack([mean, unbiased, affine[:, 0] * inverse, affine[:, 1], inverse], 1)


@kernel_op(lambda: _kernels().norm_stats)
def norm_stats(x: Tensor, affine: Tensor) -> Tensor:
    """The stats of `x`, (N, C, H, W), for γ and β in `affine`, (G, 2, C)."""
    rows = _wide_rows(x, affine.shape[0])
    variance, mean = torch.var_mean(rows, 1, correction=0)
    return new_stats(mean, variance, affine, rows.shape[1])


@kernel_op(lambda: _kernels().norm_act)
def norm_act(x: Normed, shortcut: Normed | None) -> Activation:
    """relu(x + shortcut), each after its norm."""
    total = normalised(x) if shortcut is None else normalised(x) + normalised(shortcut)
    out = as_maps(total.relu().to(x.raw.dtype), x.raw)
    return Activation(out, None if shortcut is None else mask_of(out))


@kernel_op(lambda: _kernels().relu_backward)
def relu_backward(grad: Tensor, relu_bwd: ReluBackward) -> ReluGrad:
    """Takes `grad` back through the ReLU of `relu_bwd`."""
    if relu_bwd.mask is not None:
        positive = (relu_bwd.mask[..., None] >> _bits(grad) & 1).flatten(1)[:, : grad.shape[1]] > 0
    else:
        positive = (
            grad.new_ones((), dtype=torch.bool)
            if relu_bwd.raw is None
            else normalised(Normed(relu_bwd.raw, relu_bwd.stats)) > 0
        )
    g = as_maps(torch.where(positive, as_rows(grad, 1), 0), grad)
    norms = (relu_bwd.raw, relu_bwd.stats), (relu_bwd.shortcut_raw, relu_bwd.shortcut_stats)
    return ReluGrad(g, *(None if raw is None else affine_grad(g, Normed(raw, stats)) for raw, stats in norms))


def relu_grad(grad: Tensor, relu_bwd: ReluBackward) -> ReluGrad:
    """`relu_backward`, at no cost where there is no ReLU."""
    return ReluGrad(grad) if relu_bwd.mask is None and relu_bwd.raw is None else relu_backward(grad, relu_bwd)


@kernel_op(lambda: _kernels().norm_input_grad)
def norm_input_grad(grad: Tensor, x: Normed, d_affine: Tensor) -> Tensor:
    """The gradient of a norm's input, from `grad`, that of its output."""
    deviations, stats = _deviations(x)
    d_gamma, d_beta = (d_affine / deviations.shape[1])[:, :, None].unbind(1)
    rows = stats[SCALE] * (_wide_rows(grad, d_affine.shape[0]) - d_beta - d_gamma * stats[INVERSE] * deviations)
    return as_maps(rows.to(x.raw.dtype), x.raw)


def batch_norm_act(x: Tensor, affine: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """relu(norm(x) + residual), with each modality's own batch statistics.

    Args:
        x: (M·n, C, H, W), M equal groups.
        affine: (M, 2, C), each modality's γ and β, in float32 (float64 for such an `x`).
        residual: like `x`.

    Returns:
        The output, and (M, 2, C) means and unbiased variances for the caller's running averages.

    Example:
        affine = torch.stack([torch.ones(2, 64), torch.zeros(2, 64)], 1)
        y, statistics = batch_norm_act(torch.cat([visible_maps, infrared_maps]), affine)
    """
    check("batch_norm_act", "x", x, 4, FLOATS, x)
    check("batch_norm_act", "affine", affine, 3, (wide(x.dtype),), x)
    if affine.shape[1:] != (2, x.shape[1]) or x.shape[0] % affine.shape[0]:
        raise ValueError(f"batch_norm_act: affine of shape {tuple(affine.shape)} does not suit x, {tuple(x.shape)}")
    if residual is not None:
        check("batch_norm_act", "residual", residual, 4, (x.dtype,), x)
        if residual.shape != x.shape:
            raise ValueError(f"batch_norm_act: residual has shape {tuple(residual.shape)}, not {tuple(x.shape)}")
    if x.is_cpu and not uses_triton(x.device):
        return _with_torchs_norm(x, affine, residual)
    stats = norm_stats(x.detach(), affine.detach())
    return _NormAct.apply(x, affine, residual, stats), stats[:, :2]


def torch_batch_norm(x: Tensor, affine: Tensor, running: Tensor | None, training: bool, momentum: float) -> Tensor:
    """torch's own batch norm, for one modality's (2, C) γ and β and its running mean and variance."""
    mean, variance = (None, None) if running is None else (running[0], running[1])
    gamma, beta = affine
    return F.batch_norm(x, mean, variance, gamma, beta, training, momentum, EPS)


def _with_torchs_norm(x: Tensor, affine: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """On a CPU this is several times as fast as the primitives' references."""
    statistics = [torch.zeros_like(pair) for pair in affine]

    def normalise(m: int, group: Tensor) -> Tensor:
        return torch_batch_norm(group, affine[m], statistics[m], training=True, momentum=1.0)

    y = by_modality(x.to(affine.dtype), range(len(affine)), normalise)
    return (y if residual is None else y.add_(residual)).relu_().to(x.dtype), torch.stack(statistics)


class _NormAct(torch.autograd.Function):
    """`stats` are those of `x` and `affine`, whose gradients take them into account."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, affine: Tensor, residual: Tensor | None, stats: Tensor) -> Tensor:
        out, mask = norm_act(Normed(x, stats), None if residual is None else Normed(residual))
        ctx.save_for_backward(mask, x, stats)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, x, stats = ctx.saved_tensors
        g, d_affine, _ = relu_backward(grad, ReluBackward(mask, x, stats))
        return norm_input_grad(g, Normed(x, stats), d_affine), d_affine, None if mask is None else g, None


def norm_terms(x: Normed) -> Normed:
    """Normalising this adds up the magnitudes of the terms of normalising `x`."""
    if x.stats is None:
        return absolute(x)
    stats = x.stats.abs()
    stats[:, MEAN] = 0
    return Normed(as_maps((as_rows(x.raw, len(stats)) - x.stats[:, None, MEAN]).abs(), x.raw), stats)


def compare_stats(actual: Tensor, expected: Tensor, mean_terms: Tensor, variance_error: Tensor) -> Comparisons:
    """All rows but SHIFT."""
    yield close("the means", actual[:, MEAN], expected[:, MEAN], mean_terms)
    error = OF_THE_RESULT * expected[:, VARIANCE] + variance_error
    yield Comparison("the variances", actual[:, VARIANCE], expected[:, VARIANCE], error + OF_THE_TERMS * EPS)
    share = OF_THE_RESULT + error * expected[:, INVERSE] ** 2
    for name, row in ("the scales", SCALE), ("the inverse spreads", INVERSE):
        yield Comparison(name, actual[:, row], expected[:, row], share * expected[:, row].abs())


@norm_stats.checked_by
def _check_norm_stats(stats: Tensor, x: Tensor, affine: Tensor) -> Comparisons:
    expected = norm_stats.reference(*widened((x, affine)))
    mean, spread = expected[:, MEAN].abs(), expected[:, VARIANCE].sqrt()
    blur = 2.0**-20 * mean  # float32 holds a tile's mean to a few units of its last place
    yield from compare_stats(stats, expected, mean + spread, blur * (2 * spread + blur))
    yield Comparison("the shifts", stats[:, SHIFT], expected[:, SHIFT])


def compare_activation(result: Activation, exact: Activation, terms: Activation, gemm: bool = False) -> Comparisons:
    yield close("the output", result.out, exact.out, terms.out, gemm)
    if result.mask is not None:
        yield Comparison("the mask", result.mask, mask_of(result.out))


@norm_act.checked_by
def _check_norm_act(result: Activation, x: Normed, shortcut: Normed | None) -> Comparisons:
    x, shortcut = widened((x, shortcut))
    terms = norm_act.reference(norm_terms(x), shortcut and norm_terms(shortcut))
    yield from compare_activation(result, norm_act.reference(x, shortcut), terms)


def compare_relu_grad(
    result: ReluGrad, exact: Tensor, terms: Tensor, relu_bwd: ReluBackward, gemm: bool = True
) -> Comparisons:
    """`exact` and `terms` are the gradient's before the ReLU backward."""
    relu_bwd = widened(relu_bwd)
    comparison = close("the gradient", result.grad, relu_backward.reference(exact, relu_bwd).grad, terms, gemm)
    if relu_bwd.mask is None and relu_bwd.raw is not None:  # an input within rounding of 0 may fall either way
        x = Normed(relu_bwd.raw, relu_bwd.stats)
        tied = as_maps(normalised(x).abs() < OF_THE_TERMS * normalised(norm_terms(x)), exact)
        comparison = comparison._replace(allowed=comparison.allowed + 1.01 * tied * exact.abs())
    yield comparison
    norms = (
        (result.d_affine, relu_bwd.raw, relu_bwd.stats),
        (result.shortcut_d_affine, relu_bwd.shortcut_raw, relu_bwd.shortcut_stats),
    )
    for d_affine, raw, stats in norms:
        if d_affine is not None and raw is not None:
            g, x = result.grad.double(), Normed(raw, stats)
            yield close("dγ and dβ", d_affine, affine_grad(g, x), affine_grad(g.abs(), norm_terms(x)))


@relu_backward.checked_by
def _check_relu_backward(result: ReluGrad, grad: Tensor, relu_bwd: ReluBackward) -> Comparisons:
    yield from compare_relu_grad(result, grad.double(), grad.double().abs(), relu_bwd, gemm=False)


@norm_input_grad.checked_by
def _check_norm_input_grad(result: Tensor, grad: Tensor, x: Normed, d_affine: Tensor) -> Comparisons:
    grad, x, d_affine = widened((grad, x, d_affine))
    terms = norm_input_grad.reference(grad.abs(), norm_terms(x), -d_affine.abs())
    yield close("the gradient", result, norm_input_grad.reference(grad, x, d_affine), terms)
