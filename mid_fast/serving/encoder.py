"""Images to embeddings."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

from mid_fast.data.images import ImageLike, load_many, several
from mid_fast.model.backends.folded import FoldedNetwork
from mid_fast.model.saved import SavedModel
from mid_fast.ops.common import exact_float32
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.hardware import pick_device
from mid_fast.scoring.calibration import Calibration
from mid_fast.settings.modality import modality_index

_PIXELS_IN_A_BATCH = {"cpu": 1 << 18, "cuda": 1 << 22}  # on a CPU, few enough for the maps to stay in the cache


class Encoder:
    """A trained model, folded into one plain ResNet for each modality."""

    def __init__(self, model: SavedModel, device: str = "auto", precision: str = "float32", flip: bool = False) -> None:
        if precision not in ("float32", "float16", "bfloat16"):
            raise UserError(f"precision must be float32, float16 or bfloat16, not {precision!r}")
        self.model, self.device, self.flip = model, pick_device(device), flip
        self.size, self.dimensions = model.config.size, (model.config.stripes + 1) * model.config.embedding
        self.batch_size = max(_PIXELS_IN_A_BATCH[self.device.type] // (self.size[0] * self.size[1]), 1)
        self._dtype: torch.dtype = getattr(torch, precision)
        self._folded: dict[int, FoldedNetwork] = {}

    @classmethod
    def load(
        cls, run: str | os.PathLike[str], device: str = "auto", precision: str = "float32", flip: bool = False
    ) -> "Encoder":
        """`run` is a run folder or its model file. With `flip`, an image's embedding is averaged with its mirror's."""
        return cls(SavedModel.load(run), device, precision, flip)

    @cached_property
    def digest(self) -> str:
        """Equal for encoders whose embeddings may be compared."""
        return self.model.digest() + ("+flip" if self.flip else "")

    @property
    def calibration(self) -> Calibration:
        """The model's. It was made without `flip`, and so says nothing of embeddings that have it."""
        return {} if self.flip else self.model.calibration

    def _network(self, modality: str) -> FoldedNetwork:
        index = modality_index(modality)
        if index not in self._folded:
            for_cpu = self.device.type == "cpu"
            self._folded[index] = FoldedNetwork(self.model.network_for(modality), index, self._dtype, for_cpu).to(
                self.device
            )
        return self._folded[index]

    def encode(self, images: Iterable[ImageLike], modality: str) -> np.ndarray:
        """(n, D) float32 of unit length, for paths, PIL images or arrays of `modality`: `visible` or `infrared`."""
        return self.encode_pixels(load_many(several(images), self.size), modality)

    @torch.inference_mode()
    def encode_pixels(self, pixels: Iterable[np.ndarray], modality: str) -> np.ndarray:
        """As `encode`, for (H, W, 3) uint8 arrays that already have the model's size."""
        network, source = self._network(modality), iter(pixels)
        # One buffer that grows in place, where a list of batches would need twice the memory to be joined.
        embeddings = bytearray()
        with exact_float32(self.device):
            while images := [np.array(image) for image in islice(source, self.batch_size)]:  # its buffer may be reused
                batch = torch.from_numpy(np.stack(images)).to(self.device)
                features = network(batch)
                if self.flip:
                    features = F.normalize(features + network(batch.flip(2)))
                if not features.isfinite().all():
                    raise UserError(f"the model gives embeddings that are not finite in {self._dtype}")
                embeddings += features.cpu().numpy().data
        return np.frombuffer(embeddings, np.float32).reshape(-1, self.dimensions)
