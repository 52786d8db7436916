"""Training with the identities hidden, measured against the true ones.

    python -m benchmarks.unlabelled --data ROOT [--seen-once 0.67] [--seeds 0 1 2]

ROOT is in the folder layout. A file name that starts with camN_ gives its camera, and one person's files from one
camera are a track. The run never sees the test people, who then measure its mAP and its own threshold.
"""

import argparse
import csv
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.accuracy import DIRECTION, summary
from benchmarks.thresholds import outcomes
from mid_fast import Encoder, Trainer
from mid_fast.data.layouts import open_dataset
from mid_fast.evaluation.calibration import calibration_rows
from mid_fast.evaluation.evaluator import EvaluationSet, evaluate
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.checkpoint import load_checkpoint
from mid_fast.training.guessing import tracks_of
from mid_fast.training.start import load_data

HEADERS = "mAP", "links", "% right", "between the modalities", "% right", "% false alarms", "% kept", "steps", "seconds"


def write_tracks(root, file, seen_once, seed):
    """That share of the people keep one modality alone. Returns each file's true identity."""
    samples, rng = open_dataset(root).train(), np.random.default_rng(seed)
    names = rng.permutation(sorted({sample.identity for sample in samples})).tolist()
    hidden = {(name, MODALITIES[n % 2]) for n, name in enumerate(names[: round(seen_once * len(names))])}
    kept = [sample for sample in samples if sample[1:3] not in hidden]
    cameras = [re.match(r"cam\d+(?=_)|", Path(sample.path).name)[0] or sample.modality for sample in kept]
    keys = [f"{sample.identity}/{camera}" for sample, camera in zip(kept, cameras, strict=True)]
    tracks = rng.permutation(len(keys))[np.unique(keys, return_inverse=True)[1]]
    rows = [(root / s.path, s.modality, *rest) for s, *rest in zip(kept, cameras, tracks, strict=True)]
    with file.open("w", encoding="utf-8") as text:
        csv.writer(text).writerows([("path", "modality", "camera", "track"), *rows])
    return {root / sample.path: sample.identity for sample in kept}


def numbers(root, seen_once, seed, folder):
    """In the order of `HEADERS`."""
    truth = write_tracks(root, folder / "tracks.csv", seen_once, seed)
    trainer, start = Trainer(data=folder / "tracks.csv", out=folder / "run", seed=seed), time.perf_counter()
    trainer.fit()
    seconds, progress = time.perf_counter() - start, load_checkpoint(trainer.out)[1]
    firsts = [rows[0] for rows in tracks_of(load_data(trainer.config, folder))]
    links = [(firsts[first], firsts[second]) for first, second, _ in progress.guesses["links"]]
    right = np.array([len({truth[(folder / row.path).resolve()] for row in link}) == 1 for link in links])
    across = right[[first.modality != second.modality for first, second in links]]

    test, encoder = EvaluationSet.open(root), Encoder.load(trainer.out)
    metrics, features, _ = evaluate(test, encoder)
    rows = calibration_rows(test.protocol.samples)  # up to 6 images of each person and modality
    alarms, kept, _ = outcomes([test.protocol.samples[row] for row in rows], features[rows], encoder.calibration, 0.1)
    counts = len(right), 100 * right.mean(), len(across), 100 * across.mean()
    return metrics["results"][DIRECTION]["mAP"], *counts, 100 * alarms, 100 * kept, progress.step, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="ROOT", required=True)
    parser.add_argument("--seen-once", type=float, default=0, help="the share of people with one modality alone")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, runs = parser.parse_args(), []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(numbers(args.data.resolve(), args.seen_once, seed, Path(folder).resolve()))
    print(tabulate([*runs, map(summary, zip(*runs, strict=True))], HEADERS, "github", floatfmt=".1f"))
