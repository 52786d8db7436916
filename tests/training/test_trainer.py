"""Training from Python: extra losses, callbacks, threads and errors."""

import copy
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parameters_to_vector

from mid_fast import Trainer, UserError
from mid_fast import train as command
from mid_fast.fused import Fused
from mid_fast.model.eager import Eager
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.training import checkpoint
from mid_fast.training.autotune import Plan
from support.workload import noise_stepper
from tests.helpers import TINY, log_of, read_json, same_bits, tiny_config, torchrun


def trainer(people, out, **more):
    return Trainer(data=people, out=out, **TINY | more)


class Centres(nn.Module):
    """All that a resume can get wrong: a weight, a buffer that is replaced, one that grows, and three generators."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(-1, 1, 6 * 24).view(6, 24))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("queue", torch.zeros(0, 24))

    def forward(self, batch):
        rows = nn.functional.dropout(batch.features.flatten(1), 0.2)
        self.calls, self.queue = self.calls + 1, torch.cat([self.queue, rows[:1].detach()])
        weight = random.random() + np.random.rand() + 1 / self.calls
        return weight * (rows - self.centres[batch.labels] - self.queue.mean(0)).square().mean()


def test_with_no_extras_it_gives_the_bits_of_the_command_twice_and_in_threads(run, people, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        fits = [pool.submit(trainer(people, tmp_path / name).fit) for name in "ab"]
    for name, fit in zip("ab", fits, strict=True):
        assert fit.result() == read_json(run / "metrics.json")
        assert all(
            same_bits(run / file, tmp_path / name / file) for file in ("model.safetensors", "checkpoint.safetensors")
        )


def test_it_neither_depends_on_the_callers_state_nor_changes_it(run, people, tmp_path):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), torch.is_grad_enabled()

    with torch.no_grad(), torch.autocast("cpu"):
        before = state()
        trainer(people, tmp_path, losses={"nothing": lambda batch: 0 * batch.logits.sum()}).fit()
        assert state() == before
    assert same_bits(run / "model.safetensors", tmp_path / "model.safetensors")


@pytest.mark.parametrize("backend", [Eager, Fused])
@pytest.mark.parametrize("mixup", ["agent", "none"])
def test_an_extra_loss_trains_as_if_it_were_written_into_the_objective(mixup, backend):
    seen = []

    def extra(batch):
        seen.append(batch)
        return (
            batch.features[batch.modality == 1].square().mean()
            + 9 * batch.logits[:, 0].gather(1, batch.labels[:, None]).mean()
        )

    config = tiny_config(mixup=mixup, momentum=0, weight_decay=0, warmup_epochs=0, lr=1, backbone_rate=1)
    stepper = noise_stepper(config, "cpu", 6, Plan(backend, Autotuner("library")), {"extra": extra})
    twin, (images, labels, chance) = copy.deepcopy(stepper.objective).double(), stepper.feed.inputs(torch.float32)
    loss, _, features, logits = twin(images.double(), labels, chance.double(), Eager())
    value = (
        features[6:12].square().mean()
        + 9 * logits[torch.arange(len(logits)), 0, labels.repeat(len(logits) // 6)].mean()
    )
    (loss + value).backward()

    stepper.train_step(0)
    assert seen[0].modality.tolist() == [0] * 6 + [1] * 6 + [2] * 6 * (mixup == "agent")
    assert stepper.by_name(stepper.totals)["extra"] == pytest.approx(value.item(), rel=1e-4)
    for before, after in zip(twin.network.parameters(), stepper.objective.network.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, rtol=0, atol=1e-3 * before.grad.abs().max() + 1e-6)


class Enough(Exception):
    pass


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_extra_losses_are_logged_trained_and_resumed_exactly(optimiser, people, tmp_path):
    def stop(line):
        line.clear()
        raise Enough

    settings, centres, lines = {"epochs": 3, "save_every": 9, "optimiser": optimiser}, Centres(), []
    alone = trainer(people, tmp_path / "alone", losses={"centres": centres}, callbacks=[lines.append], **settings).fit()
    assert lines == log_of(tmp_path / "alone") and len(lines) == 3
    assert lines[0]["loss"] == pytest.approx(
        sum(lines[0][name] for name in ("identity_loss", "triplet_loss", "centres"))
    )
    assert not torch.equal(centres.centres, Centres().centres) and centres.calls == 9
    assert not any("losses" in name for name in load_file(tmp_path / "alone/model.safetensors"))

    out = tmp_path / "stopped"
    with pytest.raises(Enough):
        trainer(people, out, losses={"centres": Centres()}, callbacks=[stop], **settings).fit()
    with pytest.raises(UserError, match=r"extra losses \['centres'\].*resume=True"):
        command.main(["--resume", "--out", str(out)])
    with pytest.raises(UserError, match=r"another loss: losses\.centres"):
        Trainer(out=out, resume=True, losses={"centres": nn.Linear(2, 2)}).fit()
    assert Trainer(out=out, resume=True, losses={"centres": Centres()}).fit() == alone
    assert same_bits(out / "checkpoint.safetensors", tmp_path / "alone/checkpoint.safetensors")
    assert [line["centres"] for line in log_of(out)] == [line["centres"] for line in lines]


def test_ctrl_c_is_a_keyboard_interrupt_and_fit_goes_on_from_there(run, people, tmp_path):
    def interrupt(line):
        if line["epoch"] == 1:
            os.kill(os.getpid(), signal.SIGINT)

    stopped = trainer(people, tmp_path, callbacks=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        stopped.fit()
    assert stopped.fit() == read_json(run / "metrics.json")


@pytest.mark.gpu
def test_under_a_graph_a_loss_that_changes_with_time_does_not_freeze(caplog):
    caplog.set_level("INFO", "mid_fast")

    def five_steps(graph):
        calls = []

        def growing(batch):
            calls.append(batch.features[batch.labels == batch.labels[0]].mean().item())
            return len(calls) ** 2 * batch.features.square().mean()

        config = tiny_config(graph=graph, lr=0.01, kernels="library")
        stepper = noise_stepper(config, "cuda", 6, losses={"growing": growing})
        with stepper.prepared():
            for number in range(5):
                stepper.train_step(number)
        return torch.tensor(calls), stepper.totals, stepper.tensors()["network.head.norm.weight"]

    torch.testing.assert_close(five_steps(True), five_steps(False), rtol=1e-2, atol=0)
    assert caplog.text.count("run without the CUDA graph") == 1


TWO_PROCESSES = """
import os, sys, torch
from mid_fast import Trainer
from tests.helpers import TINY
from tests.training.test_trainer import Centres

