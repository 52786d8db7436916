"""Feature files: an .npz of `paths`, relative to the dataset's root, and a row of `features` for each."""

import zipfile
from pathlib import Path

import numpy as np

from mid_fast.data.listing import clean_path
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import replacing


def save_features(path: Path, paths: list[str], features: np.ndarray) -> None:
    """Writes a feature file, private to the user."""
    with replacing(path, private=True) as scratch, scratch.open("wb") as file:
        np.savez(file, paths=np.array(paths), features=features)


def load_features(path: Path, wanted: list[str]) -> np.ndarray:
    """The rows for `wanted`, in its order, as float32. Other rows are ignored."""
    try:
        with np.load(path, allow_pickle=False) as file:
            paths, features = file["paths"].astype(str), file["features"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} must be an .npz with the arrays `paths` (text) and `features`: {error}") from None
    if paths.ndim != 1 or features.ndim != 2 or len(paths) != len(features) or features.dtype.kind not in "fiu":
        raise UserError(f"{path} needs a row of numbers for each path; it has {features.shape} for {paths.shape}")

    rows: dict[str, int] = {}
    for row, name in enumerate(map(clean_path, paths.tolist())):
        if rows.setdefault(name, row) != row and not np.array_equal(features[row], features[rows[name]]):
            raise UserError(f"{path} has two different rows for {name}")
    if missing := [name for name in wanted if name not in rows]:
        raise UserError(f"{path} lacks {len(missing)} of the {len(wanted)} test images: {some(missing, 5)}")
    features = features[[rows[name] for name in wanted]].astype(np.float32, copy=False)
    for fault, bad in ("are not finite", ~np.isfinite(features).all(1)), ("are all zero", ~features.any(1)):
        if bad.any():
            raise UserError(f"{path}: the features of these images {fault}: {some(np.array(wanted)[bad], 5)}")
    return features
