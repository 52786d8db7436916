"""The whole training step: ResNet-50 with sampling, augmentation, the agent and both optimisers.

    python -m benchmarks.step [--profile] [--contenders ...] [--height 384 --width 192] [--identities 6 --instances 8]

Each contender runs in a process of its own, so that its start-up time and peak memory are its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter

STARTED = time.perf_counter()
CONTENDERS = "auto", "custom", "stock", "stock-compiled", "literal"
SHAPE = {"height": 288, "width": 144, "identities": 8, "instances": 4}
# A rehearsal's settings, which take seconds on a CPU. Its times mean nothing.
TINY = {"blocks": (1, 1), "channels": 8, "embedding": 8, "agent_channels": 8, "height": 32, "width": 16, "pad": 1}
_PROFILED_STEPS = 3


def _stepper(name, settings, tiny):
    from benchmarks.baselines import baseline_stepper
    from mid_fast.runtime import hardware
    from mid_fast.settings.config import Config
    from support.workload import noise_stepper

    hardware.keep_freed_memory()
    device, settings = hardware.pick_device(), settings | (TINY if tiny else {}) | {"weights": "random"}
    if name in ("auto", "custom"):
        return noise_stepper(Config(**settings, kernels=name), device)
    return baseline_stepper(name, Config(**settings), device, "aot_eager" if tiny else "inductor")


def _seconds_a_step(stepper, steps):
    start = time.perf_counter()
    for number in range(steps):
        stepper.train_step(number)
    stepper.totals.cpu()
    return (time.perf_counter() - start) / steps


def _profile(stepper):
    """Each kernel's milliseconds in a step; on a CPU, each op's."""
    import torch

    gpu, times = stepper.device.type == "cuda", Counter()
    steps = _PROFILED_STEPS if gpu else 1
    with torch.profiler.profile() as profiler:
        _seconds_a_step(stepper, steps)
    for event in profiler.key_averages():
        if not gpu or (event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation):
            times[event.key] += (event.self_device_time_total if gpu else event.self_cpu_time_total) / 1000 / steps
    return dict(times.most_common())


def time_contender(name, shape, profile=False, tiny=False):
    import torch

    from mid_fast.runtime import hardware

    stepper = _stepper(name, shape, tiny)
    gpu = stepper.device.type == "cuda"
    with stepper.prepared():
        _seconds_a_step(stepper, 1)
        ready = time.perf_counter() - STARTED
        times = [_seconds_a_step(stepper, 20 if gpu else 1) for _ in range(5 if gpu else 2)]
        kernels = {"kernels": _profile(stepper)} if profile else {}
    peak = hardware.peak_memory(stepper.device)
    if gpu:  # a replay allocates nothing, so this is one more step, launch by launch
        torch.cuda.reset_peak_memory_stats()
        stepper.forward_backward(stepper.plan)
        peak = torch.cuda.max_memory_allocated()
    return {
        "contender": name,
        "backend": type(stepper.plan.backend()).__name__,
        "ms a step": round(1000 * statistics.median(times), 2),
        "peak GiB": round(peak / 2**30, 2),
        "s to first step's end": round(ready, 1),
        "hardware": f"{hardware.describe(stepper.device)}, {str(stepper.dtype).removeprefix('torch.')}",
    } | kernels


def command(name, *flags):
    """Prints that contender's result as a last line of JSON."""
    return [sys.executable, "-m", "benchmarks.step", *flags, "--only", name]


def table(rows):
    from tabulate import tabulate

    ratios = {"time / first": "ms a step", "memory / first": "peak GiB"}
    rows = [row | {name: row[key] / rows[0][key] for name, key in ratios.items()} for row in rows]
    return tabulate([{k: v for k, v in row.items() if k != "kernels"} for row in rows], "keys", floatfmt=".2f")


def compare(contenders, shape=SHAPE, profile=False):
    from tabulate import tabulate

    flags = [f"--{name}={value}" for name, value in shape.items()] + ["--profile"] * profile
    rows = [json.loads(subprocess.check_output(command(name, *flags)).splitlines()[-1]) for name in contenders]
    profiles = [
        tabulate([(key[:80], ms) for key, ms in row["kernels"].items()][:25], [row["contender"], "ms"], floatfmt=".3f")
        for row in rows
        if profile
    ]
    return "\n\n".join([*profiles, f"The step at {shape}\n{table(rows)}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--profile", action="store_true", help="print each contender's time by kernel")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--tiny", action="store_true", help=argparse.SUPPRESS)
    for name, default in SHAPE.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in SHAPE}
    print(
        json.dumps(time_contender(args.only, shape, args.profile, args.tiny))
        if args.only
        else compare(args.contenders, shape, args.profile)
    )
