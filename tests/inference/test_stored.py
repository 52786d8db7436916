"""What each released version wrote for the `people` dataset must keep opening."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mid_fast import Encoder, Gallery, train
from tests.helpers import ROOT, read_json

pytestmark = pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)


def test_a_model_gives_the_embeddings_of_its_index(stored, people, tmp_path):
    index = shutil.copy(stored / "gallery.index", tmp_path)
    encoder, files = Encoder.load(stored, "cpu"), sorted(people.glob("test/p6/visible/*"))

    def assert_whole(gallery):
        for file, (match, *_) in zip(
            files, gallery.search_embeddings(encoder.encode(files, "visible"), "visible"), strict=True
        ):
            assert match.path.endswith(f"p6/visible/{file.name}") and match.score == pytest.approx(1, abs=1e-6)

    with Gallery(index, encoder) as gallery:
        assert_whole(gallery)
        assert Path(index).read_bytes() == (stored / "gallery.index").read_bytes()  # reading changes nothing
        gallery.add_embeddings(np.ones((1, encoder.dimensions)), ["new"], "visible")
    assert_whole(Gallery(index, encoder))
    assert len(Gallery(index, encoder)) == len(files) + 1


def test_a_checkpoint_resumes(stored, people, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    train.main(["--resume", "--out", str(run), "--data", str(people), "--epochs", "2"])
    assert read_json(run / "metrics.json")["epoch"] == 2
