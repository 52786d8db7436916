"""Each dataset's evaluation settings: who queries, what is in the gallery, and which rules apply."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.data.layouts import Dataset, Llcm, Manifest, RegDB, Sample, Sysu
from mid_fast.ops.ranking import kept_pairs
from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import INFRARED, VISIBLE

log = logging.getLogger(__name__)

TRIALS = 10
_DIRECTIONS = (INFRARED, VISIBLE), (VISIBLE, INFRARED)
_SYSU_GALLERY_CAMERAS = {"all": (1, 2, 4, 5), "indoor": (1, 2)}

FilesByFolder = dict[tuple[str, int], list[int]]  # (identity, camera) → indices of its sorted files


class Trial(NamedTuple):
    """One draw of queries and a gallery."""

    queries: np.ndarray  # indices of samples
    gallery: np.ndarray


@dataclass(frozen=True)
class Setting:
    """One row of a table of scores: its trials, and the rules that they are ranked under."""

    name: str
    draw: str
    trials: list[Trial]
    identity_cmc: bool = False
    cameras: np.ndarray | None = None  # for each sample; see `rank_metrics`
    drop_whole_camera: bool = False

    def kept(self, ids: np.ndarray, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
        """(queries, gallery): the pairs of those samples that the camera rule leaves in."""
        cameras = [
            None if self.cameras is None else torch.from_numpy(self.cameras[side]) for side in (queries, gallery)
        ]
        match = torch.from_numpy(ids[queries, None] == ids[gallery])
        return kept_pairs(match, cameras[0], cameras[1], self.drop_whole_camera).numpy()


@dataclass(frozen=True)
class Protocol:
    """How a test split is scored."""

    samples: list[Sample]
    settings: list[Setting]
    tracks: np.ndarray | None = None  # where tracks are scored: for each sample, the one that stands for its track

    def as_ranked(self, features: Tensor) -> Tensor:
        """Each sample's row at unit length or, where tracks are scored, the mean of its track's."""
        features = F.normalize(features.float())
        if self.tracks is None:
            return features
        tracks = torch.from_numpy(self.tracks)  # summed on the host, in a fixed order
        sums = torch.zeros(features.shape).index_add_(0, tracks, features.cpu())
        return F.normalize(sums[tracks]).to(features.device)

    def identities(self) -> np.ndarray:
        """A number for each sample's."""
        return np.unique([sample.identity for sample in self.samples], return_inverse=True)[1]


def protocol_for(dataset: Dataset, samples: list[Sample], validation: bool = False) -> Protocol:
    """Refuses a test set on which some setting would have no valid query."""
    tracks = _track_numbers(samples)
    if isinstance(dataset, Manifest):
        settings = _listed(samples, tracks, validation)
    elif validation:
        settings = _both_directions(samples, "validation", "validation/")
    elif isinstance(dataset, Sysu):
        settings = _sysu(samples, dataset.root)
    elif isinstance(dataset, Llcm):
        settings = _llcm(samples)
    else:
        settings = _both_directions(samples, f"trial {dataset.trial}" if isinstance(dataset, RegDB) else "all images")
    protocol = Protocol(samples, list(settings), tracks)
    ids = protocol.identities()
    for setting in protocol.settings:
        if not all(_has_valid_query(setting, trial, ids) for trial in setting.trials):
            where = "in the gallery" if setting.cameras is None else "under another camera than its own"
            raise UserError(f"{dataset.source} has no valid query for {setting.name}: none has a match {where}")
    return protocol


def _has_valid_query(setting: Setting, trial: Trial, ids: np.ndarray) -> bool:
    queries = trial.queries[np.isin(ids[trial.queries], ids[trial.gallery])]
    return any(setting.kept(ids, q, trial.gallery[ids[trial.gallery] == ids[q]]).any() for q in queries[:, None])


def _all_of(samples: list[Sample], modality: str) -> np.ndarray:
    return np.flatnonzero([sample.modality == modality for sample in samples])


def _folders(samples: list[Sample], modality: str) -> FilesByFolder:
    """By identity and then camera, the order in which the samples are listed."""
    folders = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.modality == modality:
            folders[sample.identity, sample.camera].append(index)
    return folders


def _community_draws(folders: FilesByFolder) -> Iterator[np.ndarray]:
    for trial in range(TRIALS):
        rng = random.Random(trial)
        yield np.array([rng.choice(files) for files in folders.values()], int)


