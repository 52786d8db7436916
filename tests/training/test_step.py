import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from mid_fast import ops
from mid_fast.fused import Fused
from mid_fast.model.agent import Agent
from mid_fast.model.eager import Eager
from mid_fast.model.network import Network
from mid_fast.model.pretrained import load_pretrained, torchvision_names
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.ops.common import exact_float32
from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import Config
from mid_fast.settings.modality import ALL, MIXED
from mid_fast.training.autotune import Plan, cudnn_plan
from mid_fast.training.optimisers import lr_factor
from support.workload import noise_stepper
from tests.helpers import relative_error, tiny_config


def test_twenty_fused_steps_track_the_reference(device):
    """On a GPU, graphed Triton. On a CPU, the fused backend on its ops' references: the interpreter is too slow."""

    def twenty_steps(config, plan):
        stepper, losses = noise_stepper(config, device, 6, plan), []
        with stepper.prepared():
            for number in range(20):
                stepper.train_step(number)
                losses.append(stepper.totals[:2].sum().item())
                stepper.totals.zero_()
        running = [tensor.flatten() for name, tensor in stepper.tensors().items() if "running" in name]
        return torch.tensor(losses), torch.cat(running)

    config = tiny_config(backbone="resnet50", lr=0.002)
    with exact_float32(device):
        expected = twenty_steps(replace(config, graph=False), cudnn_plan())
        actual = twenty_steps(config, Plan(Fused, Autotuner("custom" if device.type == "cuda" else "library")))
    torch.testing.assert_close(actual[0], expected[0], rtol=5e-3, atol=0)
    assert relative_error(actual[1], expected[1]) < 5e-3


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_step_reads_nothing_back(precision, device, monkeypatch):
    config = tiny_config(backbone="resnet50", precision=precision, hold_actor=True, reward_margin=True, average=0.9)
    stepper = noise_stepper(config, device, 6, Plan(Fused, Autotuner("auto")))
    stepper.train_step(0)  # a GPU chooses its kernels
    stepper.plan.tuner.frozen = True
    for method in "tolist", "numpy", "cpu":
        monkeypatch.setattr(torch.Tensor, method, None)
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoReading():
            stepper.train_step(0)
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert stepper.totals.isfinite().all()


@pytest.mark.gpu
def test_capture_leaves_the_state_and_replays_advance():
    config = tiny_config(precision="bfloat16", lr=1e-9, actor_lr=0, critic_lr=0)
    stepper = noise_stepper(config, "cuda", classes=6)
    fresh = noise_stepper(config, "cpu", classes=6).tensors()
    seen = []
    with stepper.prepared():
        assert all(torch.equal(tensor.cpu(), fresh[name]) for name, tensor in stepper.tensors().items())
        for number in 0, 1, 0:
            stepper.totals.zero_()
            stepper.train_step(number)
            seen.append(stepper.totals.clone())
    assert relative_error(seen[1], seen[0]) > 10 * relative_error(seen[2], seen[0])


def test_mixed_images_leave_shared_running_statistics_alone():
    backbone = Network(tiny_config(n_d=1), 2).backbone
    before = copy.deepcopy(backbone.state_dict())
    backbone.early(torch.randn(4, 3, 32, 16), MIXED, Eager())
    changed = [name for name, tensor in backbone.state_dict().items() if not torch.equal(tensor, before[name])]
    assert changed == ["blocks.0.unit.running"]
    assert torch.equal(backbone.blocks[0].unit.running[:2], before[changed[0]][:2])


def plain_resnet(state, x, config):
    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        vectors = [state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *vectors)

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for layer, count in enumerate(config.layer_blocks, 1):
        for index in range(count):
            name, stride, y = f"layer{layer}.{index}", 2 if layer in (2, 3) and index == 0 else 1, x
            for n, step in enumerate((1, stride, 1) if config.backbone == "resnet50" else (stride, 1), 1):
                y = unit(y.relu(), f"{name}.conv{n}", f"{name}.bn{n}", step)
            if f"{name}.downsample.0.weight" in state:
                x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (x + y).relu()
    return x


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_at_full_rank_the_network_is_the_plain_resnet(backbone, tmp_path):
    config, state = Config(backbone=backbone, channels=4, n_d=0, weights=str(tmp_path / "weights")), {}
    for unit, conv, norm in torchvision_names(Network(config, 2).backbone, config):
        state[f"{conv}.weight"] = unit.conv.weight.detach().permute(0, 3, 1, 2).contiguous()
        state |= {
            f"{norm}.{n}": torch.rand(len(unit.conv.weight)) / 2 + 0.25 for n in ("weight", "bias", "running_var")
        }
        state[f"{norm}.running_mean"] = torch.randn(len(unit.conv.weight)) / 4
    save_file(state, config.weights)
    x = torch.randn(3, 3, 48, 24)
    for n_d in range(6):
        decomposed = Network(replace(config, n_d=n_d), 2).backbone.eval()
        load_pretrained(decomposed, config)
        maps = decomposed.late(decomposed.early(x, ALL, Eager()), ALL, Eager())
        assert relative_error(maps, plain_resnet(state, x, config)) < 1e-5
    with pytest.raises(UserError, match=r"weights.*conv1"):
        load_pretrained(Network(replace(config, channels=8), 2).backbone, config)


