import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mid_fast import train as train_command
from mid_fast.ops.autotune.dispatch import uses_triton
from mid_fast.settings.config import Config

ROOT = Path(__file__).parents[1]
# Relative error against float64: a few roundings of each dtype.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TINY = {
    **{"backbone": "resnet18", "weights": "random", "blocks": [1, 1, 1], "channels": 8, "embedding": 8, "stripes": 2},
    **{
        "agent_channels": 8,
        "norm": "own",
        "height": 32,
        "width": 16,
        "pad": 1,
        "identities": 3,
        "instances": 2,
        "epochs": 2,
    },
    **{"steps_per_epoch": 3, "warmup_epochs": 1, "device": "cpu", "precision": "float32", "report": False},
    **{"schedule": "step", "average": 0, "test_flip": False, "descriptor": "head"},
}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_close(actual, expected, tolerance):
    """As a whole, and then each element against its own size and a typical one: a norm hides an error at an edge."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert relative_error(a, e) <= tolerance, f"output {index}"
        a, e = a.detach().cpu().double(), e.detach().cpu().double()
        wrong = (a - e).abs() > 2 * tolerance * (e.abs() + e.square().mean().sqrt())
        assert not wrong.any(), f"output {index} at {wrong.nonzero()[0].tolist()}"


def skip_interpreted_bfloat16(device, dtype):
    if dtype == torch.bfloat16 and device.type == "cpu" and uses_triton(device):
        pytest.skip("Triton's interpreter has no true bfloat16")


def with_gradients(function, inputs, seed=1):
    """The output, then each input's gradient for a random projection of it."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return [output, *torch.autograd.grad(output, inputs, weights.to(output))]


def in_float64(tensors):
    return [x.cpu().double() for x in tensors]


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)


def without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def tiny_config(**changes):
    return Config(**{**TINY, "blocks": (1, 1, 1), **changes})


def train(data, out, *more):
    """Trains a tiny model in this process."""
    train_command.main([*flags(TINY), "--data", str(data), "--out", str(out), *map(str, more)])
    return out


def read_json(path):
    return json.loads(path.read_text())


def same_bits(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def torchrun(*args):
    """Runs a script or a module as two processes."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = python(
        *launcher, *args, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result


def image_inputs(device):
    pixels = torch.randint(256, (5, 11, 7, 3), dtype=torch.uint8)
    geometry = torch.tensor([[0, 0, 0, 0, 0, 0, 0], [2, -1, 1, 3, 6, 1, 4], [-3, 2, 0, 0, 11, 6, 7]], dtype=torch.int32)
    colour = torch.eye(3, 4) + torch.randn(3, 3, 4) * 0.3
    return [x.to(device) for x in (pixels, torch.tensor([4, 0, 4]), geometry, colour, torch.rand(2, 3) + 0.2)]


def random_pixels(count):
    return np.random.default_rng(count).integers(256, size=(count, 32, 16, 3), dtype=np.uint8)
