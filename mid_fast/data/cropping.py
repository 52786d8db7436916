"""Adding a recording's tracks to a dataset: a folder of crops, and a CSV file that lists them."""

import hashlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePath
from typing import NamedTuple

from PIL import Image

from mid_fast.data import manifest
from mid_fast.data.footage import Damage, frame_files
from mid_fast.data.images import digest
from mid_fast.data.listing import clean_path
from mid_fast.data.spreadsheet import Table, write_table
from mid_fast.data.tracks import Boxes, TrackReader
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import PRIVATE, exclusive, file_stamp, remove_partial
from mid_fast.runtime.times import later

TRACKS_FILE, _CROPS = "tracks.csv", "crops"
_CROPS_A_TRACK = 12
_COLUMNS = "path", "modality", "camera", "track", "identity", "split", "recording", "start", "end"

Cells = dict[str | int, str]  # of one row, by the name of a column of ours or the place of any other


class Recording(NamedTuple):
    """A video or a folder of frames, and what the user says of it."""

    source: Path
    boxes: Boxes
    camera: str
    start: datetime | None = None
    modality: str | None = None

    def name(self) -> str:
        """It ends with a hash of the content, which stays when the file is renamed."""
        frames = [f"{self.source}/{name}" for name in frame_files(self.source)] if self.source.is_dir() else []
        with Path(frames[0] if frames else self.source).open("rb") as file:
            content = hashlib.file_digest(file, "sha256")
        content.update(repr([file_stamp(frame)[0] for frame in frames]).encode())
        stem = re.sub(r"[^A-Za-z0-9]+", "_", self.source.stem)[:40].strip("_") or "recording"
        return f"{stem}-{content.hexdigest()[:8]}"


class Outcome(NamedTuple):
    """Counts of tracks."""

    added: int
    kept: int  # which were listed already
    removed: int  # which the boxes no longer have


def _times(recording: Recording, reader: TrackReader, track: int) -> Cells:
    """Dates, where they are known, or else frame numbers."""
    span, start = reader.spans[track], recording.start
    seconds = [time for time in map(reader.seconds.get, span) if time is not None]
    times = [later(start, s).isoformat(timespec="milliseconds") for s in seconds] if start else []
    return dict(zip(("start", "end"), times or map(str, span), strict=True))


def _cut(recording: Recording, scratch: Path) -> Iterator[list[Cells]]:
    """Writes the crops to `scratch`, under their file names alone, and gives each track's rows."""
    reader = TrackReader(recording.source, recording.boxes, recording.modality, _CROPS_A_TRACK)
    gathered, name = defaultdict[tuple[int, Damage], list[tuple[str, str]]](list), recording.name()
    for crop in reader:
        file = scratch / f"{crop.track}_{crop.place.number:06d}_{digest(crop.pixels) >> 32:08x}.png"
        file.touch(PRIVATE)
        Image.fromarray(crop.pixels).save(file, compress_level=1)
        gathered[crop.track, crop.damage].append((crop.modality, file.name))
    for track, key in reader.least_damaged(gathered).items():
        modalities = [modality for modality, _ in gathered[key]]
        modality = max(modalities, key=modalities.count)  # where the camera switched, the larger part stands for all
        shared: Cells = {"modality": modality, "camera": recording.camera, "track": f"{name}#{track}"}
        shared |= {"recording": name} | _times(recording, reader, track)
        yield [shared | {"path": f"{_CROPS}/{name}/{track}/{file}"} for own, file in gathered[key] if own == modality]


def _listed(file: Path) -> tuple[Table, list[str | int], list[Cells]]:
    """The file as it stands, with any of our columns that it lacks."""
    table = manifest.open_table(file) if file.exists() else Table([], iter(()), [[]], ",")
    rows = [cells for _, cells in table.rows]
    table.top[-1] += [""] * (max(map(len, rows), default=0) - len(table.names))
    keys = [name if name in _COLUMNS else place for place, name in enumerate(table.names)]
    keys += range(len(keys), len(table.top[-1]))
    table.top[-1] += (lacking := [name for name in _COLUMNS if name not in keys])
    return table, [*keys, *lacking], [dict(zip(keys, cells, strict=False)) for cells in rows]


