"""Whether an infrared camera's brightness follows the visible one's, as near-infrared does and thermal does not."""

import logging
from collections import defaultdict

import cv2
import numpy as np

from mid_fast.data.layouts import Sample
from mid_fast.data.store import ImageStore
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger(__name__)

_MOST_PEOPLE, _MOST_IMAGES, _STRIPES = 512, 4, 8
_LEAST_CORRELATION = 0.15  # simulated near-infrared sets give 0.4 and 0.9, and a thermal one -0.3
_LEAST_OF_GUESSES, _LEAST_PEOPLE = 0.65, 4


def _profile(images: np.ndarray) -> np.ndarray:
    """The brightness of the body's stripes, relative to their mean."""
    width = images.shape[2]
    body = images[:, :, width // 4 : width - width // 4].mean((0, 2, 3), dtype=np.float32)
    stripes = cv2.resize(body[:, None], (1, _STRIPES), interpolation=cv2.INTER_AREA)[:, 0]
    return stripes - stripes.mean()


def brightness_correlation(store: ImageStore, samples: list[Sample]) -> float:
    """Between the modalities, of how each person's bright and dark stripes differ from everyone's."""
    paths = defaultdict(list)
    for sample in samples:
        paths[sample.identity, sample.modality].append(sample.path)
    names = sorted({sample.identity for sample in samples})
    profiles = np.array(
        [
            [_profile(store.read(store.rows(group[:: -(-len(group) // _MOST_IMAGES)]))) for group in groups]
            for name in names[:: -(-len(names) // _MOST_PEOPLE)]
            for groups in [[paths[name, modality] for modality in MODALITIES]]
        ]
    )
    visible, infrared = (profiles - profiles.mean(0)).transpose(1, 0, 2).reshape(len(MODALITIES), -1)
    return float(visible @ infrared / (np.linalg.norm(visible) * np.linalg.norm(infrared) + 1e-9))


def inversion_chance(store: ImageStore, samples: list[Sample], few_guesses: bool = False) -> float:
    """What `invert: auto` means for these training images. A few guessed people are the most alike, and need more."""
    if few_guesses and len({sample.identity for sample in samples}) < _LEAST_PEOPLE:
        return 0.5
    correlation = brightness_correlation(store, samples)
    least = _LEAST_OF_GUESSES if few_guesses else _LEAST_CORRELATION
    camera, chance = ("thermal", 0.5) if correlation < least else ("near-infrared", 0.0)
    finding = "The training people's brightness correlates by %.2f between the modalities, as with a %s camera"
    log.info(f"{finding}, so invert is %g.", correlation, camera, chance)
    return chance
