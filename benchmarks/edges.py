"""A baseline that learns nothing: histograms of edge directions, which do not depend on a modality's polarity.

    python -m benchmarks.edges --data ROOT

Its few settings are chosen on the training people, and the test people are scored once.
"""

import argparse
import itertools
from pathlib import Path

import cv2
import numpy as np
import torch

from mid_fast.evaluation.evaluator import EvaluationSet, score_features
from mid_fast.evaluation.protocols import protocol_for
from mid_fast.reporting.table import score_table

SIZE, DIRECTIONS, CPU = (128, 64), 9, torch.device("cpu")
CELL, BLURS, SPREADS, POWERS = 8, (0.5, 1.0), (3.0, 4.0), (0.5, 1.0)  # all but the last in pixels


def histograms(pixels, blur, spread, power):
    """For each cell, the strength of the edges around it in each direction, relative to that of all directions."""
    grey = cv2.GaussianBlur(pixels.mean(2, dtype=np.float32), (0, 0), blur)
    down, across = np.gradient(grey)
    direction = np.arctan2(down, across)[..., None] / np.pi * DIRECTIONS - np.arange(DIRECTIONS)
    nearness = (1 - np.abs((direction + DIRECTIONS / 2) % DIRECTIONS - DIRECTIONS / 2)).clip(0)
    votes = (np.hypot(down, across)[..., None] * nearness).astype(np.float32)
    cells = cv2.GaussianBlur(votes, (0, 0), spread)[CELL // 2 :: CELL, CELL // 2 :: CELL] ** power
    cells -= cells.mean(2, keepdims=True)
    return (cells / (np.linalg.norm(cells, axis=2, keepdims=True) + 0.1)).ravel()


def scored(people, pictures, settings):
    features = np.stack([histograms(pixels, *settings) for pixels in pictures])
    return score_features(people, features, CPU).metrics


def tuned(root):
    """The settings that are best on the training people, and their scores on the test people."""
    test = EvaluationSet.open(root)
    train = EvaluationSet(test.dataset, protocol_for(test.dataset, test.dataset.train(), validation=True))
    pictures = list(train.from_files(SIZE)(train.paths))
    best = max(
        itertools.product(BLURS, SPREADS, POWERS),
        key=lambda settings: scored(train, pictures, settings)["results"]["validation/infrared_to_visible"]["mAP"],
    )
    return best, scored(test, test.from_files(SIZE)(test.paths), best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="ROOT", required=True)
    settings, metrics = tuned(parser.parse_args().data)
    print("Blur, spread and power:", settings)
    print(score_table(metrics))
