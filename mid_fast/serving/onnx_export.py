"""An ONNX model for each modality, kept only if it agrees with the encoder."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mid_fast.data.images import load_pixels
from mid_fast.model.backends.folded import FoldedNetwork
from mid_fast.runtime.errors import UserError, needs
from mid_fast.runtime.files import replacing
from mid_fast.serving.encoder import Encoder
from mid_fast.settings.modality import MODALITIES

LEAST_COSINE = 0.9999


def export_onnx(encoder: Encoder, folder: Path) -> dict[Path, float]:
    """Returns each file written, with its lowest cosine to the encoder."""
    with needs("export", "export"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    paths = {modality: folder / f"{modality}.onnx" for modality in MODALITIES}
    if existing := [str(path) for path in paths.values() if path.exists()]:
        raise UserError(f"{existing[0]} exists already; remove it or choose another --out")

    models = _convert(encoder)
    cosines = {paths[modality]: _lowest_cosine(model, encoder, modality) for modality, model in models.items()}
    for path, cosine in cosines.items():
        if not cosine >= LEAST_COSINE:
            raise UserError(
                f"{path.name} agrees with the encoder only to a cosine of {cosine:.6f}; nothing was written"
            )
    for modality, model in models.items():
        with replacing(paths[modality]) as scratch:
            scratch.write_bytes(model)
    return cosines


def _convert(encoder: Encoder) -> dict[str, bytes]:
    """The modalities differ only in their weights, so the slow tracing is done once."""
    from onnxscript import optimizer

    networks = {name: FoldedNetwork(encoder.model.network_for(name), index) for index, name in enumerate(MODALITIES)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists every torchvision op that it will not need
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program: Any = torch.onnx.export(
            networks[MODALITIES[0]],
            (torch.zeros(2, *encoder.size, 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["embedding"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            optimize=False,  # not before each modality's weights are in: it merges and renames them
            verbose=False,
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    models = {}
    for modality, network in networks.items():
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        program.apply_weights(
            {name: weights[name] for name in weights.keys() & program.model.graph.initializers.keys()}
        )
        program.model.metadata_props.update(modality=modality, model=encoder.digest)
        models[modality] = optimizer.optimize(program.model_proto).SerializeToString()
    return models


def _lowest_cosine(model: bytes, encoder: Encoder, modality: str) -> float:
    from onnxruntime import InferenceSession

    session, rng = InferenceSession(model, providers=["CPUExecutionProvider"]), np.random.default_rng(0)
    cosines = []
    for batch in 1, 3:
        blotches = rng.integers(256, size=(batch, 12, 6, 3), dtype=np.uint8)  # more like a crop than noise is
        pixels = np.stack([load_pixels(Image.fromarray(image), encoder.size) for image in blotches])
        (embeddings,) = session.run(None, {"pixels": pixels})
        cosines += (embeddings * encoder.encode_pixels(pixels, modality)).sum(1).tolist()
    return float(np.min(cosines))
