"""CUDA graphs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    # Destroying a graph frees the cuBLAS workspace of every other that was captured on its stream (pytorch#193402).
    # torch deals its streams out in rotation, and a user's graphs seldom take theirs from the high-priority ones.
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def on_capture_stream() -> Iterator[None]:
    """Warm up under this: autograd's nodes and DistributedDataParallel remember their stream."""
    stream, current = _stream(torch.cuda.current_device()), torch.cuda.current_stream()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


@contextmanager
def captured(work: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Yields a replay of `work`, and then releases the graph. Hold one at a time, since they share a stream."""
    graph = torch.cuda.CUDAGraph()
    try:
        # Thread-local, since NCCL's watchdog polls events from its own thread meanwhile.
        with torch.cuda.graph(graph, stream=_stream(torch.cuda.current_device()), capture_error_mode="thread_local"):
            work()
        yield graph.replay
    finally:
        graph.reset()
