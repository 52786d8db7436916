"""The race between the fused step and the library's, on the plain ops and with a made-up clock."""

import pytest
import torch

from benchmarks.workload import noise_stepper
from mid_fast.model.backends.eager import Eager
from mid_fast.model.backends.fused import Fused
from mid_fast.ops.choice.tuner import Tuner
from mid_fast.training.routes import Race, Route, library_route
from tests.helpers import tiny_config

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MID_FAST_CACHE", str(tmp_path))


def race(clock, **settings):
    stepper = noise_stepper(tiny_config(backbone="resnet50", blocks=None, height=64, width=32, **settings), classes=6)
    return Race(stepper.objective, stepper.feed, stepper.dtype, 1.0, clock)


def winner(fused_seconds, library_seconds, mode="auto", **settings):
    def clock(route):
        return fused_seconds if route.backend is Fused else library_seconds

    return race(clock, **settings).winner(Route(Fused, Tuner(mode)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_faster_whole_step_is_kept_and_remembered(precision):
    assert winner(1, 2, precision=precision).backend is Fused
    assert winner(None, None, precision=precision).backend is Fused
    slower = winner(2, 1, precision=precision, identities=2)
    assert (slower.backend, slower.tuner.mode) == (Eager, "library")
    assert winner(None, None, precision=precision, identities=2).backend is Eager


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["loss", "gradient", "nan"])
def test_a_fused_step_that_disagrees_is_reported_and_not_used(fault, precision, monkeypatch, caplog):
    def pooled(self, *args, right=Fused.pooled):
        x = right(self, *args)
        return {"loss": x.roll(1, 0), "gradient": 2 * x - x.detach(), "nan": x * torch.nan}[fault]

    with monkeypatch.context() as patch:
        patch.setattr(Fused, "pooled", pooled)
        assert winner(1, 2, precision=precision).backend is Eager
    assert "KERNEL CHECK FAILED" in caplog.text
    assert winner(1, 2, precision=precision).backend is Fused  # a failure is not remembered


def test_a_library_step_that_does_not_fit_leaves_the_fused_one(monkeypatch):
    def run_out(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Eager, "stem", run_out)
    assert winner(2, 1).backend is Fused


def test_timing_a_step_can_be_undone():
    stepper = noise_stepper(tiny_config(), classes=6)
    before = {name: tensor.clone() for name, tensor in stepper.tensors().items()}
    assert stepper.seconds_a_step(library_route()) > 0
    assert not all(torch.equal(tensor, before[name]) for name, tensor in stepper.tensors().items())
    stepper.restore(before, {})
    stepper.step(0)
    fresh = noise_stepper(tiny_config(), classes=6)
    fresh.step(0)
    assert all(map(torch.equal, stepper.tensors().values(), fresh.tensors().values()))
