"""Generated video with a tracker's boxes."""

from fractions import Fraction

import numpy as np
import pytest

HEIGHT, WIDTH, FRAMES = 96, 160, 40
TITLE = "Gate camera"
_QUALITY = {"libx264": {"crf": "1", "bf": "2"}}
TRACKS = {7: range(1, 31), 12: range(11, 41), 3: range(20, 23)}


def box(track, frame):
    """Left, top, width and height. It jumps each frame, so that a box on its neighbour's frame shows no one."""
    return 8 + 48 * list(TRACKS).index(track) + 20 * (frame % 2), 8 + 40 * (frame % 2), 16, 32


def look(track, grey=False):
    blotches = np.random.default_rng(track).integers(30, 226, size=(4, 2, 1 if grey else 3), dtype=np.uint8)
    return np.broadcast_to(blotches.repeat(8, 0).repeat(8, 1), (32, 16, 3))


def picture(frame, grey=False):
    scene = np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
    for track in (track for track, frames in TRACKS.items() if frame in frames):
        left, top, width, height = box(track, frame)
        scene[top : top + height, left : left + width] = look(track, grey)
    return scene


def mot_rows():
    return [(frame, track, *box(track, frame), 1, -1, -1, -1) for track, frames in TRACKS.items() for frame in frames]


def write_footage(
    path, grey=False, rotation=0, milliseconds=lambda frame: 100 * (frame - 1), options=None, codec_name="libx264"
):
    """Writes the video, and its boxes beside it. `grey` may be the frames that are."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options=options) as container:
        container.metadata["title"] = TITLE
        stream = container.add_stream(codec_name, 10, _QUALITY.get(codec_name, {"qmax": "2"}) | {"g": "12"})
        codec = stream.codec_context
        codec.height, codec.width = (WIDTH, HEIGHT) if rotation % 180 else (HEIGHT, WIDTH)
        codec.pix_fmt = "yuv444p" if codec_name == "libx264" else "yuv420p"
        codec.time_base = Fraction(1, 10 if path.suffix in (".avi", ".h264", ".mpg") else 1000)  # a frame a tick
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(1, FRAMES + 1):
            stored = np.rot90(picture(number, grey if isinstance(grey, bool) else number in grey), -rotation // 90)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(stored), format="rgb24")
            frame.pts, frame.time_base = milliseconds(number), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    path.with_suffix(".txt").write_text("".join(",".join(map(str, row)) + "\n" for row in mot_rows()))
    return path
