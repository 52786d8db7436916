"""Knowing an image again after it has been resized or compressed: a perceptual hash, from its DCT.

A model keeps only the signs of a training image's lowest frequencies. A test image is compared by its own
coefficients, so that the weak ones, whose signs compression flips, count for little.
"""

import cv2
import numpy as np
from PIL import Image

COEFFICIENTS = 192
_HEIGHT, _WIDTH = 64, 32
_FREQUENCY = np.hypot(*np.ogrid[0 : _HEIGHT / 2 : 0.5, :_WIDTH]).ravel()
_LOWEST = np.argsort(_FREQUENCY, kind="stable")[1 : COEFFICIENTS + 1]
_WEIGHTS = np.sqrt(_FREQUENCY[_LOWEST])  # all crops of people share much of the very lowest
# Copies of real crops agree to 0.97 or more. Different people reach 0.81 on one camera, and 0.95 if they are drawn.
_LEAST_AGREEMENT = 0.97
_LEAST_DETAIL = 20  # effective coefficients; an image with fewer is a plain ramp or edge, which any other could match
_ROWS_AT_ONCE = 256


def spectrum(picture: np.ndarray) -> np.ndarray:
    """A decoded picture's `COEFFICIENTS`, as int8. Its size and brightness do not matter."""
    grey = Image.fromarray(picture).convert("F").resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    values = cv2.dct(np.asarray(grey)).ravel()[_LOWEST] * _WEIGHTS
    return np.rint(values * (127 / max(np.abs(values).max(), 1))).astype(np.int8)


def hashes(spectra: np.ndarray) -> np.ndarray:
    """(n, `COEFFICIENTS` / 8) bytes."""
    return np.packbits(spectra > 0, axis=1)


def are_copies(spectra: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each image is a copy of any whose `hashes` are `known`."""
    signs, values = np.unpackbits(known, axis=1).astype(np.float32) * 2 - 1, spectra.astype(np.float32)
    total = np.abs(values).sum(1)
    parts = np.split(values, range(_ROWS_AT_ONCE, len(values), _ROWS_AT_ONCE))
    best = np.concatenate([(part @ signs.T).max(1, initial=0) for part in parts])
    return (best >= _LEAST_AGREEMENT * total) & (total**2 > _LEAST_DETAIL * np.square(values).sum(1))
