import subprocess
import sys

import pytest
import torch

from benchmarks.step import CONTENDERS, SHAPE, compare
from mid_fast.training import resolving
from support.workload import noise_feed


def test_step(device, note):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the step runs on the GPU where there is one")
    note(compare([name for name in CONTENDERS if name != "custom" or device.type == "cuda"]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("change", [{"height": 384, "width": 192}, {"identities": 6, "instances": 8}], ids=str)
def test_step_at_other_shapes(change, note):
    """Not marked `gpu`: each shape is tuned and compiled anew, which the short GPU run has no time for."""
    note(compare(CONTENDERS, SHAPE | change))


def test_count(note):
    note(subprocess.check_output([sys.executable, "-m", "benchmarks.count"], text=True))


@pytest.mark.parametrize("recipe", ["sysu", "sysu_plus"])
def test_augmentation(recipe, measure):
    feed, _ = noise_feed(resolving.resolve([recipe], {"data": "unused"})[1], "cpu")
    measure("sampling and augmenting a batch", recipe, lambda: (feed.load(1), feed.inputs(torch.float32)), 15)
