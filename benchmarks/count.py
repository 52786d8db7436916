"""Counts what one bfloat16 ResNet-50 step asks of an H100. It needs no GPU, and times nothing.

    python -m benchmarks.count [--json]

A launch costs 2 µs and the largest of three times: its tensors' bytes at the memory's rate, its arithmetic at the rated
speed and, for our products, its sm_90 instructions at one for each scheduler and cycle. Each takes its best tiling.
"""

import json
import math
import sys
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import torch
import triton
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from triton.compiler import ASTSource

from benchmarks import machine_code
from benchmarks.launches import Buffer, recorded_launches, specialisation
from benchmarks.workload import noise_stepper
from mid_fast.config import Config
from mid_fast.kernels import conv

# The SXM card's data sheet, a second.
BYTES, TENSOR_FLOPS, FLOAT32_FLOPS, INSTRUCTIONS = 3.35e12, 989e12, 67e12, 132 * 4 * 1.98e9
LAUNCH_SECONDS = 2e-6


class Cost(NamedTuple):
    kind: str
    nbytes: int
    arithmetic: float = 0  # seconds
    instructions: float = 0

    @property
    def seconds(self):
        return LAUNCH_SECONDS + max(self.nbytes / BYTES, self.arithmetic, self.instructions)


def _bytes(values):
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tree_leaves(values) if isinstance(t, torch.Tensor))


class TorchLaunches(TorchDispatchMode):
    """Collects the costs of torch's own kernels, including those inside mid_fast's ops."""

    def __init__(self):
        super().__init__()
        self.costs = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "mid_fast":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        if op.namespace == "aten" and not op.is_view and "empty" not in name and name != "_unsafe_view":
            # The fused optimisers return nothing. They write back all that they read but the gradients.
            written = (args[0], args[2:4]) if name.startswith("_fused_") else result
            rule = flop_registry.get(op.overloadpacket)
            flops = rule(*args, **kwargs, out_val=result) if rule else 0
            nbytes = _bytes(written) + _bytes(() if "zeros" in name else args)
            self.costs.append(Cost(f"torch {name}", nbytes, flops / FLOAT32_FLOPS))
        return result


def _trips(launch):
    a = launch.arguments
    if launch.name == "filter_grad_kernel":
        return a["run"] / launch.grid[1] / a["BK"]
    if launch.name == "forward_kernel":
        return math.ceil(a["S"] ** 2 * a["CIN"] / a["BK"])
    return a["S"] ** 2 * a["COUT"] / a["BK"] / a["STRIDE"] ** 2


def _cost(launch, codes):
    a = launch.arguments
    nbytes = sum(value.nbytes for value in a.values() if isinstance(value, Buffer))
    if "PRECISION" not in a:
        return Cost(launch.name, nbytes)
    key = repr((launch.name, specialisation(launch), launch.options))
    if key not in codes:
        source, target = ASTSource(launch.kernel, *specialisation(launch)), machine_code.AbsentCard(90)
        codes[key] = machine_code.read(triton.compile(source, target.get_current_target(), launch.options))
    pixels = a["y" if launch.name == "forward_kernel" else "grad"].nbytes // 2
    warps = math.prod(launch.grid) * launch.options["num_warps"]
    issued = warps * codes[key].instructions([_trips(launch)])
    return Cost(launch.name, nbytes, 2 * pixels * a["S"] ** 2 * a["CIN"] / TENSOR_FLOPS, issued / INSTRUCTIONS)


def count(config):
    stepper, codes, tilings = noise_stepper(config), {}, []
    for index in range(3):
        launchers = conv.conv_forward, conv.conv_input_grad, conv.conv_filter_grad
        patches = [mock.patch.object(launcher, "tiles", launcher.tiles[index:]) for launcher in launchers]
        with patches[0], patches[1], patches[2], recorded_launches() as launches, TorchLaunches() as torchs:
            stepper.step(0)
        tilings.append([_cost(launch, codes) for launch in launches])
        if not index:
            costs = torchs.costs
    return costs + [min(each, key=lambda cost: cost.seconds) for each in zip(*tilings, strict=True)]


def summary(costs):
    return {
        "ms": 1000 * sum(cost.seconds for cost in costs),
        "gigabytes": sum(cost.nbytes for cost in costs) / 1e9,
        "launches": len(costs),
        "bytes_ms": 1000 * sum(cost.nbytes for cost in costs) / BYTES,
        "arithmetic_ms": 1000 * sum(cost.arithmetic for cost in costs),
        "instructions_ms": 1000 * sum(cost.instructions for cost in costs),
    }


if __name__ == "__main__":
    costs, kinds = count(Config(precision="bfloat16", kernels="custom")), defaultdict(list)
    for cost in costs:
        kinds[cost.kind].append(cost)
    rows = sorted(({"kind": kind} | summary(each) for kind, each in kinds.items()), key=lambda row: -row["ms"])
    total = summary(costs)
    table = tabulate([*rows, {"kind": "counted, not timed"} | total], "keys", floatfmt=".3f")
    print(json.dumps(total | {"kinds": rows}) if "--json" in sys.argv else table)
