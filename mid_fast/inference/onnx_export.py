"""An ONNX model for each modality, kept only if it agrees with the encoder."""

import logging
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mid_fast.data.images import load_pixels
from mid_fast.data.provenance import without_names
from mid_fast.inference.encoder import Encoder
from mid_fast.inference.exported import INPUT, OUTPUT, Export, export_file
from mid_fast.inference.folded import FoldedNetwork, Target
from mid_fast.model.saved import SavedModel
from mid_fast.runtime.errors import UserError, needs
from mid_fast.runtime.files import replacing
from mid_fast.settings.modality import MODALITIES

LEAST_COSINE = 0.9999
# Another site's images may be much darker or brighter than any that an export was made with.
LIGHTINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "as they are": lambda pixels: pixels,
    "darker": lambda pixels: pixels // 2,
    "brighter": lambda pixels: pixels // 2 + 128,
}

BACKBONE, _AFTER = "backbone/", ("pools", "descriptor")  # a prefix for nodes, and the modules that do not get it

Models = dict[str, bytes]  # ONNX, by modality, and as yet without metadata


def check_folder(folder: Path) -> None:
    """Refuses at once an export that could not be made, or that would replace a file."""
    with needs("export", "exporting"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    if existing := [path for modality in MODALITIES if (path := export_file(folder, modality)).exists()]:
        raise UserError(f"{existing[0]} exists already; remove it or choose another --out")


def in_float32(model: SavedModel) -> tuple[Models, Export, float]:
    """The ONNX models, the export that runs them, and their lowest cosine to the encoder."""
    models, facts = _converted(model), (model.digest, model.size, model.dimensions, model.epoch, model.trial)
    records = without_names(model.trained_on)
    export = Export({}, "float32", *facts, records, model.adapted_to, model.calibration, model.test_flip)
    export, encoder = export.running(models), Encoder(model, "cpu")
    cosines = {modality: _lowest_cosine(Encoder(export), encoder, modality) for modality in MODALITIES}
    for modality, cosine in cosines.items():
        if not cosine >= LEAST_COSINE:
            raise UserError(
                f"{modality}.onnx agrees with the encoder only to a cosine of {cosine:.6f}; nothing was written"
            )
    return models, export, min(cosines.values())


def write_export(folder: Path, models: Models, export: Export) -> list[Path]:
    """Writes each model with the export's metadata, and returns the files."""
    import onnx

    for modality, content in models.items():
        model = onnx.load_from_string(content)
        onnx.helper.set_model_props(model, export.metadata(modality))
        with replacing(export_file(folder, modality)) as scratch:
            scratch.write_bytes(model.SerializeToString())
    return [export_file(folder, modality) for modality in models]


def _converted(model: SavedModel) -> Models:
    """The modalities differ only in their weights, so the slow tracing is done once."""
    from onnxscript import optimizer

    networks = {
        name: FoldedNetwork(model.network_for(name), m, Target(model.size), model.descriptor)
        for m, name in enumerate(MODALITIES)
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists every torchvision op that it will not need
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program: Any = torch.onnx.export(
            networks[MODALITIES[0]],
            (torch.zeros(2, *model.size, 3, dtype=torch.uint8),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            optimize=False,  # not before each modality's weights are in: it merges and renames them
            verbose=False,
        )
    for node in program.model.graph:
        if not any(f"'{name}" in node.metadata_props.get("pkg.torch.onnx.name_scopes", "") for name in _AFTER):
            node.name = f"{BACKBONE}{node.name}"
        node.metadata_props.clear()  # stack traces, with this machine's paths
    models, used = {}, program.model.graph.initializers.keys()
    for modality, network in networks.items():
        program.apply_weights(
            {name: tensor.contiguous() for name, tensor in network.state_dict().items() if name in used}
        )
        # Optimising also turns Constant nodes into tensors. OpenCV reads a node's `value_ints` as 32 bits, and then
        # cannot join them to the 64 bits of a Shape.
        models[modality] = optimizer.optimize(program.model_proto).SerializeToString()
    return models


def _lowest_cosine(exported: Encoder, encoder: Encoder, modality: str) -> float:
    rng, cosines = np.random.default_rng(0), []
    for batch, lit in product((1, 3), LIGHTINGS.values()):
        blotches = rng.integers(256, size=(batch, 12, 6, 3), dtype=np.uint8)  # more like a crop than noise is
        pixels = [load_pixels(image, encoder.size) for image in lit(blotches)]
        cosines += (exported.encode_pixels(pixels, modality) * encoder.encode_pixels(pixels, modality)).sum(1).tolist()
    return float(np.min(cosines))
