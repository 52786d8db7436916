"""What each released version wrote for the `people` dataset must keep opening."""

import shutil

import numpy as np
import pytest

from mid_fast import Encoder, train
from mid_fast.serving.index import Index
from tests.helpers import ROOT, read_json

pytestmark = pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)


def test_a_model_gives_the_embeddings_of_its_index(stored, people):
    index = Index(Encoder.load(stored, "cpu"), "visible")
    index.add(stored / "gallery.index")
    embeddings = index.encoder.encode(sorted(people.glob("test/p6/visible/*")), "visible")
    np.testing.assert_allclose(embeddings, index.embeddings, atol=1e-5)


def test_a_checkpoint_resumes(stored, people, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    train.main(["--resume", "--out", str(run), "--data", str(people), "--epochs", "2"])
    assert read_json(run / "metrics.json")["epoch"] == 2
