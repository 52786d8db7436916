"""How far a correct kernel may be from the float64 result, element by element.

An op's check takes a kernel's result and then the op's arguments, and yields a `Comparison` for each output. An output
that derives from another, such as a mask, is compared with what follows from the kernel's own first output, so that
its tolerance can be tight. The terms' magnitudes come from the reference too, given inputs that make every term add.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mid_fast.ops.bundles import uses_tf32

# Tensor cores truncate their running sum at each of up to a few thousand steps. That loses a share of the result
# or, where the terms cancel, a far smaller share of their magnitudes.
OF_THE_RESULT, OF_THE_TERMS = 2.0**-11, 2.0**-16
_OF_TF32_TERMS = 2.0**-9  # Triton cuts each float32 operand to 11 bits, and does not round


class Undecidable(Exception):
    """These inputs could not tell a right kernel from a wrong one."""


class Comparison(NamedTuple):
    """One output of a kernel, its right value, and how far each element may be from that."""

    name: str
    actual: Tensor
    expected: Tensor
    allowed: Tensor | float = 0.0


Comparisons = Iterator[Comparison]


def close(name: str, actual: Tensor, expected: Tensor, terms: Tensor | float, gemm: bool = False) -> Comparison:
    """Allows for rounding the result, and for float32 arithmetic on terms whose magnitudes add up to `terms`.

    A `gemm` of float32 operands follows cuDNN's TF32 switch.
    """
    limits = torch.finfo(actual.dtype)
    share = OF_THE_TERMS + _OF_TF32_TERMS * (gemm and uses_tf32(actual.dtype))
    underflow = limits.tiny * (limits.eps if actual.dtype == torch.float16 else 1)
    return Comparison(name, actual, expected, (limits.eps + OF_THE_RESULT) * expected.abs() + share * terms + underflow)


def widened(value: Any) -> Any:
    """With each floating tensor in it as float64."""
    return tree_map_only(Tensor, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, value)


def first_fault(check: Callable[..., Iterator[Comparison]], result: Any, args: tuple[Any, ...]) -> str | None:
    """What is wrong with the `result` that a kernel gave for `args`, if anything."""
    if not all(leaf.isfinite().all() for leaf in tree_leaves(args) if isinstance(leaf, Tensor)):
        raise Undecidable
    # Autotuning cuDNN's float64 algorithms would take longer than running any of them.
    autotuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        for index, (name, actual, expected, allowed) in enumerate(check(result, *args)):
            if actual.shape != expected.shape:
                return f"{name} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
            overflows = actual.is_floating_point() and not expected.abs().max() < torch.finfo(actual.dtype).max
            if overflows or not (index or expected.any()):
                raise Undecidable
            error = (actual.double() - expected).abs()
            if (wrong := ~(error <= allowed)).any():
                worst = error[wrong].max()
                return f"{wrong.sum()} of the {wrong.numel()} values of {name} are wrong, by up to {worst:.3g}"
    finally:
        torch.backends.cudnn.benchmark = autotuning
    return None


def absolute(value: Any) -> Any:
    """With each tensor in it replaced by its absolute value."""
    return tree_map_only(Tensor, torch.abs, value)


def exact_and_terms(op: Any, *args: Any) -> tuple[Any, Any]:
    """For an op that only multiplies and adds."""
    args = widened(args)
    return op.reference(*args), op.reference(*absolute(args))
