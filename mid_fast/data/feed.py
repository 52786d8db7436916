"""Each step's images and random numbers, delivered into the same device tensors without waiting for the device.

A step's draws depend on the seed, the process and the step's number alone. So there is no random state to save, and a
replayed CUDA graph sees new numbers each time.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mid_fast import ops
from mid_fast.data.augmentation import draw_colour, draw_geometry
from mid_fast.data.layouts import Sample
from mid_fast.data.polarity import inversion_chance
from mid_fast.data.sampler import Sampler
from mid_fast.data.store import ImageStore
from mid_fast.runtime import processes
from mid_fast.settings.config import Config
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD

_STORE_SHARE = 0.4  # of the GPU's free memory; the rest is for the step
_UPLOAD_ROWS = 512


class Feed:
    """Draws a step's batch with `load`, and turns it into the network's input with `inputs`."""

    def __init__(self, store: ImageStore, samples: list[Sample], config: Config, device: torch.device) -> None:
        if config.invert == "auto":
            config = replace(config, invert=inversion_chance(store, samples))
        self.config, self.device = config, device
        self.sampler = Sampler(samples, config.identities, config.instances, config.least_images)
        self._store, self._rows = store, store.rows(sample.path for sample in samples)
        self._norm = torch.tensor([PIXEL_MEAN, PIXEL_STD], device=device)
        self.resident = config.store == "device"
        if config.store == "auto" and device.type == "cuda":
            self.resident = store.nbytes < _STORE_SHARE * torch.cuda.mem_get_info(device)[0]

        self.batch = {name: torch.from_numpy(array).to(device) for name, array in self._draw(0).items()}
        if self.resident:
            pixels = self.batch["pixels"] = torch.empty(len(samples), *config.size, 3, dtype=torch.uint8, device=device)
            for start in range(0, len(samples), _UPLOAD_ROWS):
                part = slice(start, start + _UPLOAD_ROWS)
                pixels[part] = torch.from_numpy(store.read(self._rows[part]))

    def _draw(self, step: int) -> dict[str, np.ndarray]:
        config = self.config
        rng = np.random.default_rng([config.seed, processes.number(), step])
        indices, labels = self.sampler.draw(rng)
        count, shape = len(indices), (len(labels), config.regions)
        arrays = {"rows": indices, "labels": labels}
        arrays |= {"geometry": draw_geometry(config, count, rng), "colour": draw_colour(config, count, rng)}
        if not self.resident:
            arrays |= {"pixels": self._store.read(self._rows[indices]), "rows": np.arange(count)}

        # What the mixup leaves to chance: the agent's exploration noise, or the ratios themselves.
        if config.mixup == "agent":
            chance = rng.normal(0, config.noise, shape)
        elif config.mixup == "beta":
            chance = rng.beta(config.beta_alpha, config.beta_alpha, (len(labels), 1)).repeat(config.regions, 1)
        else:
            chance = np.full(shape, config.fixed_ratio)
        return arrays | {"chance": chance.astype(np.float32)}

    def load(self, step: int) -> None:
        """Queues the copy of that step's draws into `batch`."""
        for name, array in self._draw(step).items():
            source = torch.from_numpy(array)
            self.batch[name].copy_(source.pin_memory() if self.device.type == "cuda" else source, non_blocking=True)

    def inputs(self, dtype: torch.dtype, augment: Callable[..., Tensor] = ops.augment) -> tuple[Tensor, Tensor, Tensor]:
        """The loaded step's images (visible, then infrared), labels and mixup draws."""
        batch = self.batch
        images = augment(batch["pixels"], batch["rows"], batch["geometry"], batch["colour"], self._norm, dtype)
        return images, batch["labels"], batch["chance"]
