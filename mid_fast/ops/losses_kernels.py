"""The terms of the identity and the triplet loss, and their gradients, in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.bundles import Mining, Triplets
from mid_fast.ops.kernel_lib.launching import dense, launch
from mid_fast.ops.kernel_lib.tiles import below, channels, relu

_MOST_CLASSES_AT_ONCE, _FEATURES_AT_ONCE = 2048, 8192


@triton.jit
def _row_and_label(labels: tl.tensor, LABELS: tl.constexpr) -> tl.tuple:
    return tl.program_id(0).to(tl.int64), tl.load(labels + tl.program_id(0) % LABELS)


@triton.jit
def _softmax_sums(logits: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """A row's largest logit m, log Σ exp(logit − m), and Σ logit."""
    largest, exponentials, total = tl.full((), -float("inf"), tl.float32), 0.0, 0.0
    for first in range(0, CLASSES, BLOCK):
        c = first + tl.arange(0, BLOCK)
        values = tl.load(logits + c, c < CLASSES, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(values, 0))
        exponentials = exponentials * tl.exp(before - largest) + tl.sum(tl.exp(values - largest), 0)
        total += tl.sum(tl.where(c < CLASSES, values, 0.0), 0)
    return largest, tl.log(exponentials), total


@triton.jit
def identity_terms_kernel(
    logits: tl.tensor, labels: tl.tensor, terms: tl.tensor, smoothing: tl.float32,
    LABELS: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """term = log Σ exp(logits) − (1 − smoothing) · the label's logit − smoothing · the mean logit."""
    row, label = _row_and_label(labels, LABELS)
    largest, log_sum, total = _softmax_sums(logits + row * CLASSES, CLASSES, BLOCK)
    of_label, of_all = largest - tl.load(logits + row * CLASSES + label), largest - total / CLASSES
    tl.store(terms + row, log_sum + (1 - smoothing) * of_label + smoothing * of_all)


@triton.jit
def identity_terms_grad_kernel(
    grad: tl.tensor, logits: tl.tensor, labels: tl.tensor, d_logits: tl.tensor, smoothing: tl.float32,
    LABELS: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """d_logits = grad · (softmax(logits) − the smoothed label)."""
    row, label = _row_and_label(labels, LABELS)
    largest, log_sum, _ = _softmax_sums(logits + row * CLASSES, CLASSES, BLOCK)
    for first in range(0, CLASSES, BLOCK):
        c = first + tl.arange(0, BLOCK)
        softmax = tl.exp(tl.load(logits + row * CLASSES + c, c < CLASSES, 0.0) - largest - log_sum)
        wanted = tl.where(c == label, 1 - smoothing, 0.0) + smoothing / CLASSES
        tl.store(d_logits + row * CLASSES + c, tl.load(grad + row) * (softmax - wanted), c < CLASSES)


def _launch_on_rows(kernel: Any, logits: Tensor, labels: Tensor, *args: Any) -> None:
    parts, rows, classes = logits.shape
    block = min(triton.next_power_of_2(classes), _MOST_CLASSES_AT_ONCE)
    launch(kernel, (parts * rows,), *map(dense, args), LABELS=len(labels), CLASSES=classes, BLOCK=block)


def identity_terms(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    terms = logits.new_empty(logits.shape[:2])
    _launch_on_rows(identity_terms_kernel, logits, labels, logits, labels, terms, smoothing)
    return terms


def identity_terms_grad(grad: Tensor, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    d_logits = logits.new_empty(logits.shape)
    _launch_on_rows(identity_terms_grad_kernel, logits, labels, grad, logits, labels, d_logits, smoothing)
    return d_logits


@triton.jit
def _offsets(
    point: tl.tensor, instance: tl.tensor, d: tl.tensor, INSTANCES: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Into the features of this program's part."""
    return ((point * INSTANCES + instance) * tl.num_programs(1) + tl.program_id(1)) * D + d


@triton.jit
def _differences(
    features: tl.tensor, others: tl.tensor, d: tl.tensor, POINTS: tl.constexpr, INSTANCES: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """This program's centre less each of the `others`, at the features `d`. Equal centres give exactly 0."""
    total = tl.zeros((others.shape[0], d.shape[1]), tl.float32)
    for instance in range(INSTANCES):
        own = tl.load(features + _offsets(tl.program_id(0), instance, d, INSTANCES, D), below(d, D), 0.0)
        pointers = features + _offsets(others[:, None], instance, d, INSTANCES, D)
        total += own - tl.load(pointers, (others[:, None] < POINTS) & below(d, D), 0.0)
    return total / INSTANCES


@triton.jit
def triplet_terms_kernel(
    features: tl.tensor, mining: Mining, out: Triplets, MASKS: tl.constexpr, POINTS: tl.constexpr,
    INSTANCES: tl.constexpr, D: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """term = relu(margin + the furthest positive's distance − the nearest negative's), for one anchor and part."""
    anchor, part, others = tl.program_id(0), tl.program_id(1), tl.arange(0, HEIGHT)
    squares = tl.zeros((HEIGHT,), tl.float32)
    for first in range(0, D, WIDTH):
        differences = _differences(features, others, channels(first, WIDTH), POINTS, INSTANCES, D)
        squares += tl.sum(differences * differences, 1)
    distances, real = tl.sqrt_rn(squares), others < POINTS
    tl.store(out.distances + (part * POINTS + anchor) * POINTS + others, distances, real)
    for mask in range(MASKS):
        row, slot = (mask * POINTS + anchor) * POINTS + others, (part * MASKS + mask) * POINTS + anchor
        positives = tl.where(tl.load(mining.positive + row, real, 0) != 0, distances, -float("inf"))
        negatives = tl.where(tl.load(mining.negative + row, real, 0) != 0, distances, float("inf"))
        tl.store(out.furthest + slot, tl.argmax(positives, 0))
        tl.store(out.nearest + slot, tl.argmin(negatives, 0))
        tl.store(out.terms + slot, relu(mining.margin + tl.max(positives, 0) - tl.min(negatives, 0)))


@triton.jit
def _pull(grad: tl.tensor, triplets: Triplets, slot: tl.tensor, other: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The gradient of the distance to `other`, from the term in that `slot`."""
    size = tl.where(tl.load(triplets.terms + slot, real, 0.0) > 0, tl.load(grad + slot, real, 0.0), 0.0)
    towards = tl.where(tl.load(triplets.furthest + slot, real, 0) == other, size, 0.0)
    return towards - tl.where(tl.load(triplets.nearest + slot, real, 0) == other, size, 0.0)


@triton.jit
def triplet_terms_grad_kernel(
    grad: tl.tensor, features: tl.tensor, triplets: Triplets, d_features: tl.tensor, MASKS: tl.constexpr,
    POINTS: tl.constexpr, INSTANCES: tl.constexpr, D: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """d_point = Σ over the others of (point − other) / distance · that distance's gradient, from either end."""
    others, part = tl.arange(0, HEIGHT), tl.program_id(1)
    point, real, pulls = tl.program_id(0) + 0 * others, others < POINTS, tl.zeros((HEIGHT,), tl.float32)
    for mask in range(MASKS):
        slots = (part * MASKS + mask) * POINTS
        pulls += _pull(grad, triplets, slots + point, others, real) + _pull(grad, triplets, slots + others, point, real)
    distances = tl.load(triplets.distances + (part * POINTS + point) * POINTS + others, real, 0.0)
    pulls = (pulls / tl.where(distances > 0, distances, float("inf")))[:, None] / INSTANCES
    for first in range(0, D, WIDTH):
        d = channels(first, WIDTH)
        d_image = tl.sum(pulls * _differences(features, others, d, POINTS, INSTANCES, D), 0, keep_dims=True)
        for instance in range(INSTANCES):
            tl.store(d_features + _offsets(tl.program_id(0), instance, d, INSTANCES, D), d_image, below(d, D))


def _launch_on_points(kernel: Any, features: Tensor, terms: Tensor, *args: Any) -> None:
    (parts, masks, points), size = terms.shape, features.shape[2]
    height = triton.next_power_of_2(points)
    tile = {"HEIGHT": height, "WIDTH": min(triton.next_power_of_2(size), max(_FEATURES_AT_ONCE // height, 1))}
    sizes = {"MASKS": masks, "POINTS": points, "INSTANCES": len(features) // points, "D": size}
    launch(kernel, (points, parts), *map(dense, args), **sizes, **tile, num_warps=8)


def triplet_terms(features: Tensor, instances: int, mining: Mining) -> Triplets:
    parts, (masks, points, _) = features.shape[1], mining.positive.shape
    furthest, nearest = (features.new_empty(parts, masks, points, dtype=torch.int64) for _ in range(2))
    out = Triplets(features.new_empty(parts, points, points), furthest, nearest, features.new_empty(furthest.shape))
    _launch_on_points(triplet_terms_kernel, features, out.terms, features, mining, out)
    return out


def triplet_terms_grad(grad: Tensor, features: Tensor, triplets: Triplets) -> Tensor:
    d_features = features.new_empty(features.shape)
    _launch_on_points(triplet_terms_grad_kernel, features, grad, grad, features, triplets, d_features)
    return d_features
