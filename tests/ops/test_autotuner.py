"""The `kernels` setting, with made-up kernels and a made-up clock; and that the real kernels compile."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mid_fast.ops import native, ranking, reward
from mid_fast.ops.autotune import cache, dispatch
from mid_fast.ops.autotune.autotuner import Autotuner, Candidates
from mid_fast.ops.autotune.tolerances import close
from mid_fast.ops.common import exact_float32
from mid_fast.runtime.errors import UserError
from support import emulated_gpu
from tests.helpers import ROOT, TINY, flags, python, without_interpreter

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MID_FAST_CACHE", str(tmp_path))


def candidates(mode, library_time, tile_times, factor=2):
    """Calls a doubling op, and returns the tuner, what ran last and how many timings were made."""
    ran, timed = [], []

    def double(x):
        ran.append(("library", library_time))
        return 2 * x

    def kernel(x, seconds):
        ran.append(("triton", seconds))
        return factor * x

    def check(result, x):
        yield close("the output", result, 2 * x.double(), 0.0)

    def clock(call):
        timed.append(call())
        return ran[-1][1]

    tuner, tilings = Autotuner(mode, clock), [partial(kernel, seconds=seconds) for seconds in tile_times]
    assert tuner.call(Candidates("double", double, tilings, check), (torch.ones(3),)).tolist() == [2, 2, 2]
    return tuner, ran[-1], len(timed)


def test_the_fastest_is_kept_and_remembered():
    assert candidates("auto", 2, [3, 1])[1:] == (("triton", 1), 3)
    assert candidates("auto", 2, [3, 1])[1:] == (("triton", 1), 0)


def test_choices_made_with_tf32_do_not_serve_without_it():
    assert candidates("auto", 2, [1])[2] == 2
    with exact_float32(torch.device("cuda")):
        assert candidates("auto", 2, [1])[2] == 2


def test_parallel_jobs_keep_each_others_choices():
    job = "import sys, torch; from mid_fast.ops.autotune.cache import remember\n"
    job += "for n in range(40): remember('auto', torch.device('cpu'), sys.argv[1] + str(n), n)"
    with ThreadPoolExecutor() as pool:
        assert [result.returncode for result in pool.map(lambda name: python("-c", job, name), "ab")] == [0, 0]
    assert all(cache.recall("auto", torch.device("cpu"), f"{name}{n}") == n for name in "ab" for n in range(40))


def test_auto_prefers_a_faster_library_and_custom_does_not():
    assert candidates("auto", 1, [3, 2])[1] == ("library", 1)
    assert candidates("custom", 1, [3, 2])[1] == ("triton", 2)


@pytest.mark.parametrize("factor", [2.02, float("nan"), None])
def test_a_wrong_or_broken_kernel_is_reported_and_not_used(factor, caplog):
    tuner, ran, _ = candidates("auto", 5, [1], factor)
    assert ran[0] == "library"
    assert "KERNEL CHECK FAILED" in caplog.text
    assert "1 failed" in tuner.summary()
    with pytest.raises(UserError, match="kernel check failed for double"):
        candidates("custom", 5, [1], factor)


def test_a_build_that_cannot_run_cuda_says_so(caplog, monkeypatch):
    monkeypatch.setattr(native, "cuda_obstacle", lambda: "this build has no CUDA kernels")
    assert not native._usable.__wrapped__(torch.device("cpu"))
    assert "no CUDA kernels" in caplog.text


@pytest.mark.parametrize("op", [ranking, reward], ids=["rank_metrics", "mixup_reward"])
def test_a_cuda_kernel_that_disagrees_with_the_cpu_is_reported_and_not_used(op, caplog, monkeypatch):
    def off_by_a_little(*args, right=op._count):
        calls.append(result := right(*args))
        tree_leaves(result)[0][-1] += 1e-3 * (len(calls) % 2)  # the first of two calls stands for the GPU's
        return result

    def serves(mode):
        with dispatch.use_kernels(mode):
            return native.serves("op", torch.device("cuda"), lambda device: op._beside_the_cpu(torch.device("cpu")))

    calls = []
    monkeypatch.setattr(native, "_usable", lambda device: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert serves("custom")
    monkeypatch.setattr(op, "_count", off_by_a_little)
    assert not serves("auto") and "KERNEL CHECK FAILED" in caplog.text
    with pytest.raises(UserError, match="kernel check failed"):
        serves("custom")


WITHOUT_TRITON = """
import sys, torch
from support import emulated_gpu
emulated_gpu.install(90)
import triton
from mid_fast import train
triton.runtime.driver.set_active(None)  # so that it looks for a driver, and finds none
train.main(sys.argv[1:])
"""


def test_where_triton_cannot_start_auto_says_so_and_trains_on_cudnn(people, tmp_path):
    if obstacle := emulated_gpu.obstacle():
        pytest.skip(obstacle)
    result = python("-c", WITHOUT_TRITON, *flags(TINY | {"device": "cuda", "data": people, "out": tmp_path}), cwd=ROOT)
    assert result.returncode == 0 and (tmp_path / "metrics.json").exists(), result.stderr
    assert result.stderr.count("Triton cannot start") == 1 and "Traceback" not in result.stderr


@pytest.mark.parametrize("arch", [80, 90])
def test_every_tiling_compiles_for_the_tensor_cores_with_no_spill_and_no_serialised_wgmma(arch):
    result = python("-m", "benchmarks.compile_kernels", "--arch", arch, env=without_interpreter(), cwd=ROOT)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "mid_fast").rglob("*.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(
        re.findall(r"^def ([a-z]\w+)_kernel\(", sources, re.MULTILINE)
    )
    for kernel in kernels:
        assert kernel["spills"] == 0 and not kernel["serialised"], kernel
        assert kernel["shared_bytes"] <= {80: 99, 90: 227}[kernel["arch"]] * 1024, kernel  # the least such a GPU has
        if "blocks" in kernel["constants"]:
            assert kernel["tensor_cores"] == {80: "mma", 90: "wgmma"}[kernel["arch"]], kernel


SERIALISED = """
import torch, triton, triton.language as tl
from support.machine_code import compile_for, machine_code
from mid_fast.ops.kernel_lib.compiling import recorded_launches
from mid_fast.ops.kernel_lib.launching import launch

