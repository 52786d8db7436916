"""The process-wide state that training sets: the random generators, and torch's switches."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(device: torch.device, *numbers: int) -> None:
    """Seeds torch's, NumPy's and Python's global generators from `numbers`."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def set_aside(device: torch.device) -> Iterator[None]:
    """Inside, torch has its default modes. Afterwards the caller has its own modes and random numbers back."""
    generators = random.getstate(), np.random.get_state()
    dtype, autotuning = torch.get_default_dtype(), torch.backends.cudnn.benchmark
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_default_dtype(dtype)
        torch.backends.cudnn.benchmark = autotuning
