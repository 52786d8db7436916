"""What a GPU would be asked to run, found without one: record the Triton launches, then compile or weigh them."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mid_fast.ops import dispatch

_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Buffer(NamedTuple):
    dtype: torch.dtype
    nbytes: int


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]  # by name, with a Buffer for each tensor
    options: dict[str, int]
    grid: tuple[int, ...]

    @property
    def name(self):
        return self.kernel.fn.__name__.strip("_")


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """CPU tensors take the Triton path, but no kernel runs: their outputs are left as allocated."""
    launches = []

    def record(kernel, *args, grid, warmup, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
        values = [Buffer(a.dtype, a.nbytes) if isinstance(a, torch.Tensor) else a for a in args]
        launches.append(Launch(kernel, dict(zip(kernel.arg_names, values, strict=False)) | constants, options, grid))

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch.object(dispatch, "_interpreting", lambda: True),
        dispatch.use_kernels("custom"),
    ):
        yield launches


def specialisation(launch):
    """The signature, constants and alignment hints with which Triton's launcher would compile this call."""
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(launch.kernel.params):
        name, value = parameter.name, launch.arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = (
            f"*{_TYPES[value.dtype]}" if isinstance(value, Buffer) else {int: "i32", float: "fp32"}[type(value)]
        )
        if isinstance(value, Buffer) or (type(value) is int and value % 16 == 0 and not parameter.do_not_specialize):
            hints[(index,)] = [["tt.divisibility", 16]]
    return signature, constants, hints


def compile_launch(launch, arch):
    """What the compilers say of the kernel on sm_`arch`."""
    source = ASTSource(launch.kernel, *specialisation(launch))
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=launch.options)
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", binary], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        # A spill needs a stack, but LLVM sometimes leaves one that nothing uses.
        machine_code = subprocess.check_output([tools.nvdisasm.path, binary], text=True) if stack else ""
    return {
        "registers": registers,
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", machine_code)),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
        "pipelined": "cp.async" in ptx,
    }
