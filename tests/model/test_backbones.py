"""timm's CNNs as backbones, and where starting weights may come from."""

import argparse
import copy
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mid_fast import Encoder, Trainer, UserError, adapt, export
from mid_fast.model.eager import Eager
from mid_fast.model.network import Network, normalised_images
from mid_fast.model.pretrained import load_pretrained
from mid_fast.model.saved import SavedModel
from mid_fast.settings.config import Config
from mid_fast.settings.modality import ALL, MIXED, MODALITIES, PAIR, PIXEL_MEAN, PIXEL_STD
from support.launches import kernel_name
from support.trees import write_image
from support.workload import noise_stepper
from tests.helpers import TINY, read_json, relative_error, same_bits, tiny_config

# Residual, depthwise with squeeze-excitation, and large kernels with no batch norm.
FAMILIES = ["resnet10t", "mobilenetv3_small_050", "test_convnext"]


def plain_model(timm, name):
    """With no weight left at the 0 or 1 that would hide a layer."""
    model = timm.create_model(name).eval()
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.copy_(
                torch.rand_like(tensor) * 0.5 + 0.6 if key.endswith(("var", "weight")) else torch.randn_like(tensor) / 8
            )
    return model


def loaded(config):
    backbone = Network(config, 2).backbone
    load_pretrained(backbone, config)
    return backbone


def maps(backbone, x, modalities=ALL):
    return backbone.late(backbone.early(x, modalities, Eager()), modalities, Eager())


@pytest.mark.parametrize("name", [*FAMILIES, "tf_efficientnet_lite0", "regnety_002"])
def test_decomposed_it_is_timms_own_network(name, timm, tmp_path):
    model, pixels = plain_model(timm, name), torch.rand(3, 3, 64, 32)
    torch.save(model.state_dict(), tmp_path / "w.pth")

    def normalised(mean, std):
        return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    expected = model.forward_features(normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    for n_d, norm in (0, "own"), (3, "own"), (5, "shared"):
        config = Config(backbone=f"timm/{name}", weights=str(tmp_path / "w.pth"), last_stride=2, n_d=n_d, norm=norm)
        backbone = loaded(config).eval()
        assert any(key.endswith(".bases") for key in backbone.state_dict()) == (n_d > 0)
        actual = maps(backbone, normalised(PIXEL_MEAN, PIXEL_STD))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())
    assert maps(loaded(replace(config, last_stride=1)), pixels).shape[2] > 2


@pytest.mark.parametrize(("n_d", "norm"), [(3, "own"), (1, "own"), (4, "shared")])
def test_timms_resnet_trains_as_the_built_in_one_does(n_d, norm, timm, tmp_path):
    save_file(plain_model(timm, "resnet18").state_dict(), tmp_path / "weights")
    x, results = torch.randn(6, 3, 64, 32, dtype=torch.float64), []
    for name in "resnet18", "timm/resnet18":
        backbone = loaded(Config(backbone=name, weights=str(tmp_path / "weights"), n_d=n_d, norm=norm)).double()
        early = torch.cat([backbone.early(x[:4], PAIR, Eager()), backbone.early(x[4:], MIXED, Eager())])
        (trained := backbone.late(early, ALL, Eager())).square().sum().backward()
        gradients = [p.grad for key, p in backbone.named_parameters() if key.endswith(".bases")]
        results.append([trained, gradients, maps(backbone.eval(), x)])  # the last shows the running statistics
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "precision"), list(zip(FAMILIES, ["float32", "bfloat16", "float32"], strict=True)))
def test_through_training_resume_the_encoder_adapting_and_export(name, precision, timm, people, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    settings = TINY | {"backbone": f"timm/{name}", "data": people, "precision": precision, "average": 0.5}
    settings |= {"blocks": None, "height": 64, "width": 32, "optimiser": "adamw"}
    Trainer(out=(run := tmp_path / "run"), **settings).fit()
    Trainer(out=tmp_path / "resumed", **settings | {"epochs": 1}).fit()
    Trainer(out=tmp_path / "resumed", resume=True, epochs=2).fit()
    assert same_bits(run / "checkpoint.safetensors", tmp_path / "resumed/checkpoint.safetensors")

    encoder, pixels = (
        Encoder.load(run, "cpu"),
        np.random.default_rng(0).integers(256, size=(3, 64, 32, 3), dtype=np.uint8),
    )
    images = ((torch.from_numpy(pixels) / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).permute(0, 3, 1, 2)
    export.main(["--model", str(run), "--out", str(tmp_path / "onnx")])
    embeddings = [encoder.encode(pixels, modality) for modality in MODALITIES]
    for m, modality in enumerate(MODALITIES):
        expected = copy.deepcopy(encoder.model.network).double()(images.double(), slice(m, m + 1)).detach()
        exported = runtime.InferenceSession(tmp_path / f"onnx/{modality}.onnx").run(None, {"pixels": pixels})[0]
        np.testing.assert_allclose([embeddings[m], exported], [expected, expected], atol=2e-5)
    assert np.abs(embeddings[0] - embeddings[1]).max() > 2e-4

    for number in range(32):
        write_image(tmp_path / f"site/{number}.png", number)
    adapt.main([*map(str, ["--model", run, "--images", tmp_path / "site", "--out", tmp_path / "adapted"])])
    adapted = Encoder.load(tmp_path / "adapted", "cpu")
    moved = [
        np.abs(adapted.encode(pixels, m) - before).max() > 1e-4
        for m, before in zip(MODALITIES, embeddings, strict=True)
    ]
    assert moved == [True, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/vit_tiny_patch16_224", "vit_tiny_patch16_224 is not a CNN that MID can use: .* of any size"),
        ("timm/test_mambaout", "test_mambaout is not a CNN that MID can use"),
        ("timm/resnet19", "timm has no model resnet19"),
        ("timm/resnet18.nonesuch", "cannot make resnet18.nonesuch"),
        ("timm/test_convnext", "on 32×16 images. Try larger"),
        ("timm/hf-hub:someone/model", "backbone must be"),
        ("resnet34", "backbone must be resnet18, resnet50 or timm/NAME"),
    ],
)
def test_what_does_not_suit_is_refused(name, message, timm, people, tmp_path):
    with pytest.raises(UserError, match=message):
        Trainer(data=people, out=tmp_path, **TINY | {"backbone": name, "blocks": None}).fit()


def test_without_timm_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match=r'pip install -e "\.\[timm\]"'):
        Network(Config(backbone="timm/resnet18"), 2)


