"""From video and MOT files to entries."""

import json
import random
import shutil
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image

from mid_fast import Encoder, Gallery, index, search
from mid_fast.data.appearance import colourfulness, modality_of
from mid_fast.data.box_files import BoxOptions, read_table
from mid_fast.runtime.errors import UserError
from tests.footage import FRAMES, TITLE, TRACKS, look, mot_rows, picture, write_footage


@pytest.fixture(scope="module")
def encoder(run):
    return Encoder.load(run, "cpu")


def assert_finds_each_track(gallery):
    for track in TRACKS:
        best = gallery.search([look(track)])[0]
        assert best.id.endswith(f"#{track}") and best.score > 0.999
        assert all(np.abs(crop - look(track).astype(int)).mean() < 3 for crop in best.pictures())
        assert len(best.pictures()) == min(len(TRACKS[track]), 8)


@pytest.mark.parametrize(("name", "rotation"), [("a.mp4", 0), ("a.mp4", 90), ("a.mov", 180), ("a.mkv", 0), ("a.ts", 0)])
def test_each_track_is_cropped_from_its_own_upright_frames(name, rotation, encoder, tmp_path):
    video, gallery = write_footage(tmp_path / name, rotation=rotation), Gallery(None, encoder)
    assert gallery.add(video, boxes=video.with_suffix(".txt")) == 3
    assert_finds_each_track(gallery)


def test_a_title_that_is_not_utf8_does_no_harm(encoder, tmp_path):
    video, gallery = write_footage(tmp_path / "a.mp4"), Gallery(None, encoder)
    assert TITLE.encode() in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(TITLE.encode(), TITLE.replace("e", "é").encode("latin-1")))
    gallery.add(video, boxes=video.with_suffix(".txt"))
    assert_finds_each_track(gallery)


def test_one_frames_misalignment_would_be_noticed(encoder, tmp_path):
    video, gallery = write_footage(tmp_path / "a.mp4"), Gallery(None, encoder)
    (tmp_path / "late.txt").write_text(
        "".join(f"{f + 1},{t},{x},{y},{w},{h}\n" for f, t, x, y, w, h, *_ in mot_rows() if f < FRAMES)
    )
    gallery.add(video, boxes=tmp_path / "late.txt")
    with pytest.raises(AssertionError):
        assert_finds_each_track(gallery)


def test_a_folder_of_frames_is_taken_in_natural_order(encoder, tmp_path):
    boxes, gallery = write_footage(tmp_path / "a.mp4").with_suffix(".txt"), Gallery(None, encoder)
    (tmp_path / "frames").mkdir()
    for number in range(1, FRAMES + 1):
        Image.fromarray(picture(number)).save(tmp_path / f"frames/frame{number - 1}.png")
    gallery.add(tmp_path / "frames", boxes=boxes)
    assert_finds_each_track(gallery)


def test_times_come_from_the_videos_own_timestamps(encoder, tmp_path):
    video = write_footage(tmp_path / "a.mkv", milliseconds=lambda frame: 5000 + 10 * frame**2)
    gallery, start = Gallery(None, encoder), datetime(2027, 1, 2, 23, 59, 59).astimezone()
    gallery.add(video, boxes=video.with_suffix(".txt"))
    assert {e.id[-3:]: (e.start, e.end) for e in gallery.entries()}["#12"] == pytest.approx((1.2, 15.99))
    gallery.add(video, boxes=video.with_suffix(".txt"), camera="gate", start=start)
    match = gallery.search([look(12)])[0]
    assert (len(gallery), match.camera, match.start) == (3, "gate", start + timedelta(seconds=1.2))
    assert_finds_each_track(gallery)


