"""All that one `add` does to an index: gathered source by source, checked, and then stored in one transaction."""

import logging
import math
import os
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mid_fast.data.footage import VIDEO_SUFFIXES
from mid_fast.data.listing import images_below
from mid_fast.gallery.entries import Embedded, Entry, depth, file_content
from mid_fast.gallery.forgetting import marks_of
from mid_fast.gallery.index_file import IndexFile
from mid_fast.gallery.indexes import Indexes, is_better
from mid_fast.runtime.errors import UserError, some

log = logging.getLogger(__name__)

_ADVICE = "Nothing was changed. To erase their entries, add it with --prune"


class Outcome(NamedTuple):
    """Counts of entries."""

    embedded: int
    erased: int  # since they have gone from their source


class Loss(NamedTuple):
    """The entries that a source no longer has."""

    source: Path
    gone: list[Entry]
    before: int  # how many it had
    replacements: int = 0  # new tracks of the same footage, which a tracker may have numbered anew


class Change:
    """With `prune`, a source may lose any number of entries. With `restore`, forgotten ones come back."""

    def __init__(self, indexes: Indexes, prune: bool = False, restore: bool = False) -> None:
        self.prune, self._restore, self._indexes = prune, restore, indexes
        self.losses: list[Loss] = []
        self.replaced: set[str] = set()  # the ids of entries whose images are now part of another
        self._new: dict[str, Embedded] = {}
        self._depths: dict[str, float] = {}  # of the sources of the new entries that may have been forgotten
        self._relabelled: dict[str, Entry] = {}
        self._marks: dict[int, int] = {}  # from other indexes
        self._kept_out: set[str] = set()
        self._embedded: set[str] = set()
        for other in (index for index in indexes.files.values() if index is not indexes.own):
            with other.reading():
                self._marks |= other.marks()

    def below(self, source: Path) -> dict[str, Entry]:
        """The entries from `source` by their ids, as the change so far leaves them."""
        with self._indexes.reading():
            known = {entry.id: entry for entry in self._indexes.find(lambda index: index.below(str(source))).values()}
        inside = f"{source}/".replace("//", "/")
        pending = [*self._relabelled.values(), *(entry for entry, _ in self._new.values())]
        known |= {entry.id: entry for entry in pending if f"{entry.path}/".startswith(inside)}
        return {id: entry for id, entry in known.items() if id not in self.replaced}

    def add(self, new: Iterable[Embedded], source: Path | None = None) -> None:
        """Each replaces any entry of its id. Those from a `source` went through the network just now."""
        now, source_depth = time.time(), self._depth(source)
        for entry, vector in new:
            self._new[entry.id] = Embedded(replace(entry, added=now) if source else entry, vector)
            self._relabelled.pop(entry.id, None)
            self.replaced.discard(entry.id)
            if source:
                self._depths[entry.id] = source_depth
                self._embedded.add(entry.id)

    def relabel(self, entry: Entry) -> None:
        """It replaces the entry of its id, and keeps that one's embedding."""
        if entry.id in self._new:
            self._new[entry.id] = self._new[entry.id]._replace(entry=entry)
        else:
            self._relabelled[entry.id] = entry

    def merge(self, path: Path) -> None:
        """Adds another index's entries, and keeps out what was forgotten there."""
        own = self._indexes.own
        if own.path and own.path.exists() and path.samefile(own.path):
            return
        with closing(IndexFile(path, own.model, own.dimensions)) as other, other.reading():
            theirs = [Embedded(entry, other.vector(slot)) for slot, entry in other.everything().items()]
            self._marks |= other.marks()
        with own.reading():
            ours = {entry.id: entry for entry in own.with_ids(entry.id for entry, _ in theirs).values()}
        ours |= {id: entry for id, (entry, _) in self._new.items()}
        better = [new for new in theirs if new.entry.id not in ours or is_better(new.entry, ours[new.entry.id])]
        self.add(better)
        self._depths |= {entry.id: self._depth(None) for entry, _ in better}

    def _depth(self, source: Path | None) -> float:
        return math.inf if self._restore else depth(source) if source else 0

    def _forgotten(self, entries: Iterable[Entry]) -> dict[str, int]:
        """The depth at which each was forgotten, if it was."""
        index = self._indexes.own
        marks = {entry.id: marks_of(entry) for entry in entries} if self._marks or index.has_marks() else {}
        depths = self._marks | index.marks(mark for own in marks.values() for mark in own)
        return {id: deep for id, own in marks.items() if (deep := max(depths.get(mark, 0) for mark in own))}

    def kept_out(self, entries: Iterable[Entry], source: Path) -> set[str]:
        """The ids of those that stay forgotten, and so need not be embedded. `commit` looks again."""
        with self._indexes.own.reading():
            forgotten = self._forgotten(entries)
        self._kept_out |= (ids := {id for id, deep in forgotten.items() if deep > self._depth(source)})
        return ids

    def _lost(self, contents: set[int]) -> list[str]:
        """The ids of the entries that have gone and not merely moved. Raises if a drive may be missing."""
        lost: dict[str, None] = {}
        for source, gone, before, replacements in self.losses:
            gone = [entry for entry in gone if entry.content not in contents and entry.id not in self._new]
            lost |= dict.fromkeys(entry.id for entry in gone)
            if self.prune or not gone:
                continue
            if 2 * (len(gone) - replacements) >= before:
                raise UserError(f"{source} has lost {len(gone)} of its {before} entries. {_ADVICE}")
            if empty := _empty_folders(gone):
                raise UserError(
                    f"{source} has folders that are now empty, as unmounted ones are: {some(empty)}. {_ADVICE}"
                )
        return list(lost)

    def commit(self) -> Outcome:
        """Stores the change."""
        index, new = self._indexes.own, self._new
        present = [entry for entry, _ in new.values() if entry.path and os.path.exists(entry.path)]  # noqa: PTH110
        contents = {entry.id: (entry.content, file_content(str(entry.path), entry.stamp)) for entry in present}
        every_content = {content for own in contents.values() for content in own if content}
        lost = self._lost(every_content)
        stale = {*self.replaced, *(entry.id for loss in self.losses for entry in loss.gone)} - new.keys()
        with index.changing():
            forgotten = self._forgotten(new[id].entry for id in self._depths)
            self._kept_out |= {id for id, deep in forgotten.items() if deep > self._depths[id]}
            index.set_marks(
                self._marks, (m for id in forgotten.keys() - self._kept_out for m in marks_of(new[id].entry))
            )
            new = {id: embedded for id, embedded in new.items() if id not in self._kept_out}

            alike = index.with_contents(every_content)
            moved = {slot: entry for slot, entry in alike.items() if not os.path.exists(str(entry.path))}  # noqa: PTH110
            origins = {entry.content: entry for entry in moved.values()}
            for id in [id for id in new if id in self._embedded and id in contents] if origins else ():
                if origin := next(filter(None, map(origins.get, contents[id])), None):
                    new[id] = new[id]._replace(entry=_moved(new[id].entry, origin))

            held = index.with_ids([*stale, *new, *self._relabelled])
            for slot, entry in list(held.items()):
                if (relabelled := self._relabelled.get(entry.id)) and relabelled.added == entry.added:
                    new[entry.id] = Embedded(relabelled, index.vector(slot))
                elif relabelled:  # someone else has replaced it meanwhile
                    del held[slot]
            index.erase({*moved, *held})
            index.append([entry for entry, _ in new.values()], (vector for _, vector in new.values()))
            if len(self._indexes.files) > 1:
                self._indexes.dropped = (self._indexes.dropped | stale) - new.keys()
        if lost:
            log.warning("Erased %d entries that have gone from their source: %s", len(lost), some(lost, 4))
        if self._kept_out:
            log.warning("Left out %d entries that were forgotten. --restore adds them again.", len(self._kept_out))
        return Outcome(len(self._embedded - self._kept_out), len(lost))


def _moved(entry: Entry, origin: Entry) -> Entry:
    """It keeps the camera and the start that it had in its old place, unless it has been given others."""
    start = origin.began if origin.kind == "footage" else origin.start
    undated = entry.began is None and (entry.kind == "footage" or entry.start is None)
    return entry.labelled(entry.camera or origin.camera, start if undated else None)  # type: ignore[arg-type]


def _empty_folders(gone: list[Entry]) -> list[str]:
    """The nearest folders above those entries that still exist, if they hold no image or video."""
    nearest = set()
    for path in {Path(str(entry.path)) if entry.is_track else Path(str(entry.path)).parent for entry in gone}:
        nearest.add(next(place for place in (path, *path.parents) if os.path.exists(place)))  # noqa: PTH110
    return sorted(str(folder) for folder in nearest if folder.is_dir() and not _holds_pictures(folder))


def _holds_pictures(folder: Path) -> bool:
    others: list[str] = []
    return bool(images_below(folder, "", others)) or any(name.lower().endswith(VIDEO_SUFFIXES) for name in others)
