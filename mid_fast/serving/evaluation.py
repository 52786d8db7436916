"""Scoring a model or a feature file on a dataset."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from mid_fast import ranks
from mid_fast.data.images import all_or_error, decode_each, digest, load_many
from mid_fast.data.layouts import Dataset, RegDB, Sample, detect_layout, open_dataset
from mid_fast.data.provenance import refuse_leak
from mid_fast.data.splits import announced
from mid_fast.errors import UserError, some
from mid_fast.modality import MODALITIES
from mid_fast.model.saved import SavedModel
from mid_fast.scoring.features import load_features, save_features
from mid_fast.scoring.protocols import Protocol, protocol_for
from mid_fast.scoring.scores import score
from mid_fast.serving.encoder import Encoder

PixelSource = Callable[[list[str]], Iterable[np.ndarray]]


def embed(encoder: Encoder, samples: list[Sample], pixels: PixelSource) -> np.ndarray:
    """Embeds each sample once. Ranks take whole batches in turn, so that their number cannot change a bit."""
    features = np.empty((len(samples), encoder.dimensions), np.float32)
    for modality in MODALITIES:
        indices = np.flatnonzero([sample.modality == modality for sample in samples])
        mine = indices[np.arange(len(indices)) // encoder.batch_size % ranks.count() == ranks.rank()]
        images = pixels([samples[index].path for index in mine])
        bar = tqdm(images, f"Embedding {modality}", len(mine), leave=False, disable=ranks.rank() > 0 or None)
        for rows, part in ranks.gather((mine, encoder.encode_pixels(bar, modality))):
            features[rows] = part
    return features


def metrics_of(
    dataset: Dataset,
    protocol: Protocol,
    features: np.ndarray,
    device: torch.device,
    encoder: Encoder | None,
    rerank: bool = False,
) -> dict[str, Any]:
    """The content of `metrics.json`. The epoch and the flip are unknown for a feature file."""
    return {
        "results": score(protocol, torch.from_numpy(features).to(device), rerank),
        "dataset": dataset.name,
        "trial": dataset.trial if isinstance(dataset, RegDB) else None,
        "epoch": encoder.model.epoch if encoder else None,
        "flip": encoder.flip if encoder else None,
        "rerank": rerank,
    }


def _digests(root: Path, samples: list[Sample]) -> np.ndarray:
    return np.fromiter(all_or_error(decode_each((root / sample.path for sample in samples), digest)), np.uint64)


def evaluate(
    root: Path,
    source: SavedModel | Path,
    device: torch.device,
    trial: int | None = None,
    flip: bool = False,
    rerank: bool = False,
    keep_features: Path | None = None,
) -> dict[str, Any]:
    """Scores a model, or the feature file at `source`, on the test split. RegDB's trial defaults to the model's."""
    if trial is None:
        trial = source.config.trial if isinstance(source, SavedModel) and detect_layout(root) is RegDB else 1
    dataset = open_dataset(root, trial)
    protocol = protocol_for(dataset, announced(dataset, "test", dataset.test()))
    paths, encoder = [sample.path for sample in protocol.samples], None

    if isinstance(source, Path):
        features = load_features(source, paths)
    else:
        if missing := [path for path in paths if not (dataset.root / path).is_file()]:
            raise UserError(f"{len(missing)} test images are missing from {dataset.root}: {some(missing)}")
        refuse_leak(source.trained_on, dataset, protocol.samples, partial(_digests, dataset.root))
        encoder, size = Encoder(source, str(device), flip=flip), source.config.size
        features = embed(encoder, protocol.samples, lambda part: load_many((dataset.root / p for p in part), size))
    if keep_features:
        ranks.on_first(lambda: save_features(keep_features, paths, features))
    return metrics_of(dataset, protocol, features, device, encoder, rerank)
