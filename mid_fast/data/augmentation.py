"""Draws each image's augmentation, as the parameters that `ops.augment` applies in one pass.

Every colour change is an affine map of RGB, so they compose into one matrix and cost nothing more on the device.
"""

from collections.abc import Sequence

import numpy as np
import torch

from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import Config
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD

LUMA = 0.299, 0.587, 0.114
_ERASED_AREA, _ERASED_ASPECT = (0.02, 0.4), 0.3


def normalisation(mean: Sequence[float] = PIXEL_MEAN, std: Sequence[float] = PIXEL_STD) -> torch.Tensor:
    """(2, 3), as `ops.augment` takes them."""
    if np.shape(mean) != (3,) or np.shape(std) != (3,) or not all(0 <= m <= 1 for m in mean) or not min(std) > 0:
        raise UserError(f"mean and std must be 3 numbers each, for pixels from 0 to 1, not {mean} and {std}")
    return torch.from_numpy(np.array([mean, std], np.float32))


def draw_geometry(config: Config, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, 7): shift, flip and erased box."""
    size = np.array(config.size)
    shift = rng.integers(-config.pad, config.pad + 1, (count, 2))
    flip = rng.random(count) < config.mirror
    area = rng.uniform(*_ERASED_AREA, (count, 1)) * size.prod() * (rng.random((count, 1)) < config.erase)
    aspect = _ERASED_ASPECT ** (rng.uniform(-1, 1, (count, 1)) * [1, -1])
    box = np.minimum(np.sqrt(area * aspect).round().astype(int), size)
    start = rng.integers(size - box + 1)
    edges = np.stack([start, start + box], 2).reshape(count, 4)
    return np.column_stack([shift, flip, edges]).astype(np.int32)


def draw_colour(config: Config, visible: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(count, 3, 4). `visible` is True for each visible image, and False for each infrared one."""
    count = len(visible)
    chance, channel = rng.random(count), rng.integers(3, size=count)
    colour = np.tile(np.eye(3, 4), (count, 1, 1))
    exchanged = visible & (chance < config.channel_exchange)
    colour[exchanged] = np.eye(3, 4)[channel[exchanged], None]
    colour[visible & (1 - chance <= config.grey), :, :3] = LUMA

    # Contrast pivots on mid-grey, where an inversion is a contrast of -1.
    contrast = 1 + config.contrast * rng.uniform(-1, 1, count)
    contrast[~visible & (chance < float(config.invert))] *= -1
    colour *= contrast[:, None, None]
    colour[:, :, 3] = (1 - contrast[:, None]) / 2
    return (colour * (1 + config.brightness * rng.uniform(-1, 1, (count, 1, 1)))).astype(np.float32)
