"""Compiles recorded launches for a GPU that is not there, and reads their machine code."""

import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import triton

from mid_fast.ops.kernel_lib.compiling import compile_all
from support.absent_gpu import AbsentGPU

_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")
_TENSOR_CORE = re.compile(r"\bHGMMA\.64x(\d+)x(\d+)|\bHMMA\.16(8)(\d+)")  # a warp multiplies 16 rows by n × k


class Stretch(NamedTuple):
    """Some machine code: a warp's instructions, and its multiplications on the tensor cores."""

    instructions: int
    products: int

    @classmethod
    def of(cls, instructions):
        sides = (map(int, filter(None, found.groups())) for found in map(_TENSOR_CORE.search, instructions) if found)
        return cls(len(instructions), sum(16 * n * k for n, k in sides))


class MachineCode(NamedTuple):
    registers: int
    spills: int
    serialised: bool  # ptxas waits for each `wgmma` before it issues the next (its warnings C7510 to C7515)
    shared_bytes: int
    tensor_cores: str | None
    pipelined: bool
    straight: Stretch  # outside the main loops
    loops: tuple[Stretch, ...]

    def instructions(self, products):
        """What a warp issues to make that many products.

        The compiler unrolls some loops, wholly or partly, so the trips are those needed for the products that the
        straight code does not make, all charged at the costliest loop's rate.
        """
        left = max(products - self.straight.products, 0)
        if left and not self.loops:
            raise ValueError(f"the machine code has no loop, and makes {self.straight.products} of {products} products")
        return self.straight.instructions + left * max((size / made for size, made in self.loops), default=0)


def main_loops(lines):
    """The instructions in nvdisasm's `lines`, and each innermost backward branch around tensor-core instructions."""
    instructions, labels, loops = [], {}, []
    for line in lines:
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif (found := _INSTRUCTION.match(line)) and found[1] != "NOP":
            instructions.append(found[1])
            if (branch := re.search(r"\bBRA\b.*(\.L\w+)", found[1])) and branch[1] in labels:
                body = range(labels[branch[1]], len(instructions))
                if any(_TENSOR_CORE.search(instructions[index]) for index in body):
                    if any(loop.start in body for loop in loops):
                        raise ValueError("the count has no rule for nested main loops")
                    loops.append(body)
    return instructions, loops


def _serialised(ptx, instructions):
    """Only the last `wgmma` of each group that the PTX commits should signal the scoreboard, and here all do."""
    signals = ["gsb0" in instruction for instruction in instructions if "HGMMA" in instruction]
    return all(signals) and ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")


def _read(compiled):
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", binary], text=True)
        listing = subprocess.check_output([tools.nvdisasm.path, "-c", binary], text=True, stderr=subprocess.DEVNULL)
    instructions, loops = main_loops(listing.splitlines())
    text = "\n".join(instructions)
    tensor_core = _TENSOR_CORE.search(text)
    return MachineCode(
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spills=len(re.findall(r"\b(?:STL|LDL)\b", text)),
        serialised=_serialised(compiled.asm["ptx"], instructions),
        shared_bytes=compiled.metadata.shared,
        tensor_cores=tensor_core and ("wgmma" if tensor_core[1] else "mma"),
        pipelined="LDGSTS" in text,
        straight=Stretch.of([line for index, line in enumerate(instructions) if all(index not in r for r in loops)]),
        loops=tuple(Stretch.of(instructions[loop.start : loop.stop]) for loop in loops),
    )


def compile_for(arch):
    """Launchers then tile for sm_`arch`, and kernels compile for it. This process cannot use a real GPU afterwards."""
    triton.runtime.driver.set_active(AbsentGPU(arch))


def machine_code(launches):
    """Each launch's."""
    compile_all(launches)
    compiled = [launch.compile() for launch in launches]
    distinct = {kernel.hash: kernel for kernel in compiled}
    with ThreadPoolExecutor() as pool:
        codes = dict(zip(distinct, pool.map(_read, distinct.values()), strict=True))
    return [codes[kernel.hash] for kernel in compiled]
