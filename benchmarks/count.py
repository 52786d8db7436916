"""Counts what one bfloat16 ResNet-50 step asks of an H100. It needs no GPU, and times nothing.

    python -m benchmarks.count [--json] [--launches]

A launch costs 2 µs and the largest of four times: its tensors' bytes at the memory's rate; its arithmetic at the rated
speed; and for our GEMMs, the bytes that their tiles move through L2, and their sm_90 instructions at one for each
scheduler and cycle. A GEMM's last wave costs as much as a full one. Each op takes its cheapest tiling.
"""

import argparse
import json
import math
from collections import defaultdict
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.gemms import work_of
from benchmarks.step import TINY
from mid_fast.fused import Fused
from mid_fast.ops.autotune.autotuner import Autotuner, signature
from mid_fast.ops.kernel_lib import hints
from mid_fast.ops.kernel_lib.compiling import Buffer, recorded_launches
from mid_fast.settings.config import Config
from mid_fast.training.autotune import Plan
from support.launches import OneTiling, arguments, kernel_name
from support.machine_code import compile_for, machine_code
from support.workload import noise_stepper

# The SXM GPU's data sheet, a second. Three TF32 products, at half the 16-bit rate, make one of float32.
MULTIPROCESSORS = 132
BYTES, INSTRUCTIONS = 3.35e12, MULTIPROCESSORS * 4 * 1.98e9
L2_BYTES = 7e12  # an estimate, since no data sheet has it
FLOPS = {"16-bit": 989e12, "tf32x3": 989e12 / 6, "float32": 67e12}
LAUNCH_SECONDS = 2e-6
_TENSORS_A_LAUNCH = 48  # torch's _foreach and fused optimiser kernels take from 36 to 64


class Cost(NamedTuple):
    kind: str
    nbytes: float
    arithmetic: float = 0  # seconds
    instructions: float = 0
    detail: str = ""
    l2_bytes: float = 0

    @property
    def times(self):
        return self.nbytes / BYTES, self.l2_bytes / L2_BYTES, self.arithmetic, self.instructions

    @property
    def seconds(self):
        return LAUNCH_SECONDS + max(self.times)


def _bytes(values):
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tree_leaves(values) if isinstance(t, torch.Tensor))


def _laid_out_alike(args):
    """Otherwise torch launches a kernel for each tensor of the lists."""
    rows = zip(*(arg for arg in args[:2] if isinstance(arg, list)), strict=True)
    formats = torch.contiguous_format, torch.channels_last
    return all(any(all(t.is_contiguous(memory_format=layout) for t in row) for layout in formats) for row in rows)


class TorchLaunches(TorchDispatchMode):
    """Collects the costs of the kernels that are not Triton's, including those inside mid_fast's ops."""

    def __init__(self):
        super().__init__()
        self.costs = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "mid_fast":
            if name == "mixup_reward":  # its CUDA kernel, which reads the similarities
                self.costs.append(Cost(name, 4 * (3 * len(args[0])) ** 2))
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if op is torch.ops.aten.matmul.default:
            with self:
                return op.decompose(*args)
        result = op(*args, **kwargs)
        if op.namespace == "aten" and not op.is_view and "empty" not in name and name != "_unsafe_view":
            self.costs += self._costs(op.overloadpacket, args, kwargs, result)
        return result

    @staticmethod
    def _costs(op, args, kwargs, result):
        name, read, written, launches = op.__name__, args, result, 1
        if name.startswith(("_fused_", "_foreach_")):  # in place, on lists
            written = args[0], args[2:4] if name.startswith("_fused_") else ()  # all but the gradients
            launches = math.ceil(len(args[0]) / (_TENSORS_A_LAUNCH if _laid_out_alike(args) else 1))
        if "copy_" in name or "zeros" in name:  # these do not read their first argument
            read = args[1:]
        flops = flop_registry[op](*args, **kwargs, out_val=result) if op in flop_registry else 0
        shapes = str([tuple(t.shape) for t in tree_leaves(args) if isinstance(t, torch.Tensor)][:3])
        return launches * [
            Cost(f"torch {name}", _bytes((read, written)) / launches, flops / FLOPS["float32"], 0, shapes)
        ]


class EveryTiling(OneTiling):
    """Runs each op in all its tilings, and keeps their launches apart."""

    def __init__(self):
        super().__init__(0)
        self.calls = {}

    def call(self, candidates, args):
        tilings = self.calls[signature(candidates.name, args)] = []
        for tiling in candidates.tilings:
            with recorded_launches() as launches, hints.ignored():
                result = tiling(*args)
            tilings.append(launches)
        return result


