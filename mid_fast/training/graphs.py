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
def captured(*works: Callable[[], object]) -> Iterator[list[Callable[[], None]]]:
    """Yields a replay of each of `works`, and then releases the graphs. They share memory, so replay them in order.

    Hold one such set at a time, since all share a stream.
    """
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    stream, pool = _stream(torch.cuda.current_device()), None
    try:
        for graph, work in zip(graphs, works, strict=True):
            # Thread-local, since NCCL's watchdog polls events from its own thread meanwhile.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                work()
            pool = graph.pool()
        yield [graph.replay for graph in graphs]
    finally:
        for graph in graphs:
            graph.reset()
