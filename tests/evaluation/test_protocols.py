import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from mid_fast import evaluate, metrics
from mid_fast.data.layouts import open_dataset
from mid_fast.evaluation import scores as scoring
from mid_fast.evaluation.feature_files import load_features
from mid_fast.evaluation.protocols import protocol_for
from mid_fast.ops import rank_metrics
from mid_fast.runtime.errors import UserError
from support.trees import touch_all, write_llcm, write_regdb, write_sysu, write_text
from tests.helpers import ROOT, read_json, train

OUTSIDE_SCORES = Path(os.environ.get("MID_FAST_PROTOCOLS", ROOT.parent / "shared/protocols"))


@pytest.fixture
def scores(capsys):
    def run(*args):
        capsys.readouterr()
        evaluate.main([*map(str, args), "--json", "--device", "cpu"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.skipif(not OUTSIDE_SCORES.exists(), reason="needs the outside evaluators' scores: set MID_FAST_PROTOCOLS")
@pytest.mark.parametrize("name", ["sysu", "regdb", "llcm"])
def test_the_datasets_own_evaluators_agree(name, tmp_path, scores):
    paths = np.load(OUTSIDE_SCORES / f"{name}.npz")["paths"].tolist()
    if name == "regdb":
        for word in "Visible", "Thermal":
            write_text(
                tmp_path / f"idx/test_{word.lower()}_1.txt", "".join(f"{p} 0\n" for p in paths if p.startswith(word))
            )
    else:
        touch_all(tmp_path, paths)
    if name == "sysu":
        shutil.copytree(OUTSIDE_SCORES / "sysu_exp", tmp_path / "exp")
    if name == "llcm":
        write_text(tmp_path / "idx/test_id.txt", ",".join({str(int(path.split("/")[2])) for path in paths}))
    actual = scores("--features", OUTSIDE_SCORES / f"{name}.npz", "--data", tmp_path)["results"]
    expected = read_json(OUTSIDE_SCORES / f"{name}.json")
    assert actual.keys() == expected.keys()
    for setting, values in expected.items():
        assert {key: actual[setting][key] for key in values} == pytest.approx(values, abs=0.01), setting

    dataset = open_dataset(tmp_path)
    protocol = protocol_for(dataset, dataset.test())
    features = load_features(OUTSIDE_SCORES / f"{name}.npz", [sample.path for sample in protocol.samples])
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    labels = [protocol.identities()] + [np.array([sample.camera for sample in protocol.samples])] * (name != "regdb")
    for setting in protocol.settings:
        trials = [
            getattr(metrics, f"eval_{name}")(
                -features[q] @ features[g].T, *(x[side] for x in labels for side in (q, g))
            )
            for q, g in setting.trials
        ]
        drop_in = 100 * np.mean([[*cmc[[0, 4, 9, 19]], mean_ap, mean_inp] for cmc, mean_ap, mean_inp in trials], 0)
        for key, value in zip(scoring.SCORE_NAMES, drop_in, strict=True):
            assert value == pytest.approx(expected[setting.name].get(key, actual[setting.name][key]), abs=0.01), key


def at_angles(root, angles):
    """Empty image files, and features on a circle: the nearer two angles, the higher their cosine."""
    touch_all(root, angles)
    radians = np.radians(list(angles.values()))
    np.savez(root / "f.npz", paths=list(angles), features=np.column_stack([np.cos(radians), np.sin(radians)]))
    return "--features", root / "f.npz", "--data", root


def picked(result, *names):
    return pytest.approx([result[name] for name in names], abs=1e-4)


def test_sysu_rules_on_paper(tmp_path, scores, caplog):
    write_text(tmp_path / "exp/test_id.txt", "1,2,3")
    gallery = {"cam2/0001": 5, "cam2/0002": 10, "cam1/0002": 20, "cam4/0002": 30, "cam4/0001": 40, "cam2/0003": 50}
    angles = {
        f"{folder}/0001.jpg": angle
        for folder, angle in (gallery | {"cam3/0001": 0, "cam3/0003": 0, "cam6/0001": 0}).items()
    }
    results = scores(*at_angles(tmp_path, angles))["results"]
    assert "rand_perm_cam.mat" in caplog.text
    assert list(results) == ["community/all/single", "community/indoor/single"]
    # Camera 3 drops camera 2: person 1 is the third image but the second identity, and person 3 has no match left.
    # Camera 6 finds person 1 first and fifth.
    result = results["community/all/single"]
    assert picked(result, "mAP", "mINP", "queries", "skipped", "gallery") == [
        50 * (1 / 3 + (1 + 2 / 5) / 2),
        50 * (1 / 3 + 2 / 5),
        3,
        1,
        6,
    ]
    assert result["cmc"] == [50] + 19 * [100]
    assert picked(results["community/indoor/single"], "mAP", "skipped", "gallery") == [100, 2, 4]


def test_llcm_rules_on_paper(tmp_path, scores):
    write_text(tmp_path / "idx/test_id.txt", "1,2")
    folders = {"nir/cam1/0001": 0, "vis/cam1/0001": 5, "vis/cam1/0002": 10, "vis/cam2/0001": 20}
    results = scores(*at_angles(tmp_path, {f"test_{folder}/a.jpg": angle for folder, angle in folders.items()}))[
        "results"
    ]
    # Person 1 in camera 1 is dropped, and person 2 in it is not.
    assert picked(results["infrared_to_visible"], "rank1", "mAP", "queries") == [0, 50, 1]
    assert picked(results["visible_to_infrared"], "mAP", "queries", "skipped") == [100, 3, 2]
    assert picked(results["visible_to_infrared/swapped"], "mAP", "queries", "gallery") == [50, 1, 3]


def test_regdb_counts_images_knows_people_by_folder_and_ties_in_list_order(tmp_path, scores):
    write_text(tmp_path / "idx/test_visible_1.txt", "Visible/9/a.bmp 0\nVisible/9/b.bmp 0\nVisible/3/c.bmp 0\n")
    write_text(tmp_path / "idx/test_thermal_1.txt", "Thermal/3/d.bmp 1\n")
    angles = {"Visible/3/c.bmp": 60, "Visible/9/a.bmp": 60, "Visible/9/b.bmp": 60, "Thermal/3/d.bmp": 0}
    result = scores(*at_angles(tmp_path, angles))["results"]["infrared_to_visible"]
    assert result["cmc"][:3] == [0, 0, 100]
    assert picked(result, "mAP") == [100 / 3]


def test_draws(tmp_path):
    from scipy.io import loadmat

    counts = {(camera, person): 12 for person in (5, 6) for camera in (1, 3, 4)}
    dataset = open_dataset(write_sysu(tmp_path, counts, images=False))
    protocol = protocol_for(dataset, dataset.test())
    drawn = {
        s.name: [[protocol.samples[i].path for i in trial.gallery] for trial in s.trials] for s in protocol.settings
    }
    orders = loadmat(tmp_path / "exp/rand_perm_cam.mat")["rand_perm_cam"]
    for trial in range(10):
        rng = random.Random(trial)
        assert drawn["community/all/single"][trial] == [
            f"cam{c}/{p:04d}/{rng.choice(range(1, 13)):04d}.jpg" for p in (5, 6) for c in (1, 4)
        ]
        assert drawn["official/indoor/multi"][trial] == [
            f"cam1/{p:04d}/{n:04d}.jpg" for p in (5, 6) for n in orders[0, 0][p - 1, 0][trial, :10]
        ]
    (tmp_path / "cam4/0006/0003.jpg").unlink()
    with pytest.raises(UserError, match="expects 12 images in cam4/0006"):
        protocol_for(dataset, dataset.test())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, f: (p[:1], f[:1]), r"lacks 1 .*infrared/0.png"),
        (lambda p, f: (p, f * [[np.nan], [1]]), r"not finite.*visible/0.png"),
        (lambda p, f: (p, f * [[1], [0]]), "all zero"),
        (lambda p, f: (p, f[:1]), "a row of numbers for each path"),
        (lambda p, f: (p.astype(object), f), "must be an .npz"),
        (lambda p, f: (p[[0, 1, 1]], f[[0, 1, 0]]), "two different rows"),
    ],
)
def test_bad_features(change, message, tmp_path, scores):
    args = at_angles(tmp_path, {"test/a/visible/0.png": 0, "test/a/infrared/0.png": 10})
    paths, features = change(*np.load(args[1]).values())
    np.savez(args[1], paths=paths, features=features)
    with pytest.raises(UserError, match=message):
        scores(*args)


