"""The arithmetic of an exact search that reads a quarter of the bytes. It runs on the CPU, on NumPy arrays.

A unit vector v has a *code*: a scale s, whole numbers n from -127 to 127, and the error e = ‖v - s·n‖. For a query q
and an entry g, whose codes stand for q' and g', Cauchy and Schwarz give

    |q·g - q'·g'| = |(q - q')·g + q'·(g - g')| ≤ e_q + (1 + e_q)·e_g.

So the codes put each cosine between a floor and a ceiling, about 0.017 to either side. An entry whose ceiling is below
k other entries' floors cannot be among the best k, and only the rest need their exact scores.
"""

from typing import NamedTuple

import numpy as np
import torch

from mid_fast.ops import native

HEADER_BYTES = 8  # the scale and the error, as float32; each number follows as one byte, plus 128
WIDEST = 1 << 16  # dimensions, beyond which a product of codes could overflow 32 bits
_ROWS_AT_ONCE = 256


def codes_of(vectors: np.ndarray) -> np.ndarray:
    """(n, D) float32 → (n, HEADER_BYTES + D) uint8."""
    codes = np.empty((len(vectors), HEADER_BYTES + vectors.shape[1]), np.uint8)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        rows, out = vectors[start : start + _ROWS_AT_ONCE], codes[start : start + _ROWS_AT_ONCE]
        scales = np.abs(rows).max(1, keepdims=True).clip(1e-30) / 127
        numbers = np.rint(rows / scales)
        residues = rows - numbers * scales
        errors = np.sqrt(np.einsum("nd,nd->n", residues, residues))[:, None]
        out[:, :HEADER_BYTES] = np.hstack([scales, errors]).astype("<f4").view(np.uint8)
        out[:, HEADER_BYTES:] = numbers + 128
    return codes


class Scan(NamedTuple):
    """Some queries' pass over a gallery's codes, a part at a time."""

    codes: np.ndarray  # the queries'
    floors: np.ndarray  # (queries, count): the best so far, with the lowest of them first
    sums: np.ndarray  # (queries, 2): of the estimated cosines, and of their squares
    quota: np.ndarray  # how many more entries each may list; below 0, it has given up

    @classmethod
    def start(cls, queries: np.ndarray, count: int, quota: int) -> "Scan":
        """For the best `count` of each of (n, D) unit `queries`."""
        n = len(queries)
        return cls(codes_of(queries), np.full((n, count), -np.inf, np.float32), np.zeros((n, 2)), np.full(n, quota))

    def shortlist(self, codes: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
        """The rows of `codes[chosen]` that cannot be ruled out yet: records of a `query`, a `row` and its `ceiling`."""
        return native.shortlist(codes, chosen, *self, torch.get_num_threads())

    @property
    def noise(self) -> np.ndarray:
        """For each query, how far an estimate typically is from its cosine. The errors point every way."""
        errors = self.codes[:, :HEADER_BYTES].copy().view("<f4")[:, 1]
        return errors * np.sqrt(2 / (self.codes.shape[1] - HEADER_BYTES))


def score_pairs(queries: np.ndarray, gallery: np.ndarray, query_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The inner product of each such pair of rows, summed in float64 and rounded to float32."""
    indices = query_rows.astype(np.int32), rows.astype(np.int32)
    return native.score_pairs(queries, gallery, *indices, torch.get_num_threads())


def score_all(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """(queries, gallery): `score_pairs` of every pair."""
    return native.score_all(queries, gallery, torch.get_num_threads())
