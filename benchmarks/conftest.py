"""Each benchmark times one contender. Those of a group are compared with its first, which is mid_fast."""

import itertools
import os
import platform
import tracemalloc
from collections import defaultdict, deque
from contextlib import ExitStack

import pytest
import torch
import torch._dynamo  # now, or an op's first call would be charged the memory of importing it
from tabulate import tabulate

from mid_fast.runtime import hardware
from mid_fast.training.graphs import captured

ROWS = defaultdict(list)
NOTES = []
_CPU = torch.device("cpu")


def pytest_configure():
    hardware.keep_freed_memory()  # for every contender alike
    torch.backends.cudnn.benchmark = True


@pytest.fixture(scope="session", autouse=True)
def private_image_cache(tmp_path_factory):
    if not torch.cuda.is_available():  # a GPU keeps its kernel choices, which take minutes to make
        os.environ["MID_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def note():
    """Adds text to the end of the report."""
    return NOTES.append


def _peak_bytes(function, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()  # sees NumPy's arrays; the profiler sees torch's
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return arrays + max(itertools.accumulate((event.nbytes() for event in events), initial=0))


@pytest.fixture
def graphs():
    with ExitStack() as held:
        yield held


@pytest.fixture
def measure(benchmark, graphs):
    def run(group, contender, function, rounds=7, device=_CPU, memory=True, warm=True, graph=True):
        """On a GPU the function is replayed as a CUDA graph, unless `graph` is off: then it must wait by itself."""
        if warm and device.type == "cuda":
            function()  # tunes
        peak = _peak_bytes(function, device) / 2**20 if memory else None
        timed, repeats = function, 1
        if device.type == "cuda" and graph:
            repeats = 20
            (replay,) = graphs.enter_context(captured(lambda _: deque((function() for _ in range(repeats)), 0)))

            def timed():
                replay()
                torch.cuda.synchronize()

        benchmark.group = group
        benchmark.extra_info.update(peak_mib=peak, hardware=hardware.describe(device), calls_in_a_round=repeats)
        benchmark.pedantic(timed, rounds=rounds, warmup_rounds=int(warm and not memory))
        if benchmark.stats:
            ROWS[group].append((contender, benchmark.stats["median"] / repeats, peak, hardware.describe(device)))

    return run


def pytest_terminal_summary(terminalreporter):
    table = [
        [
            group if index == 0 else "",
            name,
            f"{1000 * seconds:,.3f}",
            f"{seconds / rows[0][1]:.2f}",
            peak and f"{peak:,.1f}",
            where,
        ]
        for group, rows in ROWS.items()
        for index, (name, seconds, peak, where) in enumerate(rows)
    ]
    terminalreporter.section(f"mid_fast on {platform.machine()}, torch {torch.__version__}")
    headings = "case", "contender", "median ms", "time / first", "peak MiB", "hardware"
    terminalreporter.line("\n\n".join([tabulate(table, headings, disable_numparse=True), *NOTES]))