def test_the_agent_finds_the_best_ratio_of_a_toy_task():
    agent = Agent(2, tiny_config(regions=2, agent_channels=64))
    adam = torch.optim.Adam(
        [{"params": agent.actor.parameters(), "lr": 1e-4}, {"params": agent.critic.parameters(), "lr": 1e-3}]
    )
    for _ in range(900):
        kind = torch.randint(2, (64, 1))
        best = torch.tensor([[0.2, 0.7], [0.8, 0.3]])[kind[:, 0]]
        state = agent.state(kind.repeat(2, 1)[..., None, None] + 0.1 * torch.randn(128, 2, 2, 2), Eager())
        logits = agent.logits(state, Eager())
        action = (logits.detach() + torch.randn(64, 2)).sigmoid()
        adam.zero_grad()
        sum(agent.losses(state, logits, action, -(action - best).square().sum(1), Eager())).backward()
        adam.step()
    assert (logits.sigmoid() - best).abs().mean() < 0.06  # always answering 0.5 is off by 0.25


def test_a_regional_agent_takes_a_blank_region_from_the_other_image():
    agent = Agent(2, tiny_config(regions=3, agent_channels=32, agent_pooling="regional"))
    optimiser = torch.optim.Adam(
        [{"params": agent.actor.parameters(), "lr": 1e-3}, {"params": agent.critic.parameters(), "lr": 3e-3}]
    )
    for _ in range(300):
        blank = F.one_hot(torch.randint(6, (32,)), 6).view(32, 2, 3).float()  # pair, modality, region
        maps = (1 - blank.transpose(0, 1)).reshape(64, 1, 3, 1).repeat_interleave(3, 2) * (1 + torch.rand(64, 2, 9, 2))
        state = agent.state(maps, Eager())
        logits = agent.logits(state, Eager())
        action, sign = (logits.detach() + torch.randn(32, 3)).sigmoid(), blank[:, 1] - blank[:, 0]
        sum(agent.losses(state, logits, action, (sign * (action - 0.5)).sum(1), Eager())).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert (sign * logits).sum(1).sigmoid().min() > 0.9


@pytest.mark.parametrize("hold", [True, False])
def test_a_held_actor_does_not_drift_without_reward(hold, monkeypatch):
    stepper = noise_stepper(tiny_config(hold_actor=hold, actor_anchor=0.01), classes=6)
    actor = stepper.objective.agent.actor
    start = torch.nn.utils.parameters_to_vector(actor.parameters())
    stepper.train_step(0)
    before = torch.nn.utils.parameters_to_vector(actor.parameters())
    monkeypatch.setattr(ops, "mixup_reward", lambda f, *args, **options: torch.zeros(len(f)))
    for number in range(1, 4):
        stepper.train_step(number)
    assert not torch.equal(start, before)
    assert torch.equal(before, torch.nn.utils.parameters_to_vector(actor.parameters())) == hold


def test_schedules():
    assert [lr_factor(Config(), step, 10) for step in (0, 99, 199, 200, 450)] == pytest.approx([0.01, 1, 1, 0.1, 0.01])
    cosine = Config(schedule="cosine", warmup_epochs=0)
    assert [lr_factor(cosine, step, 10) for step in (0, 500, 1000)] == pytest.approx([1, 0.5, 0])


def test_the_saved_weights_are_the_average():
    stepper, name = noise_stepper(tiny_config(average=0.15), classes=6), "network.head.projection"
    expected = stepper.tensors()[name].clone()
    for number, decay in enumerate([0.1, 0.15, 0.15]):
        stepper.train_step(number)
        expected = decay * expected + (1 - decay) * stepper.tensors()[name]
    assert (
        relative_error(stepper.model_tensors()[name], expected)
        < 1e-6
        < relative_error(stepper.tensors()[name], expected)
    )
