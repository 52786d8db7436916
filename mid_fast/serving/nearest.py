"""Exact search by cosine, in chunks of bounded memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from mid_fast.ops.common import exact_float32
from mid_fast.scoring.rerank import reranked_scores

_QUERIES_AT_ONCE, _GALLERY_AT_ONCE = 512, 32768
SHORTLIST = 500  # re-ranking is quadratic, so it sees only this many of each query's nearest


class Match(NamedTuple):
    row: int
    score: float  # the cosine, re-ranked or not, so that a threshold always means the same


def top_matches(queries: Tensor, gallery: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best `count` scores and their rows for each query, on the queries' device. Ties are in gallery order."""
    results = []
    with exact_float32(queries.device):
        for block in queries.split(_QUERIES_AT_ONCE):
            scores, rows = block.new_empty(len(block), 0), block.new_empty(len(block), 0, dtype=torch.int64)
            for start in range(0, len(gallery), _GALLERY_AT_ONCE):
                chunk = block @ gallery[start : start + _GALLERY_AT_ONCE].to(block.device).T
                best = _best_columns(chunk, count)
                scores, order = torch.cat([scores, chunk.gather(1, best)], 1).sort(descending=True, stable=True)
                scores, rows = scores[:, :count], torch.cat([rows, best + start], 1).gather(1, order[:, :count])
            results.append((scores, rows))
    return torch.cat([scores for scores, _ in results]), torch.cat([rows for _, rows in results])


def _best_columns(scores: Tensor, count: int) -> Tensor:
    """Ascending. `topk` picks among equals as it likes, so a row with a tie at the cut is sorted."""
    values, columns = scores.topk(min(count + 1, scores.shape[1]))
    if count < scores.shape[1]:
        tied = values[:, -1] == values[:, -2]
        columns[tied] = scores[tied].argsort(descending=True, stable=True)[:, : count + 1]
    return columns[:, :count].sort().values


def search(queries: Tensor, gallery: Tensor, count: int, min_score: float | None, rerank: bool) -> list[list[Match]]:
    """Each query's matches, best first. They never depend on the other queries."""
    answers = []
    found = top_matches(queries, gallery, max(count, SHORTLIST) if rerank else count)
    for query, scores, rows in zip(queries.cpu(), *(part.cpu() for part in found), strict=True):
        if rerank:
            order = reranked_scores(query[None], gallery[rows])[0].argsort(descending=True, stable=True)
            scores, rows = scores[order], rows[order]
        matches = map(Match, rows.tolist(), scores.tolist())
        answers.append([match for match in matches if min_score is None or match.score >= min_score][:count])
    return answers
