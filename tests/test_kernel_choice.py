"""The `kernels` setting, with made-up kernels and a made-up clock; and that the real kernels compile."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from mid_fast import ops
from mid_fast.errors import UserError
from mid_fast.ops import native, tuning
from mid_fast.ops.tuning import Tuner
from tests.helpers import ROOT, python, with_gradients
from tests.test_fused_ops import chain_inputs, fused_chain

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MID_FAST_CACHE", str(tmp_path))


def contest(mode, library_time, tile_times, factor=2):
    """Calls a doubling op, and returns the tuner, what ran last and how many timings were made."""
    ran, timed = [], []

    def double(x):
        ran.append(("library", library_time))
        return 2 * x

    def kernel(x, tile):
        ran.append(("triton", tile))
        return factor * x

    def clock(call):
        timed.append(call())
        return ran[-1][1]

    kernel.tiles = tile_times
    tuner = Tuner(mode, clock)
    assert tuner.call(double, kernel, (torch.ones(3),)).tolist() == [2, 2, 2]
    return tuner, ran[-1], len(timed)


def test_the_fastest_is_kept_and_remembered():
    assert contest("auto", 2, [3, 1])[1:] == (("triton", 1), 3)
    tuning._remembered.cache_clear()
    assert contest("auto", 2, [3, 1])[1:] == (("triton", 1), 0)


def test_auto_prefers_a_faster_library_and_custom_does_not():
    assert contest("auto", 1, [3, 2])[1] == ("library", 1)
    assert contest("custom", 1, [3, 2])[1] == ("triton", 2)


@pytest.mark.parametrize("factor", [2.02, float("nan"), None])
def test_a_wrong_or_broken_kernel_is_reported_and_not_used(factor, caplog):
    tuner, ran, _ = contest("auto", 5, [1], factor)
    assert ran[0] == "library"
    assert "KERNEL CHECK FAILED" in caplog.text
    assert "1 failed" in tuner.summary()
    with pytest.raises(UserError, match="kernel check failed for double"):
        contest("custom", 5, [1], factor)


def test_the_real_kernels_pass_the_check(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    with ops.use_kernels(Tuner("custom", lambda call: 1)) as tuner:
        with_gradients(fused_chain, chain_inputs(device, torch.float16, 1, False))
    assert len(tuner.choices) > 20
    assert set(tuner.choices.values()) == {0}


def test_a_build_that_cannot_run_cuda_says_so(caplog, monkeypatch):
    monkeypatch.setattr(native, "cuda_obstacle", lambda: "this build has no CUDA kernels")
    assert not native._usable.__wrapped__(torch.device("cpu"))
    assert "no CUDA kernels" in caplog.text


def test_a_gpu_without_a_c_compiler_says_what_to_install(caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert ops.dispatch.has_triton.__wrapped__(torch.device("cuda"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert not ops.dispatch.has_triton.__wrapped__(torch.device("cuda"))
    assert "apt install gcc" in caplog.text


def without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def test_triton_kernels_compile_with_tensor_cores_and_no_spills():
    result = python("-m", "benchmarks.compile_kernels", env=without_interpreter(), cwd=ROOT)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert len({kernel["kernel"] for kernel in kernels}) == 17
    for kernel in kernels:
        assert kernel["spills"] == 0, kernel
        assert kernel["shared_bytes"] <= {80: 99, 90: 227}[kernel["arch"]] * 1024, kernel  # the least such a card has
        if "PRECISION" in kernel["constants"]:
            assert kernel["tensor_cores"] == {80: "mma", 90: "wgmma"}[kernel["arch"]], kernel


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_source_compiles_without_spills(tmp_path):
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90)]
    command = ["nvcc", "-std=c++17", "-Xptxas=-v", *targets, "-c", ROOT / "csrc/rank_cuda.cu", "-o", tmp_path / "o"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert report.count("spill stores") == report.count(" 0 bytes spill stores") >= 10


def test_a_warps_logic_agrees_with_the_cpus(tmp_path):
    sources = ROOT / "tests/warp_emulation.cpp", ROOT / "csrc/rank_cpu.cpp"
    subprocess.run(["c++", "-std=c++20", "-O1", "-pthread", *sources, "-o", tmp_path / "warp"], check=True)
    assert subprocess.check_output(tmp_path / "warp", text=True, timeout=120) == "148 compared, 0 wrong\n"
