"""Calibrated thresholds, and adapting a model to a site."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from mid_fast import Encoder, Gallery, adapt, evaluate, search
from mid_fast.data.images import load_many
from mid_fast.data.layouts import Sample
from mid_fast.evaluation.calibration import TooLittleData, calibrate
from mid_fast.gallery.gallery import Query, Search
from mid_fast.model.saved import SavedModel
from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import MODALITIES
from support.trees import write_folders
from tests.helpers import read_json, train


def crowd(rng, people, images=3):
    """Each modality's embeddings, a person's together. Some people are like everyone, and so score high with all."""
    person = rng.normal(size=(people, 1, 24)) + rng.uniform(0, 1.5, (people, 1, 1))
    return {m: (person + 0.6 * rng.normal(size=(people, images, 24))).reshape(-1, 24) for m in MODALITIES}


def calibrated(run, rng, people):
    samples = [Sample("", str(person), m) for m in MODALITIES for person in range(people) for _ in range(3)]
    found = calibrate(samples, np.concatenate(list(crowd(rng, people).values())))
    return Encoder(replace(SavedModel.load(run), calibration=json.loads(json.dumps(found))), "cpu")


@pytest.mark.parametrize("size", [15, 100, 300])
def test_the_false_alarms_and_the_share_kept_are_as_stated_in_smaller_and_larger_galleries(size, run):
    rng, alarms, kept, promised = np.random.default_rng(0), [], [], []
    for _ in range(8):
        gallery, present = Gallery(None, calibrated(run, rng, 100)), crowd(rng, size)
        gallery.add_embeddings(present["visible"], [f"{row // 3} {row}" for row in range(3 * size)], "visible")
        rows = np.concatenate([present["infrared"], crowd(rng, 100)["infrared"]]).astype(np.float32)
        queries = [Query("infrared", row / np.linalg.norm(row)) for row in rows]
        passed = [
            {m.id.split()[0] for m in ms if m.above_threshold}
            for ms in gallery.search_queries(queries, Search(20, False, 0.1))
        ]
        kept += [str(row // 3) in found for row, found in enumerate(passed[: 3 * size])]
        alarms += map(bool, passed[3 * size :])
        promised.append(gallery.threshold("infrared", "visible", 0.1).keeps)
    assert 0.04 < np.mean(alarms) < 0.12
    assert np.mean(kept) == pytest.approx(np.mean(promised), abs=0.12)


def test_too_little_data_is_said_and_not_guessed(run):
    rng = np.random.default_rng(0)
    gallery = Gallery(None, calibrated(run, rng, 30))
    for people, rate, message in (
        (5, 0.1, "takes 16 entries"),
        (30, 0.01, "lowest false-alarm rate for this gallery is 0.033"),
        (300, 0.1, "30 people"),
    ):
        gallery.add_embeddings(crowd(rng, people)["visible"], range(3 * people), "visible")
        with pytest.raises(TooLittleData, match=message):
            gallery.threshold("infrared", "visible", rate)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("site"), test=12, salt="site")


def test_training_stores_the_calibration_that_a_search_can_use(site, tmp_path, capsys):
    run = train(site, tmp_path / "run", "--test_flip", "true")
    assert "--false-alarms 0.1 keeps" in capsys.readouterr().out
    trained = SavedModel.load(run)
    replace(trained, calibration={}).save(run)
    evaluate.main(["--model", str(run), "--data", str(site), "--calibrate"])
    assert SavedModel.load(run).calibration == trained.calibration != {}

    folders, query = (
        site.glob("test/*/visible"),
        ["--query", site / "train/p0/infrared", "--query-modality", "infrared"],
    )
    args = [*map(str, ["--model", run, "--gallery", *folders, *query])]
    for bar, words in (
        (["--false-alarms", "0.1"], "10% false alarms keeps about"),
        (["--min-score", "1.01"], "keeps about 0%"),
    ):
        capsys.readouterr()
        search.main([*args, *bar])
        assert words in (printed := capsys.readouterr().out)
    assert printed.count("(below the threshold)") == 10 and "may be among them" in printed and "no match" not in printed
    search.main([*args, "--false-alarms", "0.001", "--json"])
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert len(result["matches"]) == 10 and "12 people" in result["thresholds"]["visible"]["reason"]


def test_fine_tuning_prints_the_scores_before_and_after(run, site, tmp_path, capsys):
    metrics = read_json(train(site, tmp_path, "--init", run) / "metrics.json")
    before, after = (metrics[key]["infrared_to_visible"]["mAP"] for key in ("untrained", "results"))
    assert f"mAP {before:.2f} before training and {after:.2f} after" in capsys.readouterr().out


def test_adapting_standardises_the_sites_features_in_one_modality_alone(run, site, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mid_fast.inference.adaptation._KEPT", 0)
    folders = sorted(site.glob("test/*/infrared"))
    adapt.main([*map(str, ["--model", run, "--images", *folders, "--modality", "infrared", "--out", tmp_path / "a"])])
    before, after, files = Encoder.load(run), Encoder.load(tmp_path / "a"), sorted(site.glob("test/*/infrared/*"))
    assert after.digest != before.digest
    assert (after.encode(files, "visible") == before.encode(files, "visible")).all()

    # With this one batch's statistics, the model gives what the network would in training mode.
    pixels = torch.from_numpy(np.stack(list(load_many(files, after.size)))) / 255
    images = ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)
    expected = SavedModel.load(run).network.train()(images, slice(1, 2)).detach().numpy()
    assert (after.encode(files, "infrared") * expected).sum(1).min() > 0.995
    assert (before.encode(files, "infrared") * expected).sum(1).mean() < 0.9

    evaluate.main(["--model", str(tmp_path / "a"), "--data", str(site)])
    assert "adapted to 36 of these images" in capsys.readouterr().out
    train(site, tmp_path / "tuned", "--init", tmp_path / "a")


def test_adapting_reads_an_indexs_sources_and_refuses_too_few_images(run, site, tmp_path):
    def adapted(source, out):
        adapt.main([*map(str, ["--model", run, "--images", source, "--out", tmp_path / out])])
        return Encoder.load(tmp_path / out).encode(sorted(site.glob("train/p0/visible/*")), "visible")

    crops = shutil.copytree(site / "test", tmp_path / "crops")
    Gallery(tmp_path / "index", Encoder.load(run)).add(crops, tracks=True)
    np.testing.assert_allclose(adapted(tmp_path / "index", "a"), adapted(crops, "b"), atol=1e-3)
    with pytest.raises(UserError, match="at least 32 images"):
        adapted(crops / "p6", "c")
    with pytest.raises(UserError, match="already holds a run"):
        adapted(crops, "a")
