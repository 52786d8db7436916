"""Searching by camera and time, erasing by age, and adding tracks from a camera loop."""

import json
import re
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from mid_fast import Encoder, Gallery, UserError, index, search
from mid_fast.data.layouts import Sample
from mid_fast.evaluation.calibration import calibrate
from mid_fast.gallery import shards
from support.trees import write_image
from support.workload import encoder_of_width
from tests.footage import box, look, write_footage

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def encoder(run):
    return Encoder.load(run, "cpu")


@pytest.fixture
def zone(monkeypatch):
    def move_to(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield move_to
    monkeypatch.undo()
    time.tzset()


def found(gallery, **filters):
    (matches,) = gallery.search_embeddings(np.ones((1, gallery.encoder.dimensions)), "infrared", 99, **filters)
    return sorted(match.id.rpartition("/")[2] for match in matches)


@pytest.mark.parametrize(("size", "room"), [(300, 0.25), (6000, 0.25), (6000, 0)])
def test_a_filtered_search_is_that_of_an_index_of_those_entries_alone(size, room, cpu_loops, monkeypatch):
    monkeypatch.setattr(shards, "_SLOTS_A_SHARD", 515)
    monkeypatch.setattr(shards, "_SHARE_OF_MEMORY", room)
    rng, encoder = np.random.default_rng(size), encoder_of_width(70)
    people = [Sample("", str(n), m) for m in ("visible", "infrared") for n in range(400)]
    encoder.calibration = calibrate(people, np.tile(rng.normal(size=(400, 70)), (2, 1)) + rng.normal(size=(800, 70)))
    rows, ids, cameras = rng.normal(size=(size, 70)), np.arange(size), rng.integers(4, size=size)
    minutes = np.sort(rng.integers(600, size=size))
    zones = [timezone(hours * HOUR) for hours in rng.integers(-11, 12, size).tolist()]
    starts = [(NOON + timedelta(minutes=m)).astimezone(z) for m, z in zip(minutes.tolist(), zones, strict=True)]
    gallery, queries = Gallery(None, encoder), rng.normal(size=(5, 70))
    gallery.add_embeddings(rows, ids, "visible", camera=cameras, start=starts)
    for filters, kept in [
        ({"camera": 2}, cameras == 2),
        ({"camera": ["0", 1, 3]}, cameras != 2),
        ({"after": NOON + 2 * HOUR}, minutes >= 120),
        (
            {"after": NOON + HOUR, "before": NOON + 7 * HOUR, "camera": "1"},
            (abs(minutes - 239.5) < 180) & (cameras == 1),
        ),
        ({"before": NOON + 99 * HOUR}, minutes >= 0),
    ]:
        (alone := Gallery(None, encoder)).add_embeddings(rows[kept], ids[kept], "visible")
        answers = (g.search_embeddings(queries, "infrared", 7, 0.8, **f) for g, f in ((gallery, filters), (alone, {})))
        ours, theirs = ([match for matches in each for match in matches] for each in answers)
        assert [(m.id, m.score, m.above_threshold) for m in ours] == [
            (m.id, m.score, m.above_threshold) for m in theirs
        ]
        assert [m.standing for m in ours] == pytest.approx([m.standing for m in theirs], abs=1e-4)
        assert ours[0].above_threshold is not None
    assert not found(gallery, camera="yard") and not found(gallery, before=NOON)


def test_a_track_passes_if_any_part_of_it_does_and_an_undated_one_never(encoder, tmp_path, caplog):
    gallery, video = Gallery(None, encoder), write_footage(tmp_path / "a.mp4")
    gallery.add(video, boxes=video.with_suffix(".txt"), camera="gate", start=NOON)
    gallery.add(write_footage(tmp_path / "b.mp4"), boxes=video.with_suffix(".txt"), camera="yard")
    assert found(gallery, after=NOON + timedelta(seconds=2.9)) == ["a.mp4#12", "a.mp4#7"]
    assert found(gallery, before=NOON + timedelta(seconds=1.9)) == ["a.mp4#12", "a.mp4#7"]
    assert found(gallery, after=NOON + timedelta(seconds=3)) == ["a.mp4#12"]
    assert caplog.text.count("leaves out the 3 visible entries that have no date") == 1
    own, other = (gallery.search(gallery.query_track("a.mp4#7"), camera=camera) for camera in ("gate", "yard"))
    assert (len(own), len(other)) == (2, 3) and np.mean([match.standing for match in other]) == pytest.approx(
        0, abs=1e-3
    )


def test_a_filter_follows_changes_and_other_indexes(tmp_path):
    encoder = encoder_of_width(4)
    for name, camera in ("first", "gate"), ("second", "yard"):
        Gallery(tmp_path / name, encoder).add_embeddings(np.ones((2, 4)), [name, "both"], "visible", camera=camera)
    gallery = Gallery(None, encoder, beside=[tmp_path / "first", tmp_path / "second"])
    assert (found(gallery, camera="gate"), found(gallery, camera="yard")) == (["first"], ["both", "second"])
    gallery.add_embeddings(np.ones((1, 4)), ["third"], "visible", camera="yard")
    assert found(gallery, camera="yard") == ["both", "second", "third"] and gallery.cameras() == ["gate", "yard"]


def test_a_time_with_no_zone_is_local_and_stays_when_the_machine_moves(tmp_path, zone):
    zone("CET-1")
    gallery = Gallery(path := tmp_path / "index", encoder := encoder_of_width(4))
    for name, start in ("old", datetime(2027, 1, 2, 13)), ("undated", None), ("zoned", NOON + HOUR):
        gallery.add_embeddings(np.ones((1, 4)), [name], "visible", start=start)
    entries = gallery.entries()
    assert entries[0].start == NOON
    with closing(sqlite3.connect(path)) as database:  # as version 3 stored it
        database.executescript("""
            DROP TABLE forgotten; PRAGMA user_version = 3;
            UPDATE entries SET details = CAST(replace(details, '+01:00', '') AS BLOB)
        """)
    gallery = Gallery(path, encoder)
    assert gallery.entries() == entries and found(gallery, after=NOON, before=NOON + HOUR) == ["old"]
    assert gallery.forget_before(NOON.replace(year=2000)) == 0
    zone("JST-9")
    assert gallery.entries() == entries and found(gallery, after=NOON, before=NOON + HOUR) == ["old"]


@pytest.mark.parametrize("text", ["2027-10-31T02:30", "2027-03-28T02:30", "2/1/2027", "0001-01-01"])
def test_a_command_refuses_a_time_that_is_not_one_instant(text, zone, capsys):
    zone("CET-1CEST,M3.5.0,M10.5.0/3")
    with pytest.raises(SystemExit):
        index.main(["site.index", "--forget-before", text])
    assert re.search("--forget-before: (the clocks change|must be a date)", capsys.readouterr().err)


def test_forgetting_by_age_erases_for_good_and_keeps_what_may_be_newer(encoder, tmp_path, caplog, monkeypatch):
    gallery, now = Gallery(path := tmp_path / "index", encoder), datetime.now(UTC)
    for name, start in ("older", now - 48 * HOUR), ("newer", now - HOUR), ("undated", None):
        write_image(tmp_path / f"crops/{name}/{name}.png", name)
        gallery.add(tmp_path / "crops" / name, start=start)
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", (now - 30 * HOUR).timestamp)
        gallery.add_track("added long ago", [look(7)])
    index.main([str(path), "--forget-before", (now - 24 * HOUR).isoformat()])
    assert "Kept 1 entries that have no date" in caplog.text and not re.search(b"older|long ago", path.read_bytes())
    gallery.add(tmp_path / "crops")
    assert found(gallery) == ["newer.png", "undated.png"]


def test_a_track_from_arrays_is_the_track_from_its_video(encoder, tmp_path):
    gallery, video = Gallery(None, encoder), write_footage(tmp_path / "a.mp4")
    gallery.add(video, boxes=video.with_suffix(".txt"))
    crops = gallery.query_track("7").entry.pictures()
    entry = gallery.add_track("live/7", np.stack(crops), camera=2, start=NOON, end=NOON + HOUR)
    match = gallery.search(gallery.query_track("a.mp4#7"), after=NOON + HOUR / 2)[0]
    assert (match.id, match.camera, match.end, match.score) == ("live/7", "2", NOON + HOUR, pytest.approx(1, abs=1e-5))
    assert entry.is_track and entry.modality == "visible" and gallery.forget("live/7") == 1
    for arguments, message in [
        ({"crops": []}, "has no images"),
        ({"crops": crops[0]}, "a list of images"),
        ({"crops": crops, "start": NOON, "end": NOON - HOUR}, "before the start"),
        ({"crops": crops, "start": 12.5}, "must be a datetime"),
    ]:
        with pytest.raises(UserError, match=message):
            gallery.add_track("bad", **arguments)
    assert len(gallery) == 3


def test_the_command_filters_and_its_page_shows_where_and_when(run, encoder, tmp_path, capsys, monkeypatch):
    gallery = Gallery(tmp_path / "index", encoder)
    for name, camera, start in ("day", "<b>gate", NOON), ("later", "<b>gate", NOON + HOUR), ("night", "yard", NOON):
        video = write_footage(tmp_path / f"{name}.mp4", grey=name == "night")
        gallery.add(video, boxes=video.with_suffix(".txt"), camera=camera, start=start)
    pictures = []
    monkeypatch.setattr("mid_fast.reporting.pages._picture_uri", lambda pixels: pictures.append(pixels) or "")
    command = [*map(str, ["--model", run, "--gallery", tmp_path / "index", "--query-track", "night.mp4#3", "--json"])]
    search.main([*command, "--camera", "<b>gate", "--before", "2027-01-02T12:30Z", "--sheet", f"{tmp_path}/a.html"])
    (result,), page = json.loads(capsys.readouterr().out)["results"], (tmp_path / "a.html").read_text()
    assert (result["camera"], result["start"]) == ("yard", "2027-01-02T12:00:01.900000+00:00")
    assert len(result["matches"]) == 3 and all("day.mp4" in match["id"] for match in result["matches"])
    assert "<span>yard</span><span>2027-01-02 12:00:01+00:00 to 12:00:02" in page and "from &lt;b&gt;gate" in page
    scenes = [pixels for pixels in pictures if pixels.shape == (96, 160, 3)]
    rows, columns = (scenes[0] == (0, 255, 0)).all(2).nonzero()
    left, top, width, height = box(3, 21)
    assert len(scenes) == 4 and (columns.min(), rows.min()) == (left - 3, top - 3)
    assert (columns.max(), rows.max()) == (left + width + 2, top + height + 2)
    with pytest.raises(UserError, match=r"no camera gate\. It has: <b>gate, yard"):
        search.main([*command, "--camera", "gate"])
    with pytest.raises(UserError, match="no time is both"):
        search.main([*command, "--after", "2027-01-03", "--before", "2027-01-02"])