def test_a_camera_that_switches_gives_each_track_the_modality_of_most_of_its_frames(encoder, tmp_path):
    video, gallery = write_footage(tmp_path / "a.mp4", grey=range(20, 41)), Gallery(None, encoder)
    with pytest.raises(UserError, match=r"have no colour, though stated to be visible.*auto"):
        gallery.add(video, boxes=video.with_suffix(".txt"), modality="visible")
    gallery.add(video, boxes=video.with_suffix(".txt"))
    assert {e.id.split("#")[1]: e.modality for e in gallery.entries()} == {
        "7": "visible",
        "12": "infrared",
        "3": "infrared",
    }
    found = gallery.search([look(12, grey=True)], top=1)
    assert [match.modality for match in found] == ["visible", "infrared"] and found[1].score > 0.999


def test_tinted_infrared_and_dull_colour_are_told_apart():
    rng = np.random.default_rng(0)
    grey, colour = look(1, grey=True).astype(float), look(1).astype(float)
    dull = 0.15 * (colour.mean(2, keepdims=True) + 0.3 * (colour - colour.mean(2, keepdims=True))) + 10
    cases = [(grey + np.array([9, 0, 14]), "infrared"), (grey * [1, 0.8, 1.05], "infrared"), (dull, "visible")]
    for values, modality in cases:
        assert (
            modality_of(colourfulness((values + rng.normal(0, 1, values.shape)).round().astype(np.uint8))) == modality
        )


