"""Training on real visible and thermal crops, which are not part of this repository."""

import os
from pathlib import Path

import pytest
import torch

from mid_fast.data.batches import Batches
from mid_fast.fused import Fused
from mid_fast.model.eager import Eager
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.settings.config import Config
from mid_fast.training.autotune import Plan
from mid_fast.training.checkpoint import load_checkpoint
from mid_fast.training.feed import Feed
from mid_fast.training.start import load_data, new_objective
from mid_fast.training.step import Stepper
from tests.helpers import ROOT, log_of, read_json, train

ROADSCENE = Path(os.environ.get("MID_FAST_ROADSCENE", ROOT.parent / "shared/roadscene"))
pytestmark = pytest.mark.skipif(not ROADSCENE.exists(), reason="needs real crops: set MID_FAST_ROADSCENE")


def losses(backend):
    """For 100 steps of a narrow bottleneck network: its loss, and the eager backend's on the same weights."""
    network = {"weights": "random", "blocks": (2, 1), "channels": 8, "stripes": 3, "embedding": 64, "agent_channels": 8}
    batch = {"data": str(ROADSCENE), "height": 48, "width": 24, "pad": 1, "identities": 16, "instances": 1}
    config = Config(**network, **batch, lr=0.05, backbone_rate=0.004, warmup_epochs=0.1, precision="float32")
    data, tuner, rows = load_data(config, Path()), Autotuner("auto"), []
    feed = Feed(Batches.from_store(data.store, data.train, config, torch.device("cpu")))
    stepper = Stepper(new_objective(config, data.train), feed, tuner, Plan(backend, tuner))
    for number in range(100):
        feed.load(number)
        with torch.no_grad():
            eager = stepper.objective(*feed.inputs(torch.float32), Eager())[1]
        stepper.totals.zero_()
        stepper.train_step(number)
        rows.append([stepper.totals[:2].sum().item(), eager[:2].sum().item()])
    return torch.tensor(rows).T


def test_a_bottleneck_networks_fused_loss_follows_the_eager_one():
    (fused, on_the_same_weights), (eager, _) = losses(Fused), losses(Eager)
    assert fused[-20:].mean() < 0.87 * fused[:20].mean()
    torch.testing.assert_close(fused, on_the_same_weights, rtol=1e-5, atol=0)
    # Training is chaotic: two eager runs that differ by one rounding are also a percent apart after 20 steps.
    torch.testing.assert_close(fused.view(5, -1).mean(1), eager.view(5, -1).mean(1), rtol=0.02, atol=0)


@pytest.mark.gpu
@pytest.mark.h100
@pytest.mark.slow
def test_the_command_trains_through_the_fused_kernels_in_a_graph_and_resumes(triton_gpu, tmp_path, monkeypatch):
    replays = []

    class Counted(torch.cuda.CUDAGraph):
        def replay(self):
            replays.append(1)
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    settings = "--backbone", "resnet50", "--blocks", "[1, 1, 1]", "--steps_per_epoch", 2, "--lr", 0.002
    on_gpu = *settings, "--device", "cuda", "--precision", "auto", "--kernels", "custom"
    alone = train(ROADSCENE, tmp_path / "alone", *on_gpu)
    train(ROADSCENE, tmp_path / "resumed", *on_gpu, "--epochs", 1)
    resumed = train(ROADSCENE, tmp_path / "resumed", *on_gpu, "--resume")
    assert len(replays) == 8 and read_json(resumed / "metrics.json")["epoch"] == 2

    (choices,) = load_checkpoint(resumed)[1].kernels.values()
    on_triton = {key.partition("(")[0] for key, choice in choices.items() if isinstance(choice, int)}
    assert on_triton >= {
        "conv_forward",
        "cross_block_forward",
        "cross_block_grad",
        "gram_input_grad",
        "triplet_terms",
        "perceptron",
    }
    on_cpu = train(ROADSCENE, tmp_path / "cpu", *settings)
    ours, same, in_float32 = ([line["loss"] for line in log_of(run)] for run in (resumed, alone, on_cpu))
    assert ours == pytest.approx(same, rel=1e-6) and ours == pytest.approx(in_float32, rel=0.02)
