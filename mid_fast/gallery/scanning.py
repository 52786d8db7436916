"""What must change in an index for it to equal a source."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mid_fast.data.images import DECODING_VERSION
from mid_fast.data.listing import entries, image_files, images_below, is_sheet, report_passed_over
from mid_fast.gallery.entries import Entry, stamp_of
from mid_fast.gallery.index_file import IndexFile, Stored
from mid_fast.gallery.sources import Embedded, Labels, embed_folders, embed_footage, embed_images
from mid_fast.runtime.errors import UserError
from mid_fast.serving.encoder import Encoder


class Change(NamedTuple):
    """What one transaction is to do."""

    new: list[Embedded]  # each replaces any entry of its id
    stale: list[str]  # the ids of others to erase
    embedded: int  # how many of the new went through the network


def _still_holds(entry: Entry, kind: str, stamp: list[int], labels: Labels) -> bool:
    """With `auto`, a modality that was stated is told from the pixels afresh."""
    same_source = (entry.kind, entry.stamp, entry.decoding) == (kind, stamp, DECODING_VERSION)
    return same_source and (labels.modality == entry.modality if labels.modality else not entry.stated)


def _relabelled(entry: Entry, labels: Labels) -> Entry:
    return replace(
        entry, camera=labels.camera or entry.camera, start=labels.start or entry.start, end=labels.start or entry.end
    )


def scan_footage(index: IndexFile, encoder: Encoder, source: Path, boxes: Path, labels: Labels) -> Change:
    """A video's or a folder's tracks replace all that it gave before."""
    new = embed_footage(encoder, source, boxes, labels)
    with index.reading():
        stale = [entry.id for entry in index.below(str(source)).values() if entry.path == str(source)]
    return Change(new, stale, len(new))


def scan_images(index: IndexFile, encoder: Encoder, source: Path, labels: Labels) -> Change:
    """`source` is one image, or a folder."""
    others: list[str] = []
    files = image_files(source, others)
    stamps = {file: stamp_of(file) for file in files}

    def embed(paths: list[str]) -> list[Embedded]:
        return embed_images(encoder, {path: stamps[path] for path in paths if not is_sheet(path)}, labels, str(source))

    return _scan(index, _Listing(source, "image", stamps, others), labels, embed)


def scan_tracks(index: IndexFile, encoder: Encoder, source: Path, labels: Labels) -> Change:
    """Each subfolder of `source` is a track."""
    others, names = [entry.name for entry in entries(source) if not entry.is_dir()], {}
    for folder in (entry for entry in entries(source) if entry.is_dir()):
        if found := [name.removeprefix(f"{folder.name}/") for name in images_below(source, folder.name, others)]:
            names[folder.path] = found
    stamps = {folder: stamp_of(folder) for folder in names}

    def embed(folders: list[str]) -> list[Embedded]:
        return embed_folders(
            encoder, {folder: (stamps[folder], names[folder]) for folder in folders}, labels, str(source)
        )

    return _scan(index, _Listing(source, "folder", stamps, others), labels, embed)


class _Listing(NamedTuple):
    source: Path
    kind: str
    stamps: dict[str, list[int]]  # of each file or folder that is to be an entry
    others: list[str]  # the files that are not images, relative to the source


def _scan(index: IndexFile, listing: _Listing, labels: Labels, embed: Callable[[list[str]], list[Embedded]]) -> Change:
    source, kind, stamps, others = listing
    report_passed_over(source, others)
    with index.reading():
        known: Stored = index.below(str(source))
        kept = {slot: e for slot, e in known.items() if e.id in stamps and _still_holds(e, kind, stamps[e.id], labels)}
        relabelled = [
            Embedded(now, index.vector(slot)) for slot, e in kept.items() if (now := _relabelled(e, labels)) != e
        ]
    current, before = {entry.id for entry in kept.values()}, {entry.id: entry for entry in known.values()}
    new = embed([path for path in stamps if path not in current])
    if not (new or kept):  # an unmounted drive looks like this too
        what = "subfolders of readable images" if kind == "folder" else "readable images"
        advice = ". To erase its entries, forget it" if known else ""
        raise UserError(f"the gallery {source} has no {what}, so nothing was changed{advice}")
    for place, (entry, vector) in enumerate(new):
        if old := before.get(entry.id):  # embedded again, it keeps the camera and the time that it was given
            entry = replace(entry, camera=old.camera, start=old.start, end=old.end)
            new[place] = Embedded(_relabelled(entry, labels), vector)

    unmounted = tuple(f"{source}/{name}/" for name in others if not (source / name).exists())  # dangling links
    stale = [
        entry.id
        for entry in known.values()
        if entry.id not in current
        and not f"{entry.path}/".startswith(unmounted)
        and (entry.kind != "footage" or entry.file_state == "gone")
    ]
    return Change(relabelled + new, stale, len(new))
