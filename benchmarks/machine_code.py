"""Compiles recorded launches for a card that is not there, and reads their machine code."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")
_TENSOR_CORE = re.compile(r"\bH(G?)MMA\b")


class AbsentCard(NamedTuple):
    """As much of a driver as Triton needs to compile. It keeps a cache for each device, so the arch is the device."""

    arch: int

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0


class MachineCode(NamedTuple):
    registers: int
    spills: int
    shared_bytes: int
    tensor_cores: str | None
    pipelined: bool
    straight: int  # instructions outside the main loops
    loops: tuple[int, ...]  # instructions inside each, in order

    def instructions(self, trips):
        """What a warp issues, given each main loop's trips. The compiler removes a loop of one trip."""
        trips = [count for count in trips if count > 1] if len(trips) > len(self.loops) else trips
        if len(trips) != len(self.loops):  # it has unrolled others too, which `straight` holds
            trips = [max(trips, default=1)] * len(self.loops)
        return self.straight + sum(count * size for count, size in zip(trips, self.loops, strict=True))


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


def read(compiled):
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", binary], text=True)
        listing = subprocess.check_output([tools.nvdisasm.path, "-c", binary], text=True)
    instructions, loops = main_loops(listing.splitlines())
    text = "\n".join(instructions)
    tensor_core = _TENSOR_CORE.search(text)
    return MachineCode(
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spills=len(re.findall(r"\b(?:STL|LDL)\b", text)),
        shared_bytes=compiled.metadata.shared,
        tensor_cores=tensor_core and ("wgmma" if tensor_core[1] else "mma"),
        pipelined="LDGSTS" in text,
        straight=len(instructions) - sum(map(len, loops)),
        loops=tuple(map(len, loops)),
    )
