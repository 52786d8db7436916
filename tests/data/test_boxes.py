"""Each tracker's output gives the same people, or a refusal that names the remedy."""

from datetime import datetime

import numpy as np
import pytest
from PIL import Image

from mid_fast import Encoder, Gallery, UserError, index
from mid_fast.data.box_files import BoxOptions
from mid_fast.data.boxes import read_tracks
from mid_fast.reporting.answers import when
from tests.footage import box, write_footage
from tests.helpers import ROOT

SIZE = 480, 640
# Frame, track, left, top, width and height of three people who walk, one of them up to the frame's edge.
PEOPLE = [
    (f, t, 40 + 180 * t + 10 * f, 100 + 40 * t + f, 40 + 2 * t, 110 + f // 2 * 2)
    for f in range(1, 21)
    for t in range(3)
]
CARS = [(f, 9, 300, 20 + f, 150, 60) for f in range(1, 21)]
HIDDEN = [(f, 8, 30 + f, 300, 40, 100) for f in range(1, 21)]
EXPECTED = {t: [[f, x, y, min(x + w, 640), y + h] for f, u, x, y, w, h in PEOPLE if u == t] for t in range(3)}


def lines(form, rows=PEOPLE, separator=","):
    return "".join(separator.join(map(str, form(*row))) + "\n" for row in rows)


def after(*more, rows=PEOPLE):
    return lines(lambda *row: (*row, *more), rows)


def corners(f, t, x, y, w, h):
    return f, t, x, y, x + w, y + h


def centres(f, t, x, y, w, h):
    return f, t, x + w / 2, y + h / 2, w, h


def supervision(names, first, rows=PEOPLE, kind=(0, "person")):
    body = lines(lambda f, t, x, y, w, h: (x, y, x + w, y + h, kind[0], 0.9, t, kind[1], f - 1 + first), rows)
    return (f"x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,{names}\n" if names else "") + body


def read(path, source="a.mp4", **options):
    return {
        t: rows.tolist() for t, rows in read_tracks(path, path.parent / source, SIZE, BoxOptions(**options)).items()
    }


GROUND_TRUTH = after(1, 1, 0.8) + after(0, 3, 1, rows=CARS) + after(1, 1, 0.1, rows=HIDDEN) + "1,7,5,5,20,50,0,1,1\n"
READ = {
    "MOT's results": (after(0.9, -1, -1, -1), {}),
    "MOT's results with no confidence": (after(0, -1, -1, -1), {}),
    "MOT15's ground truth": (after(1, 4.5, 2.25, 0) + after(0, -1, -1, -1, rows=HIDDEN), {}),
    "MOT17's ground truth": (GROUND_TRUTH, {}),
    "MOT17's under a header": ("frame,id,x,y,w,h,flag,class,visibility\n" + GROUND_TRUTH, {}),
    "DanceTrack's ground truth": (after(1, 1, 1), {}),
    "BoxMOT": (after(0.9, 0, -1) + after(0.8, 2, -1, rows=CARS), {}),
    "BoxMOT, in whole numbers": (after(0, 0, 0) + after(1, 2, 1, rows=CARS), {}),
    "other classes, as asked": (after(0.9, 4, -1) + after(0.8, 0, -1, rows=CARS), {"classes": [4]}),
    "corners under a header": ("frame,id,x1,y1,x2,y2\n" + lines(corners), {}),
    "corners, as stated": (lines(corners), {"format": "xyxy"}),
    "centres under a header": ("frame,track_id,x_center,y_center,width,height\n" + lines(centres), {}),
    "centres, as stated": ("frame,id,x,y,w,h\n" + lines(centres), {"format": "cxcywh"}),
    "a shifted header": (",frame,id,cls,bb_left,bb_top,w,h\n" + lines(lambda f, t, *b: (0, f, t, 0, *b)), {}),
    "supervision": (
        supervision("note,frame_number", 1) + supervision("", 1, CARS, (2, "")) + "1,1,9,9,0,0.9,,,5\n",
        {},
    ),
    "supervision, from 0": (supervision("note,frame", 0), {}),
    "supervision, by name": (
        supervision("class_name,frame_index", 0, kind=(5, "person")) + supervision("", 0, CARS, (0, "car")),
        {},
    ),
}


@pytest.mark.parametrize("name", READ)
def test_each_form_gives_the_same_people(name, tmp_path):
    (tmp_path / "a.txt").write_text(READ[name][0])
    assert read(tmp_path / "a.txt", **READ[name][1]) == EXPECTED


def test_frame_index_counts_from_0_even_if_no_one_is_on_that_frame(tmp_path):
    (tmp_path / "a.csv").write_text(supervision("note,frame_index", 0, PEOPLE[3:]))
    assert read(tmp_path / "a.csv") == {track: rows[1:] for track, rows in EXPECTED.items()}


AT_THE_EDGE = [(f, 1, 600, 300 + f, 40, 160) for f in range(1, 21)]
REFUSED = {
    "corners": (lines(corners), {}, "--box-format xyxy"),
    "corners of one box": ("1,1,100,100,140,220", {}, "--box-format xyxy"),
    "centres": (lines(centres, AT_THE_EDGE), {}, "--box-format cxcywh"),
    "a class before the box": (lines(lambda f, t, *b: (f, t, 0, *b)), {}, "shifted.*--box-format"),
    "height before width": (lines(lambda *row: (*row[:4], row[5], row[4])), {}, "not shaped like people.*--box-format"),
    "a larger video's": (lines(lambda f, t, *b: (f, t, *(2 * v for v in b))), {}, "outside the 640×480.*--box-format"),
    "a header against the flag": (
        "frame,id,x1,y1,x2,y2\n" + lines(corners),
        {"format": "mot"},
        "says --box-format xyxy",
    ),
    "a bad first row": ("x1,y1,x2,y2,id,frame\nn/a,1,9,9,1,1\n1,1,9,9,1,2", {}, "line 2: expected"),
    "no frames": ("x_min,y_min,x_max,y_max,class_id,confidence,tracker_id\n1,1,9,9,0,1,1", {}, "must be a frame"),
    "cars alone": (after(0.8, 2, -1, rows=CARS), {}, "classes 2. Say with --classes"),
    "classes of its own": (after(1, 1, 1) + after(1, 2, 1, rows=CARS), {}, "classes 1, 2. Say with --classes"),
    "classes in ten columns": (after(0.9, 0, 0, 0) + after(0.9, 4, 0, 0, rows=CARS), {}, "--classes"),
    "no such class": (after(0.9, 0, -1), {"classes": [1]}, "no box of --classes 1"),
    "no classes": (after(), {"classes": [0]}, "leave out --classes"),
    "one file of Ultralytics'": ("0 0.2 0.5 0.05 0.15 3", {}, "whole folder"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_or_implausible_is_refused(name, tmp_path):
    text, options, message = REFUSED[name]
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.txt", **options)


@pytest.mark.parametrize("confidence", [(), (0.9,)])
def test_ultralytics_labels_of_this_video_alone(confidence, tmp_path):
    def label(f, t, x, y, w, h):
        return 2 * (t == 9), (x + w / 2) / 640, (y + h / 2) / 480, w / 640, h / 480, *confidence, t

    (labels := tmp_path / "track/labels").mkdir(parents=True)
    for frame in range(1, 21):
        (labels / f"gate_2_{frame}.txt").write_text(lines(label, [r for r in PEOPLE + CARS if r[0] == frame], " "))
    (labels / "gate_2_21.txt").write_text(lines(lambda *row: label(*row)[:-1], PEOPLE[:1], " "))  # not yet tracked
    with pytest.raises(UserError, match=r"labels of gate_2, and none of yard.*--box-format ultralytics"):
        read(labels, "yard.mp4")
    assert read(labels, "yard.mp4", format="ultralytics") == EXPECTED
    (labels / "gate_1.txt").write_text(lines(label, HIDDEN, " "))
    assert read(labels, "gate_2.mp4") == read(labels.parent, "gate_2.mp4") == EXPECTED


@pytest.mark.parametrize(
    ("numbers", "boxed", "box_format", "expected"),
    [
        (range(1, 9), [2, 8], None, [2, 8]),
        (range(8), [2, 8], None, [1, 7]),
        ([1, 2, 3, 5, 6, 7], [2, 3], None, [2, 3]),
        ([1, 2, 3, 5, 6, 7], [3, 4, 7], None, [3, 7]),  # there are more frames than files, so one was lost later
        ([1, 2, 3, 5, 6, 7], [3, 5], None, "ambiguous: frame 5"),
        ([1, 2, 3, 5, 6, 7], [3, 5], "mot", [3, 5]),
        ([1, 2, 3, 5, 6, 7], [3, 5], "boxmot", [3, 6]),
        ([101, 102, 104, 105], [1, 5], None, [101, 105]),
        (range(101, 109), [1, 5], None, [101, 105]),
        (range(101, 109), [102, 105], None, [102, 105]),
        (range(5, 60, 5), [2, 3], None, [10, 15]),
        (range(5, 60, 5), [20, 30], None, [20, 30]),
    ],
)
def test_a_gap_in_numbered_frames_shifts_no_box(numbers, boxed, box_format, expected, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in numbers:
        (tmp_path / f"frames/cam2_{number}.jpg").touch()
    (path := tmp_path / "a.txt").write_text("".join(f"{frame},1,300,50,40,100\n" for frame in boxed))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=f"{expected}.*--box-format"):
            read(path, "frames", format=box_format)
    else:
        assert [numbers[place - 1] for place, *_ in read(path, "frames", format=box_format)[1]] == expected


def test_a_folder_of_frames_is_not_dated_exactly_nor_indexed_again_as_crops(run, tmp_path):
    (frames := tmp_path / "site/frames").mkdir(parents=True)
    for path in frames / "1.png", frames / "2.png", tmp_path / "site/crop.png":
        Image.effect_noise((64, 64), 50).save(path)
    (tmp_path / "a.txt").write_text("2,1,8,8,16,32")
    arguments = tmp_path / "index", "--model", run, "--add"
    index.main([*map(str, [*arguments, frames, "--boxes", tmp_path / "a.txt", "--start", "2027-01-02T09:30"])])
    index.main([*map(str, [*arguments, tmp_path / "site"])])
    entries = Gallery(tmp_path / "index", Encoder.load(run, "cpu")).entries()
    assert [(entry.kind, when(entry)) for entry in entries] == [
        ("footage", f"{datetime(2027, 1, 2, 9, 30).astimezone()} or later"),
        ("image", ""),
    ]


def test_the_preview_shows_the_busiest_frame_with_its_boxes(run, tmp_path):
    video, gallery = write_footage(tmp_path / "a.mp4"), Gallery(None, Encoder.load(run, "cpu"))
    for _ in range(2):  # it may replace an earlier preview
        gallery.add(video, boxes=video.with_suffix(".txt"), preview=tmp_path / "preview.png")
    drawn = (np.asarray(Image.open(tmp_path / "preview.png")) == (0, 255, 0)).all(2)
    for left, top, width, height in (box(track, 20) for track in (3, 7, 12)):
        assert drawn[top + height - 1, left : left + width].all() and not drawn[top + height].any()
    assert (tmp_path / "preview.png").stat().st_mode & 0o077 == 0
    Image.new("L", (9, 9)).save(tmp_path / "photo.png")
    with pytest.raises(UserError, match=r"photo\.png exists"):
        gallery.add(video, boxes=video.with_suffix(".txt"), preview=tmp_path / "photo.png")


def test_the_sample_box_files(caplog):
    if not (samples := ROOT.parent / "shared").is_dir():
        pytest.skip("needs the sample box files, which are not distributed")
    video = samples / "footage/terrace_visible.mp4"
    expected = read(video.with_suffix(".txt"))
    for name in "centres.csv", "supervision.csv", "mot17_gt.txt", "boxmot.txt", "ultralytics", "corners.txt":
        found = read(samples / "boxes" / name, video, format="xyxy" if "corners" in name else None)
        assert found.keys() == expected.keys()
        assert all(np.abs(np.subtract(found[track], expected[track])).max() <= 1 for track in found)
    assert all(read(path) for path in samples.glob("footage/*.txt")) and "quarter" not in caplog.text
    with pytest.raises(UserError, match="--box-format xyxy"):
        read(samples / "boxes/corners.txt")
    read(samples / "boxes/half_size.txt")
    assert "quarter" in caplog.text
