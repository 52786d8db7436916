"""An int8 export, which is kept only if it ranks about as well as the float32 one."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mid_fast.evaluation.evaluator import EvaluationSet, Scored, score_encoder
from mid_fast.evaluation.results import Metrics
from mid_fast.inference.encoder import Encoder
from mid_fast.inference.exported import Export
from mid_fast.inference.onnx_export import LIGHTINGS, Models
from mid_fast.inference.quantisation import quantised_model
from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import MODALITIES

MOST_MAP_LOST = 1.0  # points, in any setting
_IMAGES = 128  # of each modality, from which the activations' ranges are taken


class Quantised(NamedTuple):
    """An 8-bit export, its scores, and the mean cosine of its test embeddings to the model's."""

    models: Models
    export: Export
    metrics: Metrics
    cosine: float


def training_pixels(held_out: EvaluationSet, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Some of each modality's training images. The test images must stay unseen, since they judge the result."""
    train, pixels = held_out.dataset.train(), {}
    for modality in MODALITIES:
        paths = [sample.path for sample in train if sample.modality == modality]
        if not paths:
            raise UserError(
                f"--int8 calibrates on training images, and {held_out.dataset.source} has no {modality} ones"
            )
        chosen = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:_IMAGES]]
        pixels[modality] = np.stack(list(held_out.from_files(size)(chosen)))
    return pixels


def _scored(held_out: EvaluationSet, export: Export, lighting: str) -> Scored:
    pixels = held_out.from_files(export.size)
    return score_encoder(held_out, Encoder(export), lambda paths: map(LIGHTINGS[lighting], pixels(paths)))


def _refuse_loss(before: Scored, after: Scored, most: float, where: str = "") -> None:
    for setting, result in before.metrics["results"].items():
        if result["mAP"] - (now := after.metrics["results"][setting]["mAP"]) > most:
            raise UserError(
                f"in 8 bits, the mAP of {setting} falls from {result['mAP']:.2f} to {now:.2f}{where}, which is more "
                f"than the {most:g} allowed; nothing was written. Export without --int8"
            )


def quantised(
    models: Models, export: Export, pixels: dict[str, np.ndarray], held_out: EvaluationSet, before: Scored
) -> Quantised:
    """From a float32 export. `before` is its model's score on `held_out`, which the result must all but keep."""
    narrow = {modality: quantised_model(model, pixels[modality]) for modality, model in models.items()}
    # Its embeddings are near the model's and not equal, so it gets indexes and thresholds of its own.
    digest = f"{export.digest}+int8-{hashlib.sha256(b''.join(narrow.values())).hexdigest()[:16]}"
    int8, (plain, *altered) = replace(export, precision="int8", digest=digest).running(narrow), LIGHTINGS
    _refuse_loss(before, after := _scored(held_out, int8, plain), MOST_MAP_LOST)
    for lighting in altered:  # these have half the contrast, and so twice the rounding error
        scores = (_scored(held_out, each, lighting) for each in (export, int8))
        _refuse_loss(next(scores), next(scores), 2 * MOST_MAP_LOST, f" on {lighting} copies of the test images")
    cosine = float((before.features * after.features).sum(1).mean())
    return Quantised(narrow, replace(int8, calibration=after.calibration), after.metrics, cosine)
