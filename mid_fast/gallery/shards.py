"""An index's embeddings as a search reads them: in shards, each of which is kept in memory if there is room."""

import threading
from collections.abc import Iterator

import numpy as np
import torch

from mid_fast.gallery.index_file import IndexFile
from mid_fast.gallery.indexes import Indexes
from mid_fast.runtime.hardware import total_memory

_SLOTS_A_SHARD = 1 << 14
_SHARE_OF_MEMORY = 0.25  # for each modality; what does not fit is read again for each search
_FETCHED_SHARE = 0.25  # once this much of a shard has been fetched row by row, all of it would have cost no more


class Shard:
    """The entries of one modality in a range of slots. Use it inside `reading()`."""

    def __init__(self, shards: "Shards", index: IndexFile, slots: np.ndarray, places: np.ndarray) -> None:
        self.slots, self._places, self._shards, self._index = slots, places, shards, index
        self._codes: np.ndarray | None = None
        self._vectors: np.ndarray | None = None
        self._fetched = 0

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def held_bytes(self) -> int:
        """What it keeps in memory."""
        return sum(array.nbytes for array in (self._codes, self._vectors) if array is not None)

    def codes(self) -> np.ndarray:
        """A row for each entry; see `ops/search.py`."""
        if (codes := self._codes) is None:
            with self._index.connection_lock:  # another thread may be reading the same
                codes = self._index.codes_at(self._places) if self._codes is None else self._codes
                if self._shards.has_room(codes.nbytes):
                    self._codes = codes
        return codes

    def vectors(self) -> np.ndarray:
        """Every entry's embedding."""
        if (vectors := self._vectors) is None:
            with self._index.connection_lock:
                vectors = self._index.vectors_at(self._places) if self._vectors is None else self._vectors
                if self._shards.has_room(vectors.nbytes):
                    self._vectors = vectors
        return vectors

    def vectors_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A matrix that holds at least the embeddings of `rows`, and where each is in it."""
        if self._vectors is None:
            wanted, where = np.unique(rows, return_inverse=True)
            self._fetched += len(wanted)
            whole = 4 * len(self) * self._index.dimensions
            if self._fetched < _FETCHED_SHARE * len(self) or not self._shards.has_room(whole):
                return self._index.vectors_at(self._places[wanted]), where
        return self.vectors(), rows


class Shards:
    """One modality's entries in the order of adding. An entry's place in that order is its *row*."""

    def __init__(self, indexes: Indexes, modality: str) -> None:
        self._indexes, self._modality, self._refreshing = indexes, modality, threading.Lock()
        self._room = _SHARE_OF_MEMORY * total_memory(torch.device("cpu"))
        self._shards: dict[object, Shard] = {}  # by all that says what is in them
        self._version: object = None

    def refreshed(self) -> "Shards":
        """Call it inside `reading()`. After a change, only the shards that it touched are read again."""
        with self._refreshing:  # the first thread does it, and the version cannot change while any thread reads
            if (version := self._indexes.version()) != self._version:
                self._shards = dict(self._current())
                self._starts = np.cumsum([0, *map(len, self._shards.values())])
                self.slots = np.concatenate([np.empty(0, np.int64), *(shard.slots for shard in self._shards.values())])
                self._version = version
        return self

    def _current(self) -> Iterator[tuple[object, Shard]]:
        hidden = np.fromiter(self._indexes.hidden(), np.int64)
        for offset, index in self._indexes.files.items():
            for first in range(0, index.last_slot() + 1, _SLOTS_A_SHARD):
                span = range(first, first + _SLOTS_A_SHARD)
                left_out = hidden[(hidden >= offset + span.start) & (hidden < offset + span.stop)]
                if not (census := index.census(self._modality, span)).entries:
                    continue
                key = offset + first, census, left_out.tobytes()
                if (shard := self._shards.get(key)) is None:
                    shard = Shard(self, index, *self._indexes.places(offset, self._modality, span))
                if len(shard):
                    yield key, shard

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[tuple[int, Shard]]:
        """Each shard, after its first row."""
        return zip(self._starts.tolist(), self._shards.values(), strict=False)

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes may be kept."""
        return size + sum(shard.held_bytes for shard in self._shards.values()) <= self._room

    def vectors_of(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each shard that has any of `rows`: which of them, and `Shard.vectors_of` those."""
        order = np.argsort(rows)
        cuts = np.searchsorted(rows[order], self._starts).tolist()
        for (start, shard), first, last in zip(self, cuts, cuts[1:], strict=False):
            if first < last:
                yield order[first:last], *shard.vectors_of(rows[order[first:last]] - start)
