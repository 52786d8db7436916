import os

import pytest
import torch

from mid_fast import _native, ops
from support.trees import write_folders
from tests.helpers import train

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MID_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["library", pytest.param("cuda", marks=pytest.mark.gpu) if GPU else "interpreter"])
def kernel_device(request):
    """Runs the test on the plain path and on Triton: on a GPU if there is one, else in the interpreter."""
    if request.param != "library":
        pytest.importorskip("triton")
    device = torch.device("cuda" if request.param == "cuda" else "cpu")
    with (
        ops.use_kernels("library" if request.param == "library" else "custom") as tuner,
        ops.common.exact_float32(device),
    ):
        tuner.frozen = True  # the default tiling, untimed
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
