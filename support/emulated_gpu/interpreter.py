"""Triton's interpreter as the device: with true bfloat16 and TF32, and a check of every load and store."""

import functools
import hashlib
from collections import OrderedDict

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from support import quick_interpreter
from support.absent_gpu import AbsentGPU
from support.emulated_gpu import streams
from support.emulated_gpu.memory import map_tensors, tensors_in
from support.emulated_gpu.streams import GPUFault

_LARGEST_GRID = 2**31 - 1, 65535, 65535
_NOBODY, _SEVERAL = 0, -1  # beside the programs' numbers, which start at 1
_REMEMBERED_LAUNCHES = 2048

_numpy_dtype = interpreter._get_np_dtype
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
_interpret = InterpretedFunction.run


def _dtype_with_bfloat16(dtype):
    """Triton's own holds bfloat16 as integers, and computes with those."""
    return np.dtype(ml_dtypes.bfloat16) if getattr(dtype, "scalar", dtype) == tl.bfloat16 else _numpy_dtype(dtype)


def _cast(builder, x, dtype, rounding=None):
    return TensorHandle(x.data.astype(_dtype_with_bfloat16(dtype)), dtype.scalar)


def _dot(builder, first, second, accumulator, precision, imprecise_terms):
    a, b = first.data.astype(np.float32), second.data.astype(np.float32)
    if first.dtype == tl.float32 and precision.name == "TF32":  # the tensor cores ignore the lowest 13 bits
        a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
    return TensorHandle(a @ b + accumulator.data, accumulator.dtype.scalar)


class Buffer:
    """One tensor of the running launch, and which program has read or written each of its elements."""

    def __init__(self, tensor):
        extent = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        if tensor.numel() and extent != tensor.numel():
            raise GPUFault(f"a kernel was given a tensor with gaps or repeats, of strides {tensor.stride()}")
        self.start, self.end, self.item_size = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, tensor.itemsize
        self.bytes = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
        self.writer, self.reader = np.zeros((2, tensor.numel()), np.int32)

    def access(self, addresses, program, is_store):
        """Programs run in any order, and a program's threads need not see each other's stores."""
        index = (addresses - np.uint64(self.start)) // np.uint64(self.item_size)
        writers, readers = self.writer[index], self.reader[index]
        if is_store:
            if any(((others != _NOBODY) & (others != program)).any() for others in (writers, readers)):
                raise GPUFault("programs race: one stores what another loads or stores")
            self.writer[index] = program
        else:
            if writers.any():
                raise GPUFault("programs race: a load of what this launch has stored")
            self.reader[index] = np.where((readers == _NOBODY) | (readers == program), program, _SEVERAL)


_buffers = []  # of the running launch


def _check_access(builder, pointers, mask, is_store):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        buffer = next((buffer for buffer in _buffers if buffer.start <= low and high < buffer.end), None)
        if buffer is None:
            raise GPUFault(f"an out-of-bounds {'store' if is_store else 'load'}")
        (x, y, z), (width, height, _) = builder.grid_idx, builder.grid_dim
        buffer.access(addresses, 1 + x + width * (y + height * z), is_store)


def _checked_load(builder, pointers, mask, *rest):
    _check_access(builder, pointers, mask, is_store=False)
    return _load(builder, pointers, mask, *rest)


def _checked_store(builder, pointers, value, mask, *rest):
    _check_access(builder, pointers, mask, is_store=True)
    return _store(builder, pointers, value, mask, *rest)


_outcomes = OrderedDict()


def _execute(kernel, grid, args, options):
    """An autotuner repeats a launch many times, and interpreting is slow, so the latest outcomes are remembered."""
    _buffers[:] = map(Buffer, tensors_in(args))
    starts = [buffer.start for buffer in _buffers]
    described = map_tensors(lambda x: (x.dtype, x.numel(), starts.index(x.data_ptr())), args)
    digest = hashlib.blake2b(repr((grid, described, options)).encode())
    for buffer in _buffers:
        digest.update(buffer.bytes)
    key = kernel.fn, digest.digest()

    if key not in _outcomes:
        with np.errstate(all="ignore"):
            _interpret(kernel, *args, grid=grid, warmup=False, **options)
        _outcomes[key] = {n: buffer.bytes.copy() for n, buffer in enumerate(_buffers) if buffer.writer.any()}
        if len(_outcomes) > _REMEMBERED_LAUNCHES:
            _outcomes.popitem(last=False)
    for number, contents in _outcomes[key].items():
        _buffers[number].bytes[:] = contents
    _buffers.clear()


def _launch(kernel, *args, grid, warmup, **options):
    if warmup:
        return
    if torch.cuda.get_device_capability()[0] < 8:
        raise GPUFault("Triton needs compute capability 8.0")
    if not all(tensor.is_cuda for tensor in tensors_in(args)):
        raise GPUFault(f"{kernel.fn.__name__} was given a tensor on the host")
    if not all(0 <= size <= most for size, most in zip(grid, _LARGEST_GRID, strict=False)):
        raise GPUFault(f"{kernel.fn.__name__} was given the grid {grid}")
    work = functools.partial(_execute, kernel, grid, map_tensors(streams.operand, args), options)
    streams.launch(work, kernel.fn.__name__)


def install(arch):
    triton.runtime.driver.set_active(AbsentGPU(arch))
    quick_interpreter.install()
    interpreter._get_np_dtype = _dtype_with_bfloat16
    InterpreterBuilder.get_bf16 = lambda builder, x: TensorHandle(np.array([x], ml_dtypes.bfloat16), tl.bfloat16)
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = _checked_load, _checked_store
    # The arguments are on the host already.
    GridExecutor._init_args_hst = lambda executor, args, options: (args, options)
    GridExecutor._restore_args_dev = lambda *args: None
    InterpretedFunction.run = _launch
