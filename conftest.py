"""Shared by tests/ and benchmarks/: `-m gpu` selects everything that needs a GPU, real or emulated."""

import pytest
import torch

from support import emulated_gpu

_WHY_NO_GPU = pytest.StashKey[str]()


def pytest_addoption(parser):
    meaning = "run the tests marked gpu on an emulated T4 (75) or H100 (90); use it with -m gpu"
    parser.addoption("--emulate-gpu", type=int, choices=emulated_gpu.ARCHITECTURES, help=meaning)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if not config.option.numprocesses:
        config.option.dist = "no"  # pyproject.toml's --dist would make pytest-benchmark switch itself off
    arch = config.getoption("--emulate-gpu")
    if arch and (obstacle := emulated_gpu.obstacle()):
        config.stash[_WHY_NO_GPU] = obstacle
    elif arch:
        emulated_gpu.install(arch)
        from mid_fast.ops import native

        native.call, native.cuda_obstacle = emulated_gpu.on_host(native.call), lambda: ""
    elif not torch.cuda.is_available():
        config.stash[_WHY_NO_GPU] = "needs a GPU, or --emulate-gpu"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    emulated = item.config.getoption("--emulate-gpu")
    if item.get_closest_marker("gpu"):
        if reason := item.config.stash.get(_WHY_NO_GPU, None):
            pytest.skip(reason)
    elif emulated:
        pytest.skip("--emulate-gpu is for the tests marked gpu")
    if emulated and (marker := item.get_closest_marker("real_gpu")) and item.get_closest_marker("gpu"):
        pytest.skip(f"the emulated GPU has no {marker.args[0]}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
