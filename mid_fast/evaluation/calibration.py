"""Thresholds with a known rate of false alarms, from people that a model was not trained on.

A query's cosines to everyone rise and fall together, so a match is judged by its *z-score*: its score less the query's
mean over the gallery, in standard deviations. A false alarm is a search for someone absent in which any entry passes.
A calibration holds, for each pair of modalities and several sizes of gallery, the distributions of the best stranger's
z-score and of the best true match's. It holds no embedding, so a model that carries it shows no one.

Without labels, a query's best match may be its own person or a stranger. So that person is left out of every ranking,
and a margin stands for what a stranger would have added. Nothing is then known of true matches.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mid_fast.data.layouts import Sample
from mid_fast.evaluation.results import ThresholdSummary
from mid_fast.model.saved import Calibration
from mid_fast.settings.modality import MODALITIES

LEAST_GALLERY = 16  # with fewer entries a spread says little
_MOST_PEOPLE, _MOST_IMAGES = 400, 6  # of each person and modality
_DRAWS = 8  # galleries of each size
# Both are in standard deviations. Few people say little of the rarer strangers, so the margin then grows.
_MARGIN, _FEW_PEOPLE = 0.6, 33
_SAME_PERSON = 3.0  # how far one person's crops stand out, where there are no tracks
_LEVELS = np.concatenate([np.linspace(0, 0.95, 96), np.linspace(0.9525, 1, 20)])  # of the stored quantiles


class Threshold(NamedTuple):
    """The z-score that a match must exceed, and the share of searches for someone present in which a true one does."""

    standing: float
    keeps: float | None  # unknown without labels


class TooLittleData(Exception):
    """Says why there is too little data for a threshold."""


def pair_name(query: str, gallery: str) -> str:
    """The key of a pair of modalities in a calibration."""
    return f"{query}_to_{gallery}"


def calibration_rows(samples: list[Sample]) -> list[int]:
    """The samples that `calibrate` should be given: a bounded number, spread over people and their images."""
    groups: dict[tuple[str, str], list[int]] = {}
    people = sorted({sample.identity for sample in samples})
    taken = set(people[:: math.ceil(len(people) / _MOST_PEOPLE)])
    for row, sample in enumerate(samples):
        if sample.identity in taken:
            groups.setdefault((sample.identity, sample.modality), []).append(row)
    return sorted(row for rows in groups.values() for row in rows[:: math.ceil(len(rows) / _MOST_IMAGES)])


def calibrate(samples: list[Sample], features: np.ndarray, guessed: bool = False) -> Calibration:
    """`features` has a row for each sample, as a search would embed it. `guessed` identities may also be empty."""
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    ids = np.unique([sample.identity for sample in samples], return_inverse=True)[1]
    rows = {modality: np.flatnonzero([sample.modality == modality for sample in samples]) for modality in MODALITIES}
    pairs = ((query, gallery) for query in MODALITIES for gallery in MODALITIES)
    of_pair = _without_labels if guessed else _with_labels
    found = {pair_name(q, g): of_pair(features, ids, rows[q], rows[g]) for q, g in pairs if len(rows[q])}
    return {name: pair for name, pair in found.items() if pair}


def _quantiles(values: np.ndarray) -> list[float]:
    return np.quantile(values, _LEVELS).round(4).tolist()


def _standings(scores: np.ndarray, counted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Of each row's best `wanted` score, among its `counted` ones. Rows with too few of either are left out."""
    rows = wanted.any(1) & (counted.sum(1) > 1)
    scores, counted, wanted = scores[rows], counted[rows], wanted[rows]
    best = scores.max(1, where=wanted, initial=-1)
    return (best - scores.mean(1, where=counted)) / scores.std(1, where=counted).clip(1e-6)


