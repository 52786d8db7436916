"""The scripts in examples/, on tiny networks."""

import math
import runpy
import statistics

import pytest
import torch

from tests.helpers import ROOT, flags, read_json, torchrun

TINY = {"pretrained": False, "height": 32}


@pytest.mark.parametrize("name", ["two_stream", "vit"])
def test_an_example_is_short(name):
    assert len((ROOT / f"examples/{name}.py").read_text(encoding="utf-8").splitlines()) < 100


@pytest.mark.parametrize(
    ("name", "backbone", "training"),
    [("two_stream", "test_resnet", {"steps": 40, "lr": 0.3}), ("vit", "test_vit", {"steps": 120, "lr": 2e-3})],
)
def test_an_example_learns(name, backbone, training, timm, device, tmp_path):
    main, scores = runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"], []
    for out, settings in ("untrained", {"steps": 2, "lr": 1e-9}), ("trained", training):
        main(out=tmp_path / out, backbone=backbone, device=str(device), **settings, **TINY)
        scores.append(read_json(tmp_path / out / "metrics.json")["results"]["infrared_to_visible"]["mAP"])
    assert scores[1] > scores[0] + 5


def test_the_weighted_triplet_loss_is_its_definition(timm):
    features, labels = torch.randn(6, 4, dtype=torch.float64), [0, 0, 1, 1, 0, 1]
    terms = []
    for anchor, own in zip(features, labels, strict=True):
        means = []
        for sign in 1, -1:  # the positives, then the negatives
            distances = [
                math.dist(anchor, x) for x, y in zip(features, labels, strict=True) if (y == own) == (sign > 0)
            ]
            means.append(statistics.fmean(distances, [math.exp(sign * d) for d in distances]))
        terms.append(math.log1p(math.exp(means[0] - means[1])))
    loss = runpy.run_path(str(ROOT / "examples/two_stream.py"))["weighted_triplet_loss"]
    assert loss(features, torch.tensor(labels)).item() == pytest.approx(statistics.fmean(terms), rel=1e-9)


def test_the_vit_trains_under_torchrun(timm, tmp_path):
    settings = TINY | {"backbone": "test_vit", "steps": 2, "device": "cpu", "out": tmp_path / "run"}
    assert torchrun(ROOT / "examples/vit.py", *flags(settings)).stdout.count("infrared_to_visible") == 1
