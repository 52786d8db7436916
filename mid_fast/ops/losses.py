"""The terms of the identity and the triplet loss, each with its gradient as a second op.

Under autograd these take some seventy launches, none of which has much to compute.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops.autotune.dispatch import kernel_op
from mid_fast.ops.autotune.tolerances import (
    Comparison,
    Comparisons,
    close,
    widened,
)
from mid_fast.ops.bundles import (
    Mining,
    Triplets,
)


def _kernels() -> ModuleType:
    from mid_fast.ops import losses_kernels  # imports Triton

    return losses_kernels


def _targets(logits: Tensor, labels: Tensor) -> Tensor:
    return labels.repeat(logits.shape[0], logits.shape[1] // labels.shape[0])


@kernel_op(lambda: _kernels().identity_terms)
def identity_terms(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The smoothed cross-entropy of each row of `logits`, (parts, M·b, classes). `labels` is (b,)."""
    targets = _targets(logits, labels)
    terms = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing)
    return terms.view(targets.shape)


@kernel_op(lambda: _kernels().identity_terms_grad)
def identity_terms_grad(grad: Tensor, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The gradient of the logits, from that of the terms."""
    is_target = _targets(logits, labels)[..., None] == torch.arange(logits.shape[2], device=logits.device)
    wanted = is_target.to(logits.dtype) * (1 - smoothing) + smoothing / logits.shape[2]
    return (grad[..., None] * (logits.softmax(2) - wanted)).contiguous()


def centres(features: Tensor, instances: int) -> Tensor:
    """(N, parts, D) → (parts, N / instances, D): the mean of each run of that many images."""
    return features.unflatten(0, (-1, instances)).mean(1).transpose(0, 1)


def hardest_triplets(distances: Tensor, mining: Mining) -> Triplets:
    """For each anchor, its furthest positive and its nearest negative. An anchor with neither has no loss."""
    furthest = torch.where(mining.positive, distances[:, None], -torch.inf).max(-1)
    nearest = torch.where(mining.negative, distances[:, None], torch.inf).min(-1)
    terms = (mining.margin + furthest.values - nearest.values).relu()
    return Triplets(distances, furthest.indices, nearest.indices, terms)


@kernel_op(lambda: _kernels().triplet_terms)
def triplet_terms(features: Tensor, instances: int, mining: Mining) -> Triplets:
    """The hinge of the hardest triplet of each of the `centres`, for each part and each of the mining's masks."""
    points = centres(features, instances)
    return hardest_triplets(torch.linalg.vector_norm(points[:, :, None] - points[:, None], dim=-1).contiguous(), mining)


@kernel_op(lambda: _kernels().triplet_terms_grad)
def triplet_terms_grad(grad: Tensor, features: Tensor, triplets: Triplets) -> Tensor:
    """The gradient of the features, from that of the terms. Two points that coincide do not pull on each other."""
    distances, count = triplets.distances, triplets.distances.shape[1]
    index, instances = torch.arange(count, device=grad.device), features.shape[0] // count
    signs = (triplets.furthest[..., None] == index).to(grad.dtype) - (triplets.nearest[..., None] == index).to(
        grad.dtype
    )
    d_distances = ((grad * (triplets.terms > 0))[..., None] * signs).sum(1)
    pulls, points = (
        torch.where(distances > 0, (d_distances + d_distances.mT) / distances, 0),
        centres(features, instances),
    )
    d_points = (pulls[..., None] * (points[:, :, None] - points[:, None])).sum(2) / instances
    return d_points.transpose(0, 1)[:, None].expand(-1, instances, -1, -1).flatten(0, 1).contiguous()


def _save_identity(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.smoothing = inputs[2]


def _save_triplets(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.mark_non_differentiable(*output[:-1])
    ctx.set_materialize_grads(False)


def _triplets_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    features, *triplets = ctx.saved_tensors
    return triplet_terms_grad(grads[-1], features, Triplets(*triplets)), None, None, None, None


torch.library.register_autograd(
    identity_terms.registered,
    lambda ctx, grad: (identity_terms_grad(grad, *ctx.saved_tensors, ctx.smoothing), None, None),
    setup_context=_save_identity,
)
torch.library.register_autograd(triplet_terms.registered, _triplets_backward, setup_context=_save_triplets)


@identity_terms.checked_by
def _check_identity_terms(result: Tensor, logits: Tensor, *rest: Any) -> Comparisons:
    exact = identity_terms.reference(logits.double(), *rest)
    yield close("the terms", result, exact, 1 + logits.double().abs().amax(2))


@identity_terms_grad.checked_by
def _check_identity_terms_grad(result: Tensor, grad: Tensor, logits: Tensor, *rest: Any) -> Comparisons:
    exact = identity_terms_grad.reference(grad.double(), logits.double(), *rest)
    yield close("the gradient", result, exact, grad.double().abs()[..., None])


@triplet_terms.checked_by
def _check_triplet_terms(result: Triplets, features: Tensor, instances: int, mining: Mining) -> Comparisons:
    exact, size = triplet_terms.reference(features.double(), instances, mining), features.norm(dim=2).max()
    yield close("the distances", result.distances, exact.distances, size)
    exact = hardest_triplets(result.distances.double(), mining)
    yield Comparison("the furthest positives", result.furthest, exact.furthest)
    yield Comparison("the nearest negatives", result.nearest, exact.nearest)
    yield close("the terms", result.terms, exact.terms, size + mining.margin)


@triplet_terms_grad.checked_by
def _check_triplet_terms_grad(result: Tensor, grad: Tensor, features: Tensor, triplets: Triplets) -> Comparisons:
    exact = triplet_terms_grad.reference(*widened((grad, features, triplets)))
    closest = torch.where(triplets.distances > 0, triplets.distances, torch.inf).min()
    yield close("the gradient", result, exact, 4 * grad.abs().max() * features.abs().max() / closest)
