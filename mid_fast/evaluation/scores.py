"""From features to CMC, mAP and mINP."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mid_fast.evaluation.protocols import Protocol, Setting
from mid_fast.evaluation.rerank import reranked_blocks
from mid_fast.evaluation.results import RANKS, SCORE_NAMES, Result
from mid_fast.ops import rank_metrics
from mid_fast.ops.common import exact_float32, inner_products
from mid_fast.runtime.errors import UserError

_SAME = 1e-7  # a squared distance that float32 cosines cannot tell from 0
_SCORES_AT_ONCE = 1 << 22  # 16 MB: a block stays in the cache for all the trials that read it


class Means(NamedTuple):
    """Fractions, over the queries that have a match; and how many have none."""

    cmc: np.ndarray
    ap: float
    inp: float
    skipped: int


def means_over_queries(ap: np.ndarray, inp: np.ndarray, first_rank: np.ndarray, ranks: int) -> Means:
    """From `rank_metrics`' values for each query, of which at least one has a match. The CMC has that many `ranks`."""
    counts = np.bincount(first_rank, minlength=ranks + 1)
    valid = len(first_rank) - int(counts[0])  # a skipped query's values are all 0, and add nothing to a sum
    cmc = counts[1 : ranks + 1].cumsum() / valid
    return Means(cmc, float(ap.sum(dtype=float)) / valid, float(inp.sum(dtype=float)) / valid, int(counts[0]))


def score(protocol: Protocol, features: Tensor, rerank: bool = False) -> dict[str, Result]:
    """Each setting's results, in percent. `features` has a row for each sample, and ranking runs on its device."""
    device, ids = features.device, torch.from_numpy(protocol.identities()).to(features.device)
    features = protocol.as_ranked(features)

    for setting in protocol.settings:
        _refuse_collapsed(setting, features, ids)

    # Trials with the same queries share one product, whichever setting they belong to. Re-ranking shares nothing.
    groups = defaultdict(list)
    for setting in protocol.settings:
        for number, trial in enumerate(setting.trials):
            groups[(setting.name, number) if rerank else trial.queries.tobytes()].append((setting, number))

    outcomes = defaultdict(list)
    with exact_float32(device):
        for members in groups.values():
            for setting, number, outcome in _rank_group(members, features, ids, rerank):
                outcomes[setting.name, number].append(outcome)
    return {
        setting.name: _summary(setting, [torch.cat(outcomes[setting.name, n], 1) for n in range(len(setting.trials))])
        for setting in protocol.settings
    }


def _refuse_collapsed(setting: Setting, features: Tensor, ids: Tensor) -> None:
    """Where every score ties, the gallery's order decides, and that can look far better than chance."""
    queries, gallery = (torch.from_numpy(indices).to(ids.device) for indices in setting.trials[0])
    # One query alone makes no score to mistake for a method's, so it may tie with all of a gallery that it is not in.
    alike = gallery if len(queries) > 1 else torch.cat([gallery, queries])

    def all_equal(rows: Tensor) -> bool:
        return bool((features[rows] - features[alike[0]]).square().sum(1).max() < _SAME)

    if all_equal(alike[-1:]) and all_equal(alike) and len(ids[gallery].unique()) > 1:  # the first test is the quick one
        raise UserError(
            f"the features of {setting.name}'s gallery are all equal, so they rank nothing and have no score"
        )


def _rank_group(
    members: list[tuple[Setting, int]], features: Tensor, ids: Tensor, rerank: bool
) -> Iterator[tuple[Setting, int, Tensor]]:
    """For each block and trial, (3, queries): AP, INP and first rank."""
    trials = [setting.trials[number] for setting, number in members]
    used = np.unique(np.concatenate([trial.gallery for trial in trials]))
    places = [torch.from_numpy(used.searchsorted(trial.gallery)).to(ids.device) for trial in trials]
    queries, columns = (torch.from_numpy(indices).to(ids.device) for indices in (trials[0].queries, used))
    gallery = features[columns]
    height = max(_SCORES_AT_ONCE // len(used), 64)
    reranked = reranked_blocks(features[queries], gallery[places[0]], height) if rerank else None

    for rows in queries.split(height):
        cosines = inner_products(features[rows], gallery)
        for (setting, number), place in zip(members, places, strict=True):
            scores = next(reranked) if reranked else cosines.gather(1, place.expand(len(rows), -1))
            cameras = None if setting.cameras is None else torch.from_numpy(setting.cameras).to(ids.device)
            metrics = rank_metrics(
                scores,
                ids[rows],
                ids[columns[place]],
                identity_cmc=setting.identity_cmc,
                query_cameras=None if cameras is None else cameras[rows],
                gallery_cameras=None if cameras is None else cameras[columns[place]],
                drop_whole_camera=setting.drop_whole_camera,
            )
            yield setting, number, torch.stack(list(metrics))


def _summary(setting: Setting, outcomes: list[Tensor]) -> Result:
    values, curves, skipped = [], [], []
    for ap, inp, first_rank in (outcome.cpu().numpy() for outcome in outcomes):
        means = means_over_queries(ap, inp, first_rank.astype(np.int64), RANKS[-1])
        values.append([*(means.cmc[rank - 1] for rank in RANKS), means.ap, means.inp])
        curves.append(means.cmc)
        skipped.append(means.skipped)

    percent = 100 * np.array(values)
    rank1, rank5, rank10, rank20, mean_ap, mean_inp = percent.mean(0).tolist()
    return {
        "rank1": rank1,
        "rank5": rank5,
        "rank10": rank10,
        "rank20": rank20,
        "mAP": mean_ap,
        "mINP": mean_inp,
        "std": dict(zip(SCORE_NAMES, percent.std(0).tolist(), strict=True)),
        "draw": setting.draw,
        "trials": len(setting.trials),
        "queries": len(setting.trials[0].queries),
        "skipped": max(skipped),  # every trial draws from the same folders, and so skips the same queries
        "gallery": len(setting.trials[0].gallery),
        "cmc": (100 * np.mean(curves, 0)).round(4).tolist(),
    }
