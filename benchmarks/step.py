"""The whole training step: ResNet-50 with sampling, augmentation, the agent and both optimisers.

    python -m benchmarks.step [--profile] [--contenders ...] [--height 384 --width 192] [--identities 6 --instances 8]

Each contender runs in a process of its own, so that its start-up time and peak memory are its own.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import replace

STARTED = time.perf_counter()
CONTENDERS = "auto", "custom", "stock", "stock-compiled", "literal"
SHAPE = {"height": 288, "width": 144, "identities": 8, "instances": 4}


def time_contender(name, shape, profile):
    import torch

    from benchmarks.baselines import baseline_stepper
    from benchmarks.workload import noise_stepper
    from mid_fast import hardware
    from mid_fast.config import Config

    hardware.keep_freed_memory()
    device, config = hardware.pick_device(), Config(**shape)
    gpu = device.type == "cuda"
    if name in ("auto", "custom"):
        stepper = noise_stepper(replace(config, kernels=name), device)
    else:
        stepper = baseline_stepper(name, config, device)
    with stepper.prepared():

        def seconds_a_step(steps):
            start = time.perf_counter()
            for number in range(steps):
                stepper.step(number)
            stepper.totals.cpu()
            return (time.perf_counter() - start) / steps

        seconds_a_step(1)
        ready = time.perf_counter() - STARTED
        times = [seconds_a_step(20 if gpu else 1) for _ in range(5 if gpu else 2)]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if gpu:  # a replay allocates nothing, so this is one step before capture, once the tuning is over
            torch.cuda.reset_peak_memory_stats()
            stepper.compute(stepper.route)
            peak = torch.cuda.max_memory_allocated()
        if profile:
            with torch.profiler.profile() as profiler:
                seconds_a_step(1)
            order = "self_device_time_total" if gpu else "self_cpu_time_total"
            print(profiler.key_averages().table(order, row_limit=25), file=sys.stderr)
    return {
        "contender": name,
        "ms a step": round(1000 * statistics.median(times), 2),
        "peak GiB": round(peak / 2**30, 2),
        "s to first step's end": round(ready, 1),
        "hardware": f"{hardware.describe(device)}, {str(stepper.dtype).removeprefix('torch.')}",
    }


def compare(contenders, shape=SHAPE, profile=False):
    from tabulate import tabulate

    flags = [f"--{name}={value}" for name, value in shape.items()] + ["--profile"] * profile
    command = [sys.executable, "-m", "benchmarks.step", *flags, "--only"]
    rows = [json.loads(subprocess.check_output([*command, name]).splitlines()[-1]) for name in contenders]
    rows = [row | {"time / first": round(row["ms a step"] / rows[0]["ms a step"], 2)} for row in rows]
    return f"The step at {shape}\n{tabulate(rows, 'keys', floatfmt='.2f')}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--profile", action="store_true", help="print each contender's time by kernel")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    for name, default in SHAPE.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in SHAPE}
    print(
        json.dumps(time_contender(args.only, shape, args.profile))
        if args.only
        else compare(args.contenders, shape, args.profile)
    )
