"""Datasets given as a CSV file."""

import json
import random
import shutil

import numpy as np
import pytest

from mid_fast import Trainer, UserError, evaluate
from mid_fast.data.layouts import Sample, open_dataset
from tests.helpers import TINY, read_json, same_bits

CLEAN = """path,identity,modality,split,camera,track
day/a b.jpg,0007,visible,test,1,01
night/é.jpg,0007,infrared,test,gate,02
day/c.jpg,0010,visible,test,1,01
"day/d, e.jpg",Zoë,visible,train,,
"""


def with_delimiter(delimiter):
    return CLEAN.replace(", e", "\0").replace(",", delimiter).replace("\0", ", e")


def in_lines(change):
    return "\n".join(change(CLEAN.splitlines()))


AS_SAVED = {
    "Excel's UTF-8": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + with_delimiter(";").replace('"', ""),
    "tabs": with_delimiter("\t"),
    "leading zeros lost": CLEAN.replace(",000", ",").replace(",00", ",").replace(",0", ","),
    "numbers as floats": CLEAN.replace("0007", "7.0").replace(",1,", ",1.0,"),
    "a title and empty rows": "People, by camera\n,,,\n" + CLEAN.replace("\n", "\n\n", 2) + ",,,,,\n",
    "spaces and capitals": CLEAN.replace("path,identity", " Path , IDENTITY").replace(",visible,test", ", RGB , Test"),
    "other names": CLEAN.replace("camera,track", "Cam ID,tracklet"),
    "sorted otherwise": in_lines(lambda lines: [lines[0], *lines[:0:-1]]),
    "more columns": in_lines(lambda lines: [f"{n or ''},{line},note,," for n, line in enumerate(lines)]),
    "Windows paths": CLEAN.replace("day/", ".\\day\\"),
    "accents as macOS spells them": CLEAN.replace("Zoë", "Zoe\u0308"),
}


def samples(folder, text):
    (folder / "set.csv").write_bytes(text.encode())
    dataset = open_dataset(folder / "set.csv")
    return dataset.train() + dataset.test()


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_samples(form, tmp_path):
    assert samples(tmp_path, AS_SAVED[form]) == [
        Sample("day/d, e.jpg", "Zoë", "visible"),
        Sample("night/é.jpg", "0007", "infrared", 2, "0002"),
        Sample("day/a b.jpg", "0007", "visible", 1, "0001"),
        Sample("day/c.jpg", "0010", "visible", 1, "0001"),
    ]


