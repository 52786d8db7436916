"""Images to embeddings."""

import copy
import os
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mid_fast.data.images import ImageLike, load_many, several
from mid_fast.inference.exported import Embedder, Export, export_file
from mid_fast.inference.folded import FoldedNetwork, Target
from mid_fast.model.saved import Calibration, SavedModel
from mid_fast.ops.common import exact_float32, has_onednn
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.hardware import pick_device
from mid_fast.runtime.run_folder import MODEL_FILE
from mid_fast.settings.modality import MODALITIES, modality_index

_PIXELS_IN_A_BATCH = {"cpu": 1 << 16, "cuda": 1 << 22}  # on a CPU, few enough for the maps to stay in the cache
_GPU_TURN = threading.Lock()  # the TF32 switches are the process's, so one thread would undo another's


@torch.inference_mode()
def _run_in_torch(network: FoldedNetwork, device: torch.device, pixels: np.ndarray) -> np.ndarray:
    with _GPU_TURN if device.type == "cuda" else nullcontext(), exact_float32(device):
        return network(torch.from_numpy(pixels).to(device)).cpu().numpy()


def target_for(model: SavedModel, device: torch.device, dtype: torch.dtype = torch.float32) -> Target:
    """The fastest way to fold that model for that device."""
    return Target(model.size, dtype, packed=device.type == "cpu" and dtype == torch.float32 and has_onednn())


def batch_size(size: tuple[int, int], device: torch.device) -> int:
    """For images of that size."""
    return max(_PIXELS_IN_A_BATCH[device.type] // (size[0] * size[1]), 1)


def flip_average(features: np.ndarray, of_mirror_images: np.ndarray) -> np.ndarray:
    """The mean of each image's two embeddings, at unit length."""
    features = features + of_mirror_images
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    return features


def _folded(model: SavedModel, device: torch.device, dtype: torch.dtype) -> list[Embedder]:
    target = target_for(model, device, dtype)
    shared: dict[Any, Any] = {}
    with exact_float32(torch.device("cpu")):
        networks = [
            FoldedNetwork(model.network_for(name), m, target, model.descriptor, shared)
            for m, name in enumerate(MODALITIES)
        ]
    return [partial(_run_in_torch, network.to(device), device) for network in networks]


class Encoder:
    """Turns crops of people into embeddings, whose inner product is their cosine. Make one with `Encoder.load`.

    Everything is prepared when it is made, so a call with one crop costs no more than that crop's own arithmetic.

    Attributes:
        size: the height and width that images are resized to.
        dimensions: the length of an embedding.

    Example:
        encoder = Encoder.load("runs/campus")
        night, day = encoder.encode(["night.png"], "infrared"), encoder.encode(["a.jpg", "b.jpg"], "visible")
        print(night @ day.T)
    """

    def __init__(
        self, model: SavedModel | Export, device: str = "auto", precision: str = "float32", flip: bool = False
    ) -> None:
        if precision not in ("float32", "float16", "bfloat16"):
            raise UserError(f"precision must be float32, float16 or bfloat16, not {precision!r}")
        self.model, self.flip, self.size, self.dimensions = model, flip, model.size, model.dimensions
        if isinstance(model, Export):
            if device not in ("auto", "cpu") or precision != "float32":
                raise UserError("an export runs on the CPU, in its own precision. For any other, load the run itself")
            self.device, self._embedders = torch.device("cpu"), [model.embedder(name) for name in MODALITIES]
        else:
            self.device = pick_device(device)
            self._embedders = _folded(model, self.device, getattr(torch, precision))
        self.batch_size = batch_size(self.size, self.device)

    @classmethod
    def load(
        cls, run: str | os.PathLike[str], device: str = "auto", precision: str = "float32", flip: bool = False
    ) -> "Encoder":
        """Opens a trained model.

        Args:
            run: a run's folder, its model file, or an export's folder.
            device: `auto`, `cpu`, `cuda` or `cuda:N`. An export runs on the CPU, in ONNX Runtime.
            precision: `float16` or `bfloat16` is faster where the hardware has it, but changes the embeddings.
            flip: average each image's embedding with its mirror's.
        """
        folder = Path(run).expanduser()
        exported = not (folder / MODEL_FILE).exists() and any(export_file(folder, m).exists() for m in MODALITIES)
        return cls(Export.open(folder) if exported else SavedModel.load(folder), device, precision, flip)

    @property
    def digest(self) -> str:
        """Equal for encoders whose embeddings may be compared."""
        return self.model.digest + ("+flip" if self.flip else "")

    @property
    def calibration(self) -> Calibration:
        """The model's. It was made without `flip`, and so says nothing of embeddings that have it."""
        return {} if self.flip else self.model.calibration

    def with_flip(self, flip: bool) -> "Encoder":
        """The same networks, with or without `flip`."""
        other = copy.copy(self)
        other.flip = flip
        return other

    def encode(self, images: Iterable[ImageLike], modality: str) -> np.ndarray:
        """Embeds images of one modality.

        Args:
            images: paths, PIL images or arrays, of any size. An array is H×W or H×W×1 of any numeric dtype, or H×W×3
                or H×W×4 of uint8 in RGB order. Any iterable will do, and is read a batch at a time.
            modality: `visible` or `infrared`.

        Returns:
            (n, dimensions) float32, each row of unit length.
        """
        return self.encode_pixels(load_many(several(images), self.size), modality)

    def encode_pixels(self, pixels: Iterable[np.ndarray], modality: str) -> np.ndarray:
        """As `encode`, for (H, W, 3) uint8 arrays that already have the model's size."""
        embed, source = self._embedders[modality_index(modality)], iter(pixels)
        # One buffer that grows in place, where a list of batches would need twice the memory to be joined.
        embeddings = bytearray()
        while images := [np.array(image) for image in islice(source, self.batch_size)]:  # its buffer may be reused
            features = embed(batch := np.array(images))
            if self.flip:
                features = flip_average(features, embed(batch[:, :, ::-1].copy()))
            if not np.isfinite(features).all():
                raise UserError("the model gives embeddings that are not finite in this precision")
            embeddings += features.data
        return np.frombuffer(embeddings, np.float32).reshape(-1, self.dimensions)
