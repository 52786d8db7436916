"""Scoring an encoder or a feature file on a dataset."""

import os
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from tqdm import tqdm

from mid_fast.data.crops import Crop
from mid_fast.data.images import load_many
from mid_fast.data.layouts import Dataset, RegDB, Sample, detect_layout, open_dataset
from mid_fast.data.provenance import refuse_leak, unpacked
from mid_fast.data.splits import announced
from mid_fast.data.store import ImageStore
from mid_fast.evaluation import calibration
from mid_fast.evaluation.protocols import Protocol, protocol_for
from mid_fast.evaluation.results import Metrics
from mid_fast.evaluation.scores import score
from mid_fast.inference.encoder import Encoder, flip_average
from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError, some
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

    def decoded(self, size: tuple[int, int]) -> ImageStore:
        """All its images at that size. They are kept in the user's cache for the next time."""
        if missing := [path for path in self.paths if not os.path.isfile(f"{self.dataset.root}/{path}")]:  # noqa: PTH113
            raise UserError(f"{len(missing)} test images are missing from {self.dataset.root}: {some(missing)}")
        return ImageStore(self.dataset.root, self.paths, size, test_only=True)

    def from_files(self, size: tuple[int, int]) -> PixelSource:
        """Decodes the dataset's images as they are asked for."""
        return lambda paths: load_many((f"{self.dataset.root}/{path}" for path in paths), size)


class Scored(NamedTuple):
    """The scores, the embeddings that gave them, and the calibration that they give."""

    metrics: Metrics
    features: np.ndarray
    calibration: calibration.Calibration


class PixelEncoder(typing.Protocol):
    """What scoring needs of an `Encoder`, or of a user's own function."""

    dimensions: int
    batch_size: int
    device: torch.device

    def encode_pixels(self, pixels: Iterable[np.ndarray], modality: str) -> np.ndarray:
        """(n, dimensions) float32 at unit length, for (H, W, 3) uint8 images."""


def embed(encoder: PixelEncoder, samples: list[Sample], pixels: PixelSource) -> np.ndarray:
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


def calibrate_on_crops(encoder: Encoder, crops: dict[str, list[Crop]]) -> calibration.Calibration:
    """From each modality's unlabelled crops."""
    features = [encoder.encode_pixels((crop.pixels for crop in each), modality) for modality, each in crops.items()]
    unlabelled = [Sample("", "", modality) for modality, each in crops.items() for _ in each]
    return calibration.calibrate(unlabelled, np.concatenate(features), guessed=True)


def score_features(
    held_out: EvaluationSet,
    features: np.ndarray,
    device: torch.device,
    rerank: bool = False,
    unflipped: np.ndarray | None = None,
) -> Scored:
    """Where `features` are averaged with their mirror images', `unflipped` are those that a search would give."""
    dataset, protocol = held_out
    results = score(protocol, torch.from_numpy(features).to(device), rerank)
    rows = calibration.calibration_rows(protocol.samples)
    searched = features if unflipped is None else unflipped
    found = calibration.calibrate([protocol.samples[row] for row in rows], searched[rows])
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


def score_images(
    held_out: EvaluationSet, encoder: PixelEncoder, pixels: PixelSource, flip: bool, rerank: bool
) -> Scored:
    """Embeds each image, and with `flip` its mirror image too, and scores every setting."""
    samples = held_out.protocol.samples
    features = unflipped = embed(encoder, samples, pixels)
    if flip:
        features = flip_average(
            features, embed(encoder, samples, lambda paths: (cv2.flip(p, 1) for p in pixels(paths)))
        )
    scored = score_features(held_out, features, encoder.device, rerank, unflipped if flip else None)
    scored.metrics["flip"] = flip
    return scored


def score_encoder(held_out: EvaluationSet, encoder: Encoder, pixels: PixelSource, rerank: bool = False) -> Scored:
    """The caller must have checked that the model has not trained on these people."""
    scored = score_images(held_out, encoder.with_flip(False), pixels, encoder.flip, rerank)
    scored.metrics.update({"epoch": encoder.model.epoch, "adapted_to": 0})
    return scored


def evaluate(held_out: EvaluationSet, encoder: Encoder, rerank: bool = False) -> Scored:
    """Scores a model on the dataset's files, unless it has trained on any of them or their people."""
    store, samples = held_out.decoded(encoder.size), held_out.protocol.samples
    signatures = store.signatures(samples)
    refuse_leak(encoder.model.trained_on, held_out.dataset, samples, signatures)
    scored = score_encoder(held_out, encoder, store.pixels, rerank)
    scored.metrics["adapted_to"] = int(np.isin(signatures["digest"], unpacked(encoder.model.adapted_to)).sum())
    return scored