@pytest.fixture(scope="module")
def resnet(timm):
    return plain_model(timm, "resnet18").state_dict()


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


CUT = {"backbone": "resnet18", "blocks": (1, 1)}
SAVED = {
    "bare": lambda state: state,
    "DataParallel": lambda state: under("module.", state),
    "a trainer's": lambda state: {
        "epoch": 3,
        "state_dict": under("module.backbone.", state),
        "optimizer": {"state": {}},
    },
    "with NumPy's scores": lambda state: {"net": state, "mAP": np.float64(0.5), "cmc": np.ones(20, np.float32)},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_pth_file_gives_the_weights_of_a_safetensors_one(form, resnet, tmp_path):
    save_file(resnet, tmp_path / "w.safetensors")
    torch.save(SAVED[form](resnet), tmp_path / "w.pth")
    first, second = (
        loaded(Config(**CUT, weights=str(tmp_path / name))).state_dict() for name in ("w.safetensors", "w.pth")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(first["blocks.0.unit.running"][1, 1], resnet["bn1.running_var"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda state: {"net": state, "args": argparse.Namespace()}, "not a file of tensors alone"),
        (lambda state: under("student.", state) | under("teacher.", state), "both 'student.' and 'teacher.'"),
        (lambda state: state | {"layer2.0.bn1.bias": torch.zeros(3)}, r"layer2\.0\.bn1\.bias is missing or misshapen"),
        (lambda state: [1, 2], r"conv1\.weight is missing"),
        (b"", "cannot read"),
        (b"<html>Not found</html>", r"w\.pth"),
    ],
)
def test_bad_weights_are_refused(content, message, resnet, tmp_path):
    path = tmp_path / "w.pth"
    torch.save(content(resnet), path) if callable(content) else path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        loaded(Config(**CUT, weights=str(path)))


@pytest.mark.parametrize(("n_d", "norm"), [(3, "own"), (1, "shared"), (0, "own")])
def test_a_two_stream_checkpoint_gives_its_trained_layers(n_d, norm, resnet, tmp_path, caplog):
    """As in AGW's, each of the three is a whole ResNet: the streams train their stems, and the base the rest."""
    untrained = {name: torch.randn_like(tensor.float()) for name, tensor in resnet.items()}
    stem = {name: tensor for name, tensor in resnet.items() if not name.startswith("layer")}
    thermal = {"conv1.weight": stem["conv1.weight"].flip(3) + stem["conv1.weight"], "bn1.bias": stem["bn1.bias"] + 1}
    net = under("visible_module.visible.", untrained | stem) | under(
        "thermal_module.thermal.", untrained | stem | thermal
    )
    net |= under("base_resnet.base.", resnet | {name: untrained[name] for name in stem}) | {"NL_2.0.W": torch.ones(1)}
    torch.save({"net": net, "mAP": np.float32(0.4)}, tmp_path / "agw.t")
    save_file(resnet, tmp_path / "plain")
    with caplog.at_level("INFO", "mid_fast"):
        ours, plain = (loaded(Config(**CUT, n_d=n_d, norm=norm, weights=str(tmp_path / n))) for n in ("agw.t", "plain"))
    torch.testing.assert_close(ours.blocks[1:].state_dict(), plain.blocks[1:].state_dict(), rtol=0, atol=0)

    filters, biases = (torch.stack([stem[name], thermal[name]]) for name in thermal)
    unit = ours.blocks[0].unit
    expected = filters if n_d else filters.mean(0, keepdim=True)
    assert relative_error(unit.conv.filters(slice(0, 2)).permute(0, 1, 4, 2, 3), expected) < 1e-4
    torch.testing.assert_close(unit.affine[:2, 1], biases if n_d and norm == "own" else biases.mean(0, keepdim=True))
    taken, left = (next(line for line in caplog.messages if line.startswith(word)) for word in ("Loaded", "Not loaded"))
    assert "thermal_module.thermal.conv1" in taken and "base_resnet.base.layer2" in taken
    assert "NL_2" in left and "base_resnet.base.conv1" in left and "thermal.conv1" not in left


def test_a_run_starts_another_with_a_new_head(run, people, tmp_path, caplog):
    settings = TINY | {"stripes": 4, "embedding": 6, "backbone_rate": 0, "epochs": 1}
    with caplog.at_level("INFO", "mid_fast"):
        metrics = Trainer(data=people, out=tmp_path / "new", init=run, **settings).fit()
    assert f"Loaded from {run}: backbone, agent. New: head, classifiers." in caplog.messages
    parent, child = (SavedModel.load(folder) for folder in (run, tmp_path / "new"))
    assert child.dimensions == 5 * 6 and metrics["untrained"] == read_json(run / "metrics.json")["results"]
    assert all(map(torch.equal, parent.network.backbone.parameters(), child.network.backbone.parameters()))
    with pytest.raises(UserError, match="has n_d 3"):
        Trainer(data=people, out=tmp_path / "other", init=run, n_d=1, **TINY).fit()
    with pytest.raises(UserError, match="--init"):
        loaded(Config(**CUT, weights=str(run / "model.safetensors")))


def test_a_hub_name_is_downloaded_unless_it_is_a_file(resnet, people, tmp_path, monkeypatch):
    save_file(resnet, tmp_path / "fetched")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, *_, **__: asked.append(name) or tmp_path / "fetched"
    )
    monkeypatch.chdir(tmp_path)
    for settings in {"weights": "someone/resnet18.v2"}, {"backbone": "timm/resnet18.a2_in1k"}:
        loaded(Trainer("small", data=people, **settings).config)
    assert asked == ["someone/resnet18.v2", "someone/resnet18.v2", "timm/resnet18.a2_in1k"]
    for local in f"../{tmp_path.name}/fetched", "models/absent.pth":
        assert Trainer("small", data=people, weights=local).config.weights == str((tmp_path / local).resolve())


