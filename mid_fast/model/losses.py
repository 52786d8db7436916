"""The network's losses (Eq. 6 to 8).

A batch is M modalities (visible, infrared and perhaps mixed) of P identities of K images, in that order. Each loss
is computed for all parts and modalities at once, since on a GPU the launches cost more than the arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.settings.config import Config

_MODALITY_PAIRS = (0, 1), (0, 2), (1, 2)  # those of λ1, λ2 and λ3


class NetworkLoss(nn.Module):
    """Eq. 8, with the masks of its triplets made once."""

    lambdas: Tensor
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
        self.register_buffer("lambdas", torch.tensor(config.lambdas, dtype=torch.float64).float(), persistent=False)

    def identity(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Eq. 6 for each modality, summed over the parts. `logits` is (M·b, parts, classes) and `labels` (b,)."""
        targets = labels.repeat(self.modalities)[:, None].expand(logits.shape[:2])
        each = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=self.config.smoothing
        )
        return each.view(self.modalities, -1).sum(1) / len(labels)

    def triplet(self, features: Tensor) -> Tensor:
        """Eq. 7 for each pair of modalities, averaged over the parts. `features` is (M·b, parts, D)."""
        config = self.config
        if config.triplet_normalise:
            features = F.normalize(features, dim=-1)
        if config.triplet == "centre":
            features = features.unflatten(0, (-1, config.instances)).mean(1)
        points = features.transpose(0, 1)
        distance = torch.linalg.vector_norm(points[:, :, None] - points[:, None], dim=-1)[:, None]
        furthest = torch.where(self.positive, distance, 0).max(-1).values
        nearest = torch.where(self.negative, distance, torch.inf).min(-1).values  # inf for a point outside the pair
        total = (config.margin + furthest - nearest).relu().sum(-1).mean(0)
        anchors = 2 * len(features) // self.modalities
        return total / anchors if config.triplet_reduction == "mean" else total

    def forward(self, features: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The identity and the triplet half of Eq. 8."""
        identity, triplet = self.identity(logits, labels), self.triplet(features)
        return (identity * self.lambdas[3:][: len(identity)]).sum(), (triplet * self.lambdas[: len(triplet)]).sum()
