"""Scoring a model or a feature file on a dataset."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from mid_fast.data.images import all_or_error, decode_each, digest, load_many
from mid_fast.data.layouts import Dataset, RegDB, Sample, detect_layout, open_dataset
from mid_fast.data.provenance import refuse_leak, unpacked
from mid_fast.data.splits import announced
from mid_fast.model.saved import SavedModel
from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError, some
from mid_fast.scoring import calibration
from mid_fast.scoring.features import load_features, save_features
from mid_fast.scoring.protocols import Protocol, protocol_for
from mid_fast.scoring.scores import score
from mid_fast.serving.encoder import Encoder
from mid_fast.settings.modality import MODALITIES

PixelSource = Callable[[list[str]], Iterable[np.ndarray]]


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


class Scored(NamedTuple):
    metrics: dict[str, Any]  # the content of `metrics.json`
    features: np.ndarray
    calibration: calibration.Calibration


def score_features(
    dataset: Dataset,
    protocol: Protocol,
    features: np.ndarray,
    device: torch.device,
    rerank: bool,
    as_searched: Callable[[list[Sample]], np.ndarray] | None = None,
) -> Scored:
    """`as_searched` embeds the calibration's samples, where a search would not give these `features`."""
    results = score(protocol, torch.from_numpy(features).to(device), rerank)
    rows = calibration.calibration_rows(protocol.samples)
    samples = [protocol.samples[row] for row in rows]
    found = calibration.calibrate(samples, as_searched(samples) if as_searched else features[rows])
    metrics = {
        "results": results,
        "dataset": dataset.name,
        "trial": dataset.trial if isinstance(dataset, RegDB) else None,
    }
    unknown = dict.fromkeys(("epoch", "flip", "adapted_to"))
    return Scored(metrics | unknown | {"rerank": rerank, "thresholds": calibration.summary(found)}, features, found)


def score_model(
    dataset: Dataset, protocol: Protocol, encoder: Encoder, pixels: PixelSource, rerank: bool = False
) -> Scored:
    def without_flip(samples: list[Sample]) -> np.ndarray:
        return embed(Encoder(encoder.model, str(encoder.device)), samples, pixels)

    features = embed(encoder, protocol.samples, pixels)
    scored = score_features(dataset, protocol, features, encoder.device, rerank, without_flip if encoder.flip else None)
    if encoder.flip:  # a search does not flip, so no threshold may come from these embeddings
        for result in scored.metrics["results"].values():
            result |= dict.fromkeys(("min_score", "min_score_keeps"))
    scored.metrics.update(epoch=encoder.model.epoch, flip=encoder.flip, adapted_to=0)
    return scored


def evaluate(
    root: Path,
    source: SavedModel | Path,
    device: torch.device,
    trial: int | None = None,
    flip: bool = False,
    rerank: bool = False,
    keep_features: Path | None = None,
) -> Scored:
    """Scores a model, or the feature file at `source`, on the test split. RegDB's trial defaults to the model's."""
    if trial is None:
        trial = source.config.trial if isinstance(source, SavedModel) and detect_layout(root) is RegDB else 1
    dataset = open_dataset(root, trial)
    protocol = protocol_for(dataset, announced(dataset, "test", dataset.test()))
    paths = [sample.path for sample in protocol.samples]

    if isinstance(source, Path):
        scored = score_features(dataset, protocol, load_features(source, paths), device, rerank)
    else:
        if missing := [path for path in paths if not (dataset.root / path).is_file()]:
            raise UserError(f"{len(missing)} test images are missing from {dataset.root}: {some(missing)}")
        digests = np.fromiter(all_or_error(decode_each((dataset.root / path for path in paths), digest)), np.uint64)
        refuse_leak(source.trained_on, dataset, protocol.samples, digests)

        def pixels(part: list[str]) -> Iterable[np.ndarray]:
            return load_many((dataset.root / path for path in part), source.config.size)

        scored = score_model(dataset, protocol, Encoder(source, str(device), flip=flip), pixels, rerank)
        scored.metrics["adapted_to"] = int(np.isin(digests, unpacked(source.adapted_to)).sum())
    if keep_features:
        processes.on_first(lambda: save_features(keep_features, paths, scored.features))
    return scored
