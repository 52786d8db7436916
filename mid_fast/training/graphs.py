"""CUDA graphs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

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
def captured(work: Callable[[Callable[[], None]], object]) -> Iterator[list[Callable[[], None]]]:
    """Records `work` as CUDA graphs, yields a replay of each, and then releases them.

    `work` is given a function that ends one graph and starts the next. The graphs share memory, so replay them in
    order. Hold one such set at a time, since all share a stream.
    """
    graphs: list[torch.cuda.CUDAGraph] = []
    stream, recording = _stream(torch.cuda.current_device()), ExitStack()

    def start_graph() -> None:
        recording.close()
        pool = graphs[-1].pool() if graphs else None
        graphs.append(torch.cuda.CUDAGraph())
        # Thread-local, since NCCL's watchdog polls events from its own thread meanwhile.
        recording.enter_context(
            torch.cuda.graph(graphs[-1], pool=pool, stream=stream, capture_error_mode="thread_local")
        )

    try:
        with recording:
            start_graph()
            work(start_graph)
        yield [graph.replay for graph in graphs]
    finally:
        for graph in graphs:
            graph.reset()