def _both_directions(samples: list[Sample], draw: str, prefix: str = "") -> Iterator[Setting]:
    for query, gallery in _DIRECTIONS:
        yield Setting(
            f"{prefix}{query}_to_{gallery}", draw, [Trial(_all_of(samples, query), _all_of(samples, gallery))]
        )


def _track_numbers(samples: list[Sample]) -> np.ndarray | None:
    """For each sample, the index of the first of its track."""
    firsts: dict[Sample, int] = {}
    numbers = [firsts.setdefault(sample._replace(path=""), index) for index, sample in enumerate(samples)]
    return np.array(numbers) if any(sample.track for sample in samples) else None


def _listed(samples: list[Sample], tracks: np.ndarray | None, validation: bool) -> Iterator[Setting]:
    """A CSV dataset's two directions, with whichever of cameras and tracks it gives."""
    cameras = np.array([sample.camera for sample in samples])
    draw = ("validation" if validation else "all") + (" images" if tracks is None else " tracks")
    for setting in _both_directions(samples, draw, "validation/" if validation else ""):
        (trial,) = setting.trials
        if tracks is not None:
            trial = Trial(np.unique(tracks[trial.queries]), np.unique(tracks[trial.gallery]))
        yield replace(setting, trials=[trial], cameras=cameras if cameras.any() else None)


def _llcm(samples: list[Sample]) -> Iterator[Setting]:
    cameras = np.array([sample.camera for sample in samples])
    for query, gallery in _DIRECTIONS:
        queries = _all_of(samples, query)
        trials = [Trial(queries, drawn) for drawn in _community_draws(_folders(samples, gallery))]
        yield Setting(f"{query}_to_{gallery}", "community", trials, True, cameras)
    # In this direction the authors' test script, unlike their training script, lets the drawn images query.
    yield Setting("visible_to_infrared/swapped", "community", [Trial(g, q) for q, g in trials], True, cameras)


def sysu_rooms(cameras: np.ndarray) -> np.ndarray:
    """SYSU-MM01's camera numbers, with 3 as 2. The two see one room, and a query ignores everyone in its own."""
    return cameras - (cameras == 3)


def _sysu(samples: list[Sample], root: Path) -> Iterator[Setting]:
    rooms = sysu_rooms(np.array([sample.camera for sample in samples]))
    queries, visible = _all_of(samples, INFRARED), _folders(samples, VISIBLE)
    modes = {
        mode: {key: files for key, files in visible.items() if key[1] in cameras}
        for mode, cameras in _SYSU_GALLERY_CAMERAS.items()
    }

    def setting(draw: str, mode: str, shots: str, galleries: Iterator[np.ndarray]) -> Setting:
        return Setting(f"{draw}/{mode}/{shots}", draw, [Trial(queries, g) for g in galleries], True, rooms, True)

    for mode, folders in modes.items():
        yield setting("community", mode, "single", _community_draws(folders))

    path = root / "exp/rand_perm_cam.mat"
    if not path.exists():
        log.warning(
            "The official draws are left out: fetch rand_perm_cam.mat from the dataset's authors into %s", path.parent
        )
        return
    shuffled = _official_orders(path, visible)
    for mode, folders in modes.items():
        for name, shots in ("single", 1), ("multi", 10):
            drawn = np.concatenate([np.empty((TRIALS, 0), int), *(shuffled[key][:, :shots] for key in folders)], 1)
            yield setting("official", mode, name, iter(drawn))


def _official_orders(path: Path, folders: FilesByFolder) -> dict[tuple[str, int], np.ndarray]:
    """Each folder's samples in each trial's order: (trials, files)."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        cells = [camera.ravel() for camera in loadmat(path)["rand_perm_cam"].ravel()]
    except (MatReadError, KeyError, ValueError, OSError, IndexError, TypeError):
        raise UserError(f"{path} is not the dataset authors' permutation file; fetch it again, or remove it") from None
    orders = {}
    for (identity, camera), files in folders.items():
        people = cells[camera - 1]
        order = people[int(identity) - 1] if 0 < int(identity) <= len(people) else np.empty((TRIALS, 0))
        if order.shape != (TRIALS, len(files)):
            raise UserError(
                f"{path} expects {order.shape[1]} images in cam{camera}/{identity}, which has {len(files)}. "
                "Restore the folder, or remove the file to score the community draw alone"
            )
        orders[identity, camera] = np.array(files)[order.astype(int) - 1]
    return orders
