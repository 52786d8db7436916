"""Compiles, for sm_80 and sm_90 and with no GPU, the kernels that the training steps and the public ops launch.

    python -m benchmarks.compile_kernels [--all] [--arch 90] [--precision float16]

Prints a JSON line for one shape of each variant of each kernel, in each of its tiles. With --all, it takes every
shape, for both ResNets and all three precisions, which needs about an hour of one core.
"""

import argparse
import json

import torch
from torch.utils._pytree import tree_map

from mid_fast import ops
from mid_fast.fused import Fused
from mid_fast.ops.kernel_lib.compiling import Buffer, recorded_launches
from mid_fast.settings.config import Config
from mid_fast.training.autotune import Plan
from support.launches import OneTiling, arguments, kernel_name, most_tilings
from support.machine_code import compile_for, machine_code
from support.workload import noise_stepper

PRECISIONS = "bfloat16", "float16", "float32"


def public_ops(precisions):
    for dtype in (getattr(torch, precision) for precision in precisions):
        for cin, size, stride in (3, 7, 2), (128, 3, 1), (128, 3, 2):
            x = torch.zeros(2, cin, 32, 16, dtype=dtype, requires_grad=True)
            bases, coeff = torch.zeros(2, 6, size, size, requires_grad=True), torch.zeros(6, cin, max(cin, 64))
            ops.macd_conv2d(x, bases, coeff, stride, size // 2).sum().backward()
    x = torch.zeros(2, 256, 32, 16, dtype=torch.bfloat16, requires_grad=True)
    ops.batch_norm_act(x, torch.zeros(2, 2, 256), x)[0].sum().backward()


def launches_in(tuner, precisions):
    with recorded_launches() as launches, ops.use_kernels(tuner):
        for backbone in "resnet50", "resnet18":
            for precision in precisions:
                config = Config(backbone=backbone, identities=2, instances=2, precision=precision)
                noise_stepper(config, classes=4, plan=Plan(Fused, tuner)).train_step(0)
        public_ops(precisions if tuner.index else PRECISIONS)  # every precision compiles, at least in one tiling
    return launches


def variant(launch):
    """Which code the launch runs, and on what tile, whatever its sizes."""
    shape, blocks = map(arguments(launch).get, ("shape", "blocks"))
    kinds = tree_map(lambda arg: arg.dtype if isinstance(arg, Buffer) else arg is None, launch.args)
    tile = blocks and (*blocks[:2], blocks.REGISTERS)
    return repr((kernel_name(launch), kinds, shape and (shape.POINTWISE, shape.STRIDE, shape.STACK), tile))


def report(arch, precisions, every_shape):
    compile_for(arch)
    launches = [launch for index in range(most_tilings()) for launch in launches_in(OneTiling(index), precisions)]
    if not every_shape:
        launches = list({variant(launch): launch for launch in launches}.values())
    lines = {}
    for launch, code in zip(launches, machine_code(launches), strict=True):
        constants = {name: str(arguments(launch)[name]) for name in launch.options}
        about = {"kernel": kernel_name(launch), "arch": arch, "variant": variant(launch), "constants": constants}
        lines[json.dumps(about | code._asdict())] = None
    print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--all", action="store_true", help="every shape, and by default every precision")
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS)
    args = parser.parse_args()
    for arch in args.arch:
        report(arch, args.precision or (PRECISIONS if args.all else PRECISIONS[:1]), args.all)
