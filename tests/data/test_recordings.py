"""Recordings as cameras really write them: each track has its own frames and times."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import cv2
import numpy as np
import pytest
from PIL import Image

from mid_fast import Encoder, Gallery, UserError
from mid_fast.data import seeking
from mid_fast.data.footage import Clock, frames
from mid_fast.reporting.answers import when
from tests.footage import FRAMES, TRACKS, picture, write_footage
from tests.helpers import ROOT

av = pytest.importorskip("av")
SAMPLES = ROOT.parent / "shared"
_TS_PACKET = 188


@pytest.fixture(scope="module")
def encoder(run):
    return Encoder.load(run, "cpu")


@pytest.fixture
def gallery(encoder):
    return Gallery(None, encoder)


def by_opencv(path):
    capture, pictures = cv2.VideoCapture(str(path)), []
    while (picture := capture.read()[1]) is not None:
        pictures.append(picture[..., ::-1])
    return pictures


def assert_shows_what_a_tracker_saw(gallery, video):
    seen = by_opencv(video)
    for entry in gallery.entries():
        crops = entry.pictures()
        for crop, (number, _, left, top, right, bottom) in zip(crops, entry.frames, strict=True):
            assert np.abs(crop - seen[number - 1][top:bottom, left:right].astype(int)).mean() < 2
        mean = gallery.encoder.encode(crops, entry.modality).mean(0)
        assert mean @ gallery.query_track(entry.id).vector > 0.99999 * np.linalg.norm(mean)


def times(gallery):
    return {int(entry.id.split("#")[1]): (entry.start, entry.end) for entry in gallery.entries()}


def pieces(video):
    """A transport stream's packets, and the places of those that begin a frame."""
    data = video.read_bytes()
    packets = [data[start : start + _TS_PACKET] for start in range(0, len(data), _TS_PACKET)]
    with av.open(str(video)) as container:
        return packets, [packet.pos // _TS_PACKET for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize(
    ("name", "codec"),
    [*((f"a.{kind}", "libx264") for kind in ("avi", "flv", "h264", "mpg")), ("a.wmv", "wmv2"), ("a.avi", "mpeg4")],
)
def test_each_container_gives_the_right_times_and_is_not_decoded_whole_again(
    name, codec, gallery, tmp_path, monkeypatch
):
    video = write_footage(tmp_path / name, codec_name=codec)
    gallery.add(video, boxes=video.with_suffix(".txt"))
    for track, span in times(gallery).items():
        assert span == pytest.approx(((TRACKS[track][0] - 1) / 10, (TRACKS[track][-1] - 1) / 10))
    monkeypatch.setattr(seeking, "frames", None)
    assert_shows_what_a_tracker_saw(gallery, video)


