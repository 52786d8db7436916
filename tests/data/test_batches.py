"""`Batches`, as a loop of a user's own calls it."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mid_fast import Batches, UserError
from mid_fast.data import store
from support.trees import write_folders, write_llcm, write_regdb, write_sysu
from tests.helpers import torchrun

SMALL = {"height": 32, "width": 16, "identities": 3, "instances": 2, "pad": 2, "device": "cpu"}
EVERYTHING = {"channel_exchange": 0.4, "grey": 0.3, "erase": 0.5, "brightness": 0.2, "contrast": 0.2, "invert": 0.5}


def same(first, second):
    return all(map(torch.equal, first, second))


@pytest.mark.parametrize("write", [write_folders, write_sysu, write_regdb, write_llcm])
def test_each_row_is_the_file_that_it_names(write, tmp_path, device):
    root, mean, std = write(tmp_path / "data"), np.array([0.1, 0.5, 0.9]), np.array([0.3, 0.2, 0.5])
    batches = Batches(root, **SMALL | {"pad": 0, "device": device}, mirror=0, mean=mean, std=std)
    batch = batches[5]
    assert {tensor.device.type for tensor in batch} == {device.type} and batch.images.shape == (12, 3, 32, 16)
    assert batch.modality.tolist() == [0] * 6 + [1] * 6
    assert batch.labels.tolist() == 2 * batch.labels[:6:2].repeat_interleave(2).tolist()
    people = {}
    for image, label, modality, camera, index in zip(*(tensor.cpu() for tensor in batch), strict=True):
        path = batches.paths[index]
        expected = (np.asarray(Image.open(root / path)) / 255 - mean) / std
        np.testing.assert_allclose(image.permute(1, 2, 0), expected, atol=1e-5)
        assert modality == any(word in path for word in ("infrared", "cam3", "cam6", "Thermal", "nir"))
        assert camera == (int(path[3]) if write is write_sysu else 0)
        people.setdefault(int(label), set()).add(path.split("/")[1])
    assert len(set.union(*people.values())) == len(people) == 3


def test_a_batch_is_a_function_of_the_seed_and_the_step(people, device, monkeypatch):
    def made(**settings):
        return Batches(people, **SMALL | {"device": device}, **EVERYTHING, **settings)

    batches, before = made(store="device"), torch.get_rng_state()
    monkeypatch.setattr(store, "decode_each", None)  # nothing is decoded a second time
    first, others = batches[7], [batches[8], made(seed=1)[7]]
    assert same(first, made(store="disk")[np.int64(7)]) and same(first, batches[7])
    assert not any(torch.equal(first.images, other.images) for other in others)
    assert torch.equal(before, torch.get_rng_state())
    assert len(batches) == 18 // 6 + 1 and same(list(batches.epoch(1))[3], first)
    with pytest.raises(TypeError, match=r"batches\.epoch"):
        list(batches)


def test_fetch_augments_each_image_as_its_own_modality(people, device):
    batches = Batches(people, **SMALL | {"pad": 0, "device": device}, mirror=0, invert=1, mean=[0.5] * 3, std=[1] * 3)
    indices = [0, 3, 32, 0]
    plain, inverted = batches.fetch(indices), batches.fetch(torch.tensor(indices), step=0)
    assert plain.modality.tolist() == [1, 0, 1, 1] and plain.indices.tolist() == indices
    signs = torch.tensor([-1, 1, -1, -1])[:, None, None, None]
    torch.testing.assert_close(inverted.images.cpu(), plain.images.cpu() * signs)

    batches = Batches(people, **SMALL | {"device": device}, **EVERYTHING, mean=[0.5] * 3, std=[1] * 3)
    assert same(batches.fetch(indices), plain) and same(batches.fetch(indices, 4), batches.fetch(indices, 4))
    assert not same(batches.fetch(indices, 4), batches.fetch(indices, 5))


def test_tracks_without_identities_are_sampled_once_they_have_labels(people, tmp_path):
    files = sorted(people.glob("train/*/*/*"))
    rows = [f"{file},{file.parent.name},{file.parent.name},{file.parts[-3]}" for file in files]
    (tmp_path / "tracks.csv").write_text("\n".join(["path,modality,camera,track", *rows]))
    batches = Batches(tmp_path / "tracks.csv", **SMALL)
    assert batches.classes == 0 and batches.fetch([0]).labels.tolist() == [-1]
    with pytest.raises(UserError, match="relabel"):
        batches[0]

    person = np.array([int(path.split("/")[-3][1:]) for path in batches.paths])
    labels = np.array([9, 4, 4, 20, -1, 7])[person]
    labels[(person == 5) & (batches.modality == 1)] = 8  # a cluster of one modality
    steps = len(batches)
    batches.relabel(labels)
    drawn = [batches[step] for step in range(40)]
    assert all(batch.labels.tolist() == labels[batch.indices].tolist() for batch in drawn)
    assert set(person[torch.cat([batch.indices for batch in drawn])]) == {0, 1, 2, 3}
    assert (batches.classes, len(batches)) == (21, steps)


def test_validation_holds_out_the_last_identities(people):
    assert {path.split("/")[1] for path in Batches(people, **SMALL, validation=0.34).paths} == {"p0", "p1", "p2", "p3"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: Batches(data, **SMALL, erasing=0.5), "no setting erasing"),
        (lambda data: Batches(data, **SMALL, erase=2), "erase must be between"),
        (lambda data: Batches(data, **SMALL, mean=(124, 116, 104)), "from 0 to 1"),
        (lambda data: Batches(data, height="tall"), "height"),
        (lambda data: Batches(data), "8 identities"),
        (lambda data: Batches(data, **SMALL).fetch([36]), "from 0 to 35"),
        (lambda data: Batches(data, **SMALL).fetch([-1]), "from 0 to 35"),
        (lambda data: Batches(data, **SMALL).fetch([True, False]), "whole numbers"),
        (lambda data: Batches(data, **SMALL).relabel([0, 1]), "36 numbers"),
    ],
)
def test_bad_arguments_are_named(call, message, people):
    with pytest.raises(UserError, match=message):
        call(people)


def test_a_test_image_among_the_training_images_is_refused(people, tmp_path):
    data = shutil.copytree(people, tmp_path / "data")
    shutil.copy(data / "test/p7/visible/0.png", data / "train/p0/visible/copy.png")
    with pytest.raises(UserError, match="p7"):
        Batches(data, **SMALL)


def test_each_process_of_torchrun_draws_its_own_batches(people, tmp_path):
    (tmp_path / "loop.py").write_text(
        f"""import json, os, pathlib, mid_fast
batches = mid_fast.Batches({str(people)!r}, **{SMALL})
pathlib.Path({str(tmp_path)!r}, os.environ["RANK"]).write_text(json.dumps(batches[3].indices.tolist()))"""
    )
    torchrun(tmp_path / "loop.py")
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first == Batches(people, **SMALL)[3].indices.tolist() != second
