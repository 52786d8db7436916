"""A filtered search of 500,000 entries, beside an unfiltered one. Cameras take turns, as in a live index."""

import statistics
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import numpy as np
import torch
from tabulate import tabulate

from mid_fast import Gallery
from support.workload import encoder_of_width

ENTRIES, DIMENSIONS, AT_ONCE, CAMERAS, DAYS = 500_000, 3072, 20_000, 8, 30
START = datetime(2027, 1, 1, tzinfo=UTC)


def filters(turn):
    """They differ in each turn, so that no selection can be used again."""
    since = START + timedelta(seconds=turn)
    return {
        "none": {},
        "one day of 30": {"after": since + timedelta(7), "before": since + timedelta(8)},
        "one camera of 8": {"camera": 0, "after": since},
        "seven cameras of 8": {"camera": range(1, CAMERAS), "after": since},
        "one that all pass": {"after": since - timedelta(1)},
    }


def test_filtered_search(tmp_path, note):
    people, encoder, rng = torch.randn(10_000, DIMENSIONS), encoder_of_width(DIMENSIONS), np.random.default_rng(0)

    def sightings(count):
        return people[torch.randint(len(people), (count,))].add_(torch.randn(count, DIMENSIONS), alpha=0.8)

    def milliseconds(gallery, where):
        query, start = sightings(1), time.perf_counter()
        gallery.search_embeddings(query, "infrared", **where)
        return 1000 * (time.perf_counter() - start)

    with Gallery(path := tmp_path / "index", encoder) as gallery:
        for ids in (range(first, first + AT_ONCE) for first in range(0, ENTRIES, AT_ONCE)):
            starts, cameras = [START + timedelta(DAYS * n / ENTRIES) for n in ids], rng.integers(CAMERAS, size=AT_ONCE)
            gallery.add_embeddings(sightings(AT_ONCE), ids, "visible", camera=cameras, start=starts)
        times = defaultdict(list)
        for turn in range(12):
            for name, where in filters(turn).items():
                times[name].append(milliseconds(gallery, where))
    rows = []
    for name, where in filters(0).items():
        firsts = []
        for _ in range(2):  # the first also pays for memory that the system has taken back
            with Gallery(path, encoder) as gallery:
                firsts.append(milliseconds(gallery, where))
        rows.append((name, statistics.median(times[name][1:]), min(firsts)))
    path.unlink()
    note(tabulate(rows, ["filter", "ms a search", "ms for a newly opened index's first"], floatfmt=".1f"))