def _file_name(row: Cells) -> str:
    return PurePath(clean_path(row.get("path", ""))).name


def _earlier_tracks(rows: list[Cells], new: list[list[Cells]]) -> list[list[Cells]]:
    """Those from the same recording. One that has grown since is known by its crops."""
    names, content = {_file_name(row) for track in new for row in track}, new[0][0]["recording"][-9:]
    recordings = defaultdict(list)
    for row in (row for row in rows if row.get("recording")):
        recordings[row["recording"]].append(row)
    tracks = defaultdict(list)
    for name, own in recordings.items():
        if name.endswith(content) or 2 * sum(_file_name(row) in names for row in own) > len(own):
            for row in own:
                tracks[name, row.get("track")].append(row)
    return list(tracks.values())


def _place(scratch: Path, folder: Path, path: str) -> None:
    for parent in reversed(PurePath(path).parents):
        (folder / parent).mkdir(0o700, exist_ok=True)
    (scratch / PurePath(path).name).replace(folder / path)


def _remove(folder: Path, row: Cells) -> None:
    """Only a file that this module wrote."""
    if re.fullmatch(rf"{_CROPS}/[\w-]+/-?\d+/-?\d+_\d+_\w{{8}}\.png", path := clean_path(row.get("path", ""))):
        with suppress(OSError):
            (folder / path).unlink()
            for parent in PurePath(path).parents[:2]:
                (folder / parent).rmdir()


def _merge(recording: Recording, new: list[list[Cells]], scratch: Path, folder: Path) -> Outcome:
    table, keys, rows = _listed(folder / TRACKS_FILE)
    track_of = {_file_name(row): number for number, track in enumerate(new) for row in track}
    given = ["camera", "recording", *["modality"] * bool(recording.modality), *["start", "end"] * bool(recording.start)]
    kept, stale = set(), []
    for track in _earlier_tracks(rows, new):
        number, *others = {track_of.get(_file_name(row)) for row in track}
        if number is None or others:
            stale += track
            continue
        kept.add(number)
        for row in track:  # whatever else the user has changed stays
            row |= {key: new[number][0][key] for key in given}
    if labelled := sorted({row["track"] for row in stale if row.get("identity")}):
        raise UserError(
            f"{folder / TRACKS_FILE} gives identities to tracks that these boxes no longer have: {some(labelled, 4)}. "
            "Nothing was changed. Delete those rows, or choose another --out"
        )

    added = [row for number, track in enumerate(new) if number not in kept for row in track]
    gone = set(map(id, stale))
    rows = [row for row in rows if id(row) not in gone] + added
    paths = {clean_path(row.get("path", "")) for row in rows}
    for path in (path for path in paths if PurePath(path).name in track_of and path.startswith(f"{_CROPS}/")):
        if not (folder / path).exists():
            _place(scratch, folder, path)
    write_table(
        folder / TRACKS_FILE, [*table.top, *([row.get(key, "") for key in keys] for row in rows)], table.delimiter
    )
    for row in (row for row in stale if clean_path(row.get("path", "")) not in paths):
        _remove(folder, row)
    return Outcome(len(new) - len(kept), len(kept), len({row.get("track") for row in stale}))


def add_recording(recording: Recording, folder: Path) -> Outcome:
    """Makes the dataset in `folder` list each of the recording's tracks once."""
    if not recording.source.exists() or (recording.source.is_dir() and not frame_files(recording.source)):
        raise UserError(f"there is no video or folder of frames at {recording.source}")
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(recording.source)):
        raise UserError(f"--out must lie outside {recording.source}, or the crops would become frames")
    try:
        manifest.check_name(recording.camera)
    except ValueError as fault:
        raise UserError(f"--camera: {fault}") from None
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with exclusive(folder / TRACKS_FILE):
        _listed(folder / TRACKS_FILE)  # a file that cannot be read is refused before the long work
        remove_partial(folder, _CROPS)
        with tempfile.TemporaryDirectory(".partial", f".{_CROPS}.", folder) as scratch:
            return _merge(recording, list(_cut(recording, Path(scratch))), Path(scratch), folder)
