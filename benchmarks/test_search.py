"""`Gallery.search_embeddings` on an index on disk, beside faiss's flat index in memory.

Each round has new queries, so that nothing that an earlier one fetched can serve it.
"""

import pytest
import torch
import torch.nn.functional as F

from mid_fast import Gallery
from support.workload import encoder_of_width

faiss = pytest.importorskip("faiss")

# Entries, dimensions, and entries of a person. Two entries of one person have a cosine of about 0.6.
SIZES = {
    "200,000 × 1,792": (200_000, 1792, 50),
    "2,000,000 × 448": (2_000_000, 448, 50),
    "200,000 × 1,792, of 200 people": (200_000, 1792, 1000),
    "5,000 × 1,792": (5000, 1792, 10),
}
_ADDED_AT_ONCE, _ROUNDS = 50_000, 7


@pytest.fixture(scope="module", params=SIZES)
def indexes(request, tmp_path_factory):
    entries, dimensions, each = SIZES[request.param]
    people, path = torch.randn(entries // each, dimensions), tmp_path_factory.mktemp("search") / "index"

    def sightings(count):
        rows = people[torch.randint(len(people), (count,))]
        return F.normalize(rows.add_(torch.randn(count, dimensions), alpha=0.8)).numpy()

    flat = faiss.IndexFlatIP(dimensions)
    with Gallery(path, encoder_of_width(dimensions)) as gallery:
        for start in range(0, entries, _ADDED_AT_ONCE):
            rows = sightings(min(_ADDED_AT_ONCE, entries - start))
            gallery.add_embeddings(rows, range(start, start + len(rows)), "visible")
            flat.add(rows)
        queries = sightings(5)
        ours = [{int(match.id) for match in found} for found in gallery.search_embeddings(queries, "infrared")]
        assert ours == [set(row) for row in flat.search(queries, 10)[1].tolist()]
        yield request.param, gallery, flat, sightings
    path.unlink()


@pytest.mark.parametrize("contender", ["mid_fast", "faiss flat"])
@pytest.mark.parametrize("count", [1, 100])
def test_search(count, contender, indexes, measure):
    size, gallery, flat, sightings = indexes
    rounds = [sightings(count) for _ in range(_ROUNDS + 1)]

    def search():
        if contender == "mid_fast":
            return gallery.search_embeddings(rounds.pop(), "infrared", 10)
        return flat.search(rounds.pop(), 10)

    measure(f"{count} × {size}", contender, search, _ROUNDS, memory=False)