@triton.jit
def kernel(x, out, count, RAGGED_TRIP_FIRST: tl.constexpr):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    if RAGGED_TRIP_FIRST:
        if count % 64 > 0:
            total = tl.dot(tl.load(x + tile, tile < count, 0.0), tl.load(x + 4096 + tile), total)
    for trip in range(count):
        total = tl.dot(tl.load(x + trip * 8192 + tile), tl.load(x + trip * 8192 + 4096 + tile), total)
    tl.store(out + tile, total)

compile_for(90)
triton.knobs.nvidia.dump_ptxas_log = True
for ragged in False, True:
    with recorded_launches() as launches:
        launch(kernel, (1,), torch.empty(16).half(), torch.empty(16), 7, RAGGED_TRIP_FIRST=ragged)
    print("verdict", machine_code(launches)[0].serialised)
"""


def test_serialised_wgmma_is_found_where_ptxas_warns_of_it(tmp_path):
    (script := tmp_path / "script.py").write_text(SERIALISED)
    result = python(script, env=without_interpreter() | {"PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(tmp_path)})
    found = re.findall(r"are serialized|verdict \w+", result.stdout)
    assert found == ["verdict False", "are serialized", "verdict True"], result.stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_source_compiles_without_spills(tmp_path):
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90)]
    command = ["nvcc", "-std=c++17", "-Xptxas=-v", *targets, "-c", ROOT / "csrc/rank_cuda.cu", "-o", tmp_path / "o"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert report.count("spill stores") == report.count(" 0 bytes spill stores") >= 10


def test_a_warps_logic_agrees_with_the_cpus(tmp_path):
    sources = ROOT / "tests/warp_emulation.cpp", ROOT / "csrc/rank_cpu.cpp", ROOT / "csrc/reward_cpu.cpp"
    subprocess.run(["c++", "-std=c++20", "-O1", "-pthread", *sources, "-o", tmp_path / "warp"], check=True)
    assert subprocess.check_output(tmp_path / "warp", text=True, timeout=120) == "148 compared, 0 wrong\n"
