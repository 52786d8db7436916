"""What a gallery holds, and what a search returns."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

import numpy as np

from mid_fast.data.footage import cropped, spread
from mid_fast.data.images import digest, read_picture
from mid_fast.data.listing import images_below
from mid_fast.data.seeking import Place, pictures_at
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import file_stamp
from mid_fast.runtime.times import later

Time = datetime | float | None  # a datetime has its UTC offset, and a float is seconds from a video's first frame


@dataclass(frozen=True)
class Entry:
    """One image or track. `path` is its image, its folder of images or its footage, if it has any."""

    id: str
    modality: str
    kind: Literal["image", "folder", "footage", "embedding", "arrays"]  # the last is a track that has no files
    path: str | None = None
    camera: str | None = None
    start: Time = None
    end: Time = None
    # What was embedded: a folder's file names, or for footage [frame, seconds, left, top, right, bottom].
    frames: list = field(default_factory=list, repr=False)
    stamp: list[int] = field(default_factory=list, repr=False)  # `stamp_of(path)` then
    content: int = field(default=0, repr=False)  # 64 bits that stay the same when the source is moved
    decoding: int = field(default=1, repr=False)  # the decoder's version
    stated: bool = field(default=True, repr=False)  # whether the user gave the modality
    added: float = field(default=0, repr=False)  # seconds since 1970
    scope: int = field(default=0, repr=False)  # the `depth` of the source for which its camera or modality was given
    began: datetime | None = field(default=None, repr=False)  # the `start` that its footage was given
    fingerprints: list[int] = field(default_factory=list, repr=False)  # of `frames` in a video, to find them again

    @property
    def is_track(self) -> bool:
        """Whether it stands for several frames of one person."""
        return self.kind in ("folder", "footage", "arrays")

    def labelled(self, camera: str | None, start: datetime | None) -> "Entry":
        """With that camera and start, where they are given. Footage must still have its times in seconds."""
        times: dict[str, Any] = {"start": start, "end": start} if start else {}
        if start and self.kind == "footage":  # a folder of frames has no times, and so its tracks get no end
            first, last = (later(start, t) if isinstance(t, int | float) else None for t in (self.start, self.end))
            times = {"began": start, "start": first or start, "end": last}
        return replace(self, camera=camera or self.camera, **times) if camera or start else self

    @cached_property
    def file_state(self) -> Literal["changed", "gone"] | None:
        """What has become of `path` since it was embedded, if anything. The score is of what was there then."""
        if self.path is None:
            return None
        if not os.path.exists(self.path):  # noqa: PTH110 (never raises)
            return "gone"
        now = stamp_of(self.path)
        if self.kind != "image" or len(self.stamp) < len(now):  # an index of version 1 knows no content
            return None if now[:2] == self.stamp[:2] else "changed"
        try:
            return None if now == self.stamp or digest(read_picture(self.path)) == self.content else "changed"
        except UserError:
            return "changed"

    def pictures(self, most: int | None = None) -> list[np.ndarray]:
        """The crops that were embedded, or that many spread among them. None, if the source has changed or gone."""
        return [cropped(picture, box) if box else picture for picture, box in self.views(most)]

    def views(self, most: int | None = None) -> list[tuple[np.ndarray, list[int] | None]]:
        """As `pictures`, but footage gives whole frames, each with the left, top, right and bottom of its crop."""
        if self.path is None or self.file_state:
            return []
        if self.kind == "image":
            return [(read_picture(self.path), None)]
        chosen = spread(len(self.frames), most or len(self.frames))
        frames = [self.frames[index] for index in chosen]
        if self.kind == "folder":
            return [(read_picture(f"{self.path}/{name}"), None) for name in frames]
        places = [Place(*self.frames[index][:2], *self.fingerprints[index : index + 1]) for index in chosen]
        return list(zip(pictures_at(Path(self.path), places), (frame[2:] for frame in frames), strict=True))


@dataclass(frozen=True)
class Match(Entry):
    """An entry as a search found it."""

    score: float = 0.0  # the cosine
    standing: float = 0.0  # the score as a z-score among this query's scores in that modality
    above_threshold: bool | None = None  # None where there is no threshold


class Embedded(NamedTuple):
    """An entry with its embedding."""

    entry: Entry
    vector: np.ndarray


def depth(path: str | Path) -> int:
    """The number of names in an absolute path, counting the root."""
    return len(PurePath(path).parts)


def stamp_of(path: str) -> list[int]:
    """A file's size and times. For a folder, the sums of its images' sizes and of their modification times."""
    if not Path(path).is_dir():
        return list(file_stamp(path))
    stamps = [file_stamp(f"{path}/{name}") for name in images_below(Path(path), "", [])]
    return [sum(stamp[column] for stamp in stamps) for column in range(2)]


def content_key(*parts: object) -> int:
    """64 bits of a hash of `parts`."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8])


def file_content(path: str, stamp: list[int]) -> int:
    """Knows a moved file by its name, size and time, where its pixels are not known."""
    return content_key(os.path.basename(path), *stamp[:2])  # noqa: PTH119 (a Path for each of many entries is slow)