def test_after_a_clock_reset_a_track_shows_its_own_frames(gallery, tmp_path, monkeypatch):
    first, second = write_footage(tmp_path / "a.ts", grey=True), write_footage(tmp_path / "b.ts")
    (joined := tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    rows = np.loadtxt(second.with_suffix(".txt"), delimiter=",")
    rows[:, 0] += FRAMES
    np.savetxt(tmp_path / "boxes.txt", rows)
    gallery.add(joined, boxes=tmp_path / "boxes.txt")
    assert times(gallery)[12] == pytest.approx((5.0, 7.9))
    assert_shows_what_a_tracker_saw(gallery, joined)
    entry = gallery.entries()[0]  # as version 3 stored it: with no fingerprints, and the times of the clock
    stored = [seeking.Place(number, seconds - 4) for number, seconds, *_ in entry.frames]
    for frame, place in zip(seeking.pictures_at(joined, stored), stored, strict=True):
        assert np.abs(frame - picture(place.number - FRAMES).astype(int)).mean() < 1


def test_the_clock_bridges_gaps_and_resets_but_keeps_pauses_and_forgives_jitter():
    clock, timestamps = Clock(0.1), [None, 7.1, None, 7.3, 7.3, 7.5, 9.5, 0.0, 0.1]
    assert list(map(clock.advance, timestamps)) == pytest.approx([0, 0.1, 0.2, 0.3, 0.3, 0.5, 2.5, 2.6, 2.7])


def test_a_start_before_the_first_key_frame_is_numbered_as_opencv_does(gallery, tmp_path):
    packets, starts = pieces(video := write_footage(tmp_path / "a.ts"))
    video.write_bytes(b"".join(packets[: starts[0]] + packets[starts[1] :]))
    count = len(by_opencv(video))
    (tmp_path / "boxes.txt").write_text("".join(f"{number},1,0,0,160,96\n" for number in range(1, count + 1)))
    gallery.add(video, boxes=tmp_path / "boxes.txt")
    assert count == sum(1 for _ in frames(video)) < FRAMES - 5
    assert times(gallery)[1] == pytest.approx((0, (count - 1) / 10))
    assert_shows_what_a_tracker_saw(gallery, video)


def test_a_lost_packet_costs_only_the_damaged_crops(gallery, tmp_path, caplog):
    packets, starts = pieces(video := write_footage(tmp_path / "a.ts"))
    keys = [number for number, frame in enumerate(av.open(str(video)).decode(video=0), 1) if frame.key_frame]
    lost = starts[keys[1] - 1] + 1  # inside that key frame
    video.write_bytes(b"".join(packets[:lost] + packets[lost + 1 :]))
    spans = {1: range(keys[1] - 3, keys[1] + 3), 2: [keys[1]], 3: [keys[1] + 1], 4: [keys[2]]}
    (tmp_path / "boxes.txt").write_text("".join(f"{n},{t},0,0,160,96\n" for t, span in spans.items() for n in span))
    assert gallery.add(video, boxes=tmp_path / "boxes.txt") == 3
    used = {int(entry.id[-1]): [number for number, *_ in entry.frames] for entry in gallery.entries()}
    assert used == {1: list(spans[1][:3]), 3: spans[3], 4: spans[4]}
    assert "left out 4 crops from damaged frames. These tracks had no others: 2." in caplog.text
    assert len(by_opencv(video)) == sum(1 for _ in frames(video))


@pytest.mark.parametrize("layout", ["gray16le", "yuv420p16le", "gbrp16le", "a folder"])
def test_a_crop_of_16_bit_footage_embeds_as_its_own_file_does(layout, gallery, tmp_path):
    scene = np.full((64, 64), 1000, np.uint16)
    scene[:8], scene[16:48, 8:24] = 30000, np.random.default_rng(0).integers(2900, 3200, (32, 16))
    Image.fromarray(scene[16:48, 8:24]).save(tmp_path / "crop.png")
    source = tmp_path / ("frames" if layout == "a folder" else "a.mkv")
    if layout == "a folder":
        source.mkdir()
        Image.fromarray(scene).save(source / "1.png")
    else:
        frame = av.VideoFrame(64, 64, layout)
        for number, plane in enumerate(frame.planes):
            np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] = (
                1 << 15 if number and "yuv" in layout else scene
            )
        with av.open(str(source), "w") as container:
            stream = container.add_stream("ffv1", 10, width=64, height=64, pix_fmt=layout)
            container.mux([*stream.encode(frame), *stream.encode()])
    (tmp_path / "boxes.txt").write_text("1,1,8,16,16,32")
    gallery.add(source, boxes=tmp_path / "boxes.txt")
    (match,) = gallery.search(tmp_path / "crop.png")
    assert match.modality == "infrared" and match.score > 0.999999
    assert len(np.unique(match.pictures()[0])) > 150


