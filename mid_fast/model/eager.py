"""The network layer by layer, on torch's own norm and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast import ops
from mid_fast.model.backend import Backend, Branch, region_means
from mid_fast.model.layers import NORM_MOMENTUM, ConvNorm
from mid_fast.ops.common import by_modality
from mid_fast.ops.norm import torch_batch_norm
from mid_fast.settings.modality import PAIR


class Eager(Backend[Tensor]):
    """The cuDNN fallback on a GPU, the fastest on a CPU, and the only one that also runs in eval mode."""

    momentum = NORM_MOMENTUM  # of the running statistics

    def through(self, blocks: Sequence[nn.Module], x: Any, modalities: slice) -> Tensor:
        # Blocks with a norm for each modality come first. Each modality goes through them alone, and so is joined
        # to the others once and not after every layer.
        own = [block for block in blocks if block.own_norms]
        if own:
            numbers = range(modalities.start, modalities.stop)
            x = by_modality(x, numbers, lambda m, images: Backend.through(self, own, images, slice(m, m + 1)))
        return super().through(blocks[len(own) :], x, modalities)

    def convolved(self, unit: ConvNorm, x: Tensor, modalities: slice) -> Tensor:
        """The unit's convolution alone."""
        return unit.conv(x, modalities)

    def normalised(self, unit: ConvNorm, x: Tensor, modalities: slice) -> Tensor:
        """unit(x). With own norms, `x` is of one modality."""
        (affine,), running = unit.affine[unit.norm_rows(modalities)], unit.running_statistics(modalities)
        y = self.convolved(unit, x, modalities)
        return torch_batch_norm(y, affine, None if running is None else running[0], unit.training, self.momentum)

    def stem(self, unit: ConvNorm, images: Tensor, modalities: slice) -> Tensor:
        # The ReLU commutes with the maximum, and after it has a quarter of the pixels to do.
        return F.max_pool2d(self.normalised(unit, images, modalities), 3, 2, 1).relu_()

    def activated(self, unit: ConvNorm, x: Tensor, modalities: slice) -> Tensor:
        return self.normalised(unit, x, modalities).relu_()

    def joined(self, main: Branch, shortcut: Branch, modalities: slice) -> Tensor:
        y, x = [x if unit is None else self.normalised(unit, x, modalities) for unit, x in (main, shortcut)]
        return y.add_(x).relu_()

    def concatenated(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second])

    def pooled(self, x: Tensor, stripes: int, p: float) -> Tensor:
        return ops.gem_pool(x, stripes, p)

    def summaries(self, units: Sequence[ConvNorm], pair: Tensor, regions: int) -> list[Tensor]:
        state = torch.cat(pair.detach().chunk(2), 1)
        return [region_means(self.activated(unit, state, PAIR), regions, unit.affine.dtype) for unit in units]
