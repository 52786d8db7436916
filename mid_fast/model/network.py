"""The decomposed network: backbone, part head and classifiers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.model.backbone import Backbone
from mid_fast.model.backend import Backend
from mid_fast.model.eager import Eager
from mid_fast.model.layers import NORM_MOMENTUM, random_weights
from mid_fast.model.timm_backbone import TimmBackbone
from mid_fast.ops.bundles import EPS
from mid_fast.settings.config import Config
from mid_fast.settings.groups import NetworkSettings
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD


def normalised_images(pixels: Tensor) -> Tensor:
    """(N, H, W, 3) uint8 → the network's input: (N, 3, H, W) float32, channels-last."""
    mean, std = pixels.new_tensor([PIXEL_MEAN, PIXEL_STD], dtype=torch.float32)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


class PartHead(nn.Module):
    """Pools the stripes and the whole map, and gives each its own projection and batch norm."""

    def __init__(self, channels: int, config: NetworkSettings) -> None:
        super().__init__()
        self.stripes, self.p = config.stripes, config.gem_p
        parts = config.stripes + 1
        self.projection = nn.Parameter(random_weights(parts, channels, config.embedding, std=(2 / channels) ** 0.5))
        self.norm = nn.BatchNorm1d(parts * config.embedding, EPS, NORM_MOMENTUM)

    def forward[Maps](self, maps: Maps, backend: Backend[Maps]) -> Tensor:
        """(N, C, H, W) → (N, parts, embedding), in float32."""
        projected = torch.einsum("npc,pcd->npd", backend.pooled(maps, self.stripes, self.p), self.projection)
        return self.norm(projected.flatten(1)).view(projected.shape)


class Network(nn.Module):
    """What is trained by Eq. 8, for that many `classes` of training identity."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.backbone = TimmBackbone(config) if config.timm_name else Backbone(config)
        self.head = PartHead(self.backbone.channels, config)
        self.classifiers = nn.Parameter(random_weights(config.stripes + 1, config.embedding, classes, std=0.001))

    def features[Maps](self, early_maps: Maps, modalities: slice, backend: Backend[Maps]) -> Tensor:
        """(N, parts, embedding), from the output of `backbone.early`."""
        return self.head(self.backbone.late(early_maps, modalities, backend), backend)

    def logits(self, features: Tensor) -> Tensor:
        """(N, parts, classes): each part has a classifier of its own."""
        return torch.einsum("npd,pdc->npc", features, self.classifiers)

    def forward(self, images: Tensor, modalities: slice) -> Tensor:
        """Descriptors of unit length, for one equal group of images of each of `modalities`."""
        backend = Eager()
        return F.normalize(
            self.features(self.backbone.early(images, modalities, backend), modalities, backend).flatten(1)
        )
