"""Every command and public function on a small and a large input, each beside its floor or the obvious alternative.

Commands are timed as new processes, so each is beside a process that only imports torch.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from PIL import Image
from tabulate import tabulate

from mid_fast import Encoder, Gallery, ops
from mid_fast.data.layouts import open_dataset
from mid_fast.data.store import ImageStore
from mid_fast.data.synthetic import write_figures
from mid_fast.training import resolving
from mid_fast.training.loop import Loop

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
        for code in "import mid_fast", "import mid_fast.ops", "from mid_fast import Encoder":
            row(code, command("-c", code), "import torch", command("-c", "import torch"), 2)


@pytest.mark.parametrize("size", SIZES)
def test_a_run_and_what_follows(size, tmp_path, note):
    train, test, images, gallery, settings = SIZES[size]
    data, out, settings = tmp_path / "data", tmp_path / "run", dict(settings)
    write_figures(data, train, test, images, seed=7)
    settings |= {"data": str(data), "weights": "random", "epochs": 1, "report": False, "device": "cpu"}
    config = resolving.resolve([settings.pop("config")], settings)[1]
    files, torch_alone = sorted(data.rglob("*.jpg")), seconds(command("-c", "import torch"), 2)
    out.mkdir()

    def decode():
        with (tmp_path / "pixels").open("wb") as file:
            for path in files:
                file.write(
                    Image.open(path).convert("RGB").resize(config.size[::-1], Image.Resampling.BILINEAR).tobytes()
                )
            os.fsync(file.fileno())

    def store():
        return ImageStore(data, [str(path.relative_to(data)) for path in files], config.size)

    with timing_table(f"{size}: {config.backbone}, {len(files):,} images", note) as row:
        row("dataset scan", open_dataset(data).train, "os.walk", lambda: list(os.walk(data / "train")), 2)
        row("first start: decoding", store, "Pillow in a loop, to a file", decode)
        row("second start: the store", store, "stat of each file", lambda: [path.stat() for path in files], 2)
        start = "from mid_fast.training.loop import *; from mid_fast.settings.config import *; "
        start += f"Loop({config!r}, Path({str(out)!r}), torch.device('cpu'))"
        row("second start: to the first step", command("-c", start), "import torch", torch_alone, 2)

        run = Loop(config, out, torch.device("cpu"))
        run.stepper.step(0)
        steps = seconds(lambda: [run.stepper.step(number) for number in range(config.steps_per_epoch)])
        row("an epoch, saved and scored", run.train, "its steps alone", steps)
        row("saving", run.save, "torch.save + fsync", lambda: synced_save(run.stepper.tensors(), tmp_path / "t.pt"), 2)
        scored = run.score()
        row("report", lambda: run.write_report(scored), "its epoch", steps)

        tested = [path for path in files if "test" in path.relative_to(data).parts]
        row(
            "Encoder.load + one image",
            lambda: Encoder.load(out).encode(tested[:1], "visible"),
            "torch.load of the checkpoint",
            lambda: torch.load(tmp_path / "t.pt"),
            2,
        )
        encoder = Encoder.load(out)
        floor = torch_alone + seconds(lambda: encoder.encode(tested, "visible"))
        row(
            f"evaluate, {len(tested)} images",
            command("-m", "mid_fast.evaluate", "--model", out, "--data", data),
            "import + encode",
            floor,
        )
        search = "-m", "mid_fast.search", "--model", out, "--gallery"
        row(
            f"index {len(tested)} images",
            command("-m", "mid_fast.index", tmp_path / "new", "--model", out, "--add", data / "test"),
            "import + encode",
            floor,
        )
        adapt = "-m", "mid_fast.adapt", "--model", out, "--out", tmp_path / "adapted", "--images", data / "test"
        row("adapt to them", command(*adapt), "import + encode", floor)

        paths, embeddings = [f"/frames/{n}.jpg" for n in range(gallery)], torch.randn(gallery, encoder.dimensions)
        Gallery(tmp_path / "index", encoder).add_embeddings(embeddings, paths, "visible")
        query = *search, tmp_path / "index", "--query", tested[0], "--query-modality", "infrared"
        floor = torch_alone + seconds(Path(tmp_path / "index").read_bytes)
        row(f"search {gallery:,}", command(*query), "import + read the index", floor, 2)
        row(
            "the same, re-ranked, with a sheet",
            command(*query, "--rerank", "--sheet", tmp_path / "s.png"),
            "import + read the index",
            floor,
        )
        row(
            "export",
            command("-m", "mid_fast.export", "--model", out, "--out", tmp_path / "onnx"),
            "import torch",
            torch_alone,
        )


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
        return torch.cat([functional.batch_norm(run, None, None, *affine[0], True) for run in x.chunk(2)]).relu()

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
