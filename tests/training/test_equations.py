"""A whole step, on each backend, against the float64 transcription of the paper."""

import copy

import pytest
import torch

from mid_fast import ops
from mid_fast.fused import Fused
from mid_fast.model.eager import Eager
from mid_fast.training.objective import Objective
from tests.helpers import tiny_config
from tests.transcription import step_losses

BOTTLENECKS = {"backbone": "resnet50", "blocks": (2, 1, 1)}
AS_PRINTED = {"triplet_reduction": "sum", "reward_per": "batch", "norm": "shared", "bases": 6, "stem_bases": 6}
VARIANTS = {
    "default": BOTTLENECKS,
    "as printed": {"blocks": (2, 1, 1), **AS_PRINTED},
    "bottlenecks as printed": BOTTLENECKS | AS_PRINTED,
    "baseline": {"mixup": "none", "n_d": 0, "triplet": "batch_hard"},
    "own norms without mixup": BOTTLENECKS | {"mixup": "none"},
    "all decomposed": {"blocks": (1, 1, 1, 1), "n_d": 5, "regions": 5},
    "stem only, fixed": {"n_d": 1, "mixup": "fixed", "regions": 7},
    "regional agent": {"agent_pooling": "regional", "regions": 3},
    "no late stage": {"backbone": "resnet50", "blocks": (1, 2)},
    "ragged": BOTTLENECKS | {"channels": 5, "height": 37, "width": 19, "agent_channels": 3},
    **{f"n_d {n_d}": {"backbone": "resnet50", "blocks": (1, 1, 1, 1), "n_d": n_d} for n_d in (0, 1, 2, 4, 5)},
}


def random_step(config):
    objective = Objective(config, 5)
    with torch.no_grad():
        for parameter in objective.parameters():  # so that the modalities' bases and norms differ
            parameter += 0.05 * torch.randn_like(parameter)
    return objective, (
        torch.randn(12, 3, *config.size),
        torch.tensor([4, 4, 0, 0, 2, 2]),
        torch.rand(6, config.regions),
    )


def with_awkward_channels(objective):
    """In each norm: a dead channel, γ = 0, a negative γ, and one that is near-constant with a large mean."""
    with torch.no_grad():
        for name, affine in objective.named_parameters():
            if name.endswith(".affine"):
                affine[:, :, :3] = torch.tensor([[1.0, 0.0, -1.0], [-20.0, 0.5, 0.2]])
                if name.endswith(("units.1.affine", "0.unit.affine")):  # the inputs of Gram matrices
                    affine[:, :, 3] = torch.tensor([0.5, 30.0])
    return objective


def by_the_equations(objective, batch):
    """The losses, each parameter's gradient and the next running statistics, by name."""
    w = {name: tensor.double() for name, tensor in copy.deepcopy(objective).state_dict().items()}
    names = [name for name, _ in objective.named_parameters()]
    for name in names:
        w[name].requires_grad_()
    losses = step_losses(w, objective.config, batch[0].double(), batch[1], batch[2].double())
    outcome = {"losses": torch.stack(losses).detach(), **w["next"]}
    # Each part learns from its own loss alone.
    for prefix, loss in zip(("network", "agent.actor", "agent.critic"), (sum(losses[:2]), *losses[2:]), strict=False):
        own = [name for name in names if name.startswith(prefix)]
        outcome |= zip(own, torch.autograd.grad(loss, [w[name] for name in own], retain_graph=True), strict=True)
    return outcome


def on_backend(objective, batch, backend, dtype, device="cpu"):
    wide = torch.promote_types(dtype, torch.float32)
    objective = copy.deepcopy(objective).to(device, wide)
    total, statistics, *_ = objective(
        batch[0].to(device, dtype), batch[1].to(device), batch[2].to(device, wide), backend
    )
    total.backward()
    outcome = {"losses": statistics[: 4 if objective.agent else 2]}
    outcome |= {name: parameter.grad for name, parameter in objective.named_parameters()}
    outcome |= {name: buffer for name, buffer in objective.named_buffers() if ".running" in name}
    return {name: tensor.cpu().double() for name, tensor in outcome.items()}


def assert_equal_steps(actual, expected, tolerance):
    """Element by element, against each tensor's largest."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).abs().max() <= tolerance * (tensor.abs().max() + 1e-4), name


@pytest.mark.parametrize("backend", [Eager, Fused])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_is_the_papers_equations(variant, backend):
    step = random_step(tiny_config(**VARIANTS[variant]))
    # The reward and the loss's weights are float32.
    assert_equal_steps(on_backend(*step, backend(), torch.float64), by_the_equations(*step), 2e-6)


@pytest.mark.parametrize("variant", ["ragged", "as printed"])
def test_a_fused_step_in_float32_and_on_triton(variant, kernel_device):
    step = random_step(tiny_config(**VARIANTS[variant]))
    assert_equal_steps(on_backend(*step, Fused(), torch.float32, kernel_device), by_the_equations(*step), 2e-4)


def test_a_fused_step_with_awkward_channels(kernel_device):
    objective, batch = random_step(tiny_config(**BOTTLENECKS, norm="shared", mixup="fixed"))
    step = with_awkward_channels(objective), batch
    expected = by_the_equations(*step)
    assert_equal_steps(on_backend(*step, Fused(), torch.float64), expected, 2e-6)
    assert_equal_steps(on_backend(*step, Fused(), torch.float32, kernel_device), expected, 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("norm", ["own", "shared"])
def test_in_half_precision_the_fused_gradients_are_as_near_float64_as_the_eager_ones(norm, dtype):
    """Rounding flips ReLUs at random, so each parameter's squared errors are summed over a few steps."""
    errors = {Eager: 0, Fused: 0}
    for _ in range(6):
        step = random_step(tiny_config(**BOTTLENECKS, norm=norm, mixup="fixed", channels=16, height=64, width=32))
        expected = by_the_equations(*step)
        names = [name for name, _ in step[0].named_parameters()]
        for backend in errors:
            with ops.use_kernels("library"):
                actual = on_backend(*step, backend(), dtype)
            errors[backend] += torch.stack([(actual[name] - expected[name]).square().sum() for name in names])
    assert (errors[Fused] / errors[Eager]).sqrt().max() < 1.5


def test_the_fused_backward_pass_runs_once():
    objective, batch = random_step(tiny_config())
    total = objective(*batch, Fused()).loss
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        total.backward()
