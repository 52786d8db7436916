"""Scoring a model or a feature file on a dataset."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from mid_fast.data.images import all_or_error, decode_each, load_many
from mid_fast.data.layouts import Dataset, RegDB, Sample, detect_layout, open_dataset
from mid_fast.data.provenance import SIGNATURE, refuse_leak, signature, unpacked
from mid_fast.data.splits import announced
from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError, some
from mid_fast.scoring import calibration
from mid_fast.scoring.protocols import Protocol, protocol_for
from mid_fast.scoring.results import Metrics
from mid_fast.scoring.scores import score
from mid_fast.serving.encoder import Encoder
from mid_fast.settings.modality import MODALITIES

PixelSource = Callable[[list[str]], Iterable[np.ndarray]]  # from samples' paths to their pixels at the model's size


class EvaluationSet(NamedTuple):
    """The people to score, and how."""

    dataset: Dataset
    protocol: Protocol

    @classmethod
    def open(cls, root: Path, trial: int | None = None, trained_trial: int = 1) -> "EvaluationSet":
        """A dataset's test split. RegDB's `trial` defaults to the one that the model was trained on."""
        if trial is None:
            trial = trained_trial if detect_layout(root) is RegDB else 1
        dataset = open_dataset(root, trial)
        return cls(dataset, protocol_for(dataset, announced(dataset, "test", dataset.test())))

    @property
    def paths(self) -> list[str]:
        """Of its samples, relative to the dataset's root."""
        return [sample.path for sample in self.protocol.samples]

    def from_files(self, size: tuple[int, int]) -> PixelSource:
        """Decodes the dataset's images as they are asked for."""
        return lambda paths: load_many((f"{self.dataset.root}/{path}" for path in paths), size)


class Scored(NamedTuple):
    """The scores, the embeddings that gave them, and the thresholds that they can vouch for."""

    metrics: Metrics
    features: np.ndarray
    calibration: calibration.Calibration


def embed(encoder: Encoder, samples: list[Sample], pixels: PixelSource) -> np.ndarray:
    """Embeds each sample once. Processes take whole batches in turn, so that their number cannot change a bit."""
    features = np.empty((len(samples), encoder.dimensions), np.float32)
    for modality in MODALITIES:
        indices = np.flatnonzero([sample.modality == modality for sample in samples])
        mine = indices[np.arange(len(indices)) // encoder.batch_size % processes.count() == processes.number()]
        images = pixels([samples[index].path for index in mine])
        bar = tqdm(images, f"Embedding {modality}", len(mine), leave=False, disable=processes.number() > 0 or None)
        for rows, part in processes.gather((mine, encoder.encode_pixels(bar, modality))):
            features[rows] = part
    return features


def score_features(
    held_out: EvaluationSet,
    features: np.ndarray,
    device: torch.device,
    rerank: bool = False,
    as_searched: Callable[[list[Sample]], np.ndarray] | None = None,
) -> Scored:
    """`as_searched` embeds the calibration's samples, where a search would not give these `features`."""
    dataset, protocol = held_out
    results = score(protocol, torch.from_numpy(features).to(device), rerank)
    rows = calibration.calibration_rows(protocol.samples)
    samples = [protocol.samples[row] for row in rows]
    found = calibration.calibrate(samples, as_searched(samples) if as_searched else features[rows])
    metrics = Metrics(
        results=results,
        dataset=dataset.name,
        trial=dataset.trial if isinstance(dataset, RegDB) else None,
        epoch=None,
        flip=None,
        adapted_to=None,
        rerank=rerank,
        thresholds=calibration.summary(found),
    )
    return Scored(metrics, features, found)


def score_encoder(held_out: EvaluationSet, encoder: Encoder, pixels: PixelSource, rerank: bool = False) -> Scored:
    """The caller must have checked that the model has not trained on these people."""

    def without_flip(samples: list[Sample]) -> np.ndarray:
        return embed(encoder.with_flip(False), samples, pixels)

    features = embed(encoder, held_out.protocol.samples, pixels)
    scored = score_features(held_out, features, encoder.device, rerank, without_flip if encoder.flip else None)
    if encoder.flip:  # a search does not flip, so no threshold may come from these embeddings
        for result in scored.metrics["results"].values():
            result["min_score"] = result["min_score_keeps"] = None
    scored.metrics.update({"epoch": encoder.model.epoch, "flip": encoder.flip, "adapted_to": 0})
    return scored


def evaluate(held_out: EvaluationSet, encoder: Encoder, rerank: bool = False) -> Scored:
    """Scores a model on the dataset's files, unless it has trained on any of them or their people."""
    dataset, paths = held_out.dataset, held_out.paths
    if missing := [path for path in paths if not (dataset.root / path).is_file()]:
        raise UserError(f"{len(missing)} test images are missing from {dataset.root}: {some(missing)}")
    signatures = np.fromiter(all_or_error(decode_each((dataset.root / path for path in paths), signature)), SIGNATURE)
    refuse_leak(encoder.model.trained_on, dataset, held_out.protocol.samples, signatures)
    scored = score_encoder(held_out, encoder, held_out.from_files(encoder.size), rerank)
    scored.metrics["adapted_to"] = int(np.isin(signatures["digest"], unpacked(encoder.model.adapted_to)).sum())
    return scored