@pytest.mark.gpu
@pytest.mark.h100
def test_under_custom_a_timm_step_launches_only_kernels_that_were_checked(timm, triton_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("MID_FAST_CACHE", str(tmp_path))
    settings = {"backbone": "timm/test_resnet", "blocks": (1, 1), "n_d": 1, "identities": 2, "instances": 1}
    stepper = noise_stepper(tiny_config(**settings, kernels="custom", graph=False), triton_gpu, classes=4)
    with stepper.prepared(), pytest.importorskip("mid_fast.ops.kernel_lib.compiling").recorded_launches() as launches:
        stepper.train_step(0)
    checked = {key.partition("(")[0] for key, choice in stepper.tuner.choices.items() if isinstance(choice, int)}
    launched = set(map(kernel_name, launches)) - {"add_parts"}  # which is checked as part of the ops that it ends
    assert {"conv_forward", "fold_filters", "gem_forward", "augment_images"} <= launched <= checked


@pytest.mark.parametrize("backbone", ["resnet18", "timm/resnet18"])
@pytest.mark.parametrize("weights", ["timm/resnet50d.ra4_e3600_r224_in1k", "model.safetensors"])
def test_weights_get_images_with_their_own_mean_and_std(backbone, weights, timm, tmp_path, monkeypatch):
    """That tag expects 0.5 and 0.5, as does the config.json here. The default tag has ImageNet's."""
    theirs = timm.create_model("resnet18").eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"pretrained_cfg": {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}}')
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    config = Config(backbone=backbone, weights=weights, blocks=(2, 2), height=160, width=160, n_d=0)
    network, pixels = Network(config, 2), torch.randint(256, (1, 160, 160, 3), dtype=torch.uint8)
    load_pretrained(network.backbone, config)
    with torch.no_grad():
        actual = network.backbone.eval().early(normalised_images(pixels), slice(0, 1), Eager())
        x = theirs.maxpool(theirs.act1(theirs.bn1(theirs.conv1(pixels.permute(0, 3, 1, 2) / 127.5 - 1))))
        expected = theirs.layer2(theirs.layer1(x))
    torch.testing.assert_close(actual[..., 8:12, 8:12], expected[..., 8:12, 8:12], atol=1e-4, rtol=1e-4)
