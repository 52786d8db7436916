"""Finding again the very frames that a track was embedded from, without decoding all those before them.

Timestamps may be missing or repeat, and packets are not always one to a frame. So each quick way only proposes frames,
and a frame is taken if it has the right fingerprint. The last resort is to count from the start.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mid_fast.data.footage import Video, fingerprint, frames, opened
from mid_fast.runtime.errors import UserError

_EXACT_TIMES = "mov", "matroska"  # here a frame's time alone is enough, as an index of version 3 needs
_MOST_FRAMES = 1000  # that a quick way may decode
_MOST_REORDERED = 16  # frames that a codec may store out of their order


class Place(NamedTuple):
    """Of one frame in its footage."""

    number: int
    seconds: float | None
    fingerprint: int = 0


def pictures_at(source: Path, places: list[Place]) -> list[np.ndarray]:
    """The `Frame.picture` at each place."""
    found: dict[int, np.ndarray] = {}
    for way in () if source.is_dir() else (_by_time, _by_packet):
        if missing := sorted(place for place in places if place.number not in found):
            with suppress(UserError), opened(source) as video:  # some containers cannot seek at all
                found.update(way(video, missing))
    if wanted := {place.number for place in places} - found.keys():
        numbered = zip(range(1, max(wanted) + 1), frames(source), strict=False)
        found.update((number, frame.picture()) for number, frame in numbered if number in wanted)
    if lacking := [place.number for place in places if place.number not in found]:
        raise UserError(f"{source} has no frame {lacking[0]}")
    return [found[place.number] for place in places]


def _by_time(video: Video, places: list[Place]) -> Iterator[tuple[int, np.ndarray]]:
    first = next(map(video.timestamp, video.decoded(video.packets())), None)
    exact = video.container.format.name.startswith(_EXACT_TIMES)
    for number, seconds, wanted in places:
        if first is None or seconds is None or not (wanted or exact):
            return
        frame = _frame_at(video, first + seconds)
        if frame is not None and wanted in (0, fingerprint(frame)):
            yield number, video.picture(frame)


def _frame_at(video: Video, time: float) -> Any:
    for early in 0, 2, 16:  # a container with no index may land on the key frame after
        video.container.seek(round((time - early) / video.stream.time_base), stream=video.stream)
        for frame in islice(video.decoded(video.packets()), _MOST_FRAMES):
            if (timestamp := video.timestamp(frame)) is None:
                return None
            if timestamp > time + 1e-6:
                break
            if timestamp > time - 1e-6:
                return frame
    return None


def _by_packet(video: Video, places: list[Place]) -> Iterator[tuple[int, np.ndarray]]:
    """Reads the packets, and decodes them only from the last key frame that cannot lie after the next place."""
    wanted, held = [place for place in places if place.fingerprint], list[Any]()
    for position, packet in enumerate(video.packets() if wanted else (), 1):
        if packet.is_keyframe and position + _MOST_REORDERED <= wanted[0].number:
            held.clear()
            video.stream.codec_context.flush_buffers()
        held.append(packet)
        if position >= wanted[0].number or not packet.size:
            for frame in video.decoded(held):
                mark = fingerprint(frame)
                yield from ((place.number, video.picture(frame)) for place in wanted if place.fingerprint == mark)
                wanted = [place for place in wanted if place.fingerprint != mark]
            held.clear()
        if not wanted or position > wanted[0].number + _MOST_FRAMES:
            return
