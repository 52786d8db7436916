"""Checks each custom kernel, times a Triton one against the cuDNN fallback, and keeps the winner."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mid_fast.ops.autotune import cache
from mid_fast.ops.autotune.cache import Choice
from mid_fast.ops.autotune.timing import time_on_gpu
from mid_fast.ops.autotune.tolerances import Comparison, Undecidable, first_fault
from mid_fast.ops.bundles import uses_tf32
from mid_fast.ops.kernel_lib import hints
from mid_fast.runtime.errors import UserError

log = logging.getLogger(__name__)

LIBRARY = "library"
FAILED = "failed"  # runs as LIBRARY, and is reported by every process that meets it

Check = Callable[..., Iterator[Comparison]]
Timer = Callable[[Callable[[], object]], float]


class Candidates(NamedTuple):
    """The ways to run one op, and the comparisons that tell whether a result of it is right."""

    name: str
    reference: Callable[..., Any]
    tilings: Sequence[Callable[..., Any]]
    check: Check

    def distinct_tilings(self, args: tuple[Any, ...]) -> dict[int, Callable[..., Any]]:
        """By index, without those that would make the same launches as an earlier one, as on a small GEMM."""
        from mid_fast.ops.kernel_lib.compiling import recorded_launches  # imports Triton

        first_of: dict[object, int] = {}
        for index, tiling in enumerate(self.tilings):
            with recorded_launches() as launches, suppress(Exception):  # it will fail again where it is checked
                tiling(*args)
            first_of.setdefault(repr([(launch.grid, launch.options) for launch in launches] or index), index)
        return {index: self.tilings[index] for index in first_of.values()}


def signature(name: str, args: tuple[Any, ...]) -> str:
    """What a choice is kept under: the op, and its arguments' dtypes, shapes and values."""

    def brief(arg: Any) -> str:
        if isinstance(arg, Tensor):
            return f"{str(arg.dtype).removeprefix('torch.')}[{','.join(map(str, arg.shape))}]"
        return "-" if arg is None else str(arg)

    return f"{name}({' '.join(map(brief, tree_leaves(args)))}){' tf32' * uses_tf32(tree_leaves(args)[0].dtype)}"


class Autotuner:
    """The choice of kernel for each op and shape: LIBRARY, FAILED or the index of one of the launcher's tilings."""

    def __init__(self, mode: str, timer: Timer | None = None) -> None:
        if mode not in ("auto", "custom", "library"):
            raise ValueError(f"kernels must be auto, custom or library, not {mode!r}")
        self.mode = mode
        self.choices: dict[str, Choice] = {}
        self.frozen = False  # once set, nothing is timed
        self.on_cpu = mode == "custom" and os.environ.get("TRITON_INTERPRET") == "1"  # CPU tensors go to Triton too
        self._timer = timer
        self._dry_run = False
        self._reported: set[str] = set()
        self._verdicts: dict[tuple[str, torch.device], bool] = {}

    def call(self, candidates: Candidates, args: tuple[Any, ...]) -> Any:
        """Runs the op in the way chosen for these arguments, and first chooses if it may."""
        key, device = signature(candidates.name, args), tree_leaves(args)[0].device
        on_gpu = device.type == "cuda"
        busy = self.frozen or (on_gpu and torch.cuda.is_current_stream_capturing())
        if not busy and (on_gpu or self._timer) and self.recall(key, device) is None:
            with hints.ignored():
                if self._dry_run:
                    ways = [candidates.reference] * (self.mode == "auto") + list(candidates.tilings)
                    return [way(*args) for way in ways][-1]
                self._choose(key, candidates, args)

        # A GPU never runs a kernel that has not passed its check.
        choice = self.choices.get(key, 0 if self.mode == "custom" and not on_gpu else LIBRARY)
        if choice == FAILED:
            self._report(key)
        return (candidates.tilings[choice] if isinstance(choice, int) else candidates.reference)(*args)

    def trusts(self, name: str, device: torch.device, check: Check) -> bool:
        """For a CUDA kernel with no tilings to time: whether it passes `check(device)`, which waits for it once."""
        if (name, device) not in self._verdicts:
            if torch.cuda.is_current_stream_capturing():
                return False
            if fault := first_fault(check, device, ()):
                self.fail(name, fault)
                self._report(name)
            self._verdicts[name, device] = not fault
        return self._verdicts[name, device]

    def _report(self, key: str) -> None:
        if key not in self._reported:
            self._reported.add(key)
            log.error("KERNEL CHECK FAILED: %s runs on the cuDNN fallback instead. Please report this.", key)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """An op that is still to be chosen for is called in every way that choosing will try, and nothing is chosen."""
        self._dry_run = True
        try:
            yield
        finally:
            self._dry_run = False

    def recall(self, key: str, device: torch.device) -> Choice | None:
        """The choice that this run, or an earlier one on such a GPU, has made."""
        if key not in self.choices and (choice := cache.recall(self.mode, device, key)) is not None:
            self.choices[key] = choice
        return self.choices.get(key)

    def remember(self, key: str, device: torch.device, choice: Choice) -> None:
        """Keeps a choice for this run, and for later ones on such a GPU."""
        self.choices[key] = choice
        cache.remember(self.mode, device, key, choice)

    def fail(self, key: str, fault: str) -> None:
        """An error under `custom`. It is not cached, since the cause may be put right."""
        if self.mode == "custom":
            raise UserError(f"kernel check failed for {key}: {fault}. Use --kernels auto or library")
        log.error("%s: %s", key, fault)
        self.choices[key] = FAILED

    def _choose(self, key: str, candidates: Candidates, args: tuple[Any, ...]) -> None:
        timer = self._timer or time_on_gpu
        passed: dict[Choice, Callable[..., Any]] = {}
        for index, tiling in candidates.distinct_tilings(args).items():
            try:
                fault = first_fault(candidates.check, tiling(*args), args)
            except Undecidable:
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # a compiler error of any kind must not stop a run that cuDNN can do
                if type(failure).__name__ == "OutOfResources":  # a tile too large for this GPU is no fault
                    continue
                fault = f"{type(failure).__name__}: {failure}"
            if fault:
                self.fail(key, fault)
                return
            passed[index] = tiling
        if self.mode == "auto" or not passed:
            passed[LIBRARY] = candidates.reference
        best = next(iter(passed))
        if len(passed) > 1:
            best = min(passed, key=lambda choice: timer(functools.partial(passed[choice], *args)))
        self.remember(key, tree_leaves(args)[0].device, best)

    def summary(self) -> str:
        """The choices, counted for the log."""
        choices = list(self.choices.values())
        triton, library = sum(isinstance(choice, int) for choice in choices), choices.count(LIBRARY)
        return f"{triton} on Triton, {library} on cuDNN, {choices.count(FAILED)} failed their check"
