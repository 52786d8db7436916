"""The network's losses (Eq. 6 to 8).

A batch is M modalities (visible, infrared and perhaps mixed) of P identities of K images, in that order. Each loss
is computed for all parts and modalities at once, since on a GPU the launches cost more than the arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.model.backend import Backend
from mid_fast.ops.bundles import Mining
from mid_fast.settings.config import Config

_MODALITY_PAIRS = (0, 1), (0, 2), (1, 2)  # those of λ1, λ2 and λ3


class NetworkLoss(nn.Module):
    """Eq. 8, with the masks of its triplets made once."""

    identity_weights: Tensor
    triplet_weights: Tensor
    positive: Tensor
    negative: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.modalities = 2 if config.mixup == "none" else 3
        # Eq. 7 compares each identity's centres; the batch-hard loss is the same rule on single images.
        each = 1 if config.triplet == "centre" else config.instances
        identity = torch.arange(config.identities).repeat_interleave(each).repeat(self.modalities)
        modality = torch.arange(self.modalities).repeat_interleave(config.identities * each)
        pairs = torch.tensor([pair for pair in _MODALITY_PAIRS if pair[1] < self.modalities])
        member = (modality == pairs[:, :1]) | (modality == pairs[:, 1:])
        both, same = member[:, :, None] & member[:, None], identity[:, None] == identity
        self.register_buffer("positive", both & same, persistent=False)  # (pairs, points, points)
        self.register_buffer("negative", both & ~same, persistent=False)

        # Each term's weight in Eq. 8. Eq. 6 is summed over the parts, and Eq. 7 averaged.
        lambdas, parts = torch.tensor(config.lambdas, dtype=torch.float64), config.stripes + 1
        images, anchors = config.identities * config.instances, 2 * config.identities * each
        of_image = (lambdas[3:][: self.modalities] / images).repeat_interleave(images)
        of_pair = lambdas[: len(pairs)] / (parts * (anchors if config.triplet_reduction == "mean" else 1))
        of_anchor = of_pair.repeat_interleave(len(identity))
        self.register_buffer("identity_weights", of_image.repeat(parts).float(), persistent=False)
        self.register_buffer("triplet_weights", of_anchor.repeat(parts).float(), persistent=False)

    def identity(self, logits: Tensor, labels: Tensor, backend: Backend[Any]) -> Tensor:
        """Eq. 6, weighted. `logits` is (M·b, parts, classes) and `labels` (b,)."""
        terms = backend.identity_terms(logits.transpose(0, 1), labels, self.config.smoothing)
        return terms.flatten().dot(self.identity_weights)

    def triplet(self, features: Tensor, backend: Backend[Any]) -> Tensor:
        """Eq. 7 for each pair of modalities, weighted. `features` is (M·b, parts, D)."""
        config = self.config
        if config.triplet_normalise:
            features = F.normalize(features, dim=-1)
        instances = config.instances if config.triplet == "centre" else 1
        triplets = backend.triplet_terms(features, instances, Mining(self.positive, self.negative, config.margin))
        return triplets.terms.flatten().dot(self.triplet_weights)

    def forward(self, features: Tensor, logits: Tensor, labels: Tensor, backend: Backend[Any]) -> tuple[Tensor, Tensor]:
        """The identity and the triplet half of Eq. 8."""
        return self.identity(logits, labels, backend), self.triplet(features, backend)
