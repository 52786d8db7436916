"""Scoring a model of the user's own."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from mid_fast.data.augmentation import normalisation
from mid_fast.data.layouts import open_dataset
from mid_fast.data.splits import split_for_training
from mid_fast.data.synthetic import dataset_root
from mid_fast.evaluation.evaluator import EvaluationSet, score_images
from mid_fast.evaluation.function_encoder import FeatureFunction, FunctionEncoder
from mid_fast.evaluation.protocols import protocol_for
from mid_fast.evaluation.results import Metrics
from mid_fast.inference import encoder
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.hardware import pick_device
from mid_fast.settings import recipes
from mid_fast.settings.config import Config
from mid_fast.settings.modality import MODALITIES, PIXEL_MEAN, PIXEL_STD


def score(
    function: FeatureFunction,
    data: str | os.PathLike[str],
    height: int = 288,
    width: int = 144,
    *,
    flip: bool = False,
    rerank: bool = False,
    figures: str | os.PathLike[str] | None = None,
    trial: int = 1,
    validation: float = 0.0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    mean: Sequence[float] = PIXEL_MEAN,
    std: Sequence[float] = PIXEL_STD,
) -> Metrics:
    """Scores any function from images to features, on every protocol of a dataset.

    The function runs without gradients. The modules that it calls are put in eval mode, and back afterwards.

    Args:
        function: takes (n, 3, H, W) images as `Batches` gives them, and `"visible"` or `"infrared"`. It returns
            (n, D) features of any length, which are compared by their cosine.
        data: a dataset's folder or CSV file, or `synthetic`.
        height, width: of the images.
        flip: average each image's features with its mirror image's.
        rerank: apply k-reciprocal re-ranking.
        figures: a folder for the CMC, histograms, t-SNE and ranked results, as PDF and PNG.
        trial: RegDB's split. It must be the one that the model trained on.
        validation: score the training identities that `Batches` holds out with the same value, and not the test set.
        batch_size: the most images in one call. The default suits the device and the images' size.
        device, mean, std: as for `Batches`.

    Returns:
        The scores, as in a run's `metrics.json`.

    Example:
        metrics = score(lambda images, modality: model(images), "SYSU-MM01", flip=True)
        print(metrics["results"]["community/all/single"]["mAP"])
    """
    settings = recipes.typed({"height": height, "width": width, "trial": trial, "validation": validation})
    config, device = Config(**settings, identities=2), pick_device(str(device))
    norm = normalisation(mean, std).to(device)
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}")
    if figures:
        from mid_fast.reporting.figures import catalogue, subject  # imports matplotlib

        catalogue.check_folder(Path(figures).expanduser())

    if config.validation:
        dataset = open_dataset(dataset_root(data), config.trial)
        held_out = EvaluationSet(
            dataset, protocol_for(dataset, split_for_training(dataset, config)[1], validation=True)
        )
    else:
        held_out = EvaluationSet.open(dataset_root(data), config.trial)
    store, samples = held_out.decoded(config.size), held_out.protocol.samples
    wrapped = FunctionEncoder(function, norm, batch_size or encoder.batch_size(config.size, device))
    examples = {m: list(store.pixels([s.path for s in samples if s.modality == m][:2])) for m in MODALITIES}
    with wrapped.evaluating(examples):
        scored = score_images(held_out, wrapped, store.pixels, flip, rerank)
    if figures:
        drawn = subject.Subject(samples, store.pixels, None, held_out.protocol, scored)
        catalogue.write_figures(Path(figures).expanduser(), drawn)
    return scored.metrics