@pytest.mark.parametrize("infrared", [30, 80])
def test_features_that_are_all_equal_have_no_score(infrared, tmp_path, scores):
    angles = {f"test/{who}/{m}/0.png": a for who in "abc" for m, a in (("visible", 30), ("infrared", infrared))}
    args = at_angles(tmp_path, angles)
    paths, features = np.load(args[1]).values()
    np.savez(args[1], paths=paths, features=features * np.arange(1, 7)[:, None])
    with pytest.raises(UserError, match="all equal"):
        scores(*args)


def test_reranking_in_blocks_gives_the_scores_of_one_block(tmp_path, scores, monkeypatch):
    rng, heights = random.Random(0), []
    names = [(f"test/{who}/{m}/{i}.png", who) for who in range(20) for m in ("visible", "infrared") for i in range(8)]
    args = at_angles(tmp_path, {path: 4 * who + rng.gauss(0, 4) for path, who in names})
    whole = scores(*args, "--rerank")["results"]["infrared_to_visible"]
    monkeypatch.setattr(scoring, "_SCORES_AT_ONCE", 1)
    monkeypatch.setattr(scoring, "rank_metrics", lambda s, *a, **k: heights.append(len(s)) or rank_metrics(s, *a, **k))
    assert scores(*args, "--rerank")["results"]["infrared_to_visible"]["mAP"] == pytest.approx(whole["mAP"], abs=1e-3)
    assert max(heights) == 64


