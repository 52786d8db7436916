"""An export in 8 bits, made by ONNX Runtime's quantiser and kept only if it ranks about as well."""

import hashlib
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mid_fast.runtime.errors import UserError
from mid_fast.scoring.results import Metrics
from mid_fast.serving.encoder import Encoder
from mid_fast.serving.evaluation import EvaluationSet, Scored, score_encoder
from mid_fast.serving.exported import INPUT, Export
from mid_fast.serving.onnx_export import BACKBONE, LIGHTINGS, Models
from mid_fast.settings.modality import MODALITIES

MOST_MAP_LOST = 1.0  # points, in any setting
_IMAGES, _BATCH = 128, 4  # of each modality, from which the activations' ranges are taken
_QUANTISED_OPS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]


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


def _range_of(model: Any, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The extremes of the normalised images, from a black and a white one."""
    from onnx.reference import ReferenceEvaluator

    black_and_white = np.stack([np.full(shape, level, np.uint8) for level in (0, 255)])
    values: Any = ReferenceEvaluator(model).run([name], {INPUT: black_and_white})
    return np.array(values[0].min()), np.array(values[0].max())


def quantised_model(content: bytes, pixels: np.ndarray) -> bytes:
    """The backbone in 8 bits. The pooling, the head and the metric stay in float32, since they cost little."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    model = onnx.load_from_string(content)
    nodes = list(model.graph.node)
    # The other ranges are the extremes that calibration sees, but the input's must hold any site's pixels.
    images = next(node for node in nodes if node.op_type == "Conv").input[0]
    darkest, brightest = _range_of(model, images, pixels.shape[1:])
    pixels = np.concatenate([lit(pixels) for lit in LIGHTINGS.values()])
    batches = ({INPUT: pixels[start : start + _BATCH]} for start in range(0, len(pixels), _BATCH))
    root, disabled = logging.getLogger(), logging.root.manager.disable
    handlers = root.handlers[:]
    logging.disable(logging.WARNING)  # it advises the optimising that has been done already, on the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantize_static(
                model,
                path := Path(folder, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(batches, None)),
                op_types_to_quantize=_QUANTISED_OPS,
                nodes_to_exclude=[node.name for node in nodes if not node.name.startswith(BACKBONE)],
                activation_type=QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # full weights saturate on a CPU without VNNI, which the check here would not show
                extra_options={"TensorQuantOverrides": {images: [{"rmin": darkest, "rmax": brightest}]}},
            )
            return path.read_bytes()
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers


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
