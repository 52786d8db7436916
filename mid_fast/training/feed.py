"""Each step's batch and mixup draws, copied into the same device tensors, so that a CUDA graph sees new ones."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mid_fast import ops
from mid_fast.data.batches import Arrays, Batches, staged


class Feed:
    """Draws a step's batch with `load`, and turns it into the network's input with `inputs`."""

    def __init__(self, batches: Batches) -> None:
        self.batches, self.device = batches, batches.device
        self.batch = {name: torch.from_numpy(array).to(self.device) for name, array in self._draw(0).items()}

    def _draw(self, step: int) -> Arrays:
        config, rng = self.batches.config, self.batches.generator(step)
        indices, arrays = self.batches.draw(rng)
        pairs = len(indices) // 2

        # What the mixup leaves to chance: the agent's exploration noise, or the ratios themselves.
        if config.mixup == "agent":
            chance = rng.normal(0, config.noise, (pairs, config.regions))
        elif config.mixup == "beta":
            chance = rng.beta(config.beta_alpha, config.beta_alpha, (pairs, 1)).repeat(config.regions, 1)
        else:
            chance = np.full((pairs, config.regions), config.fixed_ratio)
        return arrays | {"labels": self.batches.labels[indices[:pairs]], "chance": chance.astype(np.float32)}

    def load(self, step: int) -> None:
        """Queues the copy of that step's draws into `batch`."""
        for name, array in self._draw(step).items():
            self.batch[name].copy_(staged(array, self.device), non_blocking=True)

    def inputs(self, dtype: torch.dtype, augment: Callable[..., Tensor] = ops.augment) -> tuple[Tensor, Tensor, Tensor]:
        """The loaded step's images (visible, then infrared), labels and mixup draws."""
        return self.batches.augment(self.batch, dtype, augment), self.batch["labels"], self.batch["chance"]
