"""Every command and public function on a small and a large input, each beside its floor or the obvious alternative.

Commands are timed as new processes, so each is beside a process that only imports torch.
"""

import copy
import csv
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tabulate import tabulate

from mid_fast import Encoder, Gallery, Trainer, decompose, ops
from mid_fast.data.layouts import open_dataset
from mid_fast.data.store import ImageStore
from mid_fast.data.synthetic import write_synthetic
from mid_fast.training.loop import Loop
from mid_fast.training.run import Run

# Identities to train and to test on, images of each in each modality, gallery size, and settings.
SIZES = {
    "small": (12, 11, 3, 100, {"config": "small", "steps_per_epoch": 10}),
    "large": (
        1000,
        12,
        6,
        100_000,
        {"config": "sysu", "height": 256, "width": 128, "identities": 2, "steps_per_epoch": 2},
    ),
}


def seconds(function, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def command(*args):
    return lambda: subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)


@contextmanager
def timing_table(title, note):
    rows = []

    def row(name, function, floor_name, floor, repeats=1):
        ours, theirs = seconds(function, repeats), floor if isinstance(floor, float) else seconds(floor, repeats)
        rows.append([name, ours, floor_name, theirs, ours / theirs])

    yield row
    note(tabulate(rows, [title, "s", "beside", "s", "ratio"], floatfmt=".4f"))


def test_starting(note):
    with timing_table("starting", note) as row:
        for name in "train", "evaluate", "search", "index", "adapt", "export", "sweep":
            row(f"{name} --help", command("-m", f"mid_fast.{name}", "--help"), "empty Python", command("-c", ""), 3)
        for code in "import mid_fast", "import mid_fast.metrics", "from mid_fast import Encoder":
            row(code, command("-c", code), "import torch", command("-c", "import torch"), 2)


@pytest.fixture(scope="module", params=SIZES)
def site(request, tmp_path_factory):
    """A dataset and a run's settings. The tests below run in order, and each uses what the last one left."""
    train, test, images, gallery, settings = SIZES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    write_synthetic(data := folder / "data", train, test, images, seed=7)
    settings = settings | {"data": data, "weights": "random", "epochs": 1, "report": False, "device": "cpu"}
    files, config = sorted(data.rglob("*.jpg")), Trainer(**settings).config
    return SimpleNamespace(
        title=f"{request.param}: {config.backbone}, {len(files):,} images",
        folder=folder,
        data=data,
        run=folder / "run",
        files=files,
        tested=[path for path in files if path.is_relative_to(data / "test")],
        settings=settings,
        config=config,
        gallery=gallery,
        torch_alone=seconds(command("-c", "import torch"), 2),
    )


def test_reading_a_dataset(site, note):
    paths, listed = [str(path.relative_to(site.data)) for path in site.files], site.data / "set.csv"
    listed.write_text("path,split,identity,modality\n" + "".join(f"{p},{','.join(p.split('/')[:3])}\n" for p in paths))

    def decode():
        with (site.folder / "pixels").open("wb") as file:
            for path in site.files:
                image = Image.open(path).convert("RGB").resize(site.config.size[::-1], Image.Resampling.BILINEAR)
                file.write(image.tobytes())
            os.fsync(file.fileno())

    def store():
        return ImageStore(site.data, paths, site.config.size)

    def rows():
        return list(csv.DictReader(listed.read_text().splitlines()))

    with timing_table(site.title, note) as row:
        row("dataset scan", open_dataset(site.data).train, "os.walk", lambda: list(os.walk(site.data / "train")), 2)
        row("a CSV file", lambda: open_dataset(listed).train(), "csv.DictReader", rows, 2)
        row("first start: decoding", store, "Pillow in a loop, to a file", decode)
        row("second start: the store", store, "stat of each file", lambda: [path.stat() for path in site.files], 2)


def test_training(site, note):
    config, extra = site.config, {"extra": lambda batch: batch.features.square().mean()}
    site.run.mkdir()
    loop, with_extra = (Loop(Run(config, site.run, torch.device("cpu")), losses) for losses in (None, extra))

    def steps(loop):
        return lambda: [loop.stepper.train_step(number) for number in range(config.steps_per_epoch)]

    with timing_table(site.title, note) as row:
        start = "from mid_fast.training.run import *; from mid_fast.training.loop import Loop; "
        start += f"Loop(Run({config!r}, Path({str(site.run)!r}), torch.device('cpu')))"
        row("second start: to the first step", command("-c", start), "import torch", site.torch_alone, 2)
        alone = seconds(steps(loop), 2)
        row("steps with an extra loss", steps(with_extra), "without", alone, 2)
        row(
            "Trainer.fit: an epoch, saved and scored",
            Trainer(out=site.folder / "fit", **site.settings).fit,
            "its steps",
            alone,
        )
        loop.train()
        row(
            "saving",
            loop.save,
            "torch.save + fsync",
            lambda: synced_save(loop.stepper.tensors(), site.folder / "t.pt"),
            2,
        )
        scored = loop.run.score()
        row("report", lambda: loop.run.write_report(scored), "its epoch", alone)


