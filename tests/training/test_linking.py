"""Linking tracks, training on the guesses, and thresholds that need no labels."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch

from mid_fast import Encoder, Gallery, Trainer, UserError, adapt, search
from mid_fast.data.layouts import Sample
from mid_fast.data.manifest import read_manifest
from mid_fast.evaluation.calibration import calibrate, threshold
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES
from mid_fast.training import linking
from mid_fast.training.linking import Track, link
from support.trees import write_folders
from tests.helpers import TINY, log_of, read_json, same_bits, train


def site(people=120, width=200, noise=0.5):
    """A quarter of the people are seen in both modalities. Every tenth has one sighting broken into six tracks."""
    looks, offsets, truth, tracks, rows = torch.randn(people, width), 1.5 * torch.randn(4, width), [], [], []
    for person in range(people):
        for camera in [person % 4] if person % 8 > 1 else [0, 1, 2]:
            sighting = looks[person] + offsets[camera] + noise * torch.randn(width)
            for _ in range(6 if person % 10 == 0 and camera != 1 else 1):
                truth.append(person)
                tracks.append(Track(MODALITIES[camera // 2], camera))
                rows.append(sighting + 0.2 * torch.randn(width))
    return torch.stack(rows), tracks, np.array(truth)


def same_person(people):
    return people[:, None] == people


@pytest.mark.parametrize("reduced", [False, True])
def test_it_finds_the_few_people_seen_twice_and_mends_broken_tracks(reduced, monkeypatch):
    monkeypatch.setattr(linking, "_SCORES_AT_ONCE", 5000)
    if reduced:
        monkeypatch.setattr(linking, "_MANY_TRACKS", 200)
        monkeypatch.setattr(linking, "_REDUCED_WIDTH", 90)
    vectors, tracks, truth = site()
    people, links = link(vectors, tracks)
    right = sum(truth[first] == truth[second] for first, second, _ in links)
    assert right > 0.85 * len(links) and right > 0.95 * (len(tracks) - 120)
    assert len(links) == len(tracks) - len(set(people)) and all(people[a] == people[b] for a, b, _ in links)


@pytest.mark.parametrize("seed", range(5))
def test_no_person_has_two_tracks_that_exclude_each_other(seed):
    (vectors, tracks, truth), rng = site(), np.random.default_rng(seed)
    for number, start in enumerate(rng.integers(12, size=len(tracks))):
        identity = f"name {rng.integers(60)}" if rng.random() < 0.2 else ""  # wrong, and yet to be trusted
        tracks[number] = tracks[number]._replace(identity=identity, span=(rng.integers(2), start, start + 2))
    people, links = link(vectors, tracks)
    assert sum(truth[first] == truth[second] for first, second, _ in links) > 40
    for a, b in zip(*np.triu(same_person(people), 1).nonzero(), strict=True):
        (first, second), names = (tracks[a], tracks[b]), {tracks[a].identity, tracks[b].identity} - {""}
        overlap = (
            first[:2] == second[:2] and first.span[0] == second.span[0] and abs(first.span[1] - second.span[1]) < 3
        )
        assert len(names) < 2 and (not overlap or first.identity == second.identity != "")
    named = [number for number, track in enumerate(tracks) if track.identity]
    assert (same_person(people[named]) == same_person(np.array([tracks[n].identity for n in named]))).all()


def test_one_view_in_two_modalities_may_show_one_person_at_once():
    visible, infrared = (Track(modality, "gate", span=(None, 0, 5)) for modality in MODALITIES)
    assert visible.excludes(visible) and not visible.excludes(infrared)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_few_or_equal_tracks_are_left_alone(count):
    people, links = link(torch.ones(count, 8), [Track(MODALITIES[n % 2], 0) for n in range(count)])
    assert people.tolist() == list(range(count)) and not links


@pytest.mark.parametrize("known", ["people", "tracks", "nothing"])
@pytest.mark.parametrize("both", [0, 1])
def test_a_threshold_without_labels_errs_towards_fewer_false_alarms(known, both):
    def crops(people):
        looks = np.repeat(rng.normal(size=(people, 64)), 3, 0)
        return np.concatenate(
            [
                look + 0.5 * rng.normal(size=looks.shape)
                for look in (looks, looks if both else rng.permuted(looks[::3], axis=0).repeat(3, 0))
            ]
        )

    rng = np.random.default_rng(0)
    names = {"people": "{0}" if both else "{0} {1}", "tracks": "{0} {1}", "nothing": ""}[known]
    samples = [Sample("", names.format(n // 3, m), m) for m in MODALITIES for n in range(240)]
    calibration = json.loads(json.dumps(calibrate(samples, crops(80), guessed=True)))
    bar = threshold(calibration, "infrared_to_visible", 0.1, 240)
    rows = crops(900)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    scores = rows[2700:] @ rows[:240].T
    passed = (scores.max(1) - scores.mean(1)) / scores.std(1) > bar.standing
    assert bar.keeps is None and 0.002 < passed[240:].mean() < 0.1
    assert not both or passed[:240].mean() > 0.95


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("site"), train=20, images=2)


def write_tracks(images, file, identity=lambda person, modality: "", test=False):
    rows = [("path", "modality", "camera", "track", "identity", "split", "start")]
    for path in sorted(images.glob("*/*/*/*.png" if test else "train/*/*/*.png")):
        split, person, modality, name = path.parts[-4:]
        given = person if split == "test" else identity(person, modality) * (name == "1.png")
        start = 50 * int(name[0]) + int(person[1:])  # each crop's own frame; all tracks overlap
        rows.append((path, modality, f"=<i>{modality}", f"{modality}-{person}", given, split, start))
    file.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return file


def identities(file):
    return {row.track: row.identity for row in read_manifest(file)}


def test_a_run_links_trains_and_sets_thresholds_but_claims_no_score(images, tmp_path, capsys, caplog):
    caplog.set_level("INFO", "mid_fast")
    data = write_tracks(images, tmp_path / "tracks.csv")
    run = train(data, tmp_path / "run", "--descriptor", "auto", "--holdout", 0.6, "--report", "true")
    guessed = identities(run / "links.csv")
    assert all(guessed[f"visible-p{n}"] == guessed[f"infrared-p{n}"] for n in range(20))
    assert len(set(guessed.values())) == 20 and len(log_of(run)) == 2
    assert "mAP" not in capsys.readouterr().out + caplog.text and not (run / "metrics.json").exists()

    page, (_, *cells) = (run / "links.html").read_text(), csv.reader((run / "links.csv").read_text().splitlines())
    shown = [float(part[:4].strip("<")) for part in page.split("<h2>Certainty ")[1:]]
    assert len(shown) == 20 and shown == sorted(shown) and "<i>" not in page and page.count("<img") == 80
    assert float(cells[0][1]) == pytest.approx(shown[0], abs=0.01) and cells[0][3].startswith("'=")
    assert not any((run / name).stat().st_mode & 0o077 for name in ("links.csv", "links.html"))

    search.main(
        [*map(str, ["--model", run, "--gallery", images / "train", "--false-alarms", 0.5, "--query", cells[0][-1]])]
    )
    assert "keeps an unknown share of true matches" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds out 0 of 0"):
        train(run / "links.csv", tmp_path / "again", "--validation", 0.5)


def test_a_resumed_run_keeps_its_links_and_a_persons_corrections(images, tmp_path, monkeypatch):
    data = write_tracks(images, tmp_path / "tracks.csv")
    straight = train(data, tmp_path / "straight", "--descriptor", "layers")
    run = train(data, tmp_path / "run", "--descriptor", "layers", "--epochs", 0)
    (run / "links.csv").write_text(corrected := "corrected")
    monkeypatch.setattr("mid_fast.training.guessing.guess_identities", None)
    for epochs in 1, 2:
        Trainer(out=run, resume=True, epochs=epochs).fit()
    assert same_bits(run / "model.safetensors", straight / "model.safetensors")
    assert (run / "links.csv").read_text() == corrected


def test_given_identities_are_trusted_and_corrections_are_trained_on(images, tmp_path):
    given = {("p0", "visible"): "anna", ("p1", "visible"): "bodo", ("p1", "infrared"): "cleo"}
    data = write_tracks(images, tmp_path / "tracks.csv", lambda *track: given.get(track, ""), test=True)
    file = train(data, tmp_path / "first") / "links.csv"
    first = identities(file)
    assert [first[f"{m}-p{n}"] for n in (0, 1) for m in MODALITIES] == ["anna", "guess-of-anna", "bodo", "cleo"]
    assert read_json(tmp_path / "first/metrics.json")["results"]["infrared_to_visible"]["queries"] == 4

    text = (
        file.read_text().replace(f"\n{first['visible-p2']},", "\ndora,", 1).replace(f"\n{first['visible-p3']},", "\n,")
    )
    file.write_text(text)
    second = identities(train(file, tmp_path / "second") / "links.csv")
    assert {second[f"{m}-p2"] for m in MODALITIES} == {"dora", first["visible-p2"]}
    assert second["visible-p3"] == second["infrared-p3"] not in first.values()
    assert all(second[track] == name for track, name in first.items() if not track.endswith(("-p2", "-p3")))
    assert SavedModel.load(tmp_path / "second").tensors["network.classifiers"].shape[2] == 18


def test_with_few_links_only_the_metric_is_fitted(images, tmp_path, caplog):
    caplog.set_level("INFO", "mid_fast")
    data = write_tracks(images, tmp_path / "tracks.csv")
    assert Trainer(data=data, out=tmp_path / "run", **TINY | {"identities": 8}).fit() is None
    model = SavedModel.load(tmp_path / "run")
    assert "only the metric is fitted" in caplog.text and model.epoch == 0 and model.descriptor and model.calibration
    Trainer(out=tmp_path / "run", resume=True).fit()
    assert SavedModel.load(tmp_path / "run").digest == model.digest
    shutil.copy(tmp_path / "run/links.csv", tmp_path)
    with pytest.raises(UserError, match="already holds a run"):
        train(tmp_path / "links.csv", tmp_path)


def test_tracks_of_one_modality_or_with_unreadable_times_are_refused(images, tmp_path):
    lines = write_tracks(images, tmp_path / "tracks.csv").read_text().splitlines()
    for text, message in [
        ("\n".join(line for line in lines if "infrared" not in line), "no infrared images to train on"),
        ("\n".join([lines[0], *(f"{line}/2/2027" for line in lines[1:])]), "line 2: start and end must"),
    ]:
        (tmp_path / "tracks.csv").write_text(text)
        with pytest.raises(UserError, match=message):
            train(tmp_path / "tracks.csv", tmp_path / "run")


def test_an_adapted_model_has_thresholds(run, images, tmp_path):
    adapt.main([*map(str, ["--model", run, "--images", images / "train", "--modality", "auto", "--out", tmp_path])])
    gallery = Gallery(None, Encoder.load(tmp_path))
    gallery.add(images / "train")
    assert gallery.threshold("visible", "visible", 0.5).standing > 1
