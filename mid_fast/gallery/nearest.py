"""Exact search by cosine, in bounded memory. `ops/search.py` explains how most entries are ruled out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mid_fast.evaluation.rerank import reranked_scores
from mid_fast.gallery.shards import Selection
from mid_fast.ops.search import WIDEST, Scan, score_all, score_pairs

RERANKED = 500  # re-ranking is quadratic, so it sees only this many of each query's nearest
_QUERIES_AT_ONCE = 128
_FEW_ENTRIES = 2048  # up to this many, every score is computed exactly
# A query may list this share of the gallery, and this many for each match. If it needs more, every score is computed.
_LISTED_SHARE, _LISTED_A_MATCH = 1 / 8, 64
_LEAST_SPREAD = 30  # in units of the estimates' noise; with less, a query's z-scores could not be taken from them


class Hit(NamedTuple):
    """One of a query's nearest entries."""

    slot: int
    score: float  # the cosine, re-ranked or not, so that a threshold always means the same
    z_score: float  # see `evaluation.calibration`


class Nearest(NamedTuple):
    """For each query: its best scores and their rows, and the sum of all its scores and of their squares."""

    scores: np.ndarray
    rows: np.ndarray
    sums: np.ndarray


def _first_of_each(query: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """The places of each query's `count` highest scores, by query and best first. Equal ones keep their order."""
    order = np.lexsort((-scores, query))
    sizes = np.bincount(query)
    return order[np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes) < count]


def _by_every_score(queries: np.ndarray, gallery: Selection, count: int) -> Nearest:
    found, sums = [], np.zeros((len(queries), 2))
    for start, part in gallery:
        scores = score_all(queries, part.vectors())
        sums += np.stack([scores.sum(1, dtype=float), np.einsum("qn,qn->q", scores, scores, dtype=float)], 1)
        bars = torch.from_numpy(scores).topk(min(count, scores.shape[1])).values[:, -1:].numpy()
        kept = scores >= bars
        if kept.sum() > 2 * count * len(queries):  # of a flood of ties, only the first few can matter
            kept &= (scores > bars) | ((scores == bars).cumsum(1) <= count)
        query, row = kept.nonzero()
        found.append((query, row + start, scores[kept]))
    query, rows, scores = map(np.concatenate, zip(*found, strict=True))
    best = _first_of_each(query, scores, count).reshape(len(queries), count)
    return Nearest(scores[best], rows[best], sums)


def _exact_scores(queries: np.ndarray, gallery: Selection, listed: np.ndarray) -> np.ndarray:
    scores = np.empty(len(listed), np.float32)
    for which, vectors, rows in gallery.vectors_of(listed["row"]):
        scores[which] = score_pairs(queries, vectors, listed["query"][which], rows)
    return scores


def _reaches(listed: np.ndarray, values: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Whether each listed entry's value is at least its query's floor."""
    return values >= floors.take(listed["query"])


def _by_codes(queries: np.ndarray, gallery: Selection, count: int) -> tuple[np.ndarray, Nearest]:
    """Which of the queries the codes could serve, and the answers of those."""
    scan, parts = Scan.start(queries, count, int(_LISTED_SHARE * len(gallery)) + _LISTED_A_MATCH * count), []
    for start, (shard, rows) in gallery:
        parts.append(part := scan.shortlist(*shard.codes.holding(rows)))
        part["row"] += start
    mean, square = scan.sums.T / len(gallery)
    served = (scan.quota >= 0) & (square - mean**2 >= (_LEAST_SPREAD * scan.noise) ** 2)
    floors = np.where(served, scan.floors[:, 0], np.inf)
    listed: np.ndarray = np.concatenate([part[_reaches(part, part["ceiling"], floors)] for part in parts])

    # The likeliest are scored first. Their exact scores are a far higher floor, which rules out most of the others.
    scores, likeliest = (
        np.full(len(listed), -np.inf, np.float32),
        _first_of_each(listed["query"], listed["ceiling"], count),
    )
    scores[likeliest] = _exact_scores(queries, gallery, listed[likeliest])
    floors[served] = scores[likeliest].reshape(-1, count).min(1)
    others = np.isinf(scores) & _reaches(listed, listed["ceiling"], floors)
    scores[others] = _exact_scores(queries, gallery, listed[others])

    reaching = _reaches(listed, scores, floors)
    listed, scores = listed[reaching], scores[reaching]
    best = _first_of_each(listed["query"], scores, count).reshape(-1, count)
    return served, Nearest(scores[best], listed["row"][best], scan.sums[served])


def top_matches(queries: np.ndarray, gallery: Selection, count: int) -> Nearest:
    """The best `count` for each of (n, D) unit `queries`, or all if there are fewer. Ties are in gallery order."""
    count, n = min(count, len(gallery)), len(queries)
    found = Nearest(np.empty((n, count), np.float32), np.empty((n, count), np.int64), np.empty((n, 2)))

    def fill(which: np.ndarray, answers: Nearest) -> None:
        for whole, part in zip(found, answers, strict=True):
            whole[which] = part

    for start in range(0, n, _QUERIES_AT_ONCE):
        block = np.arange(start, min(start + _QUERIES_AT_ONCE, n))
        if len(gallery) > _FEW_ENTRIES and queries.shape[1] <= WIDEST:
            served, answers = _by_codes(queries[block], gallery, count)
            fill(block[served], answers)
            block = block[~served]
        if len(block):
            fill(block, _by_every_score(queries[block], gallery, count))
    return found


def _reranked_order(query: np.ndarray, gallery: Selection, rows: np.ndarray) -> np.ndarray:
    nearest = np.empty((len(rows), len(query)), np.float32)
    for which, vectors, places in gallery.vectors_of(rows):
        nearest[which] = vectors[places]
    scores = reranked_scores(torch.from_numpy(query[None]), torch.from_numpy(nearest))[0]
    return scores.argsort(descending=True, stable=True).numpy()


def search(
    queries: np.ndarray, gallery: Selection, top: int, rerank: bool, own: Sequence[int | None]
) -> list[list[Hit]]:
    """Each query's hits, best first, without the slot that is its `own`. They never depend on other queries."""
    answers, wanted = [], max(top, RERANKED) if rerank else top
    found = top_matches(queries, gallery, wanted + 1)
    for query, own_slot, scores, rows, (total, squares) in zip(queries, own, *found, strict=True):
        count = len(gallery)
        if own_slot is not None:
            others = gallery.slots[rows] != own_slot
            scores, rows = scores[others], rows[others]
            count, total, squares = max(count - 1, 1), total - 1, squares - 1
        if rerank and len(rows):
            order = _reranked_order(query, gallery, rows[:wanted])
            scores, rows = scores[order], rows[order]
        mean, spread = float(total / count), float(max(squares / count - (total / count) ** 2, 1e-12) ** 0.5)
        best = zip(gallery.slots[rows[:top]].tolist(), scores[:top].tolist(), strict=True)
        answers.append([Hit(slot, score, (score - mean) / spread) for slot, score in best])
    return answers
