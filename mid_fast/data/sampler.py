"""P×K sampling."""

import numpy as np

from mid_fast.data.layouts import Sample
from mid_fast.settings.modality import MODALITIES


class Sampler:
    """Draws P identities, and K images of each in each modality. A label is an identity's place in `names`."""

    def __init__(self, samples: list[Sample], identities: int, instances: int, least_images: int = 1) -> None:
        self.names = sorted({sample.identity for sample in samples})
        self.identities, self.instances = identities, instances
        members: dict[str, dict[str, list[int]]] = {m: {name: [] for name in self.names} for m in MODALITIES}
        for index, sample in enumerate(samples):
            members[sample.modality][sample.identity].append(index)
        self._members = [[np.array(indices) for indices in members[m].values()] for m in MODALITIES]
        most_images = max(sum(max(len(images), least_images) for images in modality) for modality in self._members)
        self.steps_per_epoch = most_images // (identities * instances) + 1

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The indices of P·K visible and then P·K infrared samples, and the P·K pairs' labels.

        An image is drawn twice only when its identity has fewer than K.
        """
        labels = rng.choice(len(self.names), self.identities, replace=False)
        pools = [modality[label] for modality in self._members for label in labels]
        indices = np.concatenate([np.resize(rng.permutation(pool), self.instances) for pool in pools])
        return indices, labels.repeat(self.instances)
