"""What the figures are drawn from, and their shared look."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from mid_fast.data.layouts import Sample
from mid_fast.evaluation.evaluator import PixelSource, Scored
from mid_fast.evaluation.protocols import Protocol
from mid_fast.gallery.entries import spread
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES

PAGE_WIDTH, COLUMN_WIDTH = 7.0, 3.4  # inches, in a paper of two columns
# Okabe and Ito's colours, which readers with any colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
EXAMPLES = 6


def evenly[T](items: list[T], most: int) -> list[T]:
    """Examples are spread evenly, and never picked for how well they came out."""
    return [items[index] for index in spread(len(items), most)]


@dataclass(frozen=True)
class Subject:
    """A file of features has no model, and perhaps no images. A run without test people has no protocol or scores."""

    samples: list[Sample]
    pixels: PixelSource | None
    model: SavedModel | None
    protocol: Protocol | None
    scored: Scored | None

    @cached_property
    def features(self) -> np.ndarray:
        """A row for each sample, as it was ranked."""
        assert self.protocol and self.scored
        return self.protocol.as_ranked(torch.from_numpy(self.scored.features)).numpy()

    def pictures(self, samples: list[Sample]) -> np.ndarray:
        """(n, H, W, 3) uint8."""
        assert self.pixels
        return np.stack(list(self.pixels([sample.path for sample in samples])))

    def people(self, most: int) -> list[str]:
        """Some of those who were seen in both modalities."""
        seen = {(sample.identity, sample.modality) for sample in self.samples}
        return evenly(sorted({who for who, _ in seen if all((who, m) in seen for m in MODALITIES)}), most)

    @cached_property
    def pairs(self) -> np.ndarray:
        """The pictures of a few people: each one's first visible image, and then each one's first infrared."""
        first = {(sample.identity, sample.modality): sample for sample in reversed(self.samples)}
        return self.pictures([first[who, modality] for modality in MODALITIES for who in self.people(EXAMPLES)])
