"""The emulated GPU catches what a real one would refuse or get wrong. Each fault stands beside its correct form."""

import pytest
import torch

from support import emulated_gpu
from support.emulated_gpu import GPUFault
from tests.helpers import ROOT, python

triton = pytest.importorskip("triton")
tl = triton.language


@pytest.fixture
def ones(request):
    if not request.config.getoption("--emulate-gpu"):
        pytest.skip("these faults could crash a real GPU")
    return torch.ones(4, device="cuda")


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return graph, result


@pytest.mark.gpu
def test_host_and_device_tensors_do_not_mix(ones):
    assert (ones + torch.tensor(1.0)).cpu().numpy().tolist() == [2] * 4
    with pytest.raises(GPUFault, match="same device"):
        ones + torch.ones(4)
    with pytest.raises(TypeError, match="cuda:0"):
        ones.numpy()
    assert torch.empty_like(ones).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fault",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu(), lambda x: x.copy_(torch.ones(4), True)],
    ids=["item", "mask", "download", "pageable upload"],
)
def test_a_capture_may_not_synchronize(fault, ones):
    fault(ones)
    with pytest.raises(GPUFault, match="while a stream is capturing"):
        captured(lambda: fault(ones))


@pytest.mark.gpu
def test_a_capture_runs_nothing_and_a_replay_reads_memory_but_not_python(ones):
    factor, pinned = [2], torch.zeros(4).pin_memory()
    graph, result = captured(lambda: ones.add_(pinned.to("cuda", non_blocking=True) + 1) * factor[0])
    assert ones.tolist() == [1] * 4
    factor[0], pinned[:] = 100, 5
    graph.replay()
    assert result.tolist() == [14] * 4


@pytest.mark.gpu
def test_a_graph_may_not_outlive_its_input(ones):
    held = [ones.clone()]
    graph, _ = captured(lambda: held[0] + 1)
    graph.replay()
    held.clear()
    with pytest.raises(GPUFault, match="freed"):
        graph.replay()


@pytest.mark.gpu
def test_autograd_remembers_the_stream_of_the_forward_pass(ones):
    x = ones.requires_grad_()
    captured(lambda: torch.autograd.grad(x.sin().sum(), x))
    made_outside = x.sin().sum()
    with pytest.raises(RuntimeError, match="stream"):
        captured(lambda: torch.autograd.grad(made_outside, x))


@pytest.fixture
def copy_kernel(ones, triton_gpu):
    @triton.jit
    def kernel(x, out, READ_STEP: tl.constexpr, WRITE_STEP: tl.constexpr):
        program, index = tl.program_id(0), tl.arange(0, 2)
        tl.store(out + program * WRITE_STEP + index, tl.load(x + program * READ_STEP + index) * (1 + 3 / 512))

    return kernel[(2,)]


@pytest.mark.gpu
@pytest.mark.h100
def test_a_kernel_keeps_to_its_tensors_and_its_programs_do_not_race(copy_kernel, ones):
    copy_kernel(ones, out := torch.empty_like(ones), 2, 2)
    assert out.tolist() == [1 + 3 / 512] * 4
    for arguments, fault in (
        ((ones, out, 3, 2), "out-of-bounds load"),
        ((ones, out, 2, 3), "out-of-bounds store"),
        ((ones, out, 2, 1), "race"),
        ((ones, ones, 1, 2), "race"),
        ((ones.cpu(), out, 2, 2), "on the host"),
        ((ones.repeat(2)[::2], out, 2, 2), "gaps"),
    ):
        with pytest.raises(Exception, match=fault):
            copy_kernel(*arguments)


@pytest.mark.gpu
@pytest.mark.h100
def test_a_kernel_rounds_to_true_bfloat16(copy_kernel, ones):
    copy_kernel(ones, out := torch.empty_like(ones, dtype=torch.bfloat16), 2, 2)
    assert out.tolist() == [1 + 1 / 128] * 4


def test_an_unknown_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert "not 2.99.0" in emulated_gpu.obstacle()


def test_a_command_runs_on_it(tmp_path):
    if obstacle := emulated_gpu.obstacle():
        pytest.skip(obstacle)
    result = python("-m", "support.emulated_gpu", 75, "mid_fast.train", "--epochs", 1, "--out", tmp_path, cwd=ROOT)
    assert result.returncode == 0 and "on emulated T4, float16" in result.stderr, result.stderr


@pytest.mark.gpu
def test_torch_gets_its_hooks_back_before_python_frees_their_table(ones):
    address = "ctypes.c_void_p.from_address(runtime.hooks_address()).value"
    program = f"""
import atexit, ctypes
from support import emulated_gpu
from support.emulated_gpu import runtime
before = {address}
atexit.register(lambda: print({address} == before))  # the first registered runs last
emulated_gpu.install(75)
print({address} == before)
"""
    assert python("-c", program, cwd=ROOT).stdout.split() == ["False", "True"]


def test_it_knows_nothing_of_the_package():
    assert not any("mid_fast" in path.read_text(encoding="utf-8") for path in ROOT.glob("support/emulated_gpu/*.py"))
