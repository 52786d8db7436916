"""Choosing a run's descriptor on people whom the network has not trained on, and fitting it to everyone.

A short run on few people forgets much of what ImageNet taught. A *blend* of its last weights with its first (WiSE-FT;
Wortsman et al., CVPR 2022) is then usually better than either. A few held-out images cannot tell the two apart, so only
a large set also tries the layers of the last weights.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from mid_fast.model.descriptor import EDGES, HEAD, Tensors, stage_name
from mid_fast.model.saved import SavedModel
from mid_fast.ops import rank_metrics
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.fitting_sample import MOST_IMAGES, FittingSample
from mid_fast.training.metric import Metric, Pooled, described, fit_parts, weighted
from mid_fast.training.start import RunData

log = logging.getLogger(__name__)

_STRETCH = 0.7  # of the directions in which people differ, where LDA is used
_MARGIN = 1.0  # the points of mAP within which an earlier candidate is taken


class Candidate(NamedTuple):
    """One way to make the embedding. With no `weights`, it is the head's features as they are."""

    name: str
    weights: dict[str, float]
    stretch: float = 0.0


class _Option(NamedTuple):
    score: float
    backbone: str
    changes: Tensors  # to the trained weights
    candidate: Candidate
    sample: FittingSample


LAYERS = {stage_name(number): 1.0 for number in range(5)}
_OF_LAYERS = [
    Candidate("layers", LAYERS),
    Candidate("layers and edges", LAYERS | {EDGES: 1.0}),
    Candidate("layers with LDA", LAYERS, _STRETCH),
    Candidate("layers and edges with LDA", LAYERS | {EDGES: 1.0}, _STRETCH),
]
_OF_HEAD = [Candidate("whitened head", {HEAD: 1.0}), Candidate("head", {})]


def _mean_average_precision(rows: torch.Tensor, images: Pooled) -> float:
    """In percent, as the mean of both directions."""
    rows, means = F.normalize(rows), []
    for queries in (images.modalities == m for m in range(len(MODALITIES))):
        ranked = rank_metrics(rows[queries] @ rows[~queries].T, images.labels[queries], images.labels[~queries])
        means.append(ranked.ap.mean().item())
    return 100 * sum(means) / len(means)


def _fitted(candidates: list[Candidate], sample: FittingSample) -> list[Tensors]:
    parts, metrics, fitted = fit_parts(sample.images), dict[object, Metric](), []
    for _, weights, stretch in candidates:
        tensors = weighted(parts, weights)
        if weights and (key := tuple(weights.items())) not in metrics:
            metrics[key] = sample.metric(tensors)
        fitted.append(tensors | metrics[key].tensors(stretch) if weights else {})
    return fitted


def _scores(candidates: list[Candidate], sample: FittingSample, names: Collection[str]) -> list[float]:
    is_held_out = torch.tensor([each.identity in names for each in sample.samples])
    held_out, fitted = sample.images.subset(is_held_out), _fitted(candidates, sample.subset(~is_held_out))
    each = (described(tensors, held_out) if tensors else held_out.parts[HEAD].flatten(1) for tensors in fitted)
    return [_mean_average_precision(rows, held_out) for rows in each]


@torch.no_grad()
def fit_descriptor(model: SavedModel, start: Tensors, data: RunData, thermal: bool, device: torch.device) -> Tensors:
    """The tensors that the trained `model` gains or changes; none if its head is best as it is.

    `start` holds the backbone's starting weights, if they are to be blended in. Edges come first if the camera is
    `thermal`. With no one held out, the first candidate is taken.
    """
    layers = sorted(_OF_LAYERS, key=lambda candidate: (EDGES in candidate.weights) != thermal)
    blend = {name: model.tensors[name].cpu().lerp(t, model.config.blend) for name, t in start.items()}
    of_last = layers * (not blend or len(data.train) > MOST_IMAGES) + _OF_HEAD * (model.config.descriptor == "auto")
    last = "last" if model.epoch else "starting"
    backbones = [("blended", blend, layers)] * bool(blend) + [(last, {}, of_last)] * bool(of_last)
    options = []
    for name, changes, candidates in backbones if data.held_out else backbones[:1]:
        if not data.held_out:
            candidates = candidates[:1]
        names = {name for candidate in candidates for name in candidate.weights or [HEAD]}
        sample = FittingSample.of(replace(model, tensors=model.tensors | changes), data, names, device)
        scores = _scores(candidates, sample, data.held_out) if data.held_out else [0.0] * len(candidates)
        options += [_Option(score, name, changes, each, sample) for each, score in zip(candidates, scores, strict=True)]
        if data.held_out:
            table = "; ".join(f"{each.name} {score:.1f}" for each, score in zip(candidates, scores, strict=True))
            log.info("mAP on %d held-out identities, with the %s weights: %s.", len(data.held_out), name, table)

    enough = max(option.score for option in options) - _MARGIN
    choice = next(option for option in options if option.score >= enough)
    log.info("The descriptor is: %s, with the %s weights.", choice.candidate.name, choice.backbone)
    (tensors,) = _fitted([choice.candidate], choice.sample)
    return choice.changes | {f"descriptor.{name}": tensor for name, tensor in tensors.items()}
