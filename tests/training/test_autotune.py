"""Autotuning between the fused step and cuDNN's, on the reference implementations and with a made-up clock."""

import pytest
import torch

from mid_fast.fused import Fused
from mid_fast.model.eager import Eager
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.runtime.errors import UserError
from mid_fast.training.autotune import Plan, StepAutotuner, StepCheck
from support.workload import noise_stepper
from tests.helpers import ROOT, python, tiny_config, without_interpreter

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MID_FAST_CACHE", str(tmp_path))


def race(clock, **settings):
    stepper = noise_stepper(tiny_config(backbone="resnet50", blocks=None, height=64, width=32, **settings), classes=6)
    return StepAutotuner(StepCheck(stepper.objective, stepper.feed, stepper.dtype, 1.0), clock)


def winner(fused_seconds, library_seconds, mode="auto", **settings):
    def clock(plan):
        return fused_seconds if plan.backend is Fused else library_seconds

    tuner = Autotuner(mode)
    tuner.on_cpu = False  # the interpreter is too slow for these steps
    return race(clock, **settings).winner(Plan(Fused, tuner))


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


def test_under_custom_the_whole_step_is_checked_but_not_timed(monkeypatch):
    assert winner(None, None, "custom").backend is Fused
    monkeypatch.setattr(Fused, "pooled", lambda self, *args, right=Fused.pooled: right(self, *args).roll(1, 0))
    with pytest.raises(UserError, match="kernel check failed for step"):
        winner(None, None, "custom", identities=2)


def test_a_library_step_that_does_not_fit_leaves_the_fused_one(monkeypatch):
    def run_out(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Eager, "stem", run_out)
    assert winner(2, 1).backend is Fused


@pytest.fixture
def graphs(monkeypatch):
    """The CUDA graphs that are made, each of which says whether it is still held."""
    made = []

    class Watched(torch.cuda.CUDAGraph):
        def __init__(self):
            super().__init__()
            assert not any(earlier.held for earlier in made)  # they share a stream
            self.held = True
            made.append(self)

        def reset(self):
            super().reset()
            self.held = False

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Watched)
    return made


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_gpus_start_leaves_the_state_as_it_was_and_an_error_releases_the_graph(precision, graphs):
    tuner = Autotuner("auto")
    stepper = noise_stepper(tiny_config(backbone="resnet50", precision=precision), "cuda", 6, Plan(Fused, tuner))
    before, scale = {name: tensor.clone() for name, tensor in stepper.tensors().items()}, stepper.loss_scale()
    with pytest.raises(KeyboardInterrupt), stepper.prepared():
        assert [graph.held for graph in graphs] == [False, False, True]  # two were timed
        assert tuner.frozen and tuner.choices and "failed" not in tuner.choices.values()
        assert all(torch.equal(tensor, before[name]) for name, tensor in stepper.tensors().items())
        assert stepper.loss_scale() == scale
        stepper.train_step(0)
        assert not torch.equal(stepper.totals, before["totals"])
        raise KeyboardInterrupt
    assert not graphs[-1].held


COMPILES_AHEAD = """
import torch, triton
from support.absent_gpu import AbsentGPU
from mid_fast import ops
from mid_fast.ops.kernel_lib.compiling import compile_all, recorded_launches
from mid_fast.ops.kernel_lib.launching import Launch, diverted
from mid_fast.ops.autotune.autotuner import Autotuner

def work():
    ops.macd_conv2d(torch.ones(2, 16, 5, 5).half(), torch.ones(2, 3, 3, 3), torch.ones(3, 16, 16), 1, 1)

triton.runtime.driver.set_active(AbsentGPU(90))
tuner = Autotuner("custom", lambda call: 1)
tuner.on_cpu = True
with ops.use_kernels(tuner):
    with recorded_launches() as launches, tuner.dry_run():
        work()
    compile_all(launches)
    triton.knobs.runtime.jit_cache_hook = lambda **missed: print("compiled late")
    with diverted(Launch.compile), tuner.dry_run():
        work()
print(len(launches), tuner.choices)
"""


def test_a_dry_run_compiles_every_tiling_for_the_real_tensors_and_chooses_nothing():
    result = python("-c", COMPILES_AHEAD, cwd=ROOT, env=without_interpreter())
    assert result.stdout == "4 {}\n", result.stderr
