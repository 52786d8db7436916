"""An index's embeddings as a search reads them: in shards, each of which is kept in memory if there is room."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from mid_fast.gallery.filters import EVERYTHING, Columns, Filter
from mid_fast.gallery.indexes import Indexes
from mid_fast.ops.search import HEADER_BYTES
from mid_fast.runtime.hardware import total_memory

log = logging.getLogger(__name__)

_SLOTS_A_SHARD = 1 << 14
_SHARE_OF_MEMORY = 0.25  # for each modality; what does not fit is read again for each search
_FETCHED_SHARE = 0.25  # once this much of a shard has been fetched row by row, all of it would have cost no more


class Table:
    """A shard's codes or its vectors, which `read` gives for some places."""

    def __init__(self, shard: "Shard", read: Callable[[np.ndarray], np.ndarray], row_bytes: int) -> None:
        self._places, self._has_room, self._lock = shard.places, shard.has_room, shard.index.connection_lock
        self._read, self._bytes, self._fetched = read, row_bytes * len(shard.places), 0
        self.held: np.ndarray | None = None

    def _whole(self) -> np.ndarray:
        if (matrix := self.held) is None:
            with self._lock:  # another thread may be reading the same
                matrix = self._read(self._places) if self.held is None else self.held
                if self._has_room(self._bytes):
                    self.held = matrix
        return matrix

    def holding(self, rows: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """A matrix that holds at least those `rows`, and where each is in it. None stands for all, in both."""
        if self.held is None and rows is not None:
            wanted, where = np.unique(rows, return_inverse=True)
            self._fetched += len(wanted)
            if self._fetched < _FETCHED_SHARE * len(self._places) or not self._has_room(self._bytes):
                return self._read(self._places[wanted]), where
        return self._whole(), rows


class Shard:
    """The entries of one modality in a range of slots. Use it inside `reading()`."""

    def __init__(self, shards: "Shards", offset: int, span: range) -> None:
        self.index, self.has_room = shards.indexes.files[offset], shards.has_room
        self.slots, self.places = shards.indexes.places(offset, shards.modality, span)
        self.codes = Table(self, self.index.codes_at, HEADER_BYTES + self.index.dimensions)
        self.vectors = Table(self, self.index.vectors_at, 4 * self.index.dimensions)
        self._offset, self._span, self._modality = offset, span, shards.modality

    @cached_property
    def columns(self) -> Columns:
        """Read at the first filtered search."""
        every = self.index.columns(self._modality, self._span)
        shown = every.slots.searchsorted(self.slots - self._offset)
        return Columns._make(column if isinstance(column, list) else column[shown] for column in every)


class Part(NamedTuple):
    """The `rows` of a shard that pass a filter, or None if all do."""

    shard: Shard
    rows: np.ndarray | None

    def of(self, values: np.ndarray) -> np.ndarray:
        """From a value for each of the shard's entries, those of this part."""
        return values if self.rows is None else values[self.rows]

    def vectors(self) -> np.ndarray:
        """Its entries' embeddings."""
        matrix, where = self.shard.vectors.holding(self.rows)
        return matrix if where is None else matrix[where]


class Selection:
    """The entries of one modality that pass a filter, in the order of adding. A place in that order is a *row*."""

    def __init__(self, shards: Iterable[Shard], where: Filter) -> None:
        self._parts = []
        for shard in shards:
            if where == EVERYTHING or (kept := where.passes(shard.columns)).all():
                self._parts.append(Part(shard, None))
            elif len(rows := np.flatnonzero(kept)):
                self._parts.append(Part(shard, rows))
        slots = [part.of(part.shard.slots) for part in self._parts]
        self._starts, self.slots = np.cumsum([0, *map(len, slots)]), np.concatenate([np.empty(0, np.int64), *slots])

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[tuple[int, Part]]:
        """Each part, after its first row."""
        return zip(self._starts.tolist(), self._parts, strict=False)

    def __contains__(self, slot: int) -> bool:
        return slot in self.slots[self.slots.searchsorted(slot) :][:1]

    @cached_property
    def tracks(self) -> int:
        """How many of its entries are tracks."""
        return sum(int(part.of(part.shard.columns.is_track).sum()) for part in self._parts)

    def vectors_of(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each part that has any of `rows`: which of them, a matrix with their embeddings, and where in it."""
        order = np.argsort(rows)
        cuts = np.searchsorted(rows[order], self._starts).tolist()
        for (start, part), first, last in zip(self, cuts, cuts[1:], strict=False):
            if first < last:
                own = rows[order[first:last]] - start
                yield order[first:last], *part.shard.vectors.holding(own if part.rows is None else part.rows[own])


class Shards:
    """All of one modality's entries. Use it inside `reading()`."""

    def __init__(self, indexes: Indexes, modality: str) -> None:
        self.indexes, self.modality, self._refreshing = indexes, modality, threading.Lock()
        self._room = _SHARE_OF_MEMORY * total_memory(torch.device("cpu"))
        self._shards: dict[object, Shard] = {}  # by all that says what is in them
        self._version: object = None
        self._selections: dict[Filter, Selection] = {}  # of everything, and of the last filter
        self._warned = False

    def select(self, where: Filter) -> Selection:
        """After a change, only the shards that it touched are read again."""
        with self._refreshing:  # the first thread does it, and the version cannot change while any thread reads
            if (version := self.indexes.version()) != self._version:
                self._shards, self._version = dict(self._current()), version
                self._selections = {EVERYTHING: Selection(self._shards.values(), EVERYTHING)}
            if where not in self._selections:
                selection = Selection(self._shards.values(), where)
                self._selections = {EVERYTHING: self._selections[EVERYTHING], where: selection}
                if (where.after or where.before) and not self._warned:
                    self._warn_of_undated()
            return self._selections[where]

    def _warn_of_undated(self) -> None:
        self._warned = True
        if count := sum(np.isnan(shard.columns.starts).sum() for shard in self._shards.values()):
            log.warning("A search by time leaves out the %d %s entries that have no date.", count, self.modality)

    def cameras(self) -> set[str | None]:
        """The names of its entries' cameras."""
        return {name for _, part in self.select(EVERYTHING) for name in part.shard.columns.camera_names}

    def _current(self) -> Iterator[tuple[object, Shard]]:
        hidden = np.fromiter(self.indexes.hidden(), np.int64)
        for offset, index in self.indexes.files.items():
            for first in range(0, index.last_slot() + 1, _SLOTS_A_SHARD):
                span = range(first, first + _SLOTS_A_SHARD)
                left_out = hidden[(hidden >= offset + span.start) & (hidden < offset + span.stop)]
                if not (census := index.census(self.modality, span)).entries:
                    continue
                key = offset + first, census, left_out.tobytes()
                if len((shard := self._shards.get(key) or Shard(self, offset, span)).slots):
                    yield key, shard

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes may be kept."""
        tables = (table.held for shard in self._shards.values() for table in (shard.codes, shard.vectors))
        return size + sum(held.nbytes for held in tables if held is not None) <= self._room
