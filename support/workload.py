"""Training steps on random images, and models that need no training."""

from types import SimpleNamespace

import numpy as np
import torch

from mid_fast.data.batches import Batches
from mid_fast.data.layouts import Sample
from mid_fast.model.network import Network
from mid_fast.model.saved import SavedModel
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.feed import Feed
from mid_fast.training.start import new_objective
from mid_fast.training.step import Stepper


class NoiseStore:
    """Stands in for ImageStore: a few random images, which the samples share."""

    def __init__(self, size, count=64):
        self.pixels = np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)
        self.nbytes = self.pixels.nbytes

    def rows(self, paths):
        return np.array([int(path) % len(self.pixels) for path in paths])

    def read(self, rows):
        return self.pixels[rows]


def noise_feed(config, device, classes=395):
    people = [(f"{person:04d}", modality) for person in range(classes) for modality in MODALITIES for _ in range(5)]
    samples = [Sample(str(index), *person) for index, person in enumerate(people)]
    return Feed(Batches.from_store(NoiseStore(config.size), samples, config, torch.device(device))), samples


def noise_stepper(config, device="cpu", classes=395, plan=None, losses=None):
    """On a GPU, step inside `with stepper.prepared()`."""
    feed, samples = noise_feed(config, device, classes)
    return Stepper(new_objective(config, samples), feed, Autotuner(config.kernels), plan, losses)


def untrained_model(config):
    """Its weights are random, which changes no time."""
    return SavedModel(config, Network(config, 2).state_dict(prefix="network."), 0, [])


def encoder_of_width(dimensions):
    """As much of an Encoder as a Gallery needs that is given only embeddings."""
    return SimpleNamespace(digest="no model", dimensions=dimensions, calibration={})
