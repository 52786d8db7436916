"""From images, folders of tracks and footage to entries and their embeddings."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mid_fast.data.appearance import Seen, check_stated, colourfulness, modality_of
from mid_fast.data.boxes import read_boxes, tracks_within
from mid_fast.data.crops import read_crops
from mid_fast.data.footage import frames, in_natural_order
from mid_fast.data.images import DECODING_VERSION, ImageLike, resized
from mid_fast.data.listing import images_below, is_sheet
from mid_fast.gallery.entries import Entry, Time, content_key, spread, stamp_of
from mid_fast.runtime.errors import UserError, some
from mid_fast.serving.encoder import Encoder

log = logging.getLogger(__name__)

FRAMES_A_TRACK, _FRAMES_A_QUERY = 8, 64
_BATCHES_AT_ONCE = 4  # torch's threads spin for a while after each turn, which starves a video's decoder

Results = dict[Hashable, tuple[str, np.ndarray, list]]  # each key's modality, embedding and members


class Labels(NamedTuple):
    """What the user says of a source."""

    modality: str | None = None  # None leaves it to the pixels
    camera: str | None = None
    start: datetime | None = None


class Embedded(NamedTuple):
    """An entry with its embedding."""

    entry: Entry
    vector: np.ndarray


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


def _pooled_queries(encoder: Encoder, groups: Mapping[str, Sequence[ImageLike]], stated: str | None) -> Results:
    results, problems = _pooled(encoder, groups, stated, "the query")
    if problems:
        raise UserError(f"cannot read the query: {some(problems)}")
    for name, images in groups.items():
        if not images:
            raise UserError(f"the query {name} has no images")
        if len(members := results[name][2]) < len(images):
            log.warning(
                "The query %s mixes the modalities: its %d %s images stand for it.",
                name,
                len(members),
                results[name][0],
            )
    return results


def embed_person(encoder: Encoder, images: Iterable[ImageLike], stated: str | None) -> tuple[str, np.ndarray]:
    """The modality and the one embedding of some images of one person."""
    return _pooled_queries(encoder, {"given": list(images)}, stated)["given"][:2]


def embed_people(encoder: Encoder, paths: list[str], stated: str | None) -> list[Embedded]:
    """An entry for each image, or folder of one person. One that cannot be read is an error."""
    folders = {path: images_below(Path(path), "", []) for path in paths if Path(path).is_dir()}
    groups = {path: _sampled(path, folders[path], _FRAMES_A_QUERY) if path in folders else [path] for path in paths}
    results, embedded = _pooled_queries(encoder, groups, stated), []
    for path in paths:
        modality, vector, members = results[path]
        names = [file.removeprefix(f"{path}/") for file, _ in members]
        entry = _entry(
            path, modality, "folder" if path in folders else "image", Labels(), frames=names, stamp=stamp_of(path)
        )
        embedded.append(Embedded(entry, vector))
    return embedded


def _sampled(folder: str, names: list[str], most: int) -> list[str]:
    files = [file for name in in_natural_order(names) if not is_sheet(file := f"{folder}/{name}")]
    return [files[index] for index in spread(len(files), most)]


def _report_unreadable(problems: list[UserError]) -> None:
    if problems:
        log.warning("Left out, since they cannot be read:%s", "".join(f"\n  {problem}" for problem in problems))


def embed_images(encoder: Encoder, stamps: dict[str, list[int]], labels: Labels, source: str) -> list[Embedded]:
    """An entry for each readable file, which had that stamp before it was read."""
    results, problems = _pooled(encoder, {path: [path] for path in stamps}, labels.modality, source)
    _report_unreadable(problems)
    return [
        Embedded(_entry(str(path), modality, "image", labels, stamp=stamps[str(path)], content=content), vector)
        for path, (modality, vector, ((_, content),)) in results.items()
    ]


def embed_folders(
    encoder: Encoder, folders: dict[str, tuple[list[int], list[str]]], labels: Labels, source: str
) -> list[Embedded]:
    """An entry for each folder, given its stamp and the names of its images."""
    groups = {folder: _sampled(folder, names, FRAMES_A_TRACK) for folder, (_, names) in folders.items()}
    results, problems = _pooled(encoder, groups, labels.modality, source)
    _report_unreadable(problems)
    embedded = []
    for folder, (modality, vector, members) in results.items():
        names, content = [file.removeprefix(f"{folder}/") for file, _ in members], content_key(*(c for _, c in members))
        details = {"frames": names, "stamp": folders[str(folder)][0], "content": content}
        embedded.append(Embedded(_entry(str(folder), modality, "folder", labels, **details), vector))
    return embedded


def _entry(path: str, modality: str, kind: str, labels: Labels, **details: object) -> Entry:
    common: dict[str, object] = {
        "camera": labels.camera,
        "start": labels.start,
        "end": labels.start,
        "decoding": DECODING_VERSION,
    }
    common["stated"] = labels.modality is not None
    return Entry(**{"id": path, "modality": modality, "kind": kind, "path": path} | common | details)  # type: ignore[arg-type]


def _time(seconds: float | None, start: datetime | None) -> Time:
    return seconds if start is None else start + timedelta(seconds=seconds or 0)


def _chosen(rows: np.ndarray) -> np.ndarray:
    """A few of a track's boxes. They lie on round frame numbers if enough do, so that tracks share their frames."""
    step = 1 << max(len(rows) // FRAMES_A_TRACK, 1).bit_length() - 1
    on_round_frames = rows[rows[:, 0] % step == 0]
    rows = on_round_frames if len(on_round_frames) >= FRAMES_A_TRACK else rows
    return rows[spread(len(rows), FRAMES_A_TRACK)]


def embed_footage(encoder: Encoder, source: Path, boxes_file: Path, labels: Labels) -> list[Embedded]:
    """An entry for each track of a MOT file. The footage is decoded once, and only the chosen frames are converted."""
    boxes, stamp, stream = read_boxes(boxes_file), stamp_of(str(source)), frames(source)
    if (first := next(stream, None)) is None:
        raise UserError(f"{source} has no frames")
    size = first.picture().shape[:2]
    tracks, last_boxed = tracks_within(boxes, size, boxes_file), int(boxes[:, 0].max())
    wanted = defaultdict(list)
    for track, rows in tracks.items():
        for number, *corners in _chosen(rows).tolist():
            wanted[number].append((track, corners))
    times: dict[int, float | None] = dict.fromkeys(int(rows[end, 0]) for rows in tracks.values() for end in (0, -1))

    pools, seen, number = Pools(encoder), [], 0
    for number, frame in enumerate(
        tqdm(chain([first], stream), "Reading", leave=False, disable=None, unit=" frames"), 1
    ):
        if number in times:
            times[number] = frame.seconds
        if number in wanted:
            picture = frame.picture()
            if picture.shape[:2] != size:
                raise UserError(f"frame {number} of {source} is not of the first one's size, {size[1]}×{size[0]}")
            colour = colourfulness(picture)  # the whole frame says more than a person in grey does
            seen.append(Seen(f"frame {number}", str(source if source.is_dir() else source.parent), colour))
            for track, (left, top, right, bottom) in wanted[number]:
                pixels = resized(picture[top:bottom, left:right], encoder.size)
                pools.add(
                    track,
                    [number, frame.seconds, left, top, right, bottom],
                    pixels,
                    labels.modality or modality_of(colour),
                )
    if number < last_boxed:
        raise UserError(
            f"{boxes_file} has a box on frame {last_boxed}, past the end of {source}, which has {number} frames. "
            "Is it truncated, or are these another video's boxes?"
        )
    if labels.modality:
        check_stated(labels.modality, str(source), seen)

    embedded, results = [], pools.results()
    for track, rows in tracks.items():
        modality, vector, members = results[track]
        start, end = (_time(times[rows[index, 0]], labels.start) for index in (0, -1))
        details = {"frames": members, "stamp": stamp, "content": content_key(stamp[0], track, members)}
        entry = _entry(str(source), modality, "footage", labels, start=start, end=end, **details)
        embedded.append(Embedded(replace(entry, id=f"{source}#{track}"), vector))
    return embedded
