"""Erasing entries by name, and keeping them out when a folder around them is added again.

A forgotten entry leaves *marks*: hashes, from which nothing can be read back, that know it when it is met again. Each
has the *depth* of the name that it was forgotten by. A source that is at least as deep is that name or lies inside it,
so adding such a source is a request for the entry, and lifts the marks.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mid_fast.gallery.entries import Entry, content_key, depth
from mid_fast.gallery.index_file import IndexFile, Stored
from mid_fast.runtime.errors import UserError, some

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
        "embedding": [entry.added],
    }
    return [content_key(entry.id, sign) >> 1 for sign in signs[entry.kind]]  # SQLite's integers are signed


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


def forget(index: IndexFile, names: Sequence[str]) -> int:
    """Erases the entries of those ids, or all that came from those files or folders. Returns how many."""
    with index.changing():
        found = index.with_ids(names)
        depths = {slot: _own_depth(entry) for slot, entry in found.items()}
        for name in set(names) - {entry.id for entry in found.values()}:
            entries, name_depth = _meant_by(name, index)
            found |= entries
            depths |= {slot: max(name_depth, depths.get(slot, 0)) for slot in entries}
        index.erase(found)
        index.set_marks({mark: depths[slot] for slot, entry in found.items() for mark in marks_of(entry)})
        if copies := index.with_contents({entry.content for entry in found.values() if entry.kind != "footage"}):
            log.warning("The same pictures remain under other names: %s", some(e.id for e in copies.values()))
    return len(found)
