"""What must change in an index for it to equal a source, and what it keeps of what it was told before."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PurePath
from typing import NamedTuple

from mid_fast.data.appearance import TYPICAL, Seen
from mid_fast.data.images import DECODING_VERSION
from mid_fast.data.listing import image_files, report_passed_over
from mid_fast.data.sheets import is_sheet
from mid_fast.data.tracks import Boxes
from mid_fast.gallery.change import Change, Loss
from mid_fast.gallery.entries import Entry, depth, stamp_of
from mid_fast.gallery.filters import camera_name
from mid_fast.gallery.sources import embed_footage, embed_listed
from mid_fast.inference.encoder import Encoder
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import file_stamp
from mid_fast.runtime.times import instant, later
from mid_fast.settings.modality import MODALITIES


class Labels(NamedTuple):
    """What the user says of a source. None keeps what was said before."""

    modality: str | None = None  # `auto` leaves it to the pixels
    camera: str | None = None
    start: datetime | None = None

    @classmethod
    def checked(cls, modality: str | None, camera: object = None, start: datetime | None = None) -> "Labels":
        """From what a caller gave."""
        if modality not in (None, "auto", *MODALITIES):
            raise UserError(f"modality must be 'auto', 'visible' or 'infrared', not {modality!r}")
        return cls(modality, camera_name(camera), instant(start, "start"))

    def stated(self, before: str | None) -> str | None:
        """The modality that now counts as stated."""
        return None if self.modality == "auto" else self.modality or before


class Told(NamedTuple):
    """What was said of an entry that also holds for new ones beside it."""

    modality: str | None = None
    camera: str | None = None
    scope: int = 0  # see `Entry`

    @classmethod
    def of(cls, entry: Entry) -> "Told":
        """What was said of that entry."""
        return cls(entry.modality if entry.stated else None, entry.camera, entry.scope)


def _agreed(told: set[Told]) -> Told:
    modalities, cameras, scopes = map(set, zip(*told, strict=True))
    modality, camera = (values.pop() if len(values) == 1 else None for values in (modalities, cameras))
    return Told(modality, camera, max(scopes)) if modality or camera else Told()


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


class Neighbourhood:
    """What was said of the entries in each folder."""

    def __init__(self, known: Iterable[Entry]) -> None:
        by_folder, self._below = defaultdict(set), defaultdict[str, set[Told]](set)
        for entry in known:
            by_folder[_parent(entry.id)].add(Told.of(entry))
        for folder, told in by_folder.items():
            # An entry of version 3 has no scope, and speaks for its own folder.
            scoped = {each._replace(scope=each.scope or depth(folder)) for each in told}
            for around in folder, *map(str, PurePath(folder).parents):
                self._below[around] |= scoped
        self._answers: dict[str, Told] = {}

    def told(self, path: str) -> Told:
        """What the nearest entries agree on, if it was said of a folder that holds `path` too."""
        if (folder := _parent(path)) not in self._answers:
            around = next((f for f in (folder, *map(str, PurePath(folder).parents)) if f in self._below), None)
            agreed = _agreed(self._below[around]) if around else Told()
            self._answers[folder] = agreed if around and agreed.scope <= depth(around) else Told()
        return self._answers[folder]


def scan_footage(change: Change, encoder: Encoder, source: Path, boxes: Boxes, labels: Labels) -> None:
    """A video's or a folder's tracks replace all that it gave before."""
    known = change.below(source)
    old = {id: entry for id, entry in known.items() if entry.kind == "footage" and entry.path == str(source)}
    told = _agreed(set(map(Told.of, old.values()))) if old else Told()
    dated = [] if labels.start else [entry for entry in old.values() if isinstance(entry.start, datetime)]
    if dated and dated[0].file_state:
        raise UserError(f"{source} has changed since it was added, so its start may have too: give --start again")

    new = embed_footage(encoder, source, boxes, labels.stated(told.modality))
    start = _start_of(dated, {entry.id: entry for entry, _ in new}) if dated else labels.start
    change.add((e._replace(entry=e.entry.labelled(labels.camera or told.camera, start)) for e in new), source)
    ids = {entry.id for entry, _ in new}
    change.losses.append(Loss(source, [old[id] for id in old if id not in ids], len(old), len(ids - old.keys())))
    change.replaced |= {str(source)} & known.keys()  # it was one track


def _start_of(dated: list[Entry], new: dict[str, Entry]) -> datetime | None:
    """Version 3 did not store it, but it follows from a track that is as it was."""
    for entry in dated:
        assert isinstance(entry.start, datetime)
        if entry.began or entry.frames[0][1] is None:
            return entry.began or entry.start
        if (same := new.get(entry.id)) and same.content == entry.content and isinstance(same.start, float):
            return later(entry.start, -same.start)
    raise UserError(f"the index does not say when {dated[0].path} began: give --start again")


def _listed(source: Path, known: dict[str, Entry], tracks: bool, others: list[str]) -> dict[str, Entry]:
    """What `source` now holds, as entries that are yet to be embedded. Tracks and frames stay what they were."""
    frames = {entry.path for entry in known.values() if entry.kind == "footage"}
    of_tracks = {_parent(id) for id, entry in known.items() if entry.kind == "folder"}
    of_tracks |= {str(source)} if tracks else set()
    owners: dict[str, str | None] = {}  # the folder of frames or the track that a folder is part of
    names: dict[str, list[str]] = defaultdict(list)
    for file in image_files(source, others):
        if (folder := _parent(file)) not in owners and (frames or of_tracks):
            outwards = [folder, *map(str, PurePath(folder).parents)][: max(depth(folder) - depth(source) + 1, 0)]
            owners[folder] = next((f for f in outwards if f in frames or _parent(f) in of_tracks), None)
        if (owner := owners.get(folder)) is None and tracks and file not in known:
            others.append(os.path.relpath(file, source))
        elif owner is None:
            names[file] = []
        elif owner not in frames:
            names[owner].append(file.removeprefix(f"{owner}/"))
    return {
        path: Entry(path, "", "folder", path, frames=files, stamp=stamp_of(path))
        if files
        else Entry(path, "", "image", path, stamp=list(file_stamp(path)))
        for path, files in names.items()
    }


def _still_holds(entry: Entry, listed: Entry, stated: str | None) -> bool:
    same_source = (entry.kind, entry.stamp, entry.decoding) == (listed.kind, listed.stamp, DECODING_VERSION)
    return same_source and (stated == entry.modality if stated else not entry.stated)


def scan_images(change: Change, encoder: Encoder, source: Path, tracks: bool, labels: Labels) -> None:
    """`source` is one image or a folder. With `tracks`, each of its subfolders is one entry."""
    others: list[str] = []
    known = change.below(source)
    listed = _listed(source, known, tracks, others)
    report_passed_over(source, others)
    kept_out = change.kept_out((entry for id, entry in listed.items() if id not in known), source)
    around = Neighbourhood(e for e in known.values() if e.kind != "footage") if listed.keys() - known else None
    scope = depth(source) if labels.camera or labels.stated(None) else 0

    kept, wanted = {}, defaultdict(list)
    for id, entry in listed.items():
        told = Told.of(old) if (old := known.get(id)) else around.told(id) if around else Told()
        stated, own_scope = labels.stated(told.modality), max(scope, told.scope)
        if old and _still_holds(old, entry, stated):
            kept[id] = old
            if any(labels):
                now = replace(old, stated=bool(stated), scope=own_scope).labelled(labels.camera, labels.start)
                if now != old:
                    change.relabel(now)
        elif id not in kept_out and not is_sheet(id):
            before = {"start": old.start, "end": old.end} if old else {}
            entry = replace(entry, camera=told.camera, scope=own_scope, **before)  # type: ignore[arg-type]
            wanted[stated].append(entry.labelled(labels.camera, labels.start))

    neighbours = (Seen(id, _parent(id), TYPICAL[entry.modality]) for id, entry in kept.items() if not entry.stated)
    new = [e for stated, group in wanted.items() for e in embed_listed(encoder, group, stated, str(source), neighbours)]
    footage = {id for id, entry in known.items() if entry.kind == "footage" and entry.file_state != "gone"}
    if not (new or kept or kept_out or footage or (known and change.prune)):  # an unmounted drive looks like this too
        what = "subfolders of readable images" if tracks else "readable images"
        advice = ". To erase its entries, add it with --prune" if known else ""
        raise UserError(f"the gallery {source} has no {what}, so nothing was changed{advice}")
    change.add(new, source)

    folders = {entry.id for entry, _ in new if entry.is_track}
    missing = known.keys() - kept.keys() - footage - {entry.id for entry, _ in new}
    joined = {id for id in missing if folders and not folders.isdisjoint(map(str, PurePath(id).parents))}
    dangling = () if change.prune else tuple(f"{source}/{n}/" for n in others if not os.path.exists(source / n))  # noqa: PTH110
    gone = [
        e for id, e in known.items() if id in missing and id not in joined and not f"{e.path}/".startswith(dangling)
    ]
    change.replaced |= joined
    change.losses.append(Loss(source, gone, len(known)))
