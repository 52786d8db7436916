"""Synthetic people for the demo. Build and clothing pattern cross the modalities; colour and warmth do not."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mid_fast.runtime.files import cache_folder, exclusive
from mid_fast.settings.config import SYNTHETIC
from mid_fast.settings.modality import MODALITIES

_HEIGHT, _WIDTH = 128, 64


def dataset_root(data: str | os.PathLike[str]) -> Path:
    """The path that a user gave or, for `synthetic`, a generated dataset in the user's cache."""
    if data != SYNTHETIC:
        return Path(data).expanduser()
    root = cache_folder("datasets") / SYNTHETIC
    with exclusive(root):
        write_synthetic(root)
    return root


def write_synthetic(root: Path, train: int = 160, test: int = 100, images: int = 4, seed: int = 0) -> None:
    """Writes a dataset in the folder layout, unless `root` exists."""
    if root.exists():
        return
    scratch = root.with_name(f".{root.name}.unfinished")
    shutil.rmtree(scratch, ignore_errors=True)
    for person in range(train + test):
        rng = np.random.default_rng([seed, person])
        build = rng.random(10)
        for modality in MODALITIES:
            folder = scratch / ("train" if person < train else "test") / f"figure_{person:03d}" / modality
            folder.mkdir(parents=True)
            # Skin, top, pattern, trousers, bag.
            tones = rng.integers(110, 256, (5, 3) if modality == "visible" else (5, 1)) * np.ones(3, int)
            tones[2] //= 4
            for index in range(images):
                _person(build, tones, modality, rng).save(folder / f"{index}.jpg", quality=90)
    scratch.rename(root)


def _person(build: np.ndarray, tones: np.ndarray, modality: str, rng: np.random.Generator) -> Image.Image:
    skin, top, pattern, trousers, bag = (tuple(tone) for tone in tones.tolist())
    channels = 3 if modality == "visible" else 1
    backdrop = rng.integers(0, 90 if modality == "visible" else 50, (4, 2, channels)) * np.ones(3)
    image = Image.fromarray(backdrop.astype(np.uint8)).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)

    x, y = _WIDTH / 2 + rng.uniform(-3, 3), rng.uniform(2, 7)
    head, half = 6 + 5 * build[0], 9 + 13 * build[1]
    neck = y + 2 * head
    waist, feet = y + 52 + 30 * build[2], y + 118
    draw.ellipse((x - head, y, x + head, neck), skin)
    if build[3] > 0.5:
        draw.rectangle((x - head - 6, y, x + head + 6, y + 6), bag)
    for side in -1, 1:
        foot = x + side * (4 + 14 * build[4] + rng.uniform(-1, 1))
        draw.line((x + side * half / 2, waist, foot, feet), trousers, int(5 + 8 * build[5]))
    if build[6] > 0.6:
        draw.polygon((x - half, waist, x + half, waist, x + half + 7, waist + 22, x - half - 7, waist + 22), trousers)
    draw.rectangle((x - half, neck, x + half, waist), top)

    spacing = 8 + 10 * build[8]
    if 0.25 < build[7] < 0.75:
        for row in np.arange(neck + 4, waist, spacing):
            draw.line((x - half, row, x + half, row), pattern, 4)
    if build[7] > 0.5:
        for column in np.arange(x - half + 4, x + half, spacing):
            draw.line((column, neck, column, waist), pattern, 3)
    if build[9] > 0.5:
        height = neck + 120 * (build[9] - 0.5)
        draw.rectangle((x + half, height, x + half + 10, height + 18), bag)
    noise = rng.integers(-10, 11, (_HEIGHT, _WIDTH, channels), np.int16)
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
