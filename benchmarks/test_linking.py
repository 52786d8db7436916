"""Linking many tracks, beside the time that encoding their crops takes. The embeddings are generated."""

import resource
import time

import numpy as np
import torch
from tabulate import tabulate

from mid_fast import Encoder
from mid_fast.settings.config import Config
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.linking import Track, link
from support.workload import untrained_model

TRACKS, PEOPLE, CAMERAS, WIDTH = 20_000, 15_000, 12, 3840


def test_linking(note):
    truth = torch.cat([torch.arange(PEOPLE), torch.randint(PEOPLE // 4, (TRACKS - PEOPLE,))])
    cameras = torch.randint(CAMERAS, (TRACKS,))
    vectors = (torch.randn(PEOPLE, 256)[truth] + 0.8 * torch.randn(TRACKS, 256)) @ torch.randn(256, WIDTH)
    tracks = [Track(MODALITIES[camera % 2], camera, span=(None, n, n + 5)) for n, camera in enumerate(cameras.tolist())]
    start = time.perf_counter()
    _, links = link(vectors, tracks)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    right = np.mean([truth[first] == truth[second] for first, second, _ in links])

    encoder = Encoder(untrained_model(Config(backbone="resnet18", blocks=(2, 2, 2), height=128, width=64)), "cpu")
    pixels, start = np.random.default_rng(0).integers(256, size=(1000, 128, 64, 3), dtype=np.uint8), time.perf_counter()
    encoder.encode_pixels(pixels, "visible")
    each = (time.perf_counter() - start) / len(pixels)
    headers = "tracks", "seconds", "peak GiB", "links", "share right", "seconds to encode 1,000 crops"
    note(tabulate([(TRACKS, seconds, peak, len(links), right, 1000 * each)], headers, floatfmt=".2f"))
