"""`evaluate --figures`: its files, and that each figure shows the numbers it claims to."""

import stat
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from mid_fast import Encoder, UserError, evaluate
from mid_fast.data.sheets import is_sheet
from mid_fast.evaluation import evaluator
from mid_fast.reporting.figures import bases, charts, pictures
from mid_fast.reporting.figures.subject import Subject
from support.trees import write_sysu

EVERY = {"cmc", "histograms", "tsne", "ranking", "activations", "mixup", "bases"}


def names(folder):
    assert {path.stem for path in folder.glob("*.pdf")} == {path.stem for path in folder.glob("*.png")}
    return {path.stem for path in folder.glob("*.png")}


def test_each_is_written_twice_and_replaces_only_an_earlier_figure(run, people, tmp_path, monkeypatch, caplog):
    pytest.importorskip("sklearn")
    folder, features = tmp_path / "figures", str(tmp_path / "f.npz")
    common = ["--data", str(people), "--figures", str(folder)]
    evaluate.main(["--model", str(run), "--save-features", features, *common])
    assert names(folder) == EVERY
    for name in EVERY:
        assert np.asarray(Image.open(folder / f"{name}.png").convert("L")).std() > 5 and is_sheet(
            folder / f"{name}.png"
        )
        assert (pdf := (folder / f"{name}.pdf").read_bytes()).startswith(b"%PDF") and b"/Type3" not in pdf
    assert stat.S_IMODE((folder / "ranking.pdf").stat().st_mode) == 0o600

    monkeypatch.setitem(sys.modules, "sklearn.manifold", None)
    evaluate.main(["--features", features, *common])
    assert names(folder) == {"cmc", "histograms", "ranking"}
    assert 'pip install -e ".[figures]"' in caplog.text
    Image.new("L", (2, 2)).save(folder / "tsne.png")
    with pytest.raises(UserError, match=r"tsne\.png exists and is not one of"):
        evaluate.main(["--features", features, *common])


@pytest.fixture(scope="module")
def subject(run, tmp_path_factory):
    """On SYSU-MM01's layout, whose queries from camera 3 ignore camera 2."""
    held_out = evaluator.EvaluationSet.open(write_sysu(tmp_path_factory.mktemp("sysu")))
    encoder = Encoder.load(run, "cpu")
    pixels = held_out.from_files(encoder.size)
    scored = evaluator.score_encoder(held_out, encoder, pixels)
    return Subject(held_out.protocol.samples, pixels, encoder.model, held_out.protocol, scored)


def pairs_of(subject, query):
    """The cosine to each gallery image that counts, and whether it shows the query's person."""
    samples, features, own = subject.samples, subject.scored.features, subject.samples[query]
    gallery = [g for g in subject.protocol.settings[0].trials[0].gallery if (own.camera, samples[g].camera) != (3, 2)]
    return [(features[g] @ features[query], samples[g].identity == own.identity) for g in gallery]


def test_the_cmc_and_the_histograms_are_of_the_scored_pairs(subject):
    curves = [line.get_ydata().tolist() for line in charts.cmc(subject).axes[0].lines]
    assert curves == [result["cmc"] for result in subject.scored.metrics["results"].values()]
    pairs = [pair for query in subject.protocol.settings[0].trials[0].queries for pair in pairs_of(subject, query)]
    means = [np.mean([cosine for cosine, same in pairs if same == wanted]) for wanted in (False, True)]
    assert [line.get_xdata()[0] for line in charts.histograms(subject).axes[0].lines] == pytest.approx(means, abs=1e-6)


def test_ranked_results_follow_the_camera_rule(subject):
    queries, expected = pictures.example_queries(subject), []
    assert {subject.samples[query].camera for query in queries} == {3, 6}
    for query in queries:
        nearest = sorted(pairs_of(subject, query), reverse=True)[:10]
        expected += ["query", *(f"{'hit' if same else 'miss'} {cosine:.2f}" for cosine, same in nearest)]
    assert [text.get_text() for text in pictures.ranking(subject).axes[0].texts] == expected


def test_a_mixed_image_has_the_ratios_printed_beside_it(subject):
    axes = pictures.mixup(subject).axes[0]
    visible, infrared, mixed = (np.asarray(image.get_array(), float) for image in axes.images[:3])
    for region, text in enumerate(axes.texts[3:9]):
        rows, share = slice(region * 32 // 6, (region + 1) * 32 // 6), float(text.get_text())
        np.testing.assert_allclose(mixed[rows], share * visible[rows] + (1 - share) * infrared[rows], atol=2)


def test_the_bases_are_each_modalitys_own(subject):
    last = bases.decomposed_layers(subject)[-1].bases.detach()
    sheet = torch.from_numpy(bases.bases(subject).axes[3].images[0].get_array().data)
    torch.testing.assert_close(sheet[4:7, 8:11], last[1, 2] - last[:, 2].mean(0), rtol=1e-3, atol=1e-8)
