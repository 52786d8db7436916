"""A search's answers against the whole product in float64, on galleries chosen to defeat the codes."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from mid_fast import Gallery, UserError
from mid_fast.gallery import nearest, shards
from mid_fast.gallery.index_file import IndexFile
from mid_fast.ops.search import Scan, codes_of
from support.workload import encoder_of_width


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def around(rng, centres, count, noise):
    return centres[rng.integers(len(centres), size=count)] + noise * rng.normal(size=(count, centres.shape[1]))


GALLERIES = {
    "random": lambda rng, n, d: rng.normal(size=(n, d)),
    "clusters": lambda rng, n, d: around(rng, rng.normal(size=(60, d)), n, 0.3),
    "near-duplicates": lambda rng, n, d: around(rng, rng.normal(size=(60, d)), n, 1e-6),
    "duplicates": lambda rng, n, d: around(rng, rng.normal(size=(60, d)), n, 0),
    "all equal": lambda rng, n, d: np.ones((n, d)),
    "cosines all near 1": lambda rng, n, d: around(rng, np.ones((1, d)), n, 0.02),
    "one large dimension": lambda rng, n, d: rng.normal(size=(n, d)) * np.r_[30, np.ones(d - 1)],
    "sparse, with ties": lambda rng, n, d: np.eye(d)[rng.integers(d, size=(n, 3))].sum(1),
}


def open_gallery(path, dimensions):
    return Gallery(path, encoder_of_width(dimensions))


def assert_exact(gallery, queries, top):
    """Against what the index holds, since it scales each row to unit length again."""
    ids = [entry.id for entry in gallery.entries()]
    vectors = np.array([gallery._index.vector(slot) for slot in gallery._index.everything()], float)
    products = np.einsum("qd,nd->qn", gallery._unit_rows(queries).astype(float), vectors).astype(np.float32)
    for row, matches in zip(products, gallery.search_embeddings(queries, "infrared", top), strict=True):
        best = np.argsort(-row, kind="stable")[:top]
        assert [(match.id, match.score) for match in matches] == [(ids[index], row[index]) for index in best]
        if (spread := row.std(dtype=float)) > 1e-5:
            standings = (row[best] - row.mean(dtype=float)) / spread
            np.testing.assert_allclose([match.standing for match in matches], standings, atol=0.05, rtol=5e-3)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "_SLOTS_A_SHARD", 515)
    monkeypatch.setattr(nearest, "_QUERIES_AT_ONCE", 7)


@pytest.mark.parametrize(
    ("size", "dimensions", "top"), [(2503, 200, 10), (2050, 37, 1), (2100, 64, 9999), (90, 130, 7)]
)
@pytest.mark.parametrize("kind", GALLERIES)
def test_the_answers_are_those_of_the_whole_product(kind, size, dimensions, top, cpu_loops):
    rows = unit(GALLERIES[kind](np.random.default_rng(size), size + 6, dimensions))
    with open_gallery(None, dimensions) as gallery:
        gallery.add_embeddings(rows[6:], range(size), "visible")
        assert_exact(gallery, rows[3 if top > 99 else 0 : 9], top)


def test_the_bound_holds_where_every_rounding_goes_one_way(cpu_loops):
    rng = np.random.default_rng(0)
    numbers = np.c_[np.full(400, 127), rng.integers(3, size=(400, 99)) + rng.choice([0.499, 0.501], (400, 1))]
    rows, queries = unit(numbers), np.r_[unit(numbers[:3]), unit(np.r_[0, np.ones(99)][None])]
    scan = Scan.start(queries, len(rows), 1 << 20)
    listed, cosines = scan.shortlist(codes_of(rows)), queries.astype(float) @ rows.T
    slack = listed["ceiling"] - cosines[listed["query"], listed["row"]]
    assert len(listed) == cosines.size and 0 <= slack.min() < 1e-3  # it holds, and is all but reached
    assert (np.sort(scan.floors) <= np.sort(cosines)).all()


@pytest.mark.parametrize("room", [0, 0.25])
def test_it_reads_few_vectors_keeps_only_what_fits_and_follows_changes(room, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARE_OF_MEMORY", room)
    rows, read = unit(GALLERIES["clusters"](np.random.default_rng(0), 3200, 96)), []
    with open_gallery(tmp_path / "index", 96) as gallery, open_gallery(tmp_path / "index", 96) as other:
        gallery.add_embeddings(rows[:3000], range(3000), "visible")
        with monkeypatch.context() as patch:
            patch.setattr(IndexFile, "vectors_at", lambda *a, f=IndexFile.vectors_at: read.append(len(a[1])) or f(*a))
            gallery.search_embeddings(rows[-1:], "infrared")
        assert 10 <= sum(read) < 100
        assert any(shard.codes.held is not None for shard in gallery._shards["visible"]._shards.values()) == bool(room)

        other.forget(*(match.id for match in gallery.search_embeddings(rows[-1:], "infrared", 3)[0]))
        assert_exact(gallery, rows[-2:], 10)
        gallery.add_embeddings(rows[3000:], range(2900, 3100), "visible")  # into the places of those that they replace
        assert_exact(other, rows[-2:], 10)
        assert_exact(gallery, rows[-2:], 10)


def test_a_forgotten_entry_leaves_no_code_and_a_missing_code_is_noticed(tmp_path):
    path, rows = tmp_path / "index", unit(np.random.default_rng(0).normal(size=(2100, 80)))
    with open_gallery(path, 80) as gallery:
        gallery.add_embeddings(rows, range(2100), "visible")
        (code,) = codes_of(gallery.query_track("5").vector[None])
        assert code.tobytes() in path.read_bytes()
        gallery.forget("5")
        assert code.tobytes()[8:] not in path.read_bytes()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM codes WHERE slot = 77")
    with pytest.raises(UserError, match="damaged"):
        open_gallery(path, 80).search_embeddings(rows[:1], "infrared")


def test_the_embeddings_come_out_in_batches_beside_their_entries():
    rows = unit(np.random.default_rng(0).normal(size=(5000, 8)))
    with open_gallery(None, 8) as gallery:
        gallery.add_embeddings(rows[:4500], range(4500), "visible")
        gallery.add_embeddings(rows[4500:], range(4500, 5000), "infrared")
        gallery.forget("7")
        entries, vectors = zip(*gallery.embeddings("visible"), strict=True)
    numbers = [int(entry.id) for batch in entries for entry in batch]
    assert len(entries) == 2 and numbers == [number for number in range(4500) if number != 7]
    np.testing.assert_allclose(np.concatenate(vectors), rows[numbers], atol=1e-6)
