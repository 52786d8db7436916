"""The encoder, the search command and re-ranking."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mid_fast import Encoder, search
from mid_fast.evaluation import rerank
from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import MODALITIES, PIXEL_MEAN, PIXEL_STD
from support.dense_rerank import dense_distances
from support.trees import write_image
from tests.helpers import random_pixels, train


@pytest.fixture(scope="module")
def encoder(run):
    return Encoder.load(run, "cpu")


def test_the_folded_network_is_the_trained_one(run, device):
    pixels, encoder = random_pixels(5), Encoder.load(run, str(device))
    images = ((torch.from_numpy(pixels) / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).permute(0, 3, 1, 2)
    embeddings = [encoder.encode(pixels, modality) for modality in MODALITIES]
    for m, actual in enumerate(embeddings):
        expected = copy.deepcopy(encoder.model.network).double()(images.double(), slice(m, m + 1))
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    assert np.abs(embeddings[0] - embeddings[1]).max() > 1e-3
    flipping = Encoder.load(run, str(device), flip=True)
    np.testing.assert_allclose(
        flipping.encode(pixels, "visible"), flipping.encode(pixels[:, :, ::-1], "visible"), atol=1e-5
    )


def test_every_form_of_a_crop_gives_one_embedding_in_any_batch(encoder, tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(50, 23), dtype=np.uint8)
    image = Image.fromarray(grey)
    image.save(tmp_path / "a.png")
    forms = [
        grey,
        grey[..., None],
        image,
        image.convert("RGB"),
        image.convert("RGBA"),
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
    ]
    embeddings = encoder.encode(iter([*forms, np.asarray(image.convert("RGBA")), *random_pixels(600)]), "infrared")
    np.testing.assert_allclose(embeddings[:8], encoder.encode([grey], "infrared").repeat(8, 0), atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), np.ones(608), atol=1e-6)
    assert encoder.encode([], "visible").shape == (0, 24)


def test_a_camera_loop_starts_no_thread_and_prepares_no_weights(run, monkeypatch):
    def refuse(*args, **options):
        raise AssertionError

    monkeypatch.setattr(torch.Tensor, "normal_", refuse)
    encoder = Encoder.load(run, "cpu")
    expected = encoder.encode(random_pixels(40), "infrared")[:5]
    encoder = Encoder.load(run, "cpu")
    monkeypatch.setattr("threading.Thread.start", refuse)
    monkeypatch.setattr("mid_fast.inference.folded.FoldedConv.__init__", refuse)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", refuse)
    one_by_one = [encoder.encode([crop], "infrared")[0] for crop in random_pixels(40)[:5]]
    np.testing.assert_allclose(one_by_one, expected, atol=1e-6)


def test_the_encoder_guesses_nothing(encoder):
    for images, modality, message in (
        (random_pixels(1), "thermal", "modality must be"),
        (random_pixels(1)[0], "visible", "one image or several"),
        (random_pixels(1) / 255, "visible", "of uint8"),
        (["nowhere.jpg"], "visible", "nowhere.jpg"),
    ):
        with pytest.raises(UserError, match=message):
            encoder.encode(images, modality)


@pytest.mark.parametrize(("queries", "gallery"), [(70, 110), (1, 60), (3, 4), (1, 1)])
def test_reranking_is_its_dense_definition(queries, gallery, device, monkeypatch):
    monkeypatch.setattr(rerank, "_BLOCK", 48)
    points = F.normalize(torch.randn(9, 16)[torch.arange(queries + gallery) % 9] + torch.randn(queries + gallery, 16))
    expected = dense_distances(*(part.double().numpy() for part in points.split([queries, gallery])))
    blocks = list(rerank.reranked_blocks(*points.to(device).split([queries, gallery]), 32))
    assert max(map(len, blocks)) <= 32
    actual = torch.cat(blocks)
    np.testing.assert_allclose(1 - actual.cpu(), expected, atol=1e-5)


def test_reranking_survives_duplicates():
    assert rerank.reranked_scores(F.normalize(torch.ones(2, 4)), F.normalize(torch.ones(50, 4))).isfinite().all()


@pytest.fixture
def find(run, tmp_path, capsys):
    for person in range(5):
        write_image(tmp_path / f"day/{person}.png", person)

    def call(*args, model=run, modality="visible"):
        capsys.readouterr()
        query = "--query", tmp_path / "day/3.png", "--query-modality", "visible"
        search.main([*map(str, ["--model", model, "--gallery-modality", modality, *query, "--json", *args])])
        return {
            Path(match["path"]).name: match["score"]
            for match in json.loads(capsys.readouterr().out)["results"][0]["matches"]
        }

    return call


def test_search_ranks_thresholds_and_draws(find, tmp_path):
    gallery = "--gallery", tmp_path / "day"
    found = find(*gallery, "--sheet", tmp_path / "sheet.png")
    scores = list(found.values())
    assert (next(iter(found)), len(found), scores) == ("3.png", 5, sorted(scores, reverse=True))
    assert list(find(*gallery, "--min-score", scores[1])) == list(find(*gallery, "--top", 2)) == list(found)[:2]
    before = (tmp_path / "sheet.png").read_bytes()
    assert find(*gallery, "--min-score", 1.01, "--sheet", tmp_path / "sheet.png") == {}
    assert (tmp_path / "sheet.png").read_bytes() != before
    with pytest.raises(UserError, match="not a contact sheet"):
        find(*gallery, "--sheet", tmp_path / "day/0.png")


def test_rerank_puts_the_matches_in_the_order_of_its_definition(find, encoder, tmp_path):
    for number in range(5, 60):
        write_image(tmp_path / f"day/{number}.png", number % 12)
    plain, reranked = (find("--gallery", tmp_path / "day", "--top", 60, *flag) for flag in ([], ["--rerank"]))
    names = list(plain)
    vectors = encoder.encode([tmp_path / "day" / name for name in ["3.png", *names]], "visible").astype(float)
    distances = dict(zip(names, dense_distances(vectors[:1], vectors[1:])[0], strict=True))
    assert list(reranked) != names and reranked == plain  # the scores stay cosines
    assert np.diff([distances[name] for name in reranked]).min() > -1e-5


def test_an_index_grows_without_embedding_again(find, people, tmp_path, caplog):
    caplog.set_level("INFO", "mid_fast")
    index, day = tmp_path / "day.index", tmp_path / "day"
    assert find("--gallery", day, "--save-index", index) == find("--gallery", index)
    write_image(day / "0.png", "someone else")
    write_image(tmp_path / "more/5.png", 5)
    find("--gallery", tmp_path / "more", "--save-index", index)
    find("--gallery", day, index, "--save-index", index)
    assert re.findall(r"has (\d) entries, of which (\d)", caplog.text) == [
        ("5", "5"),
        ("5", "0"),
        ("6", "1"),
        ("6", "1"),
    ]
    assert find("--gallery", index) == pytest.approx(find("--gallery", day, tmp_path / "more"), abs=1e-6)

    with pytest.raises(UserError, match="another model"):
        find("--gallery", index, model=train(people, tmp_path / "other", "--seed", 1))
    with pytest.raises(UserError, match="holds visible images"):
        find("--gallery", index, modality="infrared")
    with pytest.raises(UserError, match="not a mid_fast index"):
        find("--gallery", day, "--save-index", day / "1.png")
    with pytest.raises(UserError, match="--sheet and --save-index are both"):
        find("--gallery", day, "--save-index", tmp_path / "both.png", "--sheet", day / "../both.png")
