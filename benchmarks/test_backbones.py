"""What decomposing one of timm's CNNs costs: a whole step, beside the same network undecomposed on the same images."""

import statistics
import time

import pytest

from mid_fast.settings.config import Config
from support.workload import noise_stepper

pytest.importorskip("timm")


@pytest.mark.parametrize("norm", ["own", "shared"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_100", "efficientnet_b0", "convnext_atto"])
def test_a_decomposed_step(name, norm, device, note):
    """The two take turns, so that a drift in the machine's speed reaches both."""
    settings = {
        "backbone": f"timm/{name}",
        "weights": "random",
        "norm": norm,
        "height": 192,
        "width": 96,
        "graph": False,
    }
    steppers = [noise_stepper(Config(**settings, instances=2, n_d=n_d), device) for n_d in (3, 0)]
    times = [[], []]
    for number in range(6):  # on a GPU, the first checks and times the kernels
        for stepper, seconds in zip(steppers, times, strict=True):
            started = time.perf_counter()
            stepper.train_step(number)
            stepper.totals.cpu()
            seconds.append(time.perf_counter() - started)
    decomposed, plain = (1000 * statistics.median(seconds[1:]) for seconds in times)
    times = f"{decomposed:.0f} ms, undecomposed {plain:.0f}"
    note(f"timm/{name}, {norm} norms ({device}): {times}, which is {decomposed / plain:.2f}×")
