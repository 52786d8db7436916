"""The checkpoint file, and what it holds besides tensors."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mid_fast.data.layouts import Sample
from mid_fast.data.provenance import Record
from mid_fast.data.store import ImageStore
from mid_fast.evaluation.results import Result
from mid_fast.runtime import tensorfile
from mid_fast.runtime.run_folder import CHECKPOINT_FILE
from mid_fast.training.guessing import Guesses


@dataclass
class Progress:
    """The step's number is also the state of the schedule, the sampler and every random draw."""

    config: dict[str, Any]
    data: dict[str, list[int]]
    processes: int
    trained_on: list[Record]
    decoding: int = 1  # the version of the decoder whose pixels `data` describes
    step: int = 0
    epoch_seconds: float = 0.0  # spent so far on an unfinished epoch
    log: list[dict[str, Any]] = field(default_factory=list)
    loss_scale: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, Any] = field(default_factory=dict)
    untrained: dict[str, Result] | None = None
    extra_losses: list[str] = field(default_factory=list)  # their names
    guesses: Guesses | None = None


def save_checkpoint(run: Path, tensors: dict[str, Tensor], progress: Progress) -> None:
    """Replaces the run's checkpoint, whole or not at all."""
    # Extra losses may share a weight, which safetensors refuses.
    tensors = {name: tensor.clone() if name.startswith("losses.") else tensor for name, tensor in tensors.items()}
    tensorfile.save(run / CHECKPOINT_FILE, "checkpoint", tensors, {"progress": vars(progress)})


def load_checkpoint(run: Path) -> tuple[dict[str, Tensor], Progress]:
    """The run's checkpoint, of any version so far."""
    tensors, header = tensorfile.load(run / CHECKPOINT_FILE, "checkpoint")
    if header["format_version"] < 3:
        header["progress"]["processes"] = header["progress"].pop("ranks")
    if header["format_version"] < 4:  # its totals lack `ratio_std`
        tensors["totals"] = torch.cat([tensors["totals"][:7], tensors["totals"].new_zeros(1), tensors["totals"][7:]])
    return tensors, Progress(**header["progress"])


def data_fingerprint(store: ImageStore, train: list[Sample]) -> dict[str, list[int]]:
    """Each identity's image count and a checksum of its pixels. Moving or copying the dataset leaves it as it is."""
    checksums = defaultdict(list)
    for sample, checksum in zip(train, store.checksums[store.rows(s.path for s in train)].tolist(), strict=True):
        checksums[sample.identity or f"track {sample.track} of camera {sample.camera}"].append(
            (sample.modality, checksum)
        )
    return {name: [len(values), zlib.crc32(repr(values).encode())] for name, values in checksums.items()}
