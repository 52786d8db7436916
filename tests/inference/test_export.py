"""ONNX in float32 and in 8 bits, and an export's folder in place of a run."""

import json
import shutil

import cv2
import numpy as np
import pytest

from mid_fast import Encoder, Gallery, UserError, evaluate, export, index, search
from mid_fast.evaluation import int8
from mid_fast.inference import onnx_export, quantisation
from mid_fast.inference.exported import Export
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES
from tests.helpers import ROOT, random_pixels, read_json, train

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def call(command, *args):
    command.main([*map(str, args)])


@pytest.fixture(scope="module")
def models(run):
    return onnx_export._converted(SavedModel.load(run))


@pytest.fixture
def traced_once(models, monkeypatch):
    monkeypatch.setattr(onnx_export, "_converted", lambda model: dict(models))


@pytest.fixture
def exported(run, tmp_path, traced_once):
    call(export, "--model", run, "--out", tmp_path / "onnx")
    return tmp_path / "onnx"


@pytest.mark.parametrize("modality", MODALITIES)
def test_it_agrees_in_onnx_runtime_and_opencv_and_describes_itself(modality, exported, run, people):
    path, encoder = exported / f"{modality}.onnx", Encoder.load(run, "cpu")
    session = runtime.InferenceSession(path)
    for pixels in map(random_pixels, (1, 3, 17)):
        (network := cv2.dnn.readNetFromONNX(str(path))).setInput(pixels)
        for actual in session.run(None, {"pixels": pixels})[0], network.forward():
            np.testing.assert_allclose(actual, encoder.encode(pixels, modality), atol=1e-5)
    described = {"modality": modality, "model": encoder.digest, "height": "32", "width": "16", "dimensions": "24"}
    assert described.items() <= session.get_modelmeta().custom_metadata_map.items()
    assert not any(secret.encode() in path.read_bytes() for secret in (str(ROOT), str(people), '"p0"'))
    with pytest.raises(UserError, match="exists already"):
        call(export, "--model", run, "--out", exported)


def test_an_export_that_disagrees_is_not_kept(models, run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "_converted", lambda model: dict.fromkeys(MODALITIES, models["visible"]))
    with pytest.raises(UserError, match=r"infrared\.onnx agrees"):
        call(export, "--model", run, "--out", tmp_path)
    assert not any(tmp_path.iterdir())


def test_its_folder_serves_wherever_a_run_does(exported, run, people, tmp_path, capsys):
    capsys.readouterr()
    call(evaluate, "--model", exported, "--data", people, "--json")
    scored, expected = json.loads(capsys.readouterr().out), read_json(run / "metrics.json")
    assert scored["epoch"] == 2
    assert [r["mAP"] for r in scored["results"].values()] == pytest.approx(
        [r["mAP"] for r in expected["results"].values()]
    )

    call(index, tmp_path / "index", "--model", exported, "--add", people / "test/p6/visible")
    answers = []
    for model in exported, run:  # they share their indexes
        call(search, "--model", model, "--gallery", tmp_path / "index", "--query", people / "test/p7/visible", "--json")
        answers.append({m["id"]: m["score"] for m in json.loads(capsys.readouterr().out)["results"][0]["matches"]})
    assert len(answers[0]) == 3 and answers[0] == pytest.approx(answers[1], abs=1e-5)

    leaking = shutil.copytree(people, tmp_path / "leaking")
    (leaking / "train/p0").rename(leaking / "test/stranger")
    with pytest.raises(UserError, match="copies of training images"):
        call(evaluate, "--model", exported, "--data", leaking)
    with pytest.raises(UserError, match="cannot change an export"):
        call(evaluate, "--model", exported, "--data", people, "--calibrate")


def test_a_folder_that_is_not_one_whole_export_is_refused(exported):
    visible, infrared = (exported / f"{modality}.onnx" for modality in MODALITIES)
    model = onnx.load(infrared)
    infrared.unlink()
    assert Encoder.load(exported).encode(random_pixels(2), "visible").shape == (2, 24)
    with pytest.raises(UserError, match=r"has no infrared\.onnx"):
        Encoder.load(exported).encode(random_pixels(2), "infrared")

    def described(**changes):
        onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | changes)
        return model.SerializeToString()

    for content, message in (
        (visible.read_bytes(), "holds the visible network"),
        (visible.read_bytes()[:999], "is damaged"),
        (described(model="another"), "different models"),
        (described(mid_fast='{"format_version": 99}'), "upgrade"),
    ):
        infrared.write_bytes(content)
        with pytest.raises(UserError, match=message):
            Encoder.load(exported)


