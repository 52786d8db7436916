"""The field's three evaluators, with their usual arguments and results.

To use them, replace one import:

    from mid_fast.metrics import eval_llcm, eval_regdb, eval_sysu

    cmc, mAP, mINP = eval_sysu(-distmat, query_label, gall_label, query_cam, gall_cam)

Each takes a (queries, gallery) matrix of distances, in NumPy or in torch on any device, and ranks it on that device.
Lower is closer, and equal distances rank in gallery order. A query with no match left is in no mean.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from mid_fast.evaluation.protocols import sysu_rooms
from mid_fast.evaluation.scores import means_over_queries
from mid_fast.ops import rank_metrics
from mid_fast.ops.common import Array, as_tensor
from mid_fast.runtime.errors import UserError

__all__ = ["Scores", "eval_llcm", "eval_regdb", "eval_sysu"]

Labels = ArrayLike | torch.Tensor


class Scores(NamedTuple):
    """All are fractions. `cmc[k - 1]` is rank-k, up to `max_rank` or the gallery's size."""

    cmc: np.ndarray
    mAP: float
    mINP: float


def eval_sysu(
    distmat: Array, q_pids: Labels, g_pids: Labels, q_camids: Labels, g_camids: Labels, max_rank: int = 20
) -> Scores:
    """SYSU-MM01's rules: a query from camera 3 ignores everyone in camera 2, and the CMC counts identities.

    Args:
        distmat: (Q, G) distances.
        q_pids, g_pids: (Q,) and (G,) identities.
        q_camids, g_camids: (Q,) and (G,) cameras, numbered 1 to 6 as the dataset's folders are.
        max_rank: the length of the CMC.
    """
    queries, gallery = _on_host(q_camids), _on_host(g_camids)
    for name, cameras in ("q_camids", queries), ("g_camids", gallery):
        if cameras.dtype.kind not in "iuf" or not 1 <= cameras.min(initial=1) <= cameras.max(initial=1) <= 6:
            raise UserError(f"{name} must be SYSU-MM01's own camera numbers, 1 to 6; add 1 if yours count from 0")
    # Only camera 3 drops anything, whatever other cameras a caller's queries come from.
    rooms = sysu_rooms(queries) * (queries == 3), gallery
    return _scores(distmat, (q_pids, g_pids), rooms, max_rank, identity_cmc=True, drop_whole_camera=True)


def eval_llcm(
    distmat: Array, q_pids: Labels, g_pids: Labels, q_camids: Labels, g_camids: Labels, max_rank: int = 20
) -> Scores:
    """LLCM's rules: a query ignores its own identity under its own camera number, and the CMC counts identities.

    The arguments are those of `eval_sysu`, with any camera numbers.
    """
    return _scores(distmat, (q_pids, g_pids), (q_camids, g_camids), max_rank, identity_cmc=True)


def eval_regdb(distmat: Array, q_pids: Labels, g_pids: Labels, max_rank: int = 20) -> Scores:
    """RegDB's rules: nothing is ignored, and the CMC counts images. The arguments are as for `eval_sysu`."""
    return _scores(distmat, (q_pids, g_pids), None, max_rank)


def _on_host(labels: Labels) -> np.ndarray:
    return labels.numpy(force=True) if isinstance(labels, torch.Tensor) else np.asarray(labels)


def _numbered(kind: str, pair: tuple[Labels, Labels], distances: torch.Tensor) -> list[torch.Tensor]:
    """The queries' and the gallery's labels as integers, beside the distances. They may be names, or floats."""
    arrays = [_on_host(labels) for labels in pair]
    for side, labels, count in zip("qg", arrays, distances.shape, strict=True):
        if labels.shape != (count,):
            raise UserError(f"{side}_{kind} has shape {labels.shape}, but distmat's is {tuple(distances.shape)}")
    if any(labels.dtype.kind not in "iu" for labels in arrays):
        arrays = np.split(np.unique(np.concatenate(arrays), return_inverse=True)[1], [len(arrays[0])])
    return [as_tensor(labels).to(distances.device) for labels in arrays]


def _scores(
    distmat: Array, ids: tuple[Labels, Labels], cameras: tuple[Labels, Labels] | None, max_rank: int, **rules: Any
) -> Scores:
    distances = as_tensor(distmat)
    if distances.dim() != 2 or max_rank < 1:
        raise UserError(f"distmat must be (Q, G) and max_rank positive, not {tuple(distances.shape)} and {max_rank}")
    if not distances.is_floating_point():  # such as Hamming distances
        distances = distances.double()
    if cameras:
        rules["query_cameras"], rules["gallery_cameras"] = _numbered("camids", cameras, distances)
    ranked = rank_metrics(distances, *_numbered("pids", ids, distances), distances=True, **rules)
    ap, inp, first_rank = (values.numpy(force=True) for values in ranked)
    if first_rank.min(initial=0) < 0:
        raise UserError(f"distmat holds NaN, first in row {first_rank.argmin()}")
    if not first_rank.any():
        raise UserError("no query has a match in the gallery")
    means = means_over_queries(ap, inp, first_rank, min(max_rank, distances.shape[1]))
    return Scores(means.cmc.astype(np.float32), means.ap, means.inp)
