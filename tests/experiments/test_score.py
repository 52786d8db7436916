"""`score`, for a model of a user's own."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import mid_fast
from mid_fast import UserError
from mid_fast.evaluation.evaluator import EvaluationSet, evaluate, score_features
from mid_fast.inference.encoder import Encoder
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES, PIXEL_MEAN, PIXEL_STD
from support.trees import write_folders, write_llcm, write_regdb, write_sysu

CPU = torch.device("cpu")


def numbers(metrics):
    return {(name, key): result[key] for name, result in metrics["results"].items() for key in ("rank1", "mAP", "mINP")}


def corner(images, modality):
    """Poor features, so that a fault changes the scores. They differ by modality, and from their mirror image's."""
    return images[:, :, 0, :2].reshape(len(images), -1) + (modality == "infrared")


@pytest.mark.parametrize(("flip", "rerank"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("write", [write_folders, write_sysu, write_regdb, write_llcm])
def test_the_scores_are_those_of_the_same_features_in_float64(write, flip, rerank, tmp_path, device):
    held_out, features = EvaluationSet.open(root := write(tmp_path / "data")), []
    for sample in held_out.protocol.samples:
        image = ((np.asarray(Image.open(root / sample.path)) / 255 - PIXEL_MEAN) / PIXEL_STD).transpose(2, 0, 1)[None]
        views = [corner(view, sample.modality)[0] for view in [image, image[..., ::-1]][: 1 + flip]]
        features.append(sum(view / np.linalg.norm(view) for view in views))
    expected = score_features(held_out, np.array(features, np.float32), CPU, rerank).metrics
    actual = mid_fast.score(corner, root, 32, 16, flip=flip, rerank=rerank, batch_size=5, device=device)
    assert numbers(actual) == pytest.approx(numbers(expected), abs=1e-3)
    assert actual.keys() == expected.keys() and (actual["flip"], actual["rerank"]) == (flip, rerank)


def test_our_own_network_scores_as_its_run_does(run, people):
    network = SavedModel.load(run).network

    def features(images, modality):
        return network(images, slice(index := MODALITIES.index(modality), index + 1))

    expected = evaluate(EvaluationSet.open(people), Encoder.load(run, "cpu", flip=True)).metrics
    assert numbers(mid_fast.score(features, people, 32, 16, flip=True, device="cpu")) == pytest.approx(
        numbers(expected)
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 3, 8), nn.BatchNorm2d(2), nn.Flatten(), nn.BatchNorm1d(16).eval())

    def forward(self, images, modality=None):
        return nn.functional.dropout(self.layers(images), training=self.training)


@pytest.mark.parametrize(
    "as_function",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: lambda images, _: model(images),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
)
def test_a_model_in_training_mode_is_scored_in_eval_mode_and_left_as_it_was(as_function, people):
    model = Model()
    before = copy.deepcopy(model)
    metrics = mid_fast.score(as_function(model), people, 32, 16, device="cpu")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert metrics == mid_fast.score(before.eval(), people, 32, 16, device="cpu")


def test_validation_scores_the_people_that_batches_holds_out_and_draws_figures(people, tmp_path):
    metrics = mid_fast.score(corner, people, 32, 16, validation=0.5, figures=tmp_path, device="cpu")
    assert metrics["results"]["validation/infrared_to_visible"]["queries"] == 9
    assert {"cmc.pdf", "histograms.png", "ranking.png"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images, _: images, r"shape \(2, D\), not \(2, 3, 32, 16\)"),
        (lambda images, _: (images, images), "not a tuple"),
        (lambda images, modality: images[:, 0, 0, : len(modality)], r"infrared .* \(2, 7\), not \(2, 8\)"),
        (lambda images, _: images[:, 0, 0] * torch.nan, "not finite"),
        (lambda images, _: images[:, 0, 0] * 0, "all zero"),
        (lambda images, _: torch.ones(len(images), 4), "all equal"),
    ],
)
def test_bad_features_are_refused(function, message, people):
    with pytest.raises(UserError, match=message):
        mid_fast.score(function, people, 32, 16, device="cpu")