def test_no_valid_query_and_no_model(tmp_path, scores):
    with pytest.raises(UserError, match="no valid query"):
        scores(*at_angles(tmp_path, {"test/a/visible/0.png": 0, "test/b/infrared/0.png": 10}))
    with pytest.raises(UserError, match="no model at"):
        scores("--model", tmp_path, "--data", tmp_path)


@pytest.mark.parametrize(("write", "settings"), [(write_sysu, 6), (write_regdb, 2), (write_llcm, 3)])
def test_train_then_evaluate(write, settings, tmp_path, scores, caplog):
    caplog.set_level("INFO", "mid_fast")
    data = write(tmp_path / "data")
    trained = read_json(train(data, tmp_path / "run", "--report", "true") / "metrics.json")
    assert "differs from the published" in caplog.text
    assert (len(trained["results"]), trained["epoch"], trained["flip"], trained["rerank"]) == (
        settings,
        2,
        False,
        False,
    )
    assert scores("--model", tmp_path / "run", "--data", data, "--save-features", tmp_path / "f.npz") == trained
    assert scores("--features", tmp_path / "f.npz", "--data", data)["results"] == trained["results"]
    other = scores(
        "--model", tmp_path / "run", "--data", data, "--flip", "--rerank", "--save-features", tmp_path / "g.npz"
    )
    assert other["flip"] and other["rerank"]
    assert not np.allclose(*(np.load(tmp_path / name)["features"] for name in ("f.npz", "g.npz")), atol=1e-4)


def test_a_model_is_never_tested_on_whom_it_trained_on(tmp_path, scores):
    data = write_regdb(tmp_path / "regdb")
    run = train(data, tmp_path / "run", "--trial", 2)
    assert scores("--model", run, "--data", data)["trial"] == 2
    with pytest.raises(UserError, match=r"trained on 1 of the identities.*trial 2"):
        scores("--model", run, "--data", data, "--trial", 1)
    with pytest.raises(UserError, match="trained on 1 of the identities"):
        train(data, tmp_path / "tuned", "--init", run)
    assert scores("--model", run, "--data", write_sysu(tmp_path / "sysu"))["dataset"] == "SYSU-MM01"
