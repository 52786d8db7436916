"""The frames of a video or of a folder, as a stream in which only those that are wanted become pictures.

Trackers read video through OpenCV, so a frame's number here is the one that OpenCV gives it: each picture that the
decoder puts out counts, even a damaged one, and packets that give none do not count.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mid_fast.data.images import read_picture
from mid_fast.data.listing import images_below
from mid_fast.runtime.errors import UserError, needs

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".ts", ".mts", ".mpg", ".wmv", ".flv", ".h264")
_SLACK_SECONDS = 0.5  # a container's stated length is rough, and so are some cameras' timestamps
_DECODING_ORDER = "avi", "asf"  # these containers hold no times of display
_STREAMS = "mpegts", "mpeg"  # these state no length; FFmpeg guesses one from the last timestamp


class Damage(IntEnum):
    """Of one frame."""

    NONE = 0
    INHERITED = 1  # it follows a damaged frame, with no key frame between
    OWN = 2


class Frame(NamedTuple):
    """One frame, which becomes a picture only when asked."""

    seconds: float | None  # from the first frame; a folder has no times
    picture: Callable[[], np.ndarray]  # upright; grey of more than 8 bits keeps its values, for `cropped`
    fingerprint: Callable[[], int] = lambda: 0
    damage: Damage = Damage.NONE


def cropped(picture: np.ndarray, box: Sequence[int]) -> np.ndarray:
    """Left, top, right and bottom of a frame, with the pixels that an image file of just that crop would give."""
    left, top, right, bottom = box
    return read_picture(picture[top:bottom, left:right])


def spread(count: int, most: int) -> list[int]:
    """At most that many of `count` places, each in the middle of an equal stretch."""
    taken = min(count, most)
    return [(2 * index + 1) * count // (2 * taken) for index in range(taken)]


def in_natural_order(paths: list[str]) -> list[str]:
    """2.jpg before 10.jpg."""
    return sorted(paths, key=lambda path: [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", path))])


def frame_files(folder: Path) -> list[str]:
    """The images of a folder of frames, in order and relative to it."""
    return in_natural_order(images_below(folder, "", []))


def frames(source: Path) -> Iterator[Frame]:
    """Every frame, decoded once. Raises at the end if a video is shorter than it says."""
    if source.is_dir():
        return (Frame(None, partial(read_picture, f"{source}/{name}", stretch=False)) for name in frame_files(source))
    return _video_frames(source)


class Video:
    """An open video."""

    def __init__(self, container: Any) -> None:
        from av.video.reformatter import VideoReformatter

        self.container, self.stream = container, container.streams.video[0]
        self.stream.codec_context.thread_type = "AUTO"
        self.period = 1 / float(self.stream.guessed_rate or 25)
        self.undecodable = 0  # packets so far
        self._converter = VideoReformatter()  # one for all frames: setting it up takes longer than converting one

    def packets(self) -> Iterator[Any]:
        """From where the container now is. The last is empty, and drains the decoder."""
        return self.container.demux(self.stream)

    def decoded(self, packets: Iterable[Any]) -> Iterator[Any]:
        """FFmpeg's frames. A packet that cannot be decoded is passed over."""
        import av

        for packet in packets:
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                self.undecodable += 1

    def timestamp(self, frame: Any) -> float | None:
        """In seconds, on the container's own clock."""
        ticks, unit = frame.dts if self.container.format.name in _DECODING_ORDER else frame.pts, self.stream.time_base
        return None if ticks is None else ticks * unit.numerator / unit.denominator

    def picture(self, frame: Any) -> np.ndarray:
        """See `Frame`."""
        values = self._deep_grey(frame) if frame.format.components[0].bits > 8 else None
        return np.rot90(self._converted(frame, "rgb24") if values is None else values, round(frame.rotation / 90))

    def _converted(self, frame: Any, pixel_format: str) -> np.ndarray:
        return self._converter.reformat(frame, format=pixel_format, threads=1).to_ndarray()  # the decoder has the rest

    def _deep_grey(self, frame: Any) -> np.ndarray | None:
        """The values of a frame of more than 8 bits, if it has no colour."""
        layout, bits = frame.format, frame.format.components[0].bits
        if len(layout.components) < 3:
            return self._converted(frame, "gray16le")
        if layout.is_rgb or len(frame.planes) < 3:
            rgb = self._converted(frame, "rgb48le")
            return rgb[..., 0] if (rgb == rgb[..., :1]).all() else None
        # Converting YUV would clip the values outside television's range.
        luma, *chroma = (_samples(plane, ">u2" if layout.is_big_endian else "<u2") for plane in frame.planes[:3])
        neutral, level = 1 << bits - 1, 1 << bits - 8
        return luma.copy() if all(neutral - level <= c.min() and c.max() <= neutral + level for c in chroma) else None


