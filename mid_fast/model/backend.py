"""What the network, the agent and the objective ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mid_fast import ops
from mid_fast.model.layers import ConvNorm
from mid_fast.ops.bundles import PerceptronOutput, Triplets
from mid_fast.ops.gem import part_weights
from mid_fast.ops.losses import identity_terms, triplet_terms
from mid_fast.ops.perceptron import perceptron


class Branch(NamedTuple):
    """One side of a residual sum: some maps, and the unit that they go through, if any."""

    unit: ConvNorm | None
    x: Any


def region_means(x: Tensor, regions: int, dtype: torch.dtype) -> Tensor:
    """(N, C, H, W) → (N·regions, C): the mean of each horizontal region, with an image's regions together."""
    if regions == 1:
        return x.mean((2, 3), dtype=dtype)
    rows = x.sum(3, dtype=dtype).transpose(1, 2)
    return (part_weights(x, regions)[:-1].to(dtype) @ rows).flatten(0, 1)


def region_means_grad(grad: Tensor, x: Tensor, regions: int) -> Tensor:
    """The gradient of `x`, as a view that repeats along the width."""
    if regions == 1:
        return (grad / x[0, 0].numel()).to(x.dtype)[..., None, None].expand(x.shape)
    rows = part_weights(x, regions)[:-1].T.to(grad.dtype) @ grad.unflatten(0, (-1, regions))
    return rows.to(x.dtype).transpose(1, 2)[..., None].expand(x.shape)


class Backend[Maps](ABC):
    """Computes the layers that the wiring names. One instance serves one forward pass, and its backward pass.

    `Maps` is its own form of a batch of feature maps.
    A batch is one equal group of images for each of `modalities`.
    """

    def through(self, blocks: Sequence[nn.Module], x: Any, modalities: slice) -> Maps:
        """Takes images, or maps, through the blocks in turn."""
        for block in blocks:
            x = block(x, modalities, self)
        return x

    def expect_mixed_images(self) -> None:  # noqa: B027 (most backends need not know)
        """Says that the pairs' early pass will be followed by the mixed images', and then by `concatenated`."""

    @abstractmethod
    def stem(self, unit: ConvNorm, images: Tensor, modalities: slice) -> Maps:
        """The 3×3, stride-2 max pool of relu(unit(images))."""

    @abstractmethod
    def activated(self, unit: ConvNorm, x: Maps, modalities: slice) -> Maps:
        """relu(unit(x))."""

    @abstractmethod
    def joined(self, main: Branch, shortcut: Branch, modalities: slice) -> Maps:
        """relu(main + shortcut)."""

    @abstractmethod
    def concatenated(self, first: Maps, second: Maps) -> Maps:
        """One batch of both."""

    @abstractmethod
    def pooled(self, x: Maps, stripes: int, p: float) -> Tensor:
        """`ops.gem_pool`."""

    @abstractmethod
    def summaries(self, units: Sequence[ConvNorm], pair: Maps, regions: int) -> list[Tensor]:
        """For each unit, `region_means` of relu(unit([F_rgb; F_ir])). No gradient reaches `pair`."""

    # The rest of a step, here so that a baseline can put stock PyTorch in its place.
    def augment(self, *args: Any) -> Tensor:
        """`ops.augment`."""
        return ops.augment(*args)

    def mix(self, pairs: Tensor, ratios: Tensor) -> Tensor:
        """`ops.regional_mix`."""
        return ops.regional_mix(pairs, ratios)

    def identity_terms(self, *args: Any) -> Tensor:
        """`ops.losses.identity_terms`."""
        return identity_terms(*args)

    def triplet_terms(self, *args: Any) -> Triplets:
        """`ops.losses.triplet_terms`."""
        return triplet_terms(*args)

    def perceptron(self, *args: Any) -> PerceptronOutput:
        """`ops.perceptron.perceptron`."""
        return perceptron(*args)

    def reward(self, *args: Any, **rules: Any) -> Tensor:
        """`ops.mixup_reward`."""
        return ops.mixup_reward(*args, **rules)
