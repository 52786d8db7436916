"""Start-up, step time and resident memory at SYSU-MM01's image count and at ten times that."""

import io
import json
import subprocess
import sys
import time

import numpy as np
from PIL import Image
from tabulate import tabulate

FLAGS = "--config demo --height 32 --width 16 --epochs 2 --steps_per_epoch 100 --report false --device cpu"


def write_tree(root, images):
    """395 identities, so that the model is the same at each size."""
    files = []
    for pixels in np.random.default_rng(0).integers(256, size=(101, 32, 16, 3), dtype=np.uint8):
        Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG")
        files.append(content.getvalue())
    folders = [root / f"train/{person}/{modality}" for person in range(395) for modality in ("visible", "infrared")]
    for folder in folders:
        folder.mkdir(parents=True)
    for index in range(images):
        (folders[index % len(folders)] / f"{index}.jpg").write_bytes(files[index % len(files)])
    return root


def train(data, out):
    start = time.perf_counter()
    command = [sys.executable, "-m", "mid_fast.train", *FLAGS.split(), "--data", data, "--out", out]
    subprocess.run(command, capture_output=True, check=True)
    epochs = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    seconds = [epoch["train_seconds"] for epoch in epochs]
    return time.perf_counter() - start - sum(seconds), 10 * seconds[-1], 1024 * epochs[-1]["peak_gib"]


def test_scale(tmp_path, note):
    rows = []
    for images in 34_167, 341_670:
        data = write_tree(tmp_path / str(images), images)
        first, second = (train(data, tmp_path / f"{images}-{start}") for start in range(2))
        rows.append([images, first[0], second[0], second[1], max(first[2], second[2])])
    note(
        tabulate(
            rows, ["images", "first start, s", "second start, s", "ms a step", "peak resident MiB"], floatfmt=".1f"
        )
    )
