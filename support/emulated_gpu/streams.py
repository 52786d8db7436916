"""Streams, events and CUDA graphs. Work runs at once, unless a graph is capturing it."""

import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from support.emulated_gpu.memory import DEVICE, allocation_of, as_device, as_host

# The clock counts launches, so that whatever takes fewer of them is "faster", on every machine alike.
state = SimpleNamespace(capturing=None, forbids_sync=False, clock=0)


class GPUFault(RuntimeError):
    """A real GPU would raise here, or go on with a wrong result."""


def synchronize(what):
    """Called wherever the host would wait for the device."""
    if state.capturing:
        raise GPUFault(f"{what} synchronizes, which is not permitted while a stream is capturing")
    if state.forbids_sync:
        raise GPUFault(f"{what} synchronizes, and the sync debug mode forbids that")


def launch(work, name):
    """Runs `work` now, or adds it to the graph that is being captured."""
    if not state.capturing:
        state.clock += 1
        work()
    elif current_stream().cuda_stream != state.capturing.stream.cuda_stream:
        raise GPUFault(f"{name} ran on another stream than the one that is capturing")
    else:
        state.capturing.work.append(work)


def operand(tensor):
    """The host view through which some work uses a device tensor."""
    if state.capturing:
        state.capturing.note_use(tensor)
    return as_host(tensor)


def result(tensor):
    """The device tensor for what some work has just allocated."""
    on_device = as_device(tensor)
    allocation_of(on_device).in_graph_pool = state.capturing is not None
    return on_device


class Event:
    def __init__(self, **options):
        self.time = None

    def record(self, stream=None):
        self.time = state.clock

    def synchronize(self):
        synchronize("Event.synchronize")

    def elapsed_time(self, end):
        return (end.time - self.time) / 1000


class Stream:
    device, _numbers = DEVICE, itertools.count(1)

    def __init__(self, device=None, priority=0, number=None):
        self.cuda_stream = next(self._numbers) if number is None else number

    def wait_stream(self, other):
        """All earlier work has run already."""

    def synchronize(self):
        synchronize("Stream.synchronize")

    def record_event(self):
        (event := Event()).record()
        return event


def current_stream(device=None):
    """It is kept in torch's C++ state, where autograd sets it for each node of a backward pass."""
    return Stream(number=torch._C._accelerator_getStream(0).stream_id)


@contextmanager
def on_stream(stream):
    before = torch._C._accelerator_getStream(0)
    torch._C._accelerator_setStream(torch.Stream(stream_id=stream.cuda_stream, device_index=0, device_type=1))
    try:
        yield
    finally:
        torch._C._accelerator_setStream(before)


class Graph:
    """A replay runs the same kernels on the same memory with the same scalars, and none of the Python around them."""

    def __init__(self):
        self.work, self.stream = [], None
        self._inputs = weakref.WeakKeyDictionary()  # each allocation from before the capture: its contents then
        self._input_count = 0

    def note_use(self, tensor):
        allocation = allocation_of(tensor)
        if not allocation.in_graph_pool and allocation not in self._inputs:
            self._inputs[allocation] = allocation.host.clone()
            self._input_count += 1

    def undo_capture(self):
        """A real capture runs nothing. This one had to run each op, to learn the shape of its result."""
        for allocation, contents in self._inputs.items():
            allocation.host.copy_(contents)

    def pool(self):
        return 0, 1

    def replay(self):
        if self.work is None:
            raise GPUFault("the graph has been reset")
        if len(self._inputs) < self._input_count:
            raise GPUFault("the graph uses a tensor that has been freed")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for work in self.work:
                launch(work, "a replay")

    def reset(self):
        self.work = None


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode=None):
    graph.stream = stream or Stream()
    with on_stream(graph.stream):
        state.capturing = graph
        try:
            yield
        finally:
            state.capturing = None
            graph.undo_capture()