def test_a_path_may_be_absolute(tmp_path):
    assert samples(tmp_path, CLEAN.replace("night/", f"{tmp_path}/night/")) == samples(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("identity", "person", "it lacks identity"),
        ("track", "cam", "two columns for camera"),
        ("infrared", "depth", "line 3: the modality must be"),
        ("visible,train", "visible,query", "line 5: the split must be"),
        ("0010,visible,test,1,01", ",visible,test,1,03", "line 4: its identity is empty, but a test row"),
        ("0010", "guess-1", "line 4: its identity is guess-1, a guess"),
        ("Zoë", "", "line 5: its identity is empty"),
        ("night/é.jpg,0007,infrared,test,gate,02", "e.jpg,,visible,test,1,01", "line 3: .* several, on lines 2, 4"),
        ("split", "subset", "it lacks split"),
        ("0010", "7", "line 4: the identities 0007 and 7 may be one person or two"),
        ("0010", "#N/A", "line 4: #N/A stands for a missing value"),
        ("0010", "1.23E+15", "line 4: .* rounded"),
        ("day/c.jpg", "./day/a b.jpg", "line 4: day/a b.jpg is on line 2 too"),
        ("day/c.jpg", "day/c,1.jpg", "line 4: it has more cells"),
        ("gate", "", "line 3: its camera is empty, unlike that of line 2"),
        ("day/c.jpg", '"day/c.jpg', "line 5: .*quotation mark"),
        (CLEAN.split("\n", 1)[1], "", "lists no image"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(old, new, message, tmp_path):
    with pytest.raises(UserError, match=rf"set\.csv.*{message}"):
        samples(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(("first", "second"), [("1.001", "1001"), ("1 001", "1.001"), ("'007", "7")])
def test_two_labels_that_only_look_like_one_number_are_not_merged(first, second, tmp_path):
    with pytest.raises(UserError, match=r"line 4: the identities .* may be one person or two"):
        samples(tmp_path, CLEAN.replace("0007", first).replace("0010", second))


@pytest.fixture
def scores(tmp_path, capsys):
    """Of rows that each start with an angle: the nearer two angles, the higher their cosine."""

    def run(columns, rows):
        lines = [f"{number}.jpg,test,{','.join(map(str, row[1:]))}" for number, row in enumerate(rows)]
        (tmp_path / "set.csv").write_text("\n".join([f"path,split,identity,modality,{columns}", *lines]))
        angles, lengths = np.radians([row[0] for row in rows]), np.arange(1, len(rows) + 1)[:, None]
        features = lengths * np.column_stack([np.cos(angles), np.sin(angles)])
        np.savez(tmp_path / "f.npz", paths=[f"{number}.jpg" for number in range(len(rows))], features=features)
        evaluate.main(["--features", str(tmp_path / "f.npz"), "--data", str(tmp_path / "set.csv"), "--json"])
        return json.loads(capsys.readouterr().out)["results"]

    return run


def test_a_query_ignores_its_own_identity_in_its_own_camera(scores):
    rows = [(0, "a", "ir", "gate"), (5, "a", "rgb", "gate"), (10, "b", "rgb", "gate"), (20, "a", "rgb", "yard")]
    assert scores("note", rows)["infrared_to_visible"]["mAP"] == pytest.approx(50 * (1 + 2 / 3))
    results = scores("camera", rows)
    assert (results["infrared_to_visible"]["mAP"], results["visible_to_infrared"]["skipped"]) == (50, 2)
    with pytest.raises(UserError, match="under another camera"):
        scores("camera", rows[:3])


def test_tracks_are_scored_by_the_mean_of_their_frames(scores):
    # Person a's first track averages to 0°, though each of its frames is further off than b's track.
    gallery = [(-40, "a", "rgb", 1), (40, "a", "rgb", 1), (4, "b", "rgb", 1), (6, "b", "rgb", 1), (9, "a", "rgb", 2)]
    result = scores("track", [(-30, "a", "ir", 1), (30, "a", "ir", 1), *gallery])["infrared_to_visible"]
    assert [result[key] for key in ("draw", "queries", "gallery", "rank1")] == ["all tracks", 1, 3, 100]
    assert result["mAP"] == pytest.approx(50 * (1 + 2 / 3))


def test_it_trains_to_the_bits_of_the_same_images_in_folders(run, people, tmp_path):
    images = shutil.copytree(people, tmp_path / "images")
    rows = [f"{path.relative_to(tmp_path)},{','.join(path.parts[-4:-1])}" for path in images.rglob("*.png")]
    random.Random(0).shuffle(rows)
    (listed := tmp_path / "set.csv").write_text("\n".join(["path,split,identity,modality", *rows]))
    assert (
        Trainer(data=listed, out=tmp_path / "run", **TINY).fit()["results"]
        == read_json(run / "metrics.json")["results"]
    )
    assert same_bits(run / "model.safetensors", tmp_path / "run/model.safetensors")

    listed.write_text(listed.read_text().replace(",train,p0,", ",test,p0,"))
    with pytest.raises(UserError, match="trained on 1 of the identities"):
        evaluate.main(["--model", str(tmp_path / "run"), "--data", str(listed)])
    (images / "train/p1/visible/0.png").unlink()
    with pytest.raises(UserError, match=r"p1/visible/0\.png: No such file"):
        Trainer(data=listed, out=tmp_path / "again", **TINY).fit()
