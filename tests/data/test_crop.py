"""From a recording and its boxes to a dataset's crops and rows."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from mid_fast import UserError, crop
from mid_fast.data.images import read_picture
from mid_fast.data.manifest import read_manifest
from tests.footage import FRAMES, TRACKS, look, picture, write_footage


@pytest.fixture
def video(tmp_path):
    return write_footage(tmp_path / "gate one.mp4")


def add(source, *more, camera="gate", boxes=None):
    out, boxes = source.parent / "site", boxes or source.with_suffix(".txt")
    crop.main([*map(str, [source, "--boxes", boxes, f"--camera={camera}", "--out", out, *more])])
    rows = read_manifest(out / "tracks.csv")
    assert sorted(out / row.path for row in rows) == sorted(out.rglob("*.png"))
    return rows


def number(row):
    return int(row.track.rpartition("#")[2])


def test_the_crops_are_the_boxes_and_are_private(video, tmp_path):
    add(write_footage(tmp_path / "night.mp4", grey=True), camera="yard")
    rows = add(video, "--start", "2027-01-02T09:30+01:00")
    assert len(rows) == 2 * (12 + 12 + 3) and {(row.split, row.identity) for row in rows} == {("train", "")}
    for row in rows:
        expected = look(number(row), grey=row.camera == "yard")
        assert np.abs(read_picture(tmp_path / "site" / row.path) - expected.astype(int)).mean() < 2
    assert {(row.camera, row.modality, row.start, row.end) for row in rows if number(row) == 3} == {
        ("gate", "visible", "2027-01-02T09:30:01.900+01:00", "2027-01-02T09:30:02.100+01:00"),
        ("yard", "infrared", "20", "22"),
    }
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "site", *tmp_path.glob("site/**/[!.]*")])


def test_a_recording_is_listed_once_even_if_it_was_renamed(video, tmp_path):
    rows, boxes = add(video, "--start", "2027-01-02T09:30"), video.with_suffix(".txt")
    assert add(video) == rows
    renamed = add(shutil.copy(video, tmp_path / "copy.mp4"), boxes=boxes, camera="door")
    assert [(row.path, row.start) for row in renamed] == [(row.path, row.start) for row in rows]
    assert {row.camera for row in renamed} == {"door"}


def test_a_folder_of_frames_that_has_grown_adds_only_what_is_new(video, tmp_path):
    (frames := tmp_path / "frames").mkdir()
    lines = video.with_suffix(".txt").read_text().splitlines()
    for last in 32, FRAMES:
        for frame in range(1, last + 1):
            Image.fromarray(picture(frame)).save(frames / f"{frame}.png")
        frames.with_suffix(".txt").write_text("\n".join(line for line in lines if int(line.split(",")[0]) <= last))
        rows = add(frames)
    assert sorted(int(track.rpartition("#")[2]) for track in {row.track for row in rows}) == sorted(TRACKS)


def test_what_a_person_added_in_a_spreadsheet_stays(video, tmp_path):
    add(video)
    file = tmp_path / "site/tracks.csv"
    header, *rows = csv.reader(file.read_text("utf-8-sig").splitlines())
    rows[0][header.index("identity")] = "Zoë"
    lines = ["Our site", ";".join(["Notes", *map(str.title, header)]), *(";".join(["a, b", *row]) for row in rows)]
    file.write_text("\r\n".join(lines), "utf-8-sig")
    add(write_footage(tmp_path / "night.mp4", grey=True))
    assert len({row.track for row in add(video) if row.identity == "Zoë"}) == 1
    text = file.read_text("utf-8-sig")
    assert text.startswith("Our site\nNotes;Path;") and text.count("a, b;") == len(rows)

    boxes, labelled = video.with_suffix(".txt"), rows[0][header.index("track")].rpartition("#")[2]
    tracked = boxes.read_text().splitlines()
    boxes.write_text("\n".join(line for line in tracked if line.split(",")[1] != labelled))
    with pytest.raises(UserError, match="gives identities to tracks that these boxes no longer have"):
        add(video)
    assert file.read_text("utf-8-sig") == text
    boxes.write_text("\n".join(line for line in tracked if line.split(",")[1] == labelled))
    assert {row.identity for row in add(video) if row.modality == "visible"} == {"Zoë"}


@pytest.mark.parametrize("camera", ["=1+1", "-gate", "@home", "'=quoted", 'a,"b";'])
def test_a_name_stays_text(camera, video, tmp_path):
    add(video, camera=camera)
    assert {row.camera for row in add(write_footage(tmp_path / "b.mp4", grey=True), camera=camera)} == {camera}
    cells = csv.reader((tmp_path / "site/tracks.csv").read_text("utf-8-sig").splitlines())
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in cells for cell in row)


def test_a_failure_leaves_the_dataset_as_it_was(video, tmp_path):
    add(video)
    before = {path: path.read_bytes() for path in tmp_path.glob("site/**/*") if path.is_file()}
    other = write_footage(tmp_path / "b.mp4", grey=True)
    other.with_suffix(".txt").write_text(other.with_suffix(".txt").read_text() + "99,7,8,8,16,32,1,-1,-1,-1\n")
    for source, camera, message in (
        (other, "a", "past the end"),
        (video, "N/A", "--camera"),
        (tmp_path / "c", "a", "no video"),
    ):
        with pytest.raises(UserError, match=message):
            add(source, camera=camera)
    assert {path: path.read_bytes() for path in tmp_path.glob("site/**/*") if path.is_file()} == before
