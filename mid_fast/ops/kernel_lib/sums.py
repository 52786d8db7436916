"""Adds up the partial sums that programs leave, in a fixed order: atomics would not give the same bits twice."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mid_fast.ops.kernel_lib import hints
from mid_fast.ops.kernel_lib.launching import launch, new_output
from mid_fast.ops.kernel_lib.tiles import below, channels

_ADDED_AT_ONCE = tl.constexpr(4096)
_MOST_PARTS_AT_ONCE = 512  # which leaves a tile one 32-byte sector wide


@triton.jit
def _add_columns(
    parts: tl.tensor, result: tl.tensor, count: tl.tensor, program: tl.tensor,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does this program's columns, if it has any here. Returns its number among the programs of the later sums."""
    HEIGHT: tl.constexpr = _ADDED_AT_ONCE // WIDTH
    BLOCKS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    if (program >= 0) & (program < GROUPS * BLOCKS):
        group, index = program // BLOCKS, channels(program % BLOCKS * WIDTH, WIDTH)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, count, HEIGHT):
            part = first + tl.arange(0, HEIGHT)[:, None]
            total += tl.load(parts + (group * count + part) * SIZE + index, (part < count) & below(index, SIZE), 0.0)
        tl.store(result + group * SIZE + index, tl.sum(total, 0, keep_dims=True), below(index, SIZE))
    return program - GROUPS * BLOCKS


@triton.jit
def add_parts_kernel(
    parts: tl.tuple, results: tl.tuple, counts: tl.tuple, GROUPS: tl.constexpr, SIZES: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> None:  # fmt: skip
    """results[i][group] = Σ parts[i][group, part], over counts[i] parts. The programs take the results in turn."""
    program = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(len(parts)):
        program = _add_columns(parts[i], results[i], counts[i], program, GROUPS[i], SIZES[i], WIDTHS[i])


def launch_sums(sums: Sequence[tuple[Tensor, Tensor]]) -> None:
    """For each pair of (G, parts, ...) partial sums and their (G, ...) result, all in one launch."""
    parts, results = zip(*sums, strict=True)
    groups, counts = zip(*(tensor.shape[:2] for tensor in parts), strict=True)
    sizes = tuple(result[0].numel() for result in results)
    widths = tuple(_ADDED_AT_ONCE.value // min(triton.next_power_of_2(n), _MOST_PARTS_AT_ONCE) for n in counts)
    grid = (sum(n * triton.cdiv(size, width) for n, size, width in zip(groups, sizes, widths, strict=True)),)
    with torch.cuda.device_of(parts[0]):
        launch(add_parts_kernel, grid, parts, results, counts, GROUPS=groups, SIZES=sizes, WIDTHS=widths)


def add_parts(*parts: Tensor) -> list[Tensor]:
    """Sums each of the (G, parts, ...) tensors over its parts: now, or at the end of `hints.merged_sums`."""
    results = [each[:, 0] if each.shape[1] == 1 else new_output(each, each[:, 0].shape) for each in parts]
    sums = [(each, result) for each, result in zip(parts, results, strict=True) if each.shape[1] > 1]
    if (pending := hints.current().pending_sums) is not None:
        pending.extend(sums)
    elif sums:
        launch_sums(sums)
    return results
