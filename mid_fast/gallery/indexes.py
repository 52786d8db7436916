"""Several index files, read as one where they lie."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from os import fsdecode
from typing import Any

import numpy as np

from mid_fast.gallery.entries import Entry
from mid_fast.gallery.index_file import IndexFile, Stored

_SLOTS_A_FILE = 1 << 40
_MOST_RECENT = 1 << 14  # entries


def is_better(entry: Entry, other: Entry) -> bool:
    """Of two entries with one id, that which matches its file is kept, and else the later."""

    def merit(entry: Entry) -> tuple[bool, float, list[int]]:
        return not entry.file_state, entry.added, entry.stamp[1:2]

    return entry != other and merit(entry) > merit(other)


class Indexes:
    """A gallery's `own` index, and others that it only reads. Each file's slots get an offset of their own."""

    def __init__(self, own: IndexFile, others: Iterable[IndexFile] = ()) -> None:
        self.own = own
        self.files = {number * _SLOTS_A_FILE: index for number, index in enumerate([*others, own])}
        self.dropped: frozenset[str] = frozenset()  # ids whose files have gone, which the others may still hold
        self._hidden: tuple[object, Stored] = None, {}
        self._recent: tuple[object, Stored] = None, {}

    def reading(self) -> Any:
        """Whatever is read inside is of one moment. Call the other methods inside it."""
        return self.own.reading() if len(self.files) == 1 else self._reading_all()

    @contextmanager
    def _reading_all(self) -> Iterator[None]:
        with ExitStack() as held:
            for index in self.files.values():
                held.enter_context(index.reading())
            yield

    def version(self) -> object:
        """Differs after any change."""
        return [index.version for index in self.files.values()]

    def hidden(self) -> Stored:
        """The entries that are dropped, or for whose id another file has a better one."""
        if len(self.files) > 1 and self._hidden[0] != (version := self.version()):
            seen: set[bytes] = set()
            shared: set[bytes] = set()
            for ids in map(IndexFile.ids, self.files.values()):
                shared |= seen & ids
                seen |= ids
            rivals = self._everywhere(lambda index: index.with_ids({*map(fsdecode, shared), *self.dropped}))
            best: dict[str, int] = {}
            for slot, entry in rivals.items():
                if entry.id not in self.dropped and (entry.id not in best or is_better(entry, rivals[best[entry.id]])):
                    best[entry.id] = slot
            self._hidden = version, {slot: entry for slot, entry in rivals.items() if best.get(entry.id) != slot}
        return self._hidden[1]

    def _everywhere(self, look_up: Callable[[IndexFile], Stored]) -> Stored:
        return {offset + slot: entry for offset, index in self.files.items() for slot, entry in look_up(index).items()}

    def find(self, look_up: Callable[[IndexFile], Stored]) -> Stored:
        """What one of `IndexFile`'s look-ups gives in all the files."""
        hidden = self.hidden()
        return {slot: entry for slot, entry in self._everywhere(look_up).items() if slot not in hidden}

    def at(self, slots: Iterable[int]) -> Stored:
        """The entries in those slots."""
        if len(self.files) == 1:
            return self.own.at(slots)
        parts: dict[IndexFile, list[int]] = {index: [] for index in self.files.values()}
        for index, slot in map(self._located, slots):
            parts[index].append(slot)
        return self._everywhere(lambda index: index.at(parts[index]))

    def recently_at(self, slots: Iterable[int]) -> Stored:
        """`at`, among other recent entries. They are kept, since decoding them takes longer than a small search."""
        version, entries = self._recent
        if version != (now := self.version()) or len(entries) > _MOST_RECENT:
            self._recent = now, (entries := {})
        entries.update(self.at([slot for slot in slots if slot not in entries]))
        return entries

    def places(self, offset: int, modality: str, slots: range) -> tuple[np.ndarray, np.ndarray]:
        """`IndexFile.places` of the file at that offset, without its hidden entries."""
        found, places = self.files[offset].places(modality, slots)
        shown = ~np.isin(offset + found, np.fromiter(self.hidden(), np.int64))
        return offset + found[shown], places[shown]

    def vector(self, slot: int) -> np.ndarray:
        """One entry's embedding."""
        return IndexFile.vector(*self._located(slot))

    def _located(self, slot: int) -> tuple[IndexFile, int]:
        return self.files[slot - slot % _SLOTS_A_FILE], slot % _SLOTS_A_FILE

    def counts(self, modality: str) -> tuple[int, int]:
        """Of that modality's entries, and of the tracks among them."""
        entries, tracks = map(sum, zip(*(index.counts(modality) for index in self.files.values()), strict=True))
        hidden = [entry.is_track for entry in self.hidden().values() if entry.modality == modality]
        return entries - len(hidden), tracks - sum(hidden)

    def close(self) -> None:
        """Lets go of the files."""
        for index in self.files.values():
            index.close()