def test_int8_is_calibrated_on_training_images_and_has_its_own_indexes(run, people, tmp_path, monkeypatch, traced_once):
    seen, quantise = [], quantisation.quantised_model
    monkeypatch.setattr(int8, "quantised_model", lambda model, x: seen.append(x) or quantise(model, x))
    monkeypatch.setattr(int8, "MOST_MAP_LOST", 100)  # one query of these twelve is worth several points
    call(export, "--model", run, "--out", tmp_path / "int8", "--int8", "--data", people)
    narrow, full = Encoder.load(tmp_path / "int8"), Encoder.load(run, "cpu")
    for modality, pixels in zip(MODALITIES, seen, strict=True):
        training = [cv2.imread(str(path))[..., ::-1].tobytes() for path in people.glob(f"train/*/{modality}/*")]
        assert sorted(image.tobytes() for image in pixels) == sorted(training)
        files = sorted(people.glob(f"test/*/{modality}/*"))
        assert 0.97 < (narrow.encode(files, modality) * full.encode(files, modality)).sum(1).min() < 0.999999
        weights = onnx.load(tmp_path / f"int8/{modality}.onnx").graph.initializer
        assert {tensor.data_type for tensor in weights if len(tensor.dims) == 4} == {onnx.TensorProto.INT8}
    Gallery(tmp_path / "index", narrow).add(files[0])
    with pytest.raises(UserError, match="another model"):
        Gallery(tmp_path / "index", full)


@pytest.mark.parametrize(("brightest", "where"), [(255, ", which"), (127, " on darker copies")])
def test_int8_that_loses_map_is_refused(brightest, where, run, people, tmp_path, monkeypatch, traced_once):
    def faulty(self, modality, embedder=Export.embedder):
        """In 8 bits, it sees only noise in a batch that is no brighter than that."""
        embed, limit = embedder(self, modality), brightest if self.precision == "int8" else -1
        return lambda pixels: embed(random_pixels(len(pixels)) if int(pixels.max()) <= limit else pixels)

    monkeypatch.setattr(int8, "quantised_model", lambda model, pixels: model)
    monkeypatch.setattr(Export, "embedder", faulty)
    with pytest.raises(UserError, match=rf"mAP of \w+ falls from [\d.]+ to [\d.]+{where}.* nothing was written"):
        call(export, "--model", run, "--out", tmp_path, "--int8", "--data", people)
    assert not any(tmp_path.iterdir())


def test_evaluate_repeats_a_runs_own_scores_with_its_flip(run, people, tmp_path, capsys, traced_once):
    def scores(*arguments):
        capsys.readouterr()
        call(evaluate, "--data", people, "--json", "--model", *arguments)
        metrics = json.loads(capsys.readouterr().out)
        return metrics["flip"], [round(result["mAP"], 4) for result in metrics["results"].values()]

    flipped = train(people, tmp_path / "flipped", "--test_flip", "true")  # the same weights as `run`
    call(export, "--model", flipped, "--out", tmp_path / "onnx")
    own, plain = (
        [round(r["mAP"], 4) for r in read_json(each / "metrics.json")["results"].values()] for each in (flipped, run)
    )
    assert scores(flipped) == scores(tmp_path / "onnx") == (True, own) and own != plain
    assert scores(flipped, "--no-flip") == (False, plain)


def test_int8_calibrated_on_pale_images_does_not_clip_dark_ones(models, run):
    pale, dark = random_pixels(16) // 2 + 100, random_pixels(8) // 4
    session = runtime.InferenceSession(quantisation.quantised_model(models["visible"], pale))
    narrow, full = session.run(None, {"pixels": dark})[0], Encoder.load(run, "cpu").encode(dark, "visible")
    assert (narrow * full).sum(1).mean() > 0.97