def lines(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


FORMS = {
    "six columns": lambda rows: lines(row[:6] for row in rows),
    "spaces": lambda rows: lines(rows, "  "),
    "commas and spaces, CRLF, a mark": lambda rows: "\ufeff" + lines(rows, ", ", "\r\n") + "\r\n",
    "a title and a header": lambda rows: "Gate camera,,,\n\nframe,id,bb_left,bb_top,bb_width,bb_height\n" + lines(rows),
    "unsorted, with repeats": lambda rows: lines(random.Random(0).sample(2 * rows, 2 * len(rows))),
    "as NumPy saves": lambda rows: "# frame id x y w h\n" + lines(([f"{v:.18e}" for v in row] for row in rows), " "),
    "semicolons and decimal commas": lambda rows: lines(([f"{v:.1f}".replace(".", ",") for v in r] for r in rows), ";"),
    "tabs and quotes": lambda rows: lines(([f'"{v}"' for v in row] for row in rows), "\t"),
    "columns by name": lambda rows: "z,y,x,conf,h,w,bb_top,bb_left,id,frame\n" + lines(row[::-1] for row in rows),
    "untracked boxes": lambda rows: lines([(5, -1, 1, 1, 9, 9), *rows, (5, -1, 2, 2, 9, 9)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_mot_files_as_they_are_really_written_give_the_same_boxes(form, tmp_path):
    (tmp_path / "a.txt").write_bytes(FORMS[form](mot_rows()).encode())
    assert read_table(tmp_path / "a.txt", BoxOptions()).boxes.tolist() == [
        list(row[:6]) for row in sorted(mot_rows(), key=lambda r: r[1])
    ]


def test_boxes_are_clipped_and_empty_ones_counted(encoder, tmp_path, caplog):
    video, gallery = write_footage(tmp_path / "a.mp4"), Gallery(None, encoder)
    video.with_suffix(".txt").write_text("1,1,-5.2,80,20,99\n2,1,5,5,0,9\n3,2,999,5,9,9\n4,-1,1,1,9,9\n")
    gallery.add(video, boxes=video.with_suffix(".txt"))
    assert [entry.frames for entry in gallery.entries()] == [[[1, 0, 0, 80, 15, 96]]]
    assert "2 boxes that are empty" in caplog.text and "1 boxes with id -1" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,1,1,9,9", "line 1: there is no frame 0"),
        ("1,1,1,1,9,9\n41,1,1,1,9,9", "frame 41, past the end .* 40 frames"),
        ("", "has no boxes"),
        ("1,-1,1,1,9,9", "no boxes with a track id"),
        ("1,1,0.1,0.1,0.2,0.6", "must be in pixels"),
        ("1,1,1,1,9,9\n2,1,1,1,9", "line 2: expected"),
        ("1,1,1,1,9,nan", "line 1: expected"),
        ("1.5,1,1,1,9,9", "whole numbers"),
        ("1,1,1,1,9,9\n1,1,2,2,9,9", "two boxes on frame 1"),
        ("frame,id,x1,y1,x2,z\n1,1,1,1,9,9", "columns must be"),
        ("id,frame,a,b,c,d\n1,1,1,1,9,9", "columns must be"),
        ('1,1,"1,200.5",1,9,9', "line 1: expected"),
    ],
)
def test_bad_boxes_are_named_and_leave_the_index_as_it_was(text, message, encoder, tmp_path):
    video, gallery = write_footage(tmp_path / "a.mp4"), Gallery(tmp_path / "index", encoder)
    gallery.add(video, boxes=video.with_suffix(".txt"))
    before = (tmp_path / "index").read_bytes()
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        gallery.add(video, boxes=tmp_path / "bad.txt")
    assert (tmp_path / "index").read_bytes() == before


@pytest.mark.parametrize("share", [0, 0.6, 0.9])
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.avi", None), ("a.mkv", None)]
)
def test_a_truncated_video_is_refused_even_if_its_boxes_end_before_the_cut(name, options, share, encoder, tmp_path):
    video = write_footage(tmp_path / name, options=options)
    video.with_suffix(".txt").write_text("1,1,1,1,9,9")
    assert Gallery(None, encoder).add(video, boxes=video.with_suffix(".txt")) == 1
    video.write_bytes(video.read_bytes()[: int(share * video.stat().st_size)])
    with pytest.raises(UserError, match=f"{name} is truncated"):
        Gallery(None, encoder).add(video, boxes=video.with_suffix(".txt"))


def test_the_commands_add_search_by_track_list_and_forget(run, tmp_path, capsys):
    def call(command, *args):
        command.main([*map(str, args), "--json"])
        return json.loads(capsys.readouterr().out)

    site, name = tmp_path / "site.index", '<script>"&'
    for camera, grey in ("day", False), (name, True):
        video = write_footage(tmp_path / f"{grey}.mp4", grey=grey)
        boxes = "--boxes", video.with_suffix(".txt"), "--camera", camera, "--start", "2027-01-02 09:30"
        call(index, site, "--model", run, "--add", video, *boxes)
    query = "--model", run, "--gallery", site, "--query-track", "False.mp4#7"
    (result,) = call(search, *query, "--sheet", tmp_path / "a.html", tmp_path / "a.png")["results"]
    assert [(m["modality"], m["rank"]) for m in result["matches"]] == [
        ("infrared", 1),
        ("infrared", 2),
        ("infrared", 3),
        ("visible", 1),
        ("visible", 2),
    ]
    assert {m["start"][:-6] for m in result["matches"]} == {
        "2027-01-02T09:30:00",
        "2027-01-02T09:30:01",
        "2027-01-02T09:30:01.900000",
    }
    page = (tmp_path / "a.html").read_text()
    assert page.count("<img") == 24 and "<script" not in page and "&lt;script&gt;" in page
    with pytest.raises(UserError, match="several entries match"):
        call(search, *query[:-1], "7")

    shutil.move(tmp_path / "False.mp4", tmp_path / "moved.mp4")
    assert call(search, *query)["results"][0]["matches"][-1]["file"] == "gone"
    assert (
        call(index, site, "--model", run, "--add", tmp_path / "moved.mp4", "--boxes", tmp_path / "False.txt")["visible"]
        == 3
    )
    listed = call(index, site, "--forget", tmp_path / "True.mp4", tmp_path / "moved.mp4#3", "--list")
    assert (listed["forgotten"], [entry["id"].rsplit("/")[-1] for entry in listed["entries"]]) == (
        4,
        ["moved.mp4#7", "moved.mp4#12"],
    )