def test_using_the_model(site, note):
    encoder, model, test = Encoder.load(site.run), ("--model", site.run), site.data / "test"
    floor = site.torch_alone + seconds(lambda: encoder.encode(site.tested, "visible"))
    commands = {
        f"evaluate, {len(site.tested)} images": ("evaluate", *model, "--data", site.data),
        "the same, with figures": ("evaluate", *model, "--data", site.data, "--figures", site.folder / "figures"),
        "index them": ("index", site.folder / "new", *model, "--add", test),
        "adapt to them": ("adapt", *model, "--out", site.folder / "adapted", "--images", test),
        "export": ("export", *model, "--out", site.folder / "onnx"),
        "evaluate the export": ("evaluate", "--model", site.folder / "onnx", "--data", site.data),
    }
    # An untrained model's mAP is noise, so the limit on its loss is lifted.
    int8 = "from mid_fast.evaluation import int8; int8.MOST_MAP_LOST = 100\n"
    int8 += "from mid_fast import export; export.main()"
    with timing_table(site.title, note) as row:
        for name, (module, *args) in commands.items():
            row(name, command("-m", f"mid_fast.{module}", *args), "import + encode", floor)
        args = *model, "--out", site.folder / "int8", "--int8", "--data", site.data
        row("export --int8", command("-c", int8, *args), "import + encode", floor)
        for name, folder in ("a run", site.run), ("an export", site.folder / "onnx"):
            load = partial(Encoder.load, folder)
            row(
                f"Encoder.load of {name}",
                load,
                "torch.load of the checkpoint",
                lambda: torch.load(site.folder / "t.pt"),
                2,
            )


def test_searching(site, note):
    encoder, index = Encoder.load(site.run), site.folder / "index"
    ids, embeddings = [f"/frames/{n}.jpg" for n in range(site.gallery)], torch.randn(site.gallery, encoder.dimensions)
    search = "-m", "mid_fast.search", "--model", site.run, "--gallery", index, "--query", site.tested[0]
    gallery, rows, turns = Gallery(index, encoder), torch.randn(100, encoder.dimensions), count()

    def add_and_search():
        gallery.add_embeddings(rows[:1], [f"new {next(turns)}"], "visible")
        gallery.search_embeddings(rows[1:2], "infrared")

    with timing_table(site.title, note) as row:
        add = partial(gallery.add_embeddings, embeddings, ids, "visible")
        row(
            f"add_embeddings, {site.gallery:,}",
            add,
            "torch.save + fsync",
            lambda: synced_save(embeddings, site.folder / "e.pt"),
        )
        floor = site.torch_alone + seconds(index.read_bytes)
        row("search", command(*search), "import + read the index", floor, 2)
        sheet = command(*search, "--rerank", "--sheet", site.folder / "s.png")
        row("the same, re-ranked, with a sheet", sheet, "import + read the index", floor)
        for n in 1, 100:
            call = partial(gallery.search_embeddings, rows[:n], "infrared")
            row(f"search_embeddings, {n}", call, "torch's product", partial(torch.inner, rows[:n], embeddings), 3)
        row("add one, then search", add_and_search, "torch's product", partial(torch.inner, rows[:1], embeddings), 3)


@pytest.mark.parametrize(("name", "shape"), [("regnety_002", (2, 3, 64, 32)), ("resnet50", (16, 3, 224, 112))])
def test_decompose(name, shape, note):
    plain, x = pytest.importorskip("timm").create_model(name), torch.randn(shape)
    decomposed = decompose(copy.deepcopy(plain))
    with timing_table(f"{name} on {shape}", note) as row:
        row("decompose", lambda: decompose(copy.deepcopy(plain)), "the copy alone", lambda: copy.deepcopy(plain), 2)
        row("both passes", lambda: decomposed(x).sum().backward(), "undecomposed", lambda: plain(x).sum().backward(), 4)


def synced_save(tensors, path):
    with path.open("wb") as file:
        torch.save(tensors, file)
        os.fsync(file.fileno())


@pytest.mark.parametrize("shape", [(4, 24, 15, 7), (48, 192, 40, 20)], ids=str)
def test_ops_alone(shape, note):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    affine, functional = torch.ones(2, 2, shape[1]), torch.nn.functional
    bases, coeff, weight = torch.randn(2, 4, 5, 5), torch.randn(4, shape[1], 40), torch.randn(40, shape[1], 5, 5)

    def both_ways(function):
        return lambda: torch.autograd.grad(out := function(), x, out)

    def norms():
        return torch.cat([functional.batch_norm(group, None, None, *affine[0], True) for group in x.chunk(2)]).relu()

    def gem():
        return functional.adaptive_avg_pool2d(x.clamp(min=1e-6) ** 3, (5, 1)) ** (1 / 3)

    with timing_table(f"ops on {shape}, both ways", note) as row:
        row(
            "macd_conv2d, 5×5",
            both_ways(lambda: ops.macd_conv2d(x, bases, coeff)),
            "conv2d",
            both_ways(lambda: functional.conv2d(x, weight)),
            5,
        )
        row(
            "batch_norm_act",
            both_ways(lambda: ops.batch_norm_act(x, affine)[0]),
            "batch_norm + relu",
            both_ways(norms),
            5,
        )
        row("gem_pool", both_ways(lambda: ops.gem_pool(x, 5)), "adaptive pooling", both_ways(gem), 5)
