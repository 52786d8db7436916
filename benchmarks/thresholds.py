"""How well a model's thresholds hold on people that did not set them, and what adapting it gains.

    python -m benchmarks.thresholds --model RUN --data ROOT [--rate 0.1] [--splits 200]

Each split gives some of the test people to the calibration, and others to a gallery. A false alarm is a search, with
the query's own person taken out of that gallery, in which any entry is above the threshold.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

from mid_fast import Encoder, adapt
from mid_fast.data.layouts import open_dataset
from mid_fast.evaluation.calibration import TooLittleData, calibrate, pair_name, threshold
from mid_fast.evaluation.evaluator import EvaluationSet, evaluate
from mid_fast.model.saved import SavedModel

# The shares of the people that calibrate and that fill the gallery, and whether each is one entry, as a track is.
CASES = (1 / 2, 1 / 4, False), (1 / 2, 1 / 2, False), (2 / 5, 3 / 5, False), (1 / 2, 1 / 2, True)


def outcomes(samples, features, calibration, rate, tracks=False, query="infrared", gallery="visible"):
    """The shares of false alarms, of true matches kept, and of those that were promised."""
    who, modality = np.array([s.identity for s in samples]), np.array([s.modality for s in samples])

    def side(name):
        if tracks:
            pooled = np.stack([features[(who == person) & (modality == name)].mean(0) for person in np.unique(who)])
            return np.unique(who), pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        return who[modality == name], features[modality == name]

    (asked, queries), (held, entries) = side(query), side(gallery)
    alarms, kept = [], []
    for person, scores in zip(asked, queries @ entries.T, strict=True):
        for seen, wanted, passed in (scores[held != person], slice(None), alarms), (scores, held == person, kept):
            bar = threshold(calibration, pair_name(query, gallery), rate, len(seen), len(seen) * tracks)
            passed.append((seen[wanted].max() - seen.mean()) / seen.std() > bar.standing)
    return np.mean(alarms), np.mean(kept), bar.keeps


def one_split(samples, features, order, case, rate):
    def of(people):
        rows = np.flatnonzero(np.isin([sample.identity for sample in samples], people))
        return [samples[row] for row in rows], features[rows]

    setters, testers = order[: round(case[0] * len(order))], order[::-1][: round(case[1] * len(order))]
    return outcomes(*of(testers), calibrate(*of(setters)), rate, case[2])


def thresholds_table(samples, features, rate, splits):
    people, rng, rows = np.unique([sample.identity for sample in samples]), np.random.default_rng(0), []
    for case in CASES:
        label = [round(share * len(people)) for share in case[:2]] + ["tracks" if case[2] else "images"]
        try:
            shares = 100 * np.array(
                [one_split(samples, features, rng.permutation(people), case, rate) for _ in range(splits)]
            )
            rows.append([*label, shares[:, 0].mean(), shares[:, 0].max(), *shares[:, 1:].mean(0)])
        except TooLittleData:
            rows.append([*label, "too little data"])
    headings = "calibrated on", "people in gallery", "entries", "false alarms %", "worst split", "kept %", "promised %"
    return tabulate(rows, headings, floatfmt=".1f")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="in the folder layout")
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--splits", type=int, default=200)
    args = parser.parse_args()
    model, dataset = SavedModel.load(args.model), open_dataset(args.data)
    metrics, features, _ = evaluate(EvaluationSet.open(args.data), Encoder(model, "cpu"))
    print(thresholds_table(dataset.test(), features, args.rate, args.splits))
    with tempfile.TemporaryDirectory() as folder:
        adapt.main([*map(str, ["--model", args.model, "--images", dataset.root / "test", "--out", folder])])
        after, features, _ = evaluate(EvaluationSet.open(args.data), adapted := Encoder.load(folder, "cpu"))
    alarms, kept, _ = outcomes(dataset.test(), features, adapted.calibration, args.rate)
    print(f"Adapted, its threshold without labels gives {alarms:.1%} false alarms, and keeps {kept:.1%}.")
    for setting, result in metrics["results"].items():
        print(
            f"{setting}: mAP {result['mAP']:.1f}, and {after['results'][setting]['mAP']:.1f} adapted to the test images"
        )


if __name__ == "__main__":
    main()
