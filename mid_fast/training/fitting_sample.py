"""The pooled parts to which a descriptor is fitted: of a bounded sample of images, and of disturbed copies of some."""

from collections import defaultdict
from collections.abc import Collection
from itertools import chain, zip_longest
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from mid_fast.data.augmentation import LUMA
from mid_fast.data.layouts import Sample
from mid_fast.data.splits import paired_identities
from mid_fast.inference.parts import pooled_parts
from mid_fast.model.descriptor import Tensors, standardisation
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.metric import Metric, Pooled, described
from mid_fast.training.start import RunData

MOST_IMAGES = 4096  # so that the fit's time and memory are bounded
_MOST_PEOPLE, _MOST_COPIES = 1024, 160  # the second, of each modality
_DISTURBANCE = 0.35  # the weight of a copy's difference from its image, against an image's from its person's mean


def _even_sample(samples: list[Sample], held_out: Collection[str]) -> list[Sample]:
    """Takes one image of each identity and modality in turn. Those seen in both modalities come first."""
    groups, rng, paired = defaultdict(list), np.random.default_rng(0), paired_identities(samples)
    names = rng.permutation(sorted({sample.identity for sample in samples})).tolist()
    people = set(sorted(names, key=lambda name: (name not in held_out, name not in paired))[:_MOST_PEOPLE])
    for index in rng.permutation(len(samples)):
        if (sample := samples[index]).identity in people:
            groups[sample.identity, sample.modality].append(sample)
    taken = [sample for turn in zip_longest(*groups.values()) for sample in turn if sample][:MOST_IMAGES]
    for modality in set(MODALITIES) - {sample.modality for sample in taken}:  # it is rare, among very many tracks
        taken += [sample for sample in samples if sample.modality == modality][:_MOST_COPIES]
    return sorted(taken, key=lambda sample: (MODALITIES.index(sample.modality), sample.path))


def _disturbed(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As another camera might see it: in grey, with another response to colour, tone curve and framing."""
    offsets, size = rng.normal(0, 0.4, 3), np.array(pixels.shape[1::-1])
    grey = (pixels @ (offsets - offsets.mean() + LUMA) / 255).clip(0, 1) ** np.exp(rng.uniform(-0.6, 0.6))
    matrix = np.eye(2) + rng.normal(0, [[0.08, 0.015], [0.02, 0.04]])
    warp = np.column_stack([matrix, (size - matrix @ size) / 2 + rng.normal(0, size * (0.04, 0.02))])
    moved = cv2.warpAffine((255 * grey).astype(np.uint8), warp, size.tolist(), borderMode=cv2.BORDER_REPLICATE)
    return moved[..., None].repeat(3, 2)


class FittingSample(NamedTuple):
    """The `copies` are of the `originals`, and have been brought to their mean and spread."""

    samples: list[Sample]
    images: Pooled
    originals: Pooled
    copies: Pooled

    @classmethod
    def of(cls, model: SavedModel, data: RunData, names: Collection[str], device: torch.device) -> "FittingSample":
        """With those parts, from the training images."""
        samples, rng = _even_sample(data.train, data.held_out), np.random.default_rng(0)
        images, copies, copied = defaultdict(list), defaultdict(list), []
        for modality in MODALITIES:
            paths = [sample.path for sample in samples if sample.modality == modality]
            step = -(-len(paths) // _MOST_COPIES)
            pixels = chain(
                data.store.pixels(paths), (_disturbed(each, rng) for each in data.store.pixels(paths[::step]))
            )
            for name, part in pooled_parts(model, modality, pixels, names, device).items():
                own, copy = part[: len(paths)], part[len(paths) :]
                (mean, std), (copy_mean, copy_std) = standardisation(own[::step]), standardisation(copy)
                images[name].append(own)
                copies[name].append((copy - copy_mean) / copy_std * std + mean)
            copied.append(torch.arange(len(paths)) % step == 0)
        pooled = Pooled(
            {name: torch.cat(images.pop(name)) for name in list(images)},
            torch.from_numpy(np.unique([sample.identity for sample in samples], return_inverse=True)[1]),
            torch.tensor([MODALITIES.index(sample.modality) for sample in samples]),
        )
        originals = pooled.subset(torch.cat(copied))
        return cls(samples, pooled, originals, originals._replace(parts={k: torch.cat(v) for k, v in copies.items()}))

    def subset(self, kept: Tensor) -> "FittingSample":
        """With the images that a mask keeps. The copies stay, since they tell nothing of anyone's identity."""
        return self._replace(samples=[], images=self.images.subset(kept))

    def metric(self, tensors: Tensors) -> Metric:
        """For the parts of `tensors`."""
        rows, changes = described(tensors, self.images), described(tensors, self.copies)
        changes -= described(tensors, self.originals)
        return Metric.fit(rows, self.images.labels, changes * (_DISTURBANCE * (len(rows) / len(changes)) ** 0.5))
