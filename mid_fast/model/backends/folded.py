"""For inference: one modality's bases and norms, folded into a plain ResNet that takes bytes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.kernels.bundles import EPS
from mid_fast.model.backbone import Backbone
from mid_fast.model.backends.base import Backend
from mid_fast.model.backends.eager import Eager
from mid_fast.model.layers import ConvNorm
from mid_fast.model.network import Network
from mid_fast.ops import winograd
from mid_fast.ops.gem import FLOOR, gem_forward
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD


class FoldedConv(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, unit: ConvNorm, modality: int, dtype: torch.dtype, for_cpu: bool) -> None:
        super().__init__()
        rows = unit.norm_rows(slice(modality, modality + 1))
        ((gamma, beta),), ((mean, variance),) = unit.affine[rows], unit.running[rows]
        scale = gamma * (variance + EPS).rsqrt()
        filters = unit.conv.filters(slice(modality, modality + 1))[0] * scale[:, None, None, None]
        self.stride, self.padding = unit.conv.stride, unit.conv.padding
        self.winograd = for_cpu and winograd.suits(filters, self.stride, dtype)
        self.register_buffer("weight", winograd.transformed(filters) if self.winograd else filters.permute(0, 3, 1, 2))
        self.register_buffer("bias", beta - mean * scale)

    def forward(self, x: Tensor) -> Tensor:
        if self.winograd:
            return winograd.convolve_transformed(x, self.weight).add_(self.bias[:, None, None])
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class Folded(Eager):
    """Each unit is one convolution with a bias, for one modality."""

    def __init__(self, convolutions: dict[ConvNorm, FoldedConv]) -> None:
        self._convolutions = convolutions

    def run(self, blocks: Sequence[nn.Module], x: Any, modalities: slice) -> Tensor:
        return Backend.run(self, blocks, x, modalities)  # there are no modalities to split

    def normalised(self, unit: ConvNorm, x: Tensor, modalities: slice) -> Tensor:
        return self._convolutions[unit](x)


class FoldedResNet(nn.Module):
    """From images to the last maps, for one modality."""

    def __init__(self, backbone: Backbone, modality: int, dtype: torch.dtype, for_cpu: bool) -> None:
        super().__init__()
        units = (unit for unit in backbone.modules() if isinstance(unit, ConvNorm))
        folded = {unit: FoldedConv(unit, modality, dtype, for_cpu) for unit in units}
        self.convolutions, self._backend = nn.ModuleList(folded.values()).to(dtype), Folded(folded)
        # A list is no submodule, so the blocks lend their wiring and none of their weights.
        self._blocks, self._modalities = list(backbone.blocks), slice(modality, modality + 1)

    def forward(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) → (N, C, H', W')."""
        return self._backend.run(self._blocks, images, self._modalities)


class FoldedNetwork(nn.Module):
    """(N, H, W, 3) uint8 → (N, D) float32 of unit length. It uses no custom op, so it exports as it is."""

    pixel_mean: Tensor
    pixel_std: Tensor
    projection: Tensor
    bias: Tensor

    @torch.no_grad()
    def __init__(
        self, network: Network, modality: int, dtype: torch.dtype = torch.float32, for_cpu: bool = False
    ) -> None:
        super().__init__()
        backbone, self.dtype = network.backbone, dtype
        if isinstance(backbone, Backbone):
            self.backbone: nn.Module = FoldedResNet(backbone, modality, dtype, for_cpu)
        else:
            self.backbone = backbone.for_modality(modality).to(dtype)

        head, norm = network.head, network.head.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.stripes, self.p = head.stripes, head.p
        self.register_buffer("projection", head.projection * scale.view(head.stripes + 1, 1, -1))
        self.register_buffer("bias", norm.bias - norm.running_mean * scale)
        self.register_buffer("pixel_mean", 255 * torch.tensor(PIXEL_MEAN))
        self.register_buffer("pixel_std", 255 * torch.tensor(PIXEL_STD))
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        x = ((pixels.float() - self.pixel_mean) / self.pixel_std).to(self.dtype).permute(0, 3, 1, 2)
        pooled = gem_forward.reference(self.backbone(x), self.stripes, self.p, FLOOR)
        return F.normalize((pooled.transpose(0, 1) @ self.projection).transpose(0, 1).flatten(1) + self.bias)
