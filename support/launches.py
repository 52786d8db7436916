"""What a GPU would be asked to run, found without one."""

from torch.utils._pytree import tree_map

from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.ops.autotune.dispatch import KERNEL_OPS


class OneTiling(Autotuner):
    """Sends every op to its launcher, CPU tensors too, in the tiling of that index or else in its last."""

    def __init__(self, index):
        super().__init__("custom")
        self.index, self.on_cpu = index, True

    def call(self, candidates, args):
        return candidates.tilings[min(self.index, len(candidates.tilings) - 1)](*args)


def most_tilings():
    return max(len(op.candidates.tilings) for op in KERNEL_OPS.values())


def kernel_name(launch):
    return launch.kernel.fn.__name__.removesuffix("_kernel")


def arguments(launch):
    """By name, with the compile-time constants and Triton's options."""
    named = dict(zip(launch.kernel.arg_names, launch.args, strict=False))
    return named | tree_map(lambda value: getattr(value, "value", value), launch.options)
