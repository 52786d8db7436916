"""An index's embeddings as a search reads them: in shards, each of which is kept in memory if there is room."""

from collections.abc import Iterator

import numpy as np
import torch

from mid_fast.gallery.index_file import Census, IndexFile
from mid_fast.runtime.hardware import total_memory

_SLOTS_A_SHARD = 1 << 14
_SHARE_OF_MEMORY = 0.25  # for each modality; what does not fit is read again for each search
_FETCHED_SHARE = 0.25  # once this much of a shard has been fetched row by row, all of it would have cost no more


class Shard:
    """The entries of one modality in a range of slots. Use it inside `index.reading()`."""

    def __init__(self, shards: "Shards", slots: range, census: Census) -> None:
        self.census, self._shards, self._index = census, shards, shards.index
        self.slots, self._places = self._index.places(shards.modality, slots)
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
            codes = self._index.codes_at(self._places)
            self._codes = codes if self._shards.has_room(codes.nbytes) else None
        return codes

    def vectors(self) -> np.ndarray:
        """Every entry's embedding."""
        if (vectors := self._vectors) is None:
            vectors = self._index.vectors_at(self._places)
            self._vectors = vectors if self._shards.has_room(vectors.nbytes) else None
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

    def __init__(self, index: IndexFile, modality: str) -> None:
        self.index, self.modality = index, modality
        self._room = _SHARE_OF_MEMORY * total_memory(torch.device("cpu"))
        self._shards: dict[int, Shard] = {}
        self._version: tuple[int, int, int] | None = None

    def refreshed(self) -> "Shards":
        """Call it inside `index.reading()`. After a change, only the shards that it touched are read again."""
        if (version := self.index.version()) != self._version:
            same_file = self._version is not None and version[0] == self._version[0]
            before, self._shards = self._shards if same_file else {}, {}
            for first in range(0, self.index.last_slot() + 1, _SLOTS_A_SHARD):
                slots = range(first, first + _SLOTS_A_SHARD)
                if (census := self.index.census(self.modality, slots)).entries:
                    kept = first in before and before[first].census == census
                    self._shards[first] = before[first] if kept else Shard(self, slots, census)
            self._starts = np.cumsum([0, *map(len, self._shards.values())])
            self.slots = np.concatenate([np.empty(0, np.int64), *(shard.slots for shard in self._shards.values())])
            self._version = version
        return self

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
