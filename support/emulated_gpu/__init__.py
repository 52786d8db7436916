"""A CUDA device emulated on a CPU, so that code for `--device cuda` runs without a GPU or a driver.

It needs a CUDA build of torch. Tensors are true `cuda:0` tensors over host memory (`memory`), each CUDA kernel is
replaced by its CPU one (`operators`), graphs are recorded and replayed (`streams`), and Triton's kernels run in its
interpreter (`interpreter`). What a GPU would refuse or get wrong raises a `GPUFault`.

It cannot show compiler bugs, races within one Triton program, cuDNN, Inductor, NCCL, CUDA C++ or any speed.
"""

import os
import sys
from importlib.util import find_spec

import torch

from support.emulated_gpu.operators import on_host
from support.emulated_gpu.streams import GPUFault

__all__ = ["ARCHITECTURES", "GPUFault", "install", "obstacle", "on_host"]

ARCHITECTURES = {75: "T4", 90: "H100"}
# It reaches into torch's C++ objects, so another version could crash the process and not merely fail a test.
KNOWN_TORCH = "2.11", "2.14", "2.16"


def obstacle():
    """Why the emulation cannot run here, or None."""
    if ".".join(torch.__version__.split(".")[:2]) not in KNOWN_TORCH:
        return f"the emulated GPU knows torch {', '.join(KNOWN_TORCH)}, not {torch.__version__}"
    if sys.platform != "linux" or not torch.version.cuda:
        return "the emulated GPU needs a CUDA build of torch, on Linux"
    if missing := [name for name in ("triton", "ml_dtypes") if not find_spec(name)]:
        return f"the emulated GPU needs {missing[0]}"
    if torch.cuda.is_available():
        return "this machine has a real GPU; hide it with CUDA_VISIBLE_DEVICES="
    return None


def install(arch):
    """Gives this process a GPU of compute capability `arch` / 10, for good. Call it before Triton is imported."""
    if "triton" in sys.modules:
        raise RuntimeError("Triton was imported before the emulated GPU could switch its interpreter on")
    os.environ["TRITON_INTERPRET"] = "1"
    import torch._dynamo  # noqa: F401  (on import it wraps parts of torch.cuda, and needs the real ones)

    from support.emulated_gpu import interpreter, operators, runtime

    runtime.install(arch, f"emulated {ARCHITECTURES[arch]}")
    operators.install()
    interpreter.install(arch)
