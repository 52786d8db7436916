"""The frames of a video or of a folder, as a stream in which only those that are wanted become pictures."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mid_fast.data.images import read_picture
from mid_fast.data.listing import images_below
from mid_fast.runtime.errors import UserError, needs

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".ts", ".mts", ".mpg", ".wmv", ".flv", ".h264")
_SLACK_SECONDS = 0.5  # a container's stated length is rough


class Frame(NamedTuple):
    """One frame, which becomes a picture only when asked."""

    seconds: float | None  # from the first frame; a folder has no times
    picture: Callable[[], np.ndarray]  # upright, as `images.decode` gives it; call it before taking the next frame


def in_natural_order(paths: list[str]) -> list[str]:
    """2.jpg before 10.jpg."""
    return sorted(paths, key=lambda path: [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", path))])


def _frame_files(folder: Path) -> list[str]:
    return [f"{folder}/{path}" for path in in_natural_order(images_below(folder, "", []))]


def frames(source: Path) -> Iterator[Frame]:
    """Every frame, decoded once. Raises at the end if a video is shorter than it says."""
    if source.is_dir():
        return (Frame(None, partial(read_picture, file)) for file in _frame_files(source))
    return _video_frames(source)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    with needs("video", f"reading {path}"):
        import av

    try:
        # As a file object, so that no name or playlist is taken for an address to fetch.
        with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise UserError(f"{path} holds no video")
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{path} is truncated, damaged or not a video: {error.strerror}") from None


def _converter() -> Any:
    """One for all of a video's frames: setting it up takes longer than converting one."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def _picture(frame: Any, converter: Any) -> np.ndarray:
    deep = len(frame.format.components) == 1 and frame.format.components[0].bits > 8
    converted = converter.reformat(frame, format="gray16le" if deep else "rgb24", threads=1)  # the decoder has the rest
    values = np.rot90(converted.to_ndarray(), round(frame.rotation / 90))
    return read_picture(values) if deep else values


def _video_frames(path: Path) -> Iterator[Frame]:
    with _opened(path) as (container, stream):
        first, seconds, converter = None, None, _converter()
        count, longest = 0, 1 / float(stream.guessed_rate or 25)
        for count, frame in enumerate(container.decode(stream), 1):
            if frame.is_corrupt:
                raise UserError(f"{path} is truncated or damaged at frame {count}")
            if frame.time is not None:
                first = frame.time if first is None else first
                longest, seconds = max(longest, frame.time - first - (seconds or 0)), frame.time - first
            yield Frame(None if frame.time is None else seconds, partial(_picture, frame, converter))
        too_short = _stated_seconds(container, stream, first or 0) > (seconds or math.inf) + longest + _SLACK_SECONDS
        if count != stream.frames and (too_short or _lacks_packets(stream, path)):
            raise UserError(f"{path} is truncated: it ends at frame {count}, before the end that it states")


def _stated_seconds(container: Any, stream: Any, first: float) -> float:
    """How long the file says that the video is; 0 if it does not."""
    # Of a cut AVI, FFmpeg scales the duration down to the bytes that are left, but keeps the header's count of ticks.
    if ticks := stream.frames if container.format.name == "avi" else stream.duration:
        return float(ticks * stream.time_base)
    # A sound track may outlast the pictures, and then the container's length says nothing of them.
    return container.duration / 1e6 - first if container.duration and len(container.streams) == 1 else 0


def _lacks_packets(stream: Any, path: Path) -> bool:
    """Whether the container's own index points past the end of the file."""
    index = stream.index_entries
    return len(index) > 0 and index[len(index) - 1].pos + index[len(index) - 1].size > path.stat().st_size


def pictures_at(source: Path, places: list[tuple[int, float | None]]) -> Iterator[np.ndarray]:
    """The frames of those numbers and times, in order. A video is sought through, and not decoded whole."""
    times = [seconds for _, seconds in places if seconds is not None]
    if len(times) < len(places):
        wanted = {number for number, _ in places}
        numbered = zip(range(1, max(wanted) + 1), frames(source), strict=False)
        yield from (frame.picture() for number, frame in numbered if number in wanted)
        return
    with _opened(source) as (container, stream):
        first, converter = next(container.decode(stream)).time, _converter()
        for seconds in times:
            if (frame := _frame_at(container, stream, first + seconds)) is None:
                raise UserError(f"{source} has no frame at {seconds:.3f} s")
            yield _picture(frame, converter)


def _frame_at(container: Any, stream: Any, time: float) -> Any:
    for early in 0, 2, 16, 128:  # a container with no index may land on the key frame after
        container.seek(round((time - early) / stream.time_base), stream=stream)
        frame = next((frame for frame in container.decode(stream) if frame.time > time - 1e-6), None)
        if frame is not None and frame.time < time + 1e-6:
            return frame
    return None
