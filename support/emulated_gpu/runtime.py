"""`torch.cuda`, answered without a driver."""

import atexit
import ctypes
from pathlib import Path
from types import SimpleNamespace

import torch

from support.emulated_gpu import streams
from support.emulated_gpu.memory import Allocation, is_pinned, pin_memory

_MEMORY = 16 << 30
# In the table of at::CUDAHooksInterface's virtual functions, which starts two words before an object's pointer to it.
_TABLE_HEADER, _TABLE_WORDS, _HAS_PRIMARY_CONTEXT = 2, 82, 6
_kept_alive = []


def hooks_address():
    """Of torch's one at::CUDAHooksInterface."""
    get_hooks = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    return get_hooks()


def _deny_a_primary_context():
    """Autograd asks the driver for one from C++. The hooks get a copy of their table in which the answer is no."""
    pointer, word = ctypes.c_void_p.from_address(hooks_address()), ctypes.sizeof(ctypes.c_void_p)
    original = ctypes.string_at(pointer.value - _TABLE_HEADER * word, _TABLE_WORDS * word)
    table = (ctypes.c_void_p * _TABLE_WORDS).from_buffer_copy(original)
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: False)
    table[_HAS_PRIMARY_CONTEXT] = ctypes.cast(answer, ctypes.c_void_p)
    # C++ destroys the hooks through this table, after Python has freed the copy.
    atexit.register(setattr, pointer, "value", pointer.value)
    pointer.value = ctypes.addressof(table) + _TABLE_HEADER * word
    _kept_alive.extend([table, answer])


def _constant(value):
    return lambda *args, **options: value


def _reset_peak(device=None):
    Allocation.peak = Allocation.in_use


def install(arch, name):
    major, minor = divmod(arch, 10)
    constants = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,  # as torch says of a T4, which emulates it
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": -1,
        "_maybe_exchange_device": -1,
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": SimpleNamespace(name=name, major=major, minor=minor, total_memory=_MEMORY),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),  # random numbers come from the CPU's generator
    }
    ignored = "_lazy_init", "_sleep", "set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"
    vars(torch.cuda).update(
        {function: _constant(value) for function, value in (constants | dict.fromkeys(ignored)).items()},
        mem_get_info=lambda device=None: (_MEMORY - Allocation.in_use, _MEMORY),
        memory_allocated=lambda device=None: Allocation.in_use,
        max_memory_allocated=lambda device=None: Allocation.peak,
        max_memory_reserved=lambda device=None: Allocation.peak,
        reset_peak_memory_stats=_reset_peak,
        Stream=streams.Stream,
        Event=streams.Event,
        CUDAGraph=streams.Graph,
        graph=streams.capture,
        stream=streams.on_stream,
        current_stream=streams.current_stream,
        synchronize=lambda device=None: streams.synchronize("torch.cuda.synchronize"),
        is_current_stream_capturing=lambda: streams.state.capturing is not None,
        set_sync_debug_mode=lambda mode: setattr(streams.state, "forbids_sync", mode == "error"),
    )
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = pin_memory, is_pinned
    torch.optim.Optimizer._accelerator_graph_capture_health_check = _constant(None)  # it asks the driver
    torch._C._ensureCUDADeviceGuardSet()
    _deny_a_primary_context()
    torch.autograd.set_multithreading_enabled(False)
