"""Erasing entries by name, and keeping them out when a folder around them is added again.

A forgotten entry leaves *marks*: hashes, from which nothing can be read back, that know it when it is met again. Each
has the *depth* of the name that it was forgotten by. A source that is at least as deep is that name or lies inside it,
so adding such a source is a request for the entry, and lifts the marks.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np

from mid_fast.gallery.entries import Entry, content_key, depth
from mid_fast.gallery.filters import Filter
from mid_fast.gallery.index_file import IndexFile, Stored
from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger(__name__)


def spellings(name: str) -> Iterator[str]:
    """The ids and paths that `name` may stand for, following as few of its links as possible.

    An id has the links of its source resolved, but not those below the source.
    """
    parts = Path(name).expanduser().absolute().parts if name and "\0" not in name else ()
    for cut in range(1, len(parts) + 1):
        yield str(Path(os.path.realpath(Path(*parts[:cut])), *parts[cut:]))
    if parts and (track := re.fullmatch(r"(.+)(#-?\d+)", str(Path(*parts)))):
        yield os.path.realpath(track[1]) + track[2]


def marks_of(entry: Entry) -> list[int]:
    """Any one of them knows the entry. A new picture under an old file's name has none of them."""
    signs: dict[str, list[object]] = {
        "image": [entry.stamp[:2], entry.content],
        "folder": [None],
        "footage": [entry.stamp[:2], *([number, *box] for number, _, *box in entry.frames)],
    }
    return [content_key(entry.id, sign) >> 1 for sign in signs.get(entry.kind, [entry.added])]  # SQLite's are signed


def _meant_by(name: str, index: IndexFile) -> tuple[Stored, int]:
    for spelling in dict.fromkeys(spellings(name)):
        if found := index.below(spelling):
            return found, depth(spelling)
        if found := index.with_ids([spelling]):
            return found, _own_depth(*found.values())
    alike = [entry.id for entry in index.ending_with(name).values()]
    hint = f" Give the whole id, if you mean {some(alike, 4)}." if alike else ""
    raise UserError(f"the index has no entry {name}, and none from there.{hint} Nothing was forgotten")


def _own_depth(entry: Entry) -> int:
    return depth(entry.path or "/") + (entry.kind == "footage")  # a track lies inside its video


def _erase(index: IndexFile, entries: Stored, depths: dict[int, int]) -> None:
    index.erase(entries)
    index.set_marks({mark: depths[slot] for slot, entry in entries.items() for mark in marks_of(entry)})


def forget(index: IndexFile, names: Sequence[str]) -> int:
    """Erases the entries of those ids, or all that came from those files or folders. Returns how many."""
    with index.changing():
        found = index.with_ids(names)
        depths = {slot: _own_depth(entry) for slot, entry in found.items()}
        for name in set(names) - {entry.id for entry in found.values()}:
            entries, name_depth = _meant_by(name, index)
            found |= entries
            depths |= {slot: max(name_depth, depths.get(slot, 0)) for slot in entries}
        _erase(index, found, depths)
        if copies := index.with_contents({entry.content for entry in found.values() if entry.kind != "footage"}):
            log.warning("The same pictures remain under other names: %s", some(e.id for e in copies.values()))
    return len(found)


def forget_before(index: IndexFile, time: datetime) -> int:
    """Erases the entries that began before `time`. One with no date goes if it was added before. Returns how many."""
    if not (older := Filter.checked(None, None, time)).before:
        raise UserError("forget_before needs a datetime")
    with index.changing():
        found = index.added_before(older.before.timestamp())
        undated = -len(found)
        for modality in MODALITIES:
            entries = index.columns(modality, range(index.last_slot() + 1))
            found |= index.at(entries.slots[older.passes(entries)].tolist())
            undated += int(np.isnan(entries.starts).sum())
        _erase(index, found, {slot: _own_depth(entry) for slot, entry in found.items()})
    if undated:
        log.warning("Kept %d entries that have no date, and may be older. Add their sources with --start.", undated)
    return len(found)
