"""Fitting a descriptor and its metric in closed form, from pooled parts and their identities.

The metric is within-class whitening: directions in which one person's images differ are shrunk. It may then stretch the
directions in which people differ, as linear discriminant analysis would.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mid_fast.model.descriptor import EDGES, HEAD, Descriptor, Tensors, standardisation
from mid_fast.settings.modality import MODALITIES

_MOST_CHANNELS = 384  # of all stages together; the wider ones keep only their principal components
_WITHIN_RANK, _BETWEEN_RANK = 384, 256
_SHRINKAGE = 2.0  # times the mean variance; from 0.3 to 8 it moves the mAP by about a point


class Pooled(NamedTuple):
    """Some images' parts, each (n, S, C), with each image's identity and modality as numbers."""

    parts: Tensors
    labels: Tensor
    modalities: Tensor

    def subset(self, kept: Tensor) -> "Pooled":
        """The images that a mask keeps."""
        return Pooled({name: part[kept] for name, part in self.parts.items()}, self.labels[kept], self.modalities[kept])


def fit_parts(images: Pooled) -> Tensors:
    """Each part's statistics for each modality, and each stage's principal components."""
    tensors: Tensors = {}
    widths = [part.shape[2] for name, part in images.parts.items() if name not in (EDGES, HEAD)]
    channels = max(k for k in range(1, _MOST_CHANNELS + 1) if sum(min(k, width) for width in widths) <= _MOST_CHANNELS)
    for name, part in images.parts.items():
        statistics = (standardisation(part[images.modalities == m]) for m in range(len(MODALITIES)))
        mean, std = map(torch.stack, zip(*statistics, strict=True))
        tensors |= {f"{name}.mean": mean, f"{name}.std": std}
        if name not in (EDGES, HEAD) and part.shape[2] > channels:
            rows = ((part - mean[images.modalities]) / std[images.modalities]).flatten(0, 1)
            tensors[f"{name}.basis"] = (
                torch.linalg.eigh((rows.T @ rows).double())[1][:, -channels:].float().contiguous()
            )
    return tensors


def weighted(tensors: Tensors, weights: dict[str, float]) -> Tensors:
    """Those of the parts of `fit_parts` that have a weight."""
    kept = {name: tensor for name, tensor in tensors.items() if weights.get(name.partition(".")[0])}
    return kept | {f"{name}.weight": torch.tensor(weight) for name, weight in weights.items() if f"{name}.mean" in kept}


def described(tensors: Tensors, images: Pooled) -> Tensor:
    """(n, D), by the `Descriptor` of those tensors."""
    masks = [images.modalities == m for m in range(len(MODALITIES))]
    each = [Descriptor(tensors, m)(images.subset(mask).parts) for m, mask in enumerate(masks)]
    return torch.cat(each)[images.modalities.argsort(stable=True).argsort()]


def principal(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The largest singular values, and their directions as columns."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return torch.svd_lowrank(rows, min(most, *rows.shape), niter=2)[1:]


class Metric(NamedTuple):
    """Two changes of low rank, each as `x + x @ down @ up`. The second is given for a stretch of 1."""

    within: tuple[Tensor, Tensor]
    between: tuple[Tensor, Tensor]

    @classmethod
    def fit(cls, rows: Tensor, labels: Tensor, disturbances: Tensor) -> "Metric":
        """From descriptors and their identities, and from more differences that are to be shrunk."""
        _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
        centres = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, rows) / counts[:, None]
        residuals = torch.cat([rows - centres[labels], disturbances])
        values, directions = principal(residuals, _WITHIN_RANK)
        floor = _SHRINKAGE * residuals.square().sum() / rows.shape[1] + 1e-12
        down, up = directions * ((1 + values.square() / floor).rsqrt() - 1), directions.T

        values, directions = principal(centres + centres @ down @ up, _BETWEEN_RANK)
        whitened = directions + down @ (up @ directions)  # so that both changes read the same input
        return cls((down, up), (whitened * (values / (values.mean() + 1e-12)).sqrt(), directions.T))

    def tensors(self, stretch: float) -> Tensors:
        """A `Descriptor`'s `down` and `up`."""
        changes = [self.within, (stretch * self.between[0], self.between[1])] if stretch else [self.within]
        downs, ups = zip(*changes, strict=True)
        return {"down": torch.cat(downs, 1), "up": torch.cat(ups)}