def _buffer_bytes(values):
    buffers = {(leaf.address, leaf.nbytes) for leaf in tree_leaves(values) if isinstance(leaf, Buffer)}
    return sum(nbytes for _, nbytes in buffers)


def _cost(launch, code):
    kind, named = kernel_name(launch), arguments(launch)
    nbytes = _buffer_bytes(launch.args)
    if not (work := work_of(kind, named, launch.grid)):
        return Cost(kind, nbytes, detail=f"grid {launch.grid}")
    if not code:
        return Cost(kind, nbytes, work.flops / FLOPS[work.rate])
    (m, n, k), warps, programs = named["blocks"][:3], named["num_warps"], math.prod(launch.grid)
    waves = math.ceil(programs / MULTIPROCESSORS) * MULTIPROCESSORS / programs  # what idle multiprocessors add
    products = m * (work.depth or n * k) * work.trips * (3 if work.rate == "tf32x3" else 1)
    issued = programs * warps * code.instructions(products / warps)
    loaded = programs * work.trips * (work.loaded or (m + n) * k) * work.operands[0].dtype.itemsize
    sizes = " + ".join(str(stretch.instructions) for stretch in (code.straight, *code.loops))
    detail = (
        f"{work.detail}, grid {launch.grid} of {m}×{n}×{k}/{warps}: {sizes} instructions, {code.registers} registers"
    )
    times = waves * work.flops / FLOPS[work.rate], waves * issued / INSTRUCTIONS
    return Cost(kind, nbytes, *times, detail, loaded + nbytes - _buffer_bytes(work.operands))


def _costs(launches):
    """By each launch's identity."""
    gemms = [launch for launch in launches if "blocks" in launch.options]
    codes = dict(zip(map(id, gemms), machine_code(gemms), strict=True))
    return {id(launch): _cost(launch, codes.get(id(launch))) for launch in launches}


def _cheapest_tilings(config):
    """As a tuner's choices. Of tilings that take the same time, the one with the least L2 traffic."""
    noise_stepper(config, plan=Plan(Fused, tuner := EveryTiling())).train_step(0)
    costs = _costs([launch for tilings in tuner.calls.values() for tiling in tilings for launch in tiling])

    def price(tiling):
        return [sum(getattr(costs[id(launch)], name) for launch in tiling) for name in ("seconds", "l2_bytes")]

    return {key: min(range(len(each)), key=lambda index: price(each[index])) for key, each in tuner.calls.items()}


def count(config):
    """The cost of every launch of a step."""
    compile_for(90)
    tuner = Autotuner("custom")
    tuner.choices, tuner.on_cpu = _cheapest_tilings(config), True
    stepper = noise_stepper(config, plan=Plan(Fused, tuner))
    with recorded_launches() as launches, TorchLaunches() as others:
        stepper.train_step(0)
    return [*_costs(launches).values(), *others.costs]


def summary(costs):
    floor = sum(max(cost.nbytes / BYTES, cost.arithmetic) for cost in costs)
    return {
        "ms": 1000 * sum(cost.seconds for cost in costs),
        "gigabytes": sum(cost.nbytes for cost in costs) / 1e9,
        "l2_gigabytes": sum(cost.l2_bytes for cost in costs) / 1e9,
        "launches": len(costs),
        "bytes_ms": 1000 * sum(cost.nbytes for cost in costs) / BYTES,
        "l2_ms": 1000 * sum(cost.l2_bytes for cost in costs) / L2_BYTES,
        "arithmetic_ms": 1000 * sum(cost.arithmetic for cost in costs),
        "instructions_ms": 1000 * sum(cost.instructions for cost in costs),
        "instruction_share": sum(cost.instructions for cost in costs) / floor,  # of the larger of the other two
    }


def report(costs):
    """The totals, and under `kinds` the same for each kind of launch, costliest first."""
    kinds = defaultdict(list)
    for cost in costs:
        kinds[cost.kind].append(cost)
    rows = sorted(({"kind": kind} | summary(each) for kind, each in kinds.items()), key=lambda row: -row["ms"])
    return summary(costs) | {"kinds": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument("--launches", action="store_true", help="list every launch first, in µs")
    parser.add_argument("--tiny", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    costs = count(Config(precision="bfloat16", weights="random", **(TINY if args.tiny else {})))
    if args.launches:
        rows = [(cost.kind, *(1e6 * seconds for seconds in cost.times), cost.detail) for cost in costs]
        print(tabulate(rows, ["kind", "bytes", "L2", "arithmetic", "instructions", ""], floatfmt=".1f"))
    total = report(costs)
    if args.json:
        print(json.dumps(total))
    else:
        print(tabulate([*total.pop("kinds"), {"kind": "all: counted, not timed"} | total], "keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
