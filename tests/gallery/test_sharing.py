"""An index that threads, processes and other programs use at once."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from mid_fast import Encoder, Gallery, UserError
from mid_fast.gallery import database, nearest
from mid_fast.gallery.index_file import IndexFile
from support.workload import encoder_of_width
from tests.helpers import python

ROWS = np.random.default_rng(0).normal(size=(2400, 24))


@pytest.fixture(scope="module")
def encoder(run):
    return Encoder.load(run, "cpu")


def filled(path, encoder, numbers, rows=ROWS):
    gallery = Gallery(path, encoder)
    gallery.add_embeddings(rows[list(numbers)], numbers, "visible")
    return gallery


def best(gallery, number):
    return gallery.search_embeddings(ROWS[number][None], "infrared", 1)[0][0]


@pytest.mark.parametrize("name", [None, "index"])
def test_threads_that_search_add_and_forget_never_get_another_persons_id(name, encoder, tmp_path):
    gallery = filled(name and tmp_path / name, encoder, range(2200))

    def work(first):
        for number in range(first, 2400, 4):
            gallery.add_embeddings(ROWS[number][None], [number], "visible")  # into a forgotten one's place
            for asked in number, number - 1, number - 2:
                match = best(gallery, asked)
                assert match.score == pytest.approx(cosine(asked, int(match.id)), abs=1e-6)
            assert best(gallery, number).id == str(number)
            assert gallery.forget(number) == 1 and best(gallery, number).id != str(number)

    def cosine(first, second):
        return ROWS[first] @ ROWS[second] / np.linalg.norm(ROWS[first]) / np.linalg.norm(ROWS[second])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2280, 2284)))
    assert len(gallery) == 2200


def test_searches_run_side_by_side(encoder, tmp_path, monkeypatch):
    gallery, meeting, search = filled(tmp_path / "index", encoder, range(50)), threading.Barrier(3), nearest.search
    monkeypatch.setattr(database, "_SHARED_SECONDS", 60)
    monkeypatch.setattr(nearest, "search", lambda *args: (meeting.wait(60), search(*args))[1])
    with ThreadPoolExecutor(3) as pool:
        assert [match.id for match in pool.map(best, [gallery] * 3, range(3))] == ["0", "1", "2"]


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
def test_an_open_gallery_follows_a_file_that_is_replaced(replace, encoder, tmp_path):
    gallery = filled(path := tmp_path / "index", encoder, range(50))
    assert best(gallery, 7).id == "7"
    filled(tmp_path / "new", encoder, range(50), ROWS[49::-1])  # the same ids in the same slots, for other people
    replace(tmp_path / "new", path)
    assert best(gallery, 7).id == "42"
    assert gallery.forget("42") == 1 and len(Gallery(path, encoder)) == 49

    filled(tmp_path / "other", encoder_of_width(8), range(5), ROWS[:, :8])
    replace(tmp_path / "other", path)
    for _ in range(2):
        with pytest.raises(UserError, match="another model"):
            best(gallery, 7)
    path.unlink()
    with pytest.raises(UserError, match="has gone"):
        best(gallery, 7)


@pytest.mark.parametrize("call", [lambda gallery: gallery.forget("7"), lambda gallery: best(gallery, 7)])
def test_waiting_for_another_program_is_said_and_ends_with_ctrl_c(call, encoder, tmp_path, monkeypatch):
    gallery, said = filled(tmp_path / "index", encoder, range(50)), []
    monkeypatch.setattr(database, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(
        database.log, "warning", lambda *words: (said.append(words), signal.raise_signal(signal.SIGINT))
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with closing(sqlite3.connect(tmp_path / "index")) as other, pytest.raises(KeyboardInterrupt):
        other.execute("BEGIN EXCLUSIVE")
        call(gallery)
    signal.signal(signal.SIGINT, before)
    assert "Waiting" in said[0][0] and best(gallery, 7).id == "7"


def test_several_indexes_are_searched_where_they_lie_as_if_they_were_merged(encoder, tmp_path, monkeypatch):
    paths = tmp_path / "a", tmp_path / "b"
    filled(paths[0], encoder, range(1300))
    filled(paths[1], encoder, range(1200, 2400), np.roll(ROWS, 1, 0))  # later, so it wins the ids that they share
    (merged := Gallery(None, encoder)).add(*paths)
    monkeypatch.setattr(IndexFile, "append", None)
    beside = Gallery(None, encoder, beside=paths)
    assert len(beside) == 2400 and beside.entries() == merged.entries()
    queries = ROWS[[5, 1199, 1250, 2000]]
    for found, expected in zip(*(g.search_embeddings(queries, "infrared") for g in (beside, merged)), strict=True):
        assert [(match.id, match.score) for match in found] == [(match.id, match.score) for match in expected]
        assert found[0].standing == pytest.approx(expected[0].standing, abs=1e-3)
    assert [m.id for m in beside.search(beside.query_track("1250"))] == [
        m.id for m in merged.search(merged.query_track("1250"))
    ]
    np.testing.assert_array_equal(*(np.concatenate([v for _, v in g.embeddings("visible")]) for g in (beside, merged)))


WRITER = """
import os, sys, numpy as np
from mid_fast import Encoder, Gallery
gallery = Gallery(sys.argv[1], Encoder.load(sys.argv[2], "cpu"))
if sys.argv[3] == "killed":
    def dying(entries, vectors, append=gallery._index.append):
        append(entries, vectors)
        os.kill(os.getpid(), 9)
    gallery._index.append = dying
size = 40_000 if sys.argv[3] == "killed" else 50  # more than SQLite keeps in memory
for turn in range(20):
    gallery.add_embeddings(np.random.rand(size, 24), [f"{sys.argv[3]} {turn} {n}" for n in range(size)], "visible")
"""


def test_writers_and_a_reader_share_an_index_and_a_killed_change_is_undone(encoder, run, tmp_path):
    path, counts = tmp_path / "index", set()
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, run, name]) for name in "ab"]
    reader = Gallery(path, encoder, create=False)
    while any(writer.poll() is None for writer in writers):
        counts.add(len(reader.search_embeddings(np.ones((1, 24)), "infrared", 9999)[0]))
    assert [writer.returncode for writer in writers] == [0, 0]
    assert len(reader) == 2000 and not any(count % 50 for count in counts)
    inode = path.stat().st_ino
    assert python("-c", WRITER, path, run, "killed").returncode == -signal.SIGKILL
    assert len(reader.search_embeddings(np.ones((1, 24)), "infrared", 99999)[0]) == 2000
    assert reader.forget("a 0 0") == 1 and path.stat().st_ino == inode
