"""Exact search by cosine, in chunks of bounded memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mid_fast.ops.common import exact_float32
from mid_fast.scoring.rerank import reranked_scores

_QUERIES_AT_ONCE, _GALLERY_AT_ONCE = 512, 32768
SHORTLIST = 500  # re-ranking is quadratic, so it sees only this many of each query's nearest


class Hit(NamedTuple):
    row: int
    score: float  # the cosine, re-ranked or not, so that a threshold always means the same
    standing: float  # see `scoring.calibration`


class Nearest(NamedTuple):
    """For each query: its best scores and their rows, and the sum of all its scores and of their squares."""

    scores: Tensor
    rows: Tensor
    sums: Tensor


def top_matches(queries: Tensor, gallery: Tensor, count: int) -> Nearest:
    """The best `count` for each query, on the queries' device. Ties are in gallery order."""
    results = []
    with exact_float32(queries.device):
        for block in queries.split(_QUERIES_AT_ONCE):
            scores, rows = block.new_empty(len(block), 0), block.new_empty(len(block), 0, dtype=torch.int64)
            sums = block.new_zeros(len(block), 2, dtype=torch.float64)
            for start in range(0, len(gallery), _GALLERY_AT_ONCE):
                chunk = block @ gallery[start : start + _GALLERY_AT_ONCE].to(block.device).T
                best = _best_columns(chunk, count)
                scores, order = torch.cat([scores, chunk.gather(1, best)], 1).sort(descending=True, stable=True)
                scores, rows = scores[:, :count], torch.cat([rows, best + start], 1).gather(1, order[:, :count])
                mean = chunk.mean(1, keepdim=True)  # it comes off first, since the cosines may all be near 1
                squares = torch.linalg.vector_norm(chunk.sub_(mean), dim=1, keepdim=True).double().square()
                sums += torch.cat([chunk.shape[1] * mean.double(), squares + chunk.shape[1] * mean.double() ** 2], 1)
            results.append((scores, rows, sums))
    return Nearest(*map(torch.cat, zip(*results, strict=True)))


def _best_columns(scores: Tensor, count: int) -> Tensor:
    """Ascending. `topk` picks among equals as it likes, so a row with a tie at the cut is sorted."""
    values, columns = scores.topk(min(count + 1, scores.shape[1]))
    if count < scores.shape[1]:
        tied = values[:, -1] == values[:, -2]
        columns[tied] = scores[tied].argsort(descending=True, stable=True)[:, : count + 1]
    return columns[:, :count].sort().values


def search(queries: Tensor, gallery: Tensor, top: int, rerank: bool, own_rows: Sequence[int | None]) -> list[list[Hit]]:
    """Each query's hits, best first, without the row that is the query itself. They never depend on other queries."""
    answers = []
    found = top_matches(queries, gallery, (max(top, SHORTLIST) if rerank else top) + 1)
    for query, own, scores, rows, sums in zip(queries.cpu(), own_rows, *(part.cpu() for part in found), strict=True):
        count, (total, squares) = len(gallery), sums.tolist()
        if own is not None:
            scores, rows = scores[rows != own], rows[rows != own]
            count, total, squares = max(count - 1, 1), total - 1, squares - 1
        if rerank and len(rows):
            scores, rows = scores[: max(top, SHORTLIST)], rows[: max(top, SHORTLIST)]
            order = reranked_scores(query[None], gallery[rows])[0].argsort(descending=True, stable=True)
            scores, rows = scores[order], rows[order]
        mean, spread = total / count, max(squares / count - (total / count) ** 2, 1e-12) ** 0.5
        best = zip(rows[:top].tolist(), scores[:top].tolist(), strict=True)
        answers.append([Hit(row, score, (score - mean) / spread) for row, score in best])
    return answers
