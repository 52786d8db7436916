"""A model is never scored on its own training images."""

import shutil

import numpy as np
import pytest
from PIL import Image

from mid_fast import evaluate
from mid_fast import train as command
from mid_fast.data import copies
from mid_fast.data.images import DECODING_VERSION, decode_each, load_pixels
from mid_fast.model.saved import SavedModel
from mid_fast.runtime.errors import UserError
from support.trees import write_folders, write_regdb
from tests.helpers import ROOT, read_json, train

VERSION_1 = ROOT / "tests/stored/version_1"


def score(run, data):
    evaluate.main(["--model", str(run), "--data", str(data), "--device", "cpu"])


def plant(people, target):
    """One training image, neither its identity's first nor its last, in another format."""
    Image.open(people / "train/p1/infrared/1.png").save(target)


def test_training_refuses_a_copy_in_its_test_set_at_every_start(run, people, tmp_path):
    data = shutil.copytree(people, tmp_path / "data")
    plant(people, data / "test/p7/visible/new.bmp")
    for out, more in (tmp_path / "new", []), (shutil.copytree(run, tmp_path / "old"), ["--resume"]):
        with pytest.raises(UserError, match=r"trained on 1 of .*p7.*test/p7/visible/new\.bmp"):
            train(data, out, *more)
    plant(people, data / "train/p5/visible/new.bmp")
    with pytest.raises(UserError, match=r"train/p5/visible/new\.bmp"):
        train(data, tmp_path / "validated", "--validation", 0.34)


def test_evaluation_finds_one_copy_in_any_layout_and_through_fine_tuning(run, people, tmp_path):
    tuned = train(write_folders(tmp_path / "site", salt="site"), tmp_path / "tuned", "--init", run, "--height", 40)
    folders, regdb = write_folders(tmp_path / "other", train=0, salt="other"), write_regdb(tmp_path / "regdb")
    for data, copy in (folders, "test/p0/visible/0.png"), (regdb, "Visible/5/male_back_v_00000_5.bmp"):
        score(tuned, data)  # the same names, but other people
        plant(people, data / copy)
        for model in run, tuned:
            with pytest.raises(UserError, match=f"copies of training images: {copy}"):
                score(model, data)


@pytest.mark.parametrize(("scale", "quality"), [(1, 75), (2, 50), (0.6, 90)])
def test_a_copy_is_found_after_resizing_and_compression_and_a_like_person_is_not(scale, quality, tmp_path):
    def figure(seed):
        coarse = np.random.default_rng(0).integers(200, size=(4, 2, 3)).repeat(6, 0).repeat(6, 1)  # all dress alike
        pixels = coarse + np.random.default_rng(seed).integers(56, size=(24, 12, 1))
        return Image.fromarray(pixels.astype(np.uint8)).resize((48, 96), Image.Resampling.BICUBIC)

    data = write_folders(tmp_path / "data")
    for seed, path in enumerate(sorted(data.rglob("*.png"))):
        figure(seed).save(path)
    run = train(data, tmp_path / "run", "--epochs", 1)
    copy = Image.open(data / "train/p1/infrared/1.png").resize((round(48 * scale), round(96 * scale)))
    copy.save(data / "test/p7/visible/new.jpg", quality=quality)
    for attempt in lambda: score(run, data), lambda: train(data, tmp_path / "again"):
        with pytest.raises(UserError, match=r"copies of training images: test/p7/visible/new\.jpg$"):
            attempt()


@pytest.mark.parametrize("name", ["crosscam/ward", "crosscam/viper", "roadscene"])
def test_no_real_image_is_taken_for_a_copy_of_another_persons(name):
    if not (files := sorted((ROOT.parent / "shared" / name).glob("*/*/*/*"))):
        pytest.skip("needs the real crops, which are not distributed")
    spectra = np.array(list(decode_each(files, copies.spectrum)))
    training = np.array([file.parts[-4] == "train" for file in files])
    assert not copies.are_copies(spectra[~training], copies.hashes(spectra[training])).any()
    assert copies.are_copies(spectra[training], copies.hashes(spectra[training])).all()


def test_blank_images_show_no_one(people, tmp_path):
    data = shutil.copytree(people, tmp_path / "data")
    for path in "train/p0/visible/0.png", "test/p6/visible/0.png":
        Image.new("L", (16, 32)).save(data / path)
    assert read_json(train(data, tmp_path / "run") / "metrics.json")["epoch"] == 2


def test_a_version_1_model_keeps_its_check_and_gains_the_whole_one_when_resumed(people, tmp_path):
    data = shutil.copytree(people, tmp_path / "data")
    (data / "train/p1").rename(data / "test/renamed")
    with pytest.raises(UserError, match="renamed"):
        score(VERSION_1, data)
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    command.main(["--resume", "--out", str(run), "--data", str(people), "--epochs", "2"])
    (record,) = SavedModel.load(run).trained_on
    assert record["images"]


def test_a_version_1_checkpoint_resumes_although_its_pixels_now_decode_otherwise(people, tmp_path, monkeypatch):
    assert DECODING_VERSION > 1
    monkeypatch.setenv("MID_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("mid_fast.data.store.resized", lambda picture, size: 255 - load_pixels(picture, size))
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    for epochs in "2", "3":
        command.main(["--resume", "--out", str(run), "--data", str(people), "--epochs", epochs])
    assert read_json(run / "metrics.json")["epoch"] == 3