def _samples(plane: Any, dtype: str) -> np.ndarray:
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]


def fingerprint(frame: Any) -> int:
    """A checksum that knows one of FFmpeg's frames again. 0 for a layout that it does not cover."""
    layout, plane = frame.format, frame.planes[0]
    if layout.is_rgb or plane.line_size < 0 or not (layout.is_planar or len(layout.components) == 1):
        return 0
    return zlib.crc32(_samples(plane, "u2" if layout.components[0].bits > 8 else "u1")[::8].tobytes())


@contextmanager
def opened(path: Path) -> Iterator[Video]:
    """FFmpeg's errors meanwhile become a `UserError`."""
    with needs("video", f"reading {path}"):
        import av

    try:
        # As a file object, so that no name or playlist is taken for an address to fetch.
        with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise UserError(f"{path} holds no video")
            yield Video(container)
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{path} is truncated, damaged or not a video: {error.strerror}") from None


class Clock:
    """Seconds from the first frame, which go on at the frame rate where timestamps are missing or start again."""

    def __init__(self, period: float) -> None:
        self.seconds, self.longest_step, self._period = -period, period, period
        self.origin: float | None = None  # the timestamp of the first frame, had the clock never started again

    def advance(self, timestamp: float | None) -> float:
        """The time of the next frame."""
        before, self.seconds = self.seconds, self.seconds + self._period
        if timestamp is not None:
            if self.origin is None or timestamp - self.origin < before - _SLACK_SECONDS:
                self.origin = timestamp - self.seconds
            self.seconds = max(timestamp - self.origin, before)
        self.longest_step = max(self.longest_step, self.seconds - before)
        return self.seconds


def _video_frames(path: Path) -> Iterator[Frame]:
    with opened(path) as video:
        clock, count, damage, undecodable = Clock(video.period), 0, Damage.NONE, 0
        for frame in video.decoded(video.packets()):
            if frame.is_corrupt:
                damage = Damage.OWN
            elif frame.key_frame:
                damage = Damage.NONE
            elif damage or video.undecodable > undecodable:
                damage = Damage.INHERITED
            count, undecodable, seconds = count + 1, video.undecodable, clock.advance(video.timestamp(frame))
            yield Frame(seconds, partial(video.picture, frame), partial(fingerprint, frame), damage)
        too_short = _stated_end(video) > (clock.origin or 0) + clock.seconds + clock.longest_step + _SLACK_SECONDS
        if count != video.stream.frames and (too_short or _lacks_packets(video.stream, path)):
            raise UserError(f"{path} is truncated: it ends at frame {count}, before the end that it states")


def _stated_end(video: Video) -> float:
    """The timestamp at which the file says that the video ends; -inf if it does not."""
    container, stream = video.container, video.stream
    if container.format.name in _STREAMS:
        return -np.inf
    # Of a cut AVI, FFmpeg scales the duration down to the bytes that are left, but keeps the header's count of ticks.
    if ticks := stream.frames if container.format.name == "avi" else stream.duration:
        return float((ticks + (stream.start_time or 0)) * stream.time_base)
    # A sound track may outlast the pictures, and then the container's length says nothing of them.
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else -np.inf


def _lacks_packets(stream: Any, path: Path) -> bool:
    """Whether the container's own index points past the end of the file."""
    index = stream.index_entries
    return len(index) > 0 and index[len(index) - 1].pos + index[len(index) - 1].size > path.stat().st_size
