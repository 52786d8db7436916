"""The descriptor and its metric: against their definitions, and through training, adapting and export."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mid_fast import Encoder, Trainer, adapt, export
from mid_fast.data.batches import Batches
from mid_fast.data.layouts import Sample, open_dataset
from mid_fast.data.polarity import inversion_chance
from mid_fast.data.splits import held_out_identities
from mid_fast.data.store import ImageStore
from mid_fast.evaluation import int8
from mid_fast.inference.parts import pooled_parts
from mid_fast.model.descriptor import Edges
from mid_fast.model.eager import Eager
from mid_fast.model.network import normalised_images
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES
from mid_fast.training import descriptor_choice, fitting_sample
from mid_fast.training.fitting_sample import FittingSample
from mid_fast.training.metric import Metric, Pooled
from mid_fast.training.start import RunData
from support.trees import write_folders
from support.workload import NoiseStore
from tests.helpers import TINY, random_pixels, read_json, same_bits, tiny_config, train

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fitted(people, tmp_path_factory):
    """Thermal, with too few people to hold out, so it has edges. Its last stage is wide enough to be reduced."""
    with patch("mid_fast.training.metric._MOST_CHANNELS", 56):
        return train(people, tmp_path_factory.mktemp("runs") / "run", "--descriptor", "layers", "--invert", 0.5)


def band(values, axis, start, stop):
    """The mean between two fractions of an axis, by cutting each pixel into many."""
    fine = values.repeat_interleave(32, axis)
    length = fine.shape[axis]
    first, last = round(max(start, 0) * length), round(min(stop, 1) * length)
    return fine.narrow(axis, first, last - first).mean(axis)


def edge_histograms(pixels):
    down, across = (g[:, 1:-1, 1:-1] for g in torch.gradient(pixels.double().mean(3), dim=(1, 2)))
    angles = torch.atan2(down, across)[:, None] - (torch.arange(6) * torch.pi / 6)[:, None, None]
    votes = torch.hypot(down, across)[:, None] * angles.cos() ** 4
    rows = torch.stack([band(votes, 2, (r - 0.5) / 16, (r + 1.5) / 16) for r in range(16)], 2)
    cells = torch.stack([band(rows, 3, (c - 0.5) / 8, (c + 1.5) / 8) for c in range(8)], 3).sqrt()
    cells = cells - cells.mean(1, keepdim=True)
    return (cells / (cells.norm(dim=1, keepdim=True) + 0.1)).flatten(1)[:, None]


def test_an_embedding_is_its_definition_in_float64(fitted, device):
    model, pixels = SavedModel.load(fitted), torch.from_numpy(random_pixels(5))
    tensors, backbone = {k: v.double() for k, v in model.descriptor.items()}, model.network.double().backbone
    assert "stage3.basis" in tensors and "stage2.basis" not in tensors
    for m, modality in enumerate(MODALITIES):
        x, parts = normalised_images(pixels).double(), {"edges": edge_histograms(pixels)}
        for stage, block in enumerate(backbone.blocks):
            x = block(x, slice(m, m + 1), Eager()).detach()
            columns = torch.exp(-8 * torch.linspace(-0.5, 0.5, 2 * x.shape[3] + 1)[1::2].double() ** 2)
            rows = x.square() @ columns / columns.sum()
            parts[f"stage{stage}"] = F.normalize(
                torch.stack([band(rows, 2, (s - 0.5) / 8, (s + 1.5) / 8) for s in range(8)], 1).sqrt(), dim=2
            )
        joined = []
        for name, part in parts.items():
            part = (part - tensors[f"{name}.mean"][m]) / tensors[f"{name}.std"][m]
            part = part @ tensors[f"{name}.basis"] if f"{name}.basis" in tensors else part
            joined.append(F.normalize(part.flatten(1)) * tensors[f"{name}.weight"])
        expected = F.normalize(torch.cat(joined, 1) @ (torch.eye(model.dimensions) + tensors["down"] @ tensors["up"]))
        actual = Encoder.load(fitted, str(device)).encode(pixels.numpy(), modality)
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_edges_ignore_polarity():
    pixels = torch.from_numpy(random_pixels(3)).float()
    torch.testing.assert_close(Edges(32, 16)(pixels), Edges(32, 16)(255 - pixels))


@pytest.mark.parametrize("stretch", [0, 0.7])
def test_the_metric_is_shrunk_within_class_whitening_and_then_lda(stretch):
    labels = torch.arange(12).repeat(5) * 3
    rows = (torch.randn(36, 20)[labels] + torch.randn(60, 20) @ torch.randn(20, 20)).double()
    centres = torch.stack([rows[labels == label].mean(0) for label in labels[:12]])
    disturbances = torch.randn(7, 20).double()
    scatter = (residuals := rows - centres.repeat(5, 1)).T @ residuals + disturbances.T @ disturbances
    values, vectors = torch.linalg.eigh(torch.eye(20) + scatter / (2 * scatter.trace() / 20))
    whitening = vectors * values**-0.5 @ vectors.T
    _, spreads, directions = torch.linalg.svd(centres @ whitening, full_matrices=False)
    expected = whitening @ (torch.eye(20) + stretch * directions.T * (spreads / spreads.mean()).sqrt() @ directions)
    tensors = Metric.fit(rows, labels, disturbances).tensors(stretch)
    torch.testing.assert_close(torch.eye(20) + tensors["down"] @ tensors["up"], expected)


@pytest.mark.parametrize(
    ("telling", "weights", "chosen"),
    [
        ("stage0", "blended", "layers"),
        ("stage0", "last", "layers"),
        ("edges", "blended", "layers and edges"),
        ("head", "last", "head"),
    ],
)
def test_the_choice_goes_to_what_tells_new_people_apart(telling, weights, chosen, monkeypatch, caplog):
    def sample_of(model, data, names, device):
        samples = data.train[:120]
        labels = torch.tensor([int(sample.identity) for sample in samples])
        parts = {name: torch.randn(120, 1, 24) for name in ("stage0", "edges", "head")}
        # The people whom the network knows are always told apart, and must not count.
        parts["stage0"] += (telling == "head") * (labels >= 30)[:, None, None] * 9 * torch.randn(60, 1, 24)[labels]
        if (model.tensors["weight"] < 1) == (weights == "blended"):
            parts[telling] += 1.2 * torch.randn(60, 1, 24)[labels]
        images = Pooled(parts, labels, torch.arange(2).repeat(60))
        return FittingSample(samples, images, images, images)

    caplog.set_level("INFO", "mid_fast")
    monkeypatch.setattr(FittingSample, "of", sample_of)
    monkeypatch.setattr(descriptor_choice, "MOST_IMAGES", 120)
    monkeypatch.setattr(descriptor_choice, "_OF_LAYERS", descriptor_choice._OF_LAYERS[:2])
    monkeypatch.setattr(descriptor_choice, "_OF_HEAD", descriptor_choice._OF_HEAD[1:])
    samples = [Sample(f"{person}{m}", str(person), m) for person in range(60) for m in MODALITIES]
    samples.append(Sample("one more, which makes it a large set", "0", "visible"))
    data = RunData(None, samples, None, None, set(map(str, range(30))))
    model = SavedModel(tiny_config(descriptor="auto", blend=0.75), {"weight": torch.tensor(1.0)}, 1, [])
    tensors = descriptor_choice.fit_descriptor(model, {"weight": torch.tensor(0.0)}, data, False, CPU)
    assert f"The descriptor is: {chosen}, with the {weights} weights" in caplog.text
    assert tensors.get("weight") == (0.25 if weights == "blended" else None)
    assert ("descriptor.down" in tensors) == (chosen != "head")
    assert ("descriptor.edges.mean" in tensors) == ("edges" in chosen)


def test_the_fit_reads_a_bounded_sample_with_everyone_in_it(monkeypatch):
    monkeypatch.setattr(fitting_sample, "MOST_IMAGES", 50)
    samples = [Sample(f"{p}{m}{n}", str(p), m) for p in range(10) for m in MODALITIES for n in range(1 + 30 * p)]
    taken = fitting_sample._even_sample(samples, {"0", "9"})
    assert len(taken) == 50 and len({(sample.identity, sample.modality) for sample in taken}) == 20


@pytest.mark.parametrize(("count", "held"), [(12, 0), (35, 0), (60, 12), (159, 32), (1000, 64)])
def test_held_out_identities_are_spread_over_the_set(count, held):
    samples = [Sample("", f"{number:04}", m) for number in range(count) for m in MODALITIES]
    numbers = sorted(map(int, held_out_identities(samples, tiny_config(descriptor="auto"))))
    assert len(numbers) == held and (not held or numbers[-1] > 2 / 3 * count)
    assert not held_out_identities(samples, tiny_config())


def test_a_run_holds_people_out_and_keeps_its_descriptor_when_resumed(run, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "mid_fast")
    data = write_folders(tmp_path / "data", train=20, images=2)
    settings = "--descriptor", "layers", "--invert", "auto", "--holdout", 0.6, "--blend", 0.5, "--init", run
    run = train(data, tmp_path / "run", *settings, "--epochs", 1)
    model = SavedModel.load(run)
    assert model.tensors["network.classifiers"].shape[2] == 8 and len(model.trained_on[-1]["identities"]) == 20
    assert "mAP on 12 held-out identities, with the blended" in caplog.text and "near-infrared camera" in caplog.text

    longer = shutil.copytree(run, tmp_path / "longer")
    Trainer(out=longer, resume=True, epochs=2).fit()
    straight = train(data, tmp_path / "straight", *settings)
    assert same_bits(longer / "model.safetensors", straight / "model.safetensors")
    monkeypatch.setattr("mid_fast.training.run.fit_descriptor", None)
    Trainer(out=run, resume=True).fit()
    assert SavedModel.load(run).digest == model.digest


def test_no_epochs_fit_the_starting_weights_and_fine_tuning_starts_from_the_parents_scores(fitted, people, tmp_path):
    settings = TINY | {"descriptor": "layers", "epochs": 0, "invert": 0.5, "report": True}
    with patch("mid_fast.training.metric._MOST_CHANNELS", 56):
        metrics = Trainer(data=people, out=tmp_path, init=fitted, **settings).fit()
    assert metrics["untrained"] == metrics["results"] == read_json(fitted / "metrics.json")["results"]
    assert (tmp_path / "report.html").exists()


def test_adapting_standardises_the_parts_on_the_sites_crops(fitted, tmp_path):
    pixels = random_pixels(40) // 2
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    adapt.main([*map(str, ["--model", fitted, "--images", tmp_path, "--out", tmp_path / "adapted"])])
    before, after = SavedModel.load(fitted), SavedModel.load(tmp_path / "adapted")
    for name, part in pooled_parts(after, "visible", pixels, ["stage2", "edges"], CPU).items():
        torch.testing.assert_close(after.descriptor[f"{name}.mean"][0], part.mean(0), atol=1e-5, rtol=1e-4)
        assert torch.equal(after.descriptor[f"{name}.mean"][1], before.descriptor[f"{name}.mean"][1])


def test_it_exports_as_one_network_whose_backbone_alone_is_quantised(fitted, people, tmp_path, monkeypatch):
    onnx, cv2 = pytest.importorskip("onnx"), pytest.importorskip("cv2")
    written = []
    monkeypatch.setattr(int8, "MOST_MAP_LOST", 100)
    monkeypatch.setattr(int8, "quantised", lambda m, *a, f=int8.quantised: written.append(m) or f(m, *a))
    export.main([*map(str, ["--model", fitted, "--out", tmp_path, "--int8", "--data", people])])
    files = sorted(people.glob("test/*/infrared/*"))
    full, narrow = (Encoder.load(folder, "cpu").encode(files, "infrared") for folder in (fitted, tmp_path))
    assert 0.9 < (full * narrow).sum(1).min() < 0.999999
    weights = onnx.load(tmp_path / "infrared.onnx").graph.initializer
    assert {len(tensor.dims) for tensor in weights if tensor.data_type == onnx.TensorProto.INT8} <= {0, 1, 4}
    (network := cv2.dnn.readNetFromONNX(np.frombuffer(written[0]["infrared"], np.uint8))).setInput(random_pixels(3))
    np.testing.assert_allclose(
        network.forward(), Encoder.load(fitted, "cpu").encode(random_pixels(3), "infrared"), atol=1e-4
    )


@pytest.mark.parametrize(("camera", "chance"), [("near-infrared", 0), ("inverted", 0.5), ("unrelated", 0.5)])
def test_inversion_is_decided_from_the_training_people(camera, chance, tmp_path):
    root = write_folders(tmp_path / "data", train=60, test=0, images=1)
    others = write_folders(tmp_path / "others", train=60, test=0, images=1, salt="other")
    for path in root.glob("train/*/infrared/*"):
        grey = np.asarray(Image.open(others / path.relative_to(root) if camera == "unrelated" else path).convert("L"))
        Image.fromarray(255 - grey if camera == "inverted" else grey // 2).save(path)
    samples = open_dataset(root).train()
    assert inversion_chance(ImageStore(root, (sample.path for sample in samples), (32, 16)), samples) == chance


def test_an_epoch_counts_people_with_few_images_as_having_more():
    samples = [
        Sample("0", str(person), m) for person in range(32) for m in MODALITIES for _ in range(1 + 5 * (person < 8))
    ]
    configs = [tiny_config(identities=4, steps_per_epoch=None, least_images=least) for least in (1, 3)]
    steps = [len(Batches.from_store(NoiseStore(c.size), samples, c, torch.device("cpu"))) for c in configs]
    assert steps == [72 // 8 + 1, 120 // 8 + 1]
