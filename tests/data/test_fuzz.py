"""The parsers that this project wrote, on mangled files: each gives a sound result or a message that names the file."""

import math
import random
import re

import pytest

from mid_fast import UserError
from mid_fast.data.box_files import BoxOptions
from mid_fast.data.boxes import read_tracks
from mid_fast.data.listing import read_ids, read_list
from mid_fast.data.manifest import read_manifest
from mid_fast.training.resolving import resolve

PIECES = [
    *b"\0 \t \r \n , ; \" ' # - . : [ ] { } & * ! | / \\ % @ ? \xff".split(b" "),
    *(
        text.encode()
        for text in (" ", "²", "٣", "é", "\ufeff", "\u2028", "nan", "inf", "1e999", "-1", "0", "null", "~")
    ),
    *(b"9" * 5000, b"&a [*a]", b"!!python/object:os.system", b"<<: ", b"? [a]\n: b\n", b"base: ", b"2027-13-45"),
]


def mangled(clean, rng):
    data = bytearray(clean)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 0, 1, 3, 20, 999])
        if rng.random() < 0.3 and (cells := list(re.finditer(rb"[\w.]+", bytes(data)))):
            start, end = rng.choice(cells).span()
        data[start:end] = rng.choice([rng.choice(PIECES), rng.choice(PIECES), b"", 2 * data[start:end]])
    return data


def sound_ids(path):
    ids = read_ids(path)
    return ids == sorted(set(ids)) and ids[0] >= 0


def sound_list(path):
    names, labels = zip(*read_list(path), strict=True)
    return len(set(names)) == len(names) and min(labels) >= 0 and not any("\0" in name for name in names)


def sound_boxes(path):
    tracks = read_tracks(path, path, (480, 640), BoxOptions())
    return tracks and all(
        (rows[:, 0] >= 1).all()
        and len(set(rows[:, 0])) == len(rows)
        and (rows[:, 3:] > rows[:, 1:3]).all()
        and rows[:, 3].max() <= 640
        for rows in tracks.values()
    )


def sound_manifest(path):
    rows = read_manifest(path)
    return len({row.path for row in rows}) == len(rows) and all(
        row.identity and row.split in ("train", "test") for row in rows
    )


def sound_recipe(path):
    try:
        config = resolve(["demo", str(path)], {}).config
    except UserError as error:  # it may name a setting, or a base, in place of the file
        raise UserError(f"{path}: {error}") from None
    return 0 < config.lr < math.inf and type(config.epochs) is int and all(type(m) is int for m in config.milestones)


PARSERS = {
    "ids": (sound_ids, b"6,10,17,21\n", 600),
    "list": (sound_list, b"Visible/1/a b.bmp 0\nVisible/1/c.bmp 0\nVisible/22/d.bmp 1\n", 600),
    "MOT": (
        sound_boxes,
        b"frame,id,left,top,width,height\n1,7,10,20,30.5,60,1,-1\n2,7,12,20,30,60,1,-1\n2,8,600,2,90,9\n",
        900,
    ),
    "MOT's ground truth": (
        sound_boxes,
        b"1,7,90,20,30.5,60,1,1,0.9\n2,7,92,20,30,60,1,1,0.1\n2,8,600,2,90,9,0,3,1\n",
        900,
    ),
    "CSV": (sound_manifest, b'path,identity,modality,split,camera\na.jpg,07,rgb,train,1\n"b,.jpg",Zo,ir,test,2\n', 900),
    "recipe": (sound_recipe, b"base: plus\nlr: 1e-2\nepochs: 30\nmilestones: [10, 20]\nweights: random\n", 120),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_mangled_file_is_read_soundly_or_refused_by_name(name, tmp_path):
    (sound, clean, count), path, rng, read = PARSERS[name], tmp_path / "file.txt", random.Random(0), 0
    for content in clean, *(mangled(clean, rng) for _ in range(count)):
        path.write_bytes(content)
        try:
            assert sound(path), content
            read += 1
        except UserError as error:
            assert content != clean and path.name in str(error), content
    assert count / 50 < read < count  # both outcomes were reached
