"""Remembering whom a model trained on, so that it is never scored on them."""

import base64
import hashlib
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from mid_fast.data.images import BLANK
from mid_fast.data.layouts import Dataset, OwnDataset, Sample
from mid_fast.runtime.errors import UserError, some


class Record(TypedDict):
    """Whom one training run saw."""

    dataset: str
    root: str
    trial: int
    identities: list[str]
    images: NotRequired[str]  # `packed` digests
    witnesses: NotRequired[dict[str, int]]  # what format version 1 has instead: some files' hashes, with their sizes


def packed(digests: np.ndarray) -> str:
    """A set of images' digests, as text for a model's header."""
    return base64.b64encode(np.setdiff1d(digests, np.uint64(BLANK)).astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    """The digests that `packed` wrote."""
    return np.frombuffer(base64.b64decode(text), "<u8")


def training_record(dataset: Dataset, train: list[Sample], digests: np.ndarray) -> Record:
    """The training identities' names, and the `images.digest` of every training image."""
    return {
        "dataset": dataset.name,
        "root": str(dataset.source),
        "trial": dataset.trial,
        "identities": sorted({sample.identity for sample in train}),
        "images": packed(digests),
    }


def without_names(records: list[Record]) -> list[Record]:
    """For a file that will be handed on: no path, and no name from a user's own dataset. The digests stay."""
    own = {layout.name for layout in OwnDataset.__subclasses__()}
    return [{**r, "root": "", "identities": [] if r["dataset"] in own else r["identities"]} for r in records]


def refuse_leak(records: list[Record], dataset: Dataset, scored: list[Sample], digests: np.ndarray) -> None:
    """Raises if the model of `records` trained on any of the `scored` identities or images, of those `digests`."""
    for record in (record for record in records if record["dataset"] == dataset.name):
        if leaked := _by_name(record, dataset, scored) | _by_witness(record, dataset, scored):
            trials = f" It trained on trial {record['trial']}, and this is trial {dataset.trial}."
            raise _leak(leaked, trials if record["trial"] != dataset.trial else "")

    if known := [unpacked(record["images"]) for record in records if "images" in record]:
        copies = [scored[index] for index in np.flatnonzero(np.isin(digests, np.concatenate(known)))]
        if copies:
            paths = some((sample.path for sample in copies), 4)
            raise _leak({sample.identity for sample in copies}, f" These are copies of training images: {paths}")


def _leak(identities: set[str], detail: str) -> UserError:
    return UserError(
        f"the model trained on {len(identities)} of the identities it would be tested on, which leaks them into "
        f"the score: {some(sorted(identities))}.{detail}"
    )


def _by_name(record: Record, dataset: Dataset, scored: list[Sample]) -> set[str]:
    if isinstance(dataset, OwnDataset) and record["root"] != str(dataset.source):
        return set()  # a user's names for people mean nothing elsewhere
    return set(record["identities"]) & {sample.identity for sample in scored}


def _by_witness(record: Record, dataset: Dataset, scored: list[Sample]) -> set[str]:
    """A model of format version 1 knows only two files of each identity, by their bytes."""
    witnesses = record.get("witnesses", {})
    sizes = set(witnesses.values())

    def is_witness(path: Path) -> bool:
        return path.stat().st_size in sizes and hashlib.sha256(path.read_bytes()).hexdigest()[:16] in witnesses

    return {sample.identity for sample in scored if sizes and is_witness(dataset.root / sample.path)}