def test_times_are_elapsed_times_across_a_change_of_daylight_saving(gallery, tmp_path):
    video, start = (
        write_footage(tmp_path / "a.mp4"),
        datetime(2027, 10, 31, 2, 59, 58, tzinfo=ZoneInfo("Europe/Berlin")),
    )
    gallery.add(video, boxes=video.with_suffix(".txt"), start=start)
    assert [time - start.astimezone(UTC) for time in times(gallery)[7]] == [timedelta(0), timedelta(seconds=2.9)]
    assert when(gallery.query_track("7").entry) == "2027-10-31 02:59:58+02:00 to 2027-10-31 02:00:00+01:00"


def test_a_video_added_again_keeps_what_was_said_and_what_was_forgotten(gallery, tmp_path):
    video, start = write_footage(tmp_path / "a.mp4", grey=True), datetime(2027, 1, 2).astimezone()
    boxes = video.with_suffix(".txt")
    gallery.add(video, boxes=boxes, camera="gate", start=start, modality="visible")
    gallery.forget(f"{video}#3")
    boxes.write_text(boxes.read_text().replace(",12,", ",13,"))
    assert gallery.add(video, boxes=boxes) == 2
    assert {(entry.camera, entry.modality) for entry in gallery.entries()} == {("gate", "visible")}
    assert {track: span[0] - start for track, span in times(gallery).items()} == {
        7: timedelta(0),
        13: timedelta(seconds=1),
    }

    (tmp_path / "short.txt").write_text("1,7,8,8,16,32")
    with pytest.raises(UserError, match=r"lost 1 of its 2 entries.*--prune"):
        gallery.add(video, boxes=tmp_path / "short.txt")
    gallery.add(moved := video.rename(tmp_path / "b.mp4"), boxes=boxes)
    assert (len(gallery), gallery.query_track("13").entry.camera, times(gallery)[7][0]) == (3, "gate", start)
    write_footage(moved)
    with pytest.raises(UserError, match=r"has changed.*give --start again"):
        gallery.add(moved, boxes=boxes)


def test_a_video_of_version_3_keeps_its_start_and_its_numbered_camera(encoder, tmp_path):
    video, start = write_footage(tmp_path / "a.mp4"), datetime(2027, 1, 2).astimezone()
    Gallery(path := tmp_path / "index", encoder).add(video, boxes=video.with_suffix(".txt"), start=start)
    with closing(sqlite3.connect(path)) as database:
        database.executescript("""
            DROP TABLE forgotten; PRAGMA user_version = 3;
            UPDATE entries SET details = json_remove(details || '', '$[11]', '$[10]', '$[9]');
            UPDATE entries SET details = CAST(json_set(details, '$[1]', 3) AS BLOB)
        """)
    gallery = Gallery(path, encoder)
    before = times(gallery)
    assert_shows_what_a_tracker_saw(gallery, video)
    gallery.add(video, boxes=video.with_suffix(".txt"))
    assert times(gallery) == before and {(e.camera, e.began) for e in gallery.entries()} == {("3", start)}


def sample(name):
    if not SAMPLES.is_dir():
        pytest.skip("needs the sample recordings, which are not distributed")
    return SAMPLES / "recordings" / name


@pytest.mark.parametrize(
    "name",
    ["plain.mp4", "raw.h264", "program_stream.mpg", "joined.ts", "b_frames.avi", "late_key_frame.ts", "lost_packet.ts"],
)
def test_the_sample_recordings(name, gallery, monkeypatch):
    gallery.add(sample(name), boxes=sample("boxes.txt"))
    assert [span[0] for span in times(gallery).values()] == pytest.approx([0.16, 2.2])
    monkeypatch.setattr(seeking, "frames", None)
    assert_shows_what_a_tracker_saw(gallery, sample(name))


@pytest.mark.parametrize("name", ["wide_scene.mkv", "wide_scene_yuv.mkv"])
def test_the_sample_16_bit_recordings(name, gallery):
    gallery.add(sample(name), boxes=sample("wide_scene.txt"))
    assert gallery.search(SAMPLES / "inputs/clean.png")[0].score > 0.999
