"""P×K sampling."""

import numpy as np

from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import MODALITIES


class Sampler:
    """Draws P labels, and K images of each in each modality.

    `labels` and `modality` have a number for each image. A label that is negative, or lacks a modality, is never drawn.
    """

    def __init__(self, labels: np.ndarray, modality: np.ndarray, identities: int, instances: int) -> None:
        self.identities, self.instances = identities, instances
        sides = [np.flatnonzero((modality == index) & (labels >= 0)) for index in range(len(MODALITIES))]
        self._labels = np.intersect1d(labels[sides[0]], labels[sides[1]])
        self._members = []
        for side in sides:
            side = side[np.argsort(labels[side], kind="stable")]
            starts, ends = (labels[side].searchsorted(self._labels, end) for end in ("left", "right"))
            self._members.append([side[start:end] for start, end in zip(starts, ends, strict=True)])

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """The indices of P·K visible and then P·K infrared images, with the same labels in the same order.

        An image is drawn twice only when its label has fewer than K.
        """
        if len(self._labels) < self.identities:
            raise UserError(
                f"a batch needs {self.identities} identities with images of both modalities, and there are "
                f"{len(self._labels)}. Give more labels with `relabel`, or lower `identities`"
            )
        chosen = rng.choice(len(self._labels), self.identities, replace=False)
        pools = [members[place] for members in self._members for place in chosen]
        return np.concatenate([np.resize(rng.permutation(pool), self.instances) for pool in pools])
