"""From images, folders of them and footage to entries and their embeddings."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mid_fast.data.appearance import Seen
from mid_fast.data.crops import read_crops
from mid_fast.data.footage import in_natural_order, spread
from mid_fast.data.images import DECODING_VERSION, ImageLike, resized
from mid_fast.data.listing import images_below
from mid_fast.data.sheets import is_sheet
from mid_fast.data.tracks import Boxes, TrackReader
from mid_fast.gallery.entries import Embedded, Entry, content_key, stamp_of
from mid_fast.inference.encoder import Encoder
from mid_fast.runtime.errors import UserError, some

log = logging.getLogger(__name__)

FRAMES_A_TRACK, _FRAMES_A_QUERY = 8, 64
_BATCHES_AT_ONCE = 4  # torch's threads spin for a while after each turn, which starves a video's decoder

Results = dict[Hashable, tuple[str, np.ndarray, list]]  # each key's modality, embedding and members


@dataclass
class _Pool:
    total: np.ndarray | float = 0.0
    members: list = field(default_factory=list)


class Pools:
    """Embeds crops as they come, a batch of each modality at a time, and keeps only a sum for each key."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._waiting: dict[str, list[tuple[_Pool, np.ndarray]]] = defaultdict(list)
        self._pools: dict[Hashable, dict[str, _Pool]] = defaultdict(dict)

    def add(self, key: Hashable, member: object, pixels: np.ndarray, modality: str) -> None:
        """Takes one crop for `key`. `member` is whatever is to be remembered of it."""
        pool = self._pools[key].setdefault(modality, _Pool())
        pool.members.append(member)
        self._waiting[modality].append((pool, pixels))
        if len(self._waiting[modality]) >= _BATCHES_AT_ONCE * self._encoder.batch_size:
            self._embed(modality)

    def _embed(self, modality: str) -> None:
        waiting = self._waiting.pop(modality)
        vectors = self._encoder.encode_pixels((pixels for _, pixels in waiting), modality)
        for (pool, _), vector in zip(waiting, vectors, strict=True):
            pool.total = pool.total + vector

    def results(self) -> Results:
        """Each key's modality, mean direction and members. Where a camera switched, the larger part stands for all."""
        for modality in list(self._waiting):
            self._embed(modality)
        results = {}
        for key, pools in self._pools.items():
            modality, pool = max(pools.items(), key=lambda item: len(item[1].members))
            total = np.asarray(pool.total)
            results[key] = modality, total / np.linalg.norm(total) if len(pool.members) > 1 else total, pool.members
        return results


def _pooled(
    encoder: Encoder,
    groups: Mapping[str, Sequence[ImageLike]],
    stated: str | None,
    source: str,
    neighbours: Iterable[Seen] = (),
) -> tuple[Results, list[UserError]]:
    """Each group's `Pools` result, whose members are images and their digests; and why any image was left out."""
    keys, images = [key for key, group in groups.items() for _ in group], list(chain(*groups.values()))
    pools, problems = Pools(encoder), []
    for index, crop in read_crops(images, encoder.size, stated, source, neighbours):
        if isinstance(crop, UserError):
            problems.append(crop)
        else:
            pools.add(keys[index], (index, crop.digest), crop.pixels, crop.modality)
    pooled, results = pools.results(), Results()
    for key in (key for key in groups if key in pooled):  # in the order given, although the doubtful came last
        modality, vector, members = pooled[key]
        results[key] = modality, vector, [(images[index], digest) for index, digest in sorted(members)]
    return results, problems


def _pooled_people(
    encoder: Encoder, groups: Mapping[str, Sequence[ImageLike]], stated: str | None, what: str = "query"
) -> Results:
    results, problems = _pooled(encoder, groups, stated, f"the {what}")
    if problems:
        raise UserError(f"cannot read the {what}: {some(problems)}")
    for name, images in groups.items():
        if not images:
            raise UserError(f"the {what} {name} has no images")
        if len(members := results[name][2]) < len(images):
            log.warning(
                "The %s %s mixes the modalities: its %d %s images stand for it.",
                what,
                name,
                len(members),
                results[name][0],
            )
    return results


