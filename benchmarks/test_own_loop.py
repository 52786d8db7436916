"""`Batches` beside torchvision's DataLoader, and `score` beside the model's own forward passes."""

import itertools
import os
import time

import numpy as np
import pytest
import torch
from PIL import Image
from tabulate import tabulate

import mid_fast
from mid_fast.inference.encoder import batch_size
from mid_fast.runtime import hardware
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD
from support.trees import write_folders, write_sysu

torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")

_STEPS, _TURNS = 40, 3


class Decoded(torch.utils.data.Dataset):
    """Images that are decoded and resized already, as AGW's code keeps them, under torchvision's transforms."""

    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __getitem__(self, index):
        return self.transform(self.images[index]), index


def exchange_channels(image):
    return image[[int(torch.randint(3, ()))] * 3]


def loaders(pixels, full):
    """Each way to run torchvision that could be the fastest. A quarter of all images is half of the visible ones."""
    size, cores = pixels.shape[1:3], len(os.sched_getaffinity(0))
    geometry = [v2.RandomCrop(size, padding=10), v2.RandomHorizontalFlip()]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(PIXEL_MEAN, PIXEL_STD, inplace=True)]
    if full:
        floats = [v2.RandomApply([v2.Lambda(exchange_channels)], 0.25), *floats, v2.RandomErasing(inplace=True)]
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
    datasets = {
        "uint8 tensors": Decoded(tensors, v2.Compose([*geometry, *floats])),
        "PIL images": Decoded(list(map(Image.fromarray, pixels)), v2.Compose([*geometry, v2.PILToTensor(), *floats])),
    }
    order = np.random.default_rng(0).integers(len(pixels), size=(_STEPS, 64)).tolist()
    for (name, dataset), workers in itertools.product(datasets.items(), (0, cores)):
        options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=order, num_workers=workers, **options)
        yield f"DataLoader, {name}, {workers} workers", loader.__iter__


def seconds(work, device):
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.mark.parametrize("full", [False, True], ids=["crop and flip", "with channel exchange and erasing"])
@pytest.mark.parametrize("size", [(288, 144), (128, 64)], ids=str)
def test_batches(size, full, device, tmp_path, note, request):
    settings = {"channel_exchange": 0.5, "erase": 0.5} if full else {}
    batches = mid_fast.Batches(write_folders(tmp_path, train=100, images=5), *size, device=device, **settings)
    pixels = np.random.default_rng(0).integers(256, size=(len(batches.paths), *size, 3), dtype=np.uint8)
    contenders = {"Batches": lambda: (batches[step] for step in range(_STEPS)), **dict(loaders(pixels, full))}
    times = {name: [] for name in contenders}
    for _, (name, epoch) in itertools.product(range(1 + _TURNS), contenders.items()):
        times[name].append(seconds(lambda epoch=epoch: sum(len(batch[0].to(device)) for batch in epoch()), device))
    rates = {name: 64 * _STEPS / np.median(each[1:]) for name, each in times.items()}
    rows = [(name, round(rate), rates["Batches"] / rate) for name, rate in rates.items()]
    note(tabulate(rows, [request.node.name, "images a second", "Batches / this"], floatfmt=".2f"))


@pytest.mark.parametrize(("people", "images"), [(96, 18), (12, 4)], ids=["10,368 images, as SYSU-MM01", "288 images"])
def test_score(people, images, device, tmp_path, note, request):
    """A small network, against which the scoring's own time shows most. The forward passes are timed in place."""
    test, size = range(5, 5 + people), (128, 64)
    root = write_sysu(tmp_path, dict.fromkeys(itertools.product(range(1, 7), test), images), test)
    model = torchvision.models.resnet18().to(device, memory_format=torch.channels_last).eval()
    model.fc, forward = torch.nn.Linear(512, 2048).to(device), []

    def features(images, modality):
        start = time.perf_counter()
        result = model(images)
        forward.append(time.perf_counter() - start)
        return result

    @torch.no_grad()
    def passes_alone():
        batch = torch.randn(batch_size(size, device), *size, 3, device=device).permute(0, 3, 1, 2)
        for _ in range(6 * people * images // len(batch)):
            model(batch)

    rows = []
    for call in "first, which decodes", "later":
        forward.clear()
        whole = seconds(lambda: mid_fast.score(features, root, *size, device=device), device)
        alone = seconds(passes_alone, device) if device.type == "cuda" else sum(forward[2:])  # a GPU is asynchronous
        rows.append((call, whole, alone, whole / alone))
    headers = [f"{request.node.name} on {hardware.describe(device)}", "score, s", "forward passes, s", "ratio"]
    note(tabulate(rows, headers, floatfmt=".2f"))
