"""Indexing footage, and changing a large index."""

import subprocess
import sys
from fractions import Fraction
from itertools import count

import numpy as np
import pytest

from mid_fast import Encoder, Gallery
from mid_fast.gallery.sources import FRAMES_A_TRACK
from mid_fast.settings.config import Config
from support.workload import untrained_model

av = pytest.importorskip("av")

SMALL = Config(backbone="resnet18", blocks=(2, 2), height=96, width=48)
TRACK_FRAMES, AT_ONCE = 150, 4  # each person is seen for five seconds, and four at a time
PEAK = """
import sys
from mid_fast import Encoder, Gallery
Gallery(None, Encoder.load(sys.argv[1], "cpu")).add(sys.argv[2], boxes=sys.argv[3])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    untrained_model(SMALL).save(folder := tmp_path_factory.mktemp("model"))
    return folder


def write_video(path, frames, height, width):
    """A textured scene that pans, with a box for every person on every frame. Returns the number of tracks."""
    rng = np.random.default_rng(0)
    scene = rng.integers(256, size=(height // 8, width // 4, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", Fraction(30), {"preset": "veryfast"}, height=height, width=width)
        for number in range(frames):
            picture = np.ascontiguousarray(scene[:, number % width :][:, :width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    rows = [
        (
            number + 1,
            AT_ONCE * ((number + 37 * lane) // TRACK_FRAMES) + lane,
            20 + lane * width // 5,
            30,
            width // 12,
            height // 3,
        )
        for number in range(frames)
        for lane in range(AT_ONCE)
    ]
    np.savetxt(path.with_suffix(".txt"), rows, "%d", ",")
    return len({row[1] for row in rows})


@pytest.fixture(scope="module", params=[(1800, 480, 640), (900, 1080, 1920)], ids=str)
def footage(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("footage") / "camera.mp4"
    return path, write_video(path, *request.param), request.param


@pytest.mark.parametrize("contender", ["mid_fast", "decoding it, and encoding as many crops"])
def test_indexing_a_video(contender, footage, model, measure):
    (path, tracks, (frames, height, width)), encoder = footage, Encoder.load(model, "cpu")
    title = f"{frames} frames of {width}×{height}"
    crops = np.zeros((tracks * FRAMES_A_TRACK, height // 3, width // 12, 3), np.uint8)

    def floor():
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            sum(1 for _ in container.decode(video=0))
        encoder.encode(crops, "visible")

    def index():
        Gallery(None, encoder).add(path, boxes=path.with_suffix(".txt"))

    measure(
        f"indexing {title}, {tracks} tracks", contender, index if contender == "mid_fast" else floor, 9, memory=False
    )


def test_memory_against_a_videos_length(model, tmp_path, note):
    for frames in 1_000, 10_000:
        write_video(path := tmp_path / f"{frames}.mp4", frames, 480, 640)
        peak = subprocess.check_output([sys.executable, "-c", PEAK, model, path, path.with_suffix(".txt")])
        note(f"Indexing {frames:,} frames: {int(peak) / 1024:.0f} MiB resident at most")


@pytest.fixture(scope="module")
def large(model, tmp_path_factory):
    path, encoder = tmp_path_factory.mktemp("large") / "index", Encoder.load(model, "cpu")
    with Gallery(path, encoder) as gallery:
        for part in range(10):
            ids = [f"/footage/camera_{part}/2027-01-02/{number:08}.jpg" for number in range(50_000)]
            gallery.add_embeddings(
                np.random.default_rng(part).random((len(ids), encoder.dimensions), np.float32), ids, "visible"
            )
    yield path, encoder
    path.unlink()


@pytest.mark.parametrize("change", ["open and add 1,000", "open and forget one"])
def test_changing_a_large_index(change, large, measure):
    (path, encoder), turns = large, count()
    rows = np.random.default_rng(0).random((1000, encoder.dimensions))

    def call():
        with Gallery(path, encoder) as gallery:
            if "add" in change:
                gallery.add_embeddings(rows, [f"{next(turns)}" for _ in rows], "visible")
            else:
                gallery.forget(f"/footage/camera_3/2027-01-02/{next(turns):08}.jpg")

    measure(f"an index of 500,000: {change}", "mid_fast", call, 5, memory=False)