def embed_person(
    encoder: Encoder, images: Iterable[ImageLike], stated: str | None, what: str = "query"
) -> tuple[str, np.ndarray]:
    """The modality and the one embedding of some images of one person."""
    return _pooled_people(encoder, {"given": list(images)}, stated, what)["given"][:2]


def embed_people(encoder: Encoder, paths: list[str], stated: str | None) -> list[Embedded]:
    """An entry for each image, or folder of one person. One that cannot be read is an error."""
    folders = {path: images_below(Path(path), "", []) for path in paths if Path(path).is_dir()}
    groups = {path: _sampled(path, folders[path], _FRAMES_A_QUERY) if path in folders else [path] for path in paths}
    results, embedded = _pooled_people(encoder, groups, stated), []
    for path in paths:
        modality, vector, members = results[path]
        names = [file.removeprefix(f"{path}/") for file, _ in members]
        kind: Any = "folder" if path in folders else "image"
        embedded.append(Embedded(Entry(path, modality, kind, path, frames=names, stamp=stamp_of(path)), vector))
    return embedded


def _sampled(folder: str, names: list[str], most: int) -> list[str]:
    files = [file for name in in_natural_order(names) if not is_sheet(file := f"{folder}/{name}")]
    return [files[index] for index in spread(len(files), most)]


def embed_listed(
    encoder: Encoder, listed: list[Entry], stated: str | None, source: str, neighbours: Iterable[Seen]
) -> list[Embedded]:
    """Completes entries of images and of folders, whose `frames` name all their files. Unreadable ones are left out."""
    groups = {e.id: _sampled(e.id, e.frames, FRAMES_A_TRACK) if e.is_track else [e.id] for e in listed}
    results, problems = _pooled(encoder, groups, stated, source, neighbours)
    if problems:
        log.warning("Left out, since they cannot be read:%s", "".join(f"\n  {problem}" for problem in problems))
    embedded = []
    for entry in (entry for entry in listed if entry.id in results):
        modality, vector, members = results[entry.id]
        files, digests = zip(*members, strict=True)
        names = [file.removeprefix(f"{entry.id}/") for file in files] if entry.is_track else []
        content = content_key(*digests) if entry.is_track else digests[0]
        found: dict[str, Any] = {"frames": names, "content": content, "decoding": DECODING_VERSION}
        embedded.append(Embedded(replace(entry, modality=modality, stated=bool(stated), **found), vector))
    return embedded


def embed_footage(encoder: Encoder, source: Path, boxes: Boxes, stated: str | None) -> list[Embedded]:
    """An entry for each track, with its times in seconds."""
    stamp, reader, pools = stamp_of(str(source)), TrackReader(source, boxes, stated, FRAMES_A_TRACK), Pools(encoder)
    for crop in reader:
        member = [*crop.place[:2], *crop.corners], crop.place.fingerprint
        pools.add((crop.track, crop.damage), member, resized(crop.pixels, encoder.size), crop.modality)
    results: dict[Any, Any] = pools.results()
    embedded = []
    for track, key in reader.least_damaged({key: members for key, (*_, members) in results.items()}).items():
        (modality, vector, members), (start, end) = results[key], map(reader.seconds.get, reader.spans[track])
        places, fingerprints = map(list, zip(*members, strict=True))
        entry = Entry(
            *(f"{source}#{track}", modality, "footage", str(source), None, start, end, places, stamp),
            content=content_key(stamp[0], track, places),
            decoding=DECODING_VERSION,
            stated=bool(stated),
            fingerprints=fingerprints,
        )
        embedded.append(Embedded(entry, vector))
    return embedded
