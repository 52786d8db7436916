import os

import pytest
import torch

from mid_fast import _native, ops
from mid_fast.ops.autotune.dispatch import has_triton
from support.launches import OneTiling
from support.trees import write_folders
from tests.helpers import train

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MID_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure():
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


ON_TRITON = "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)


def _triton_device(name):
    """Skips the test unless Triton runs there."""
    pytest.importorskip("triton")
    if name == "interpreter" and torch.cuda.is_available():
        pytest.skip("the GPU runs the kernels")
    if name == "interpreter":
        pytest.importorskip("support.quick_interpreter").install()
    if name == "cuda" and not has_triton(torch.device("cuda")):
        pytest.skip("Triton does not run on this GPU")
    return torch.device("cuda" if name == "cuda" else "cpu")


@pytest.fixture(params=ON_TRITON)
def triton_device(request):
    """For calling launchers directly. The ops take their reference implementations meanwhile."""
    with ops.use_kernels("library"):
        yield _triton_device(request.param)


@pytest.fixture
def triton_gpu():
    return _triton_device("cuda")


@pytest.fixture(params=["library", *ON_TRITON])
def kernel_device(request):
    """Runs the test on the reference implementations, and on Triton in its first tiling: on a GPU or interpreted.

    A GPU that is too old for Triton runs the reference implementations.
    """
    if request.param == "interpreter":
        _triton_device("interpreter")
    device = torch.device("cuda" if request.param == "cuda" else "cpu")
    with ops.use_kernels("library" if request.param == "library" else OneTiling(0)), ops.common.exact_float32(device):
        yield device


@pytest.fixture(params=["avx512", "portable"])
def cpu_loops(request):
    """Runs the test on the C++ loops in AVX-512, if the machine has it, and on those for any other CPU."""
    _native.allow_avx512(request.param == "avx512")
    yield
    _native.allow_avx512(True)


@pytest.fixture(scope="session")
def timm():
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # torchvision does not import beside every build of torch
        pytest.skip(f"needs timm: {error}")
    return timm


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """A small dataset in the folder layout. Tests that change it take a copy."""
    return write_folders(tmp_path_factory.mktemp("data") / "people")


@pytest.fixture(scope="session")
def run(people, tmp_path_factory):
    """A finished run on `people`."""
    return train(people, tmp_path_factory.mktemp("runs") / "run", "--report", "true")