data, out = sys.argv[1:]
for name, stops in ("alone", [2]), ("resumed", [1, 2]):
    for epochs in stops:
        centres, lines = Centres(), []
        settings = TINY | {"epochs": epochs, "resume": True, "data": data, "out": f"{out}/{name}"}
        Trainer(losses={"centres": centres}, callbacks=[lines.append], **settings).fit()
torch.save((centres.centres.data, len(lines)), f"{out}/{os.environ['RANK']}")
"""


def test_two_processes_share_a_losss_weights_and_fit_again(people, tmp_path):
    (script := tmp_path / "script.py").write_text(TWO_PROCESSES)
    torchrun(script, people, tmp_path)
    (first, calls), (second, no_calls) = (torch.load(tmp_path / name) for name in "01")
    assert torch.equal(first, second) and (calls, no_calls) == (1, 0)
    assert same_bits(*(tmp_path / name / "checkpoint.safetensors" for name in ("alone", "resumed")))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer": "adamw"}, "did you mean optimiser"),
        ({"epochs": 2.5}, "epochs"),
        ({"mixup": "learned"}, "mixup"),
        ({"lr": -1}, "lr must be above 0"),
        ({"losses": [print]}, "losses must map names"),
        ({"callbacks": print}, "callbacks must be a list"),
        ({"losses": {"reward": print}}, "cannot be named 'reward'"),
        ({"losses": {"each": lambda batch: batch.features.sum((1, 2))}}, r"each must return a scalar.*\(18,\)"),
        (
            {"losses": {"item": lambda batch: batch.features.sum().item()}},
            "item must return a scalar tensor, not float",
        ),
        ({"losses": {"hidden": lambda batch: 0.1 * Centres()(batch)}}, "hidden uses parameters"),
        ({"losses": {"lazy": nn.LazyLinear(2)}}, "lazy cannot be checkpointed"),
        ({"losses": {"root": lambda batch: batch.features.min().sqrt()}}, "the loss root is at fault"),
    ],
)
def test_mistakes_are_ordinary_exceptions_that_name_them(keywords, message, people, tmp_path):
    with pytest.raises(UserError, match=message):
        trainer(people, tmp_path, **keywords).fit()


def test_keywords_may_be_numpys_and_adamw_brings_its_own_rate(people):
    config = Trainer("small", data=people, milestones=np.array([2, 3]), seed=np.int64(4), lr=np.float32(0.5)).config
    assert (config.milestones, config.seed, config.lr, config.data) == ((2, 3), 4, 0.5, str(people))
    assert Trainer(data=people, optimiser="adamw").config == Trainer(["small_plus", "adamw"], data=people).config
    assert Trainer(data=people, optimiser="adamw", lr=0.1).config.lr == 0.1


def test_adamw_is_torchs():
    config = tiny_config(
        optimiser="adamw", lr=1e-3, backbone_rate=1, weight_decay=0.5, warmup_epochs=0, mixup="none", n_d=0
    )
    stepper = noise_stepper(config, classes=6)
    twin = copy.deepcopy(stepper.objective)
    adamw = torch.optim.AdamW(twin.parameters(), 1e-3, weight_decay=0.5)
    for number in range(2):
        stepper.train_step(number)
        adamw.zero_grad()
        twin(*stepper.feed.inputs(torch.float32), Eager()).loss.backward()
        adamw.step()
    torch.testing.assert_close(
        stepper.objective.network.head.projection, twin.network.head.projection, rtol=0, atol=2e-5
    )


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_clipped_step_is_the_unclipped_one_at_that_length(precision, device):
    def change(clip_grad):
        plain_sgd = {"lr": 1, "backbone_rate": 1, "momentum": 0, "weight_decay": 0, "warmup_epochs": 0}
        config = tiny_config(**plain_sgd, clip_grad=clip_grad, precision=precision, kernels="library")
        stepper = noise_stepper(config, device, 6)
        parts = stepper.objective.network, stepper.objective.agent
        before = [parameters_to_vector(part.parameters()).detach() for part in parts]
        with stepper.prepared():
            stepper.train_step(0)
        return [
            parameters_to_vector(part.parameters()).detach().cpu() - b.cpu()
            for part, b in zip(parts, before, strict=True)
        ]

    (free, agents), (clipped, agents_too), (loose, _) = map(change, (0, 0.5, 1e4))
    assert free.norm() > 1 and torch.equal(agents, agents_too)
    torch.testing.assert_close(clipped, free * 0.5 / free.norm(), rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(loose, free, rtol=1e-3, atol=1e-6)


def test_the_log_has_each_epochs_last_learning_rate(people, tmp_path):
    trainer(people, tmp_path, lr=0.01, warmup_epochs=2, milestones=[2], epochs=3).fit()
    assert [line["lr"] for line in log_of(tmp_path)] == pytest.approx([0.005, 0.01, 0.001])


def leave(line):
    sys.exit(3)


def ctrl_c(line):
    signal.raise_signal(signal.SIGINT)
    raise AssertionError("a callback that blocks could not be interrupted")


def ctrl_c_unheeded(line):
    with suppress(KeyboardInterrupt):
        ctrl_c(line)


@pytest.mark.parametrize(
    ("callback", "raised", "epochs"),
    [(leave, SystemExit, 2), (ctrl_c, KeyboardInterrupt, 2), (ctrl_c_unheeded, KeyboardInterrupt, 1)],
)
def test_leaving_from_a_callback_saves_the_run_and_is_passed_on(callback, raised, epochs, people, tmp_path):
    with pytest.raises(raised):
        trainer(people, tmp_path, callbacks=[callback], epochs=epochs, save_every=9).fit()
    assert checkpoint.load_checkpoint(tmp_path)[1].step == TINY["steps_per_epoch"]
    assert Trainer(out=tmp_path, resume=True).fit()["epoch"] == epochs


def test_a_runs_config_file_cannot_drop_its_extra_losses(people, tmp_path):
    losses = {"compact": lambda batch: batch.features.square().mean()}
    trainer(people, tmp_path / "run", losses=losses, epochs=1).fit()
    saved = tmp_path / "run/config.yaml"
    with pytest.raises(UserError, match=r"extra losses \['compact'\].*--extra_losses \[\]"):
        command.main(["--config", str(saved), "--out", str(tmp_path / "again")])
    assert Trainer(saved, losses=losses).config.extra_losses == ("compact",)
    assert Trainer(saved, extra_losses=[]).config.extra_losses == ()
