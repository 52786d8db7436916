"""`rank_metrics`: average precision, inverse negative penalty and first rank, without sorting."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mid_fast.ops import native
from mid_fast.ops.autotune.tolerances import Comparison
from mid_fast.ops.common import FLOATS, INTEGERS, Array, as_tensor, check, wide
from mid_fast.ops.defining import define_op


class RankMetrics(NamedTuple):
    """One value for each query. All are 0 with no match; a NaN score gives NaN, NaN and -1."""

    ap: Tensor
    inp: Tensor
    first_rank: Tensor


def rank_metrics(
    scores: Array,
    query_ids: Array,
    gallery_ids: Array,
    *,
    identity_cmc: bool = False,
    query_cameras: Array | None = None,
    gallery_cameras: Array | None = None,
    drop_whole_camera: bool = False,
    distances: bool = False,
) -> RankMetrics:
    """Ranks the gallery for each query. Higher scores are closer, and equal scores rank in gallery order.

    Args:
        scores: (..., Q, G).
        query_ids, gallery_ids: integers, (..., Q) and (..., G); the leading dimensions broadcast.
        identity_cmc: `first_rank` counts each gallery identity once, where it first appears.
        query_cameras, gallery_cameras: shaped like the ids. A query ignores its own identity in its own camera.
        drop_whole_camera: a query ignores everyone in its own camera.
        distances: lower scores are closer.

    NumPy arrays are taken as CPU tensors. SYSU-MM01 has another camera rule than either of these: with its own
    camera numbers, call `mid_fast.metrics.eval_sysu`.

    Example:
        ap, _, first_rank = rank_metrics(queries @ gallery.T, query_ids, gallery_ids)
        mean_ap = ap[first_rank > 0].mean()  # a query with no match belongs in no mean
    """
    labels = [x if x is None else as_tensor(x) for x in (query_ids, gallery_ids, query_cameras, gallery_cameras)]
    rules = identity_cmc, drop_whole_camera, distances
    return RankMetrics(*_op(as_tensor(scores).detach(), *labels, *rules))


def kept_pairs(
    match: Tensor, query_cameras: Tensor | None, gallery_cameras: Tensor | None, drop_whole_camera: bool
) -> Tensor:
    """The camera rule: which of the (..., Q, G) pairs are ranked, given which are of one identity."""
    if query_cameras is None or gallery_cameras is None:
        return torch.ones_like(match)
    return ~((query_cameras[..., :, None] == gallery_cameras[..., None, :]) & (match | drop_whole_camera))


def rank_metrics_reference(
    scores: Tensor,
    query_ids: Tensor,
    gallery_ids: Tensor,
    *,
    identity_cmc: bool = False,
    query_cameras: Tensor | None = None,
    gallery_cameras: Tensor | None = None,
    drop_whole_camera: bool = False,
    distances: bool = False,
) -> RankMetrics:
    """`rank_metrics` by sorting, in plain torch."""
    match = (query_ids[..., :, None] == gallery_ids[..., None, :]).expand(scores.shape)
    kept = kept_pairs(match, query_cameras, gallery_cameras, drop_whole_camera)
    order = scores.argsort(dim=-1, descending=not distances, stable=True)
    kept = kept.gather(-1, order)
    match = match.gather(-1, order) & kept

    rank, found, matches = kept.cumsum(-1), match.cumsum(-1), match.sum(-1)
    ap = torch.where(match, found / rank, 0).sum(-1) / matches.clamp(min=1)
    inp = matches / (rank * (match & (found == matches[..., None]))).sum(-1).clamp(min=1)
    ahead = kept & (found == 0)
    if identity_cmc:
        ids = gallery_ids.contiguous()
        slot = torch.searchsorted(ids.sort().values, ids)[..., None, :].expand(scores.shape).gather(-1, order)
        ahead = torch.zeros_like(rank).scatter_add_(-1, slot, ahead.long()) > 0
    first_rank = (ahead.sum(-1) + 1) * (matches > 0)

    bad = scores.isnan().any(-1)
    return RankMetrics(ap.masked_fill(bad, math.nan), inp.masked_fill(bad, math.nan), first_rank.masked_fill(bad, -1))


def _check(scores: Tensor, *labels: Tensor | None, drop_whole_camera: bool) -> None:
    check("rank_metrics", "scores", scores, None, FLOATS, scores)
    if scores.dim() < 2:
        raise ValueError(f"rank_metrics: scores must have shape (..., Q, G), not {tuple(scores.shape)}")
    if (labels[2] is None) != (labels[3] is None) or (drop_whole_camera and labels[2] is None):
        raise ValueError("rank_metrics: a camera rule needs both query_cameras and gallery_cameras")
    names = "query_ids", "gallery_ids", "query_cameras", "gallery_cameras"
    for name, label, count in zip(names, labels, 2 * scores.shape[-2:], strict=True):
        if label is None:
            continue
        check("rank_metrics", name, label, None, INTEGERS, scores)
        shape = (*scores.shape[:-2], count)
        leading = zip(reversed(label.shape[:-1]), reversed(shape[:-1]), strict=False)
        if not 1 <= label.dim() <= len(shape) or label.shape[-1] != count or any(a not in (1, b) for a, b in leading):
            raise ValueError(f"rank_metrics: {name} has shape {tuple(label.shape)}, but scores needs {shape}")


def _allocate(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ap, inp = (scores.new_empty(scores.shape[:-1], dtype=torch.float32) for _ in range(2))
    return ap, inp, torch.empty_like(ap, dtype=torch.int64)


def _count(
    scores: Tensor, labels: list[Tensor | None], identity_cmc: bool, drop: bool, distances: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    *leading, queries, gallery = scores.shape
    batches = math.prod(leading)
    flat = [
        x if x is None else x.long().expand(*leading, -1).reshape(batches, x.shape[-1]).contiguous() for x in labels
    ]
    results = _allocate(scores)
    native.call(
        native.rank_metrics,
        scores.to(wide(scores.dtype)).reshape(batches, queries, gallery),
        *flat,
        scores.new_empty((batches, gallery), dtype=torch.int32),
        *(result.view(batches, queries) for result in results),
        drop,
        identity_cmc,
        distances,
    )
    return results


def _beside_the_cpu(device: torch.device) -> Iterator[Comparison]:
    seeded = torch.Generator().manual_seed(0)
    scores = torch.randint(40, (50, 200), generator=seeded).float()
    labels = [torch.randint(most, (n,), generator=seeded) for most in (30, 3) for n in scores.shape]
    actual = _count(scores.to(device), [label.to(device) for label in labels], True, True)
    for name, ours, theirs in zip(RankMetrics._fields, actual, _count(scores, [*labels], True, True), strict=True):
        yield Comparison(name, ours.cpu(), theirs, 1e-6)


def _run(
    scores: Tensor,
    query_ids: Tensor,
    gallery_ids: Tensor,
    query_cameras: Tensor | None = None,
    gallery_cameras: Tensor | None = None,
    identity_cmc: bool = False,
    drop_whole_camera: bool = False,
    distances: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    labels = [query_ids, gallery_ids, query_cameras, gallery_cameras]
    _check(scores, *labels, drop_whole_camera=drop_whole_camera)
    if native.serves("rank_metrics", scores.device, _beside_the_cpu):
        return _count(scores, labels, identity_cmc, drop_whole_camera, distances)
    ap, inp, first_rank = rank_metrics_reference(
        scores,
        query_ids,
        gallery_ids,
        identity_cmc=identity_cmc,
        query_cameras=query_cameras,
        gallery_cameras=gallery_cameras,
        drop_whole_camera=drop_whole_camera,
        distances=distances,
    )
    return ap.contiguous(), inp.contiguous(), first_rank.contiguous()


def _fake(
    scores: Tensor,
    query_ids: Tensor,
    gallery_ids: Tensor,
    query_cameras: Tensor | None = None,
    gallery_cameras: Tensor | None = None,
    identity_cmc: bool = False,
    drop_whole_camera: bool = False,
    distances: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(scores, query_ids, gallery_ids, query_cameras, gallery_cameras, drop_whole_camera=drop_whole_camera)
    return _allocate(scores)


_op = define_op("rank_metrics", _run, _fake)