def _drawn_galleries(count: int) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each size up to `count`, with the columns of some galleries of that size."""
    rng = np.random.default_rng(0)
    for size in [LEAST_GALLERY << step for step in range(int(math.log2(count / LEAST_GALLERY)))] + [count]:
        yield size, [rng.permutation(count)[:size] for _ in range(_DRAWS if size < count else 1)]


def _pooled_standings(
    draws: list[np.ndarray], scores: np.ndarray, counted: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    return np.concatenate([_standings(scores[:, drawn], counted[:, drawn], wanted[:, drawn]) for drawn in draws])


def _with_labels(features: np.ndarray, ids: np.ndarray, queries: np.ndarray, gallery: np.ndarray) -> dict[str, Any]:
    scores, stranger = features[queries] @ features[gallery].T, ids[queries, None] != ids[gallery]
    other_image = queries[:, None] != gallery
    true = ~stranger & other_image
    if len(gallery) < LEAST_GALLERY or not true.any() or not stranger.any():
        return {}
    galleries = []
    for size, draws in _drawn_galleries(len(gallery)):
        if len(hits := _pooled_standings(draws, scores, other_image, true)):
            alarms = _pooled_standings(draws, scores, stranger, stranger)
            galleries.append({"size": size, "alarms": _quantiles(alarms), "hits": _quantiles(hits)})
    return {
        "people": len(set(ids[queries])),
        "images_a_person": len(gallery) / len(set(ids[gallery])),
        "cosines": _quantiles(scores.max(1, where=true, initial=-1)[true.any(1)]),
        "galleries": galleries,
    }


def _together(features: np.ndarray, ids: np.ndarray | None) -> np.ndarray:
    """Which pairs of these images are taken for one person."""
    if ids is not None:
        return ids[:, None] == ids
    scores = features @ features.T
    scores -= np.median(scores, 1, keepdims=True)
    return scores >= np.minimum(_SAME_PERSON * 1.48 * np.median(abs(scores), 1), scores.diagonal())[:, None]


def _without_labels(features: np.ndarray, ids: np.ndarray, queries: np.ndarray, gallery: np.ndarray) -> dict[str, Any]:
    if len(gallery) < LEAST_GALLERY:
        return {}
    has_ids, scores = ids.any(), features[queries] @ features[gallery].T
    ours, theirs = (_together(features[rows], ids[rows] if has_ids else None) for rows in (queries, gallery))
    if has_ids:
        stranger = ids[queries, None] != ids[gallery]
    else:
        stranger = ~ours if queries is gallery else np.ones_like(scores, bool)
    stranger &= ~theirs[np.where(stranger, scores, -1).argmax(1)]
    alarms = {
        size: _pooled_standings(draws, scores, stranger, stranger) for size, draws in _drawn_galleries(len(gallery))
    }
    if not all(map(len, alarms.values())):
        return {}
    people, in_gallery = ((1 / together.sum(1)).sum() for together in (ours, theirs))
    margin = _MARGIN * max(_FEW_PEOPLE / people, 1)
    return {
        "people": round(people),
        "images_a_person": len(gallery) / in_gallery,
        "galleries": [{"size": size, "alarms": _quantiles(values + margin)} for size, values in alarms.items()],
    }


def _share_above(value: float, quantiles: list[float]) -> float:
    return float(1 - np.interp(value, quantiles, _LEVELS))


def kept_by_cosine(calibration: Calibration, pair: str, cosine: float) -> float | None:
    """The share of queries whose best true match has at least that cosine, if it is known."""
    return _share_above(cosine, calibration[pair]["cosines"]) if "cosines" in calibration.get(pair, ()) else None


def threshold(calibration: Calibration, pair: str, rate: float, entries: int, tracks: int = 0) -> Threshold:
    """For a gallery of that many `entries`, with that many `tracks` among them. Raises TooLittleData."""
    if pair not in calibration:
        raise TooLittleData("the model is not calibrated; run `python -m mid_fast.evaluate --calibrate` on new people")
    if entries < LEAST_GALLERY:
        raise TooLittleData(f"it takes {LEAST_GALLERY} entries, and there are {entries}")
    data = calibration[pair]
    galleries, people = data["galleries"], data["people"]
    # A track may be another person each time, where the calibration's images came several to a person.
    size = entries + tracks * (data["images_a_person"] - 1)
    # A larger gallery than any that was tried is taken as several such, each of which may raise the alarm.
    each = 1 - (1 - rate) ** min(galleries[-1]["size"] / size, 1)
    # One person's images fail together, so it is the people who count as the sample.
    resolution = 1 / (people + 1)
    if each < resolution:
        least = 1 - (1 - resolution) ** max(size / galleries[-1]["size"], 1)
        raise TooLittleData(
            f"the model was calibrated on {people} people, so the lowest false-alarm rate for this gallery is "
            f"{min(math.ceil(1000 * least) / 1000, 1):g}"
        )
    places = np.log([gallery["size"] for gallery in galleries])
    standings = [np.interp(1 - (each - resolution / 2), _LEVELS, gallery["alarms"]) for gallery in galleries]
    standing = float(np.interp(math.log(size), places, standings))
    if "cosines" not in data:
        return Threshold(standing, None)
    keeps = np.interp(math.log(entries), places, [_share_above(standing, gallery["hits"]) for gallery in galleries])
    return Threshold(standing, float(keeps))


def summary(calibration: Calibration, rate: float = 0.1) -> dict[str, ThresholdSummary | None]:
    """For each direction, what that rate keeps in a gallery like the calibration's; None if it is unknown."""
    kept: dict[str, ThresholdSummary | None] = {}
    for pair in (pair_name(*order) for order in (MODALITIES[::-1], MODALITIES)):
        try:
            size = calibration[pair]["galleries"][-1]["size"]
            kept[pair] = {
                "false_alarms": rate,
                "gallery": size,
                "keeps": threshold(calibration, pair, rate, size).keeps or 0.0,
            }
        except (KeyError, TooLittleData):
            kept[pair] = None
    return kept
