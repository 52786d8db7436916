"""Remembering whom a model trained on, so that it is never scored on them."""

import base64
import hashlib
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from mid_fast.data.copies import COEFFICIENTS, are_copies, hashes, spectrum
from mid_fast.data.images import BLANK, digest
from mid_fast.data.layouts import Dataset, OwnDataset, Sample
from mid_fast.data.manifest import is_guess
from mid_fast.runtime.errors import UserError, some

SIGNATURE = np.dtype([("digest", "<u8"), ("spectrum", "i1", COEFFICIENTS)])  # knows an image, and its copies


class Record(TypedDict):
    """Whom one training run saw."""

    dataset: str
    root: str
    trial: int
    identities: list[str]
    images: NotRequired[str]  # `packed` digests
    hashes: NotRequired[str]  # perceptual ones, in base64; format version 3 has none
    witnesses: NotRequired[dict[str, int]]  # what format version 1 has instead: some files' hashes, with their sizes


def signature(picture: np.ndarray) -> tuple[int, np.ndarray]:
    """A decoded picture's `SIGNATURE`."""
    return digest(picture), spectrum(picture)


def packed(digests: np.ndarray) -> str:
    """A set of images' digests, as text for a model's header."""
    return base64.b64encode(np.setdiff1d(digests, np.uint64(BLANK)).astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    """The digests that `packed` wrote."""
    return np.frombuffer(base64.b64decode(text), "<u8")


def training_record(dataset: Dataset, train: list[Sample], signatures: np.ndarray) -> Record:
    """The training identities' names, and hashes of every training image."""
    return {
        "dataset": dataset.name,
        "root": str(dataset.source),
        "trial": dataset.trial,
        "identities": sorted({sample.identity for sample in train if not (sample.track and is_guess(sample.identity))}),
        "images": packed(signatures["digest"]),
        "hashes": base64.b64encode(np.unique(hashes(signatures["spectrum"]), axis=0).tobytes()).decode(),
    }


def without_names(records: list[Record]) -> list[Record]:
    """For a file that will be handed on: no path, and no name from a user's own dataset. The hashes stay."""
    own = {layout.name for layout in OwnDataset.__subclasses__()}
    return [{**r, "root": "", "identities": [] if r["dataset"] in own else r["identities"]} for r in records]


def refuse_leak(records: list[Record], dataset: Dataset, scored: list[Sample], signatures: np.ndarray) -> None:
    """Raises if the model of `records` trained on any of the `scored` identities or images, of those `signatures`."""
    for record in (record for record in records if record["dataset"] == dataset.name):
        if leaked := _by_name(record, dataset, scored) | _by_witness(record, dataset, scored):
            trials = f" It trained on trial {record['trial']}, and this is trial {dataset.trial}."
            raise _leak(leaked, trials if record["trial"] != dataset.trial else "")

    exact = np.isin(
        signatures["digest"], np.concatenate([unpacked(""), *(unpacked(r.get("images", "")) for r in records)])
    )
    known = np.frombuffer(b"".join(base64.b64decode(record.get("hashes", "")) for record in records), np.uint8)
    found = exact | are_copies(signatures["spectrum"], known.reshape(-1, COEFFICIENTS // 8))
    if copies := [scored[index] for index in np.flatnonzero(found)]:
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
