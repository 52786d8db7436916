"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), on sparse matrices."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mid_fast.ops.common import exact_float32, inner_products

_BLOCK, _QUERIES = 1024, 32  # rows at a time, in the products and in the Jaccard sums


def reranked_scores(queries: Tensor, gallery: Tensor) -> Tensor:
    """(Q, G): all of `reranked_blocks` at once."""
    return next(reranked_blocks(queries, gallery, len(queries)))


def reranked_blocks(
    queries: Tensor, gallery: Tensor, rows: int, k1: int = 20, k2: int = 6, weight: float = 0.3
) -> Iterator[Tensor]:
    """1 minus the re-ranked distance, for that many `rows` of queries at a time. All the queries shape each block.

    The features have unit length. `weight` is the original distance's.
    """
    from scipy import sparse

    points, count = torch.cat([queries, gallery]), len(queries)
    size = len(points)
    with exact_float32(points.device):
        nearest, furthest = _neighbours(points, min(max(k1 + 1, k2), size))
    scale = (2 - 2 * furthest).clamp(min=1e-6)  # squared distances are divided by their row's largest

    def first(k: int) -> Any:
        columns = nearest[:, :k]
        starts = np.arange(size + 1) * columns.shape[1]
        return sparse.csr_array((np.ones(columns.size, np.float32), columns.flatten(), starts), (size, size))

    reciprocal, half = (top.multiply(top.T) for top in (first(k1 + 1), first(round(k1 / 2) + 1)))
    # A neighbour brings its own half-size set along if more than two thirds of that is already in.
    overlap = (reciprocal @ half.T).multiply(reciprocal).tocsr()
    overlap.data = (3 * overlap.data > 2 * half.sum(1)[overlap.indices]).astype(np.float32)
    members = (reciprocal + overlap @ half).tocsr()
    members.eliminate_zeros()
    members.sort_indices()
    row_scale = scale.cpu().numpy().repeat(np.diff(members.indptr))
    members.data = np.exp(-(2 - 2 * _products_at(points, members)) / row_scale)
    encoding = members.multiply(1 / members.sum(1)[:, None])
    encoding = (first(k2) @ encoding / min(k2, size)).astype(np.float32).tocsr()

    gallery_by_column = encoding[count:].T.tocsr()
    for start in range(0, count, rows):
        block = slice(start, min(start + rows, count))
        shared = torch.from_numpy(_shared_mass(encoding[block], gallery_by_column)).to(points.device)
        with exact_float32(points.device):
            original = inner_products(queries[block], gallery).mul_(-2).add_(2).div_(scale[block, None])
        yield shared.div_(2 - shared).mul_(1 - weight).add_(weight).sub_(original, alpha=weight)


def _neighbours(points: Tensor, k: int) -> tuple[np.ndarray, Tensor]:
    """Each point's k nearest, itself first, and its lowest cosine.

    The product is symmetric, so each pair of blocks is multiplied once and read both ways.
    """
    size = len(points)
    best, nearest = points.new_full((size, k), -torch.inf), points.new_zeros((size, k), dtype=torch.int64)
    furthest, blocks = points.new_ones(size), [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]

    def merge(rows: slice, columns: slice, block: Tensor) -> None:
        values, indices = block.topk(min(k, block.shape[1]), sorted=False)
        best[rows], kept = torch.cat([best[rows], values], 1).topk(k)
        nearest[rows] = torch.cat([nearest[rows], indices + columns.start], 1).gather(1, kept)
        furthest[rows] = torch.minimum(furthest[rows], block.amin(1))

    for index, rows in enumerate(blocks):
        for columns in blocks[index:]:
            block = inner_products(points[rows], points[columns])
            if rows == columns:
                block.fill_diagonal_(2)  # ahead of its own duplicates
            else:
                merge(columns, rows, block.T.contiguous())
            merge(rows, columns, block)
    return nearest.cpu().numpy(), furthest


def _products_at(points: Tensor, pattern: Any) -> np.ndarray:
    """The points' inner products at the stored entries of a CSR `pattern`, and nowhere else."""
    starts, columns = (torch.from_numpy(part).to(points.device) for part in (pattern.indptr, pattern.indices))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that CSR tensors are in beta
        where = torch.sparse_csr_tensor(starts, columns, points.new_zeros(pattern.nnz), pattern.shape)
    return torch.sparse.sampled_addmm(where, points, points.T, beta=0).values().cpu().numpy()


def _shared_mass(queries: Any, gallery_by_column: Any) -> np.ndarray:
    """Σ_c min(queries[q, c], gallery[g, c]), visiting only the pairs that share a column."""
    shared = np.empty((queries.shape[0], gallery_by_column.shape[1]), np.float32)
    for start in range(0, len(shared), _QUERIES):
        block = queries[start : start + _QUERIES]
        others = gallery_by_column[block.indices]  # a row for each of the block's entries
        np.minimum(others.data, block.data.repeat(np.diff(others.indptr)), out=others.data)
        # Joining each query's rows into one leaves duplicate entries, which `toarray` adds up.
        out = shared[start : start + _QUERIES]
        type(others)((others.data, others.indices, others.indptr[block.indptr]), out.shape).toarray(out=out)
    return shared
