"""An index on disk: a SQLite database. A change is one transaction, which touches only its own pages.

No entry is ever deleted from a table. When SQLite rebalances its pages it leaves stale copies of rows behind, even
under `secure_delete`, and those could outlive the rows. So rows are only appended, or overwritten in place at the same
size: with zeros to erase them, and a vector's with a later entry's.

An entry's *slot* is its number in the order of adding, and is never used again. Its vector, and that vector's code (see
`ops/search.py`), lie at its *place* in two tables of their own, so that a search can read the codes alone.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mid_fast.gallery.database import Database
from mid_fast.gallery.entries import Entry, file_content
from mid_fast.gallery.filters import Columns
from mid_fast.ops.search import HEADER_BYTES, codes_of
from mid_fast.runtime import tensorfile
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.times import instant
from mid_fast.settings.modality import MODALITIES

FORMAT_VERSION = 4
_APPLICATION = int.from_bytes(b"MIDf")
_DAY_IN_YEAR_1, _DAY_OF_1970 = 1721425, 2440587.5  # Julian days
_AT_ONCE = 10_000  # values in one statement
_FORGOTTEN = "CREATE TABLE forgotten (mark INTEGER PRIMARY KEY, depth INTEGER)"  # new in version 4
_SCHEMA = f"""
PRAGMA page_size = 65536;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE about (model TEXT, dimensions INTEGER);
CREATE TABLE entries (
    slot INTEGER PRIMARY KEY, live INTEGER, infrared INTEGER, track INTEGER, vector INTEGER,
    id BLOB, path BLOB, content BLOB, details BLOB
);
CREATE TABLE vectors (slot INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE codes (slot INTEGER PRIMARY KEY, data BLOB);
{_FORGOTTEN};
CREATE TABLE unused_vectors (slot INTEGER PRIMARY KEY);
"""
_TELLING = "id", "path", "content", "details"
_DETAILS = ["kind", "camera", "start", "end", "frames", "stamp", "decoding", "stated", "added"]
_DETAILS += ["scope", "began", "fingerprints"]  # version 3 lacks these
_TIMES = "start", "end", "began"
_details_of, _to_json = attrgetter(*_DETAILS), json.JSONEncoder(default=datetime.isoformat).encode

Stored = dict[int, Entry]  # by slot, which is the order of adding


class Census(NamedTuple):
    """Of one modality's entries in some slots. Any change to them changes it, and so does a replaced file."""

    entries: int
    tracks: int
    signature: object


def _detail(name: str) -> str:
    """SQL for one of a row's `_DETAILS`."""
    return f"json_extract(CAST(details AS TEXT), '$[{_DETAILS.index(name)}]')"


def _row(entry: Entry) -> tuple[Any, ...]:
    details = _to_json(_details_of(entry)).encode()
    texts = os.fsencode(entry.id), os.fsencode(entry.path or ""), entry.content.to_bytes(8), details
    return MODALITIES.index(entry.modality), entry.is_track, *texts


def _entry(infrared: int, id: bytes, path: bytes, content: bytes, details: bytes) -> Entry:
    fields = dict(zip(_DETAILS, json.loads(details.decode()), strict=False))
    if isinstance(fields["start"], str):
        # Version 3 may have no zone, which then means local time.
        fields |= {key: instant(datetime.fromisoformat(fields[key]), key) for key in _TIMES if fields.get(key)}
    if fields["camera"] is not None:
        fields["camera"] = str(fields["camera"])  # version 3 may hold a number
    return Entry(
        os.fsdecode(id), MODALITIES[infrared], path=os.fsdecode(path) or None, content=int.from_bytes(content), **fields
    )


class IndexFile(Database):
    """The entries and vectors of one model. With no `model`, any model's index is opened."""

    def __init__(self, path: Path | None, model: str | None = None, dimensions: int = 0) -> None:
        self.model, self.dimensions = model, dimensions
        self._counts: dict[str, tuple[object, Census]] = {}
        super().__init__(path)

    def _fill(self) -> None:
        self._connection.executescript(_SCHEMA)
        self.rows("INSERT INTO about VALUES (?, ?)", (self.model, self.dimensions))
        if self.path and self.path.exists():
            self._take_version_1(self.path)

    def _check(self) -> None:
        if self.value("PRAGMA application_id") != _APPLICATION:
            raise UserError(f"{self.path} is not a mid_fast index")
        if (version := self._format_version()) > FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}; upgrade mid_fast to open it")
        ((model, self.dimensions),) = self.rows("SELECT * FROM about")
        if self.model not in (None, model):
            raise UserError(f"the index {self.path} was made by another model; build a new one from its images")

    def _take_version_1(self, path: Path) -> None:
        tensors, header = tensorfile.load(path, "index")
        vectors, files = tensors["embeddings"].numpy(), json.loads(tensors["paths"].numpy().tobytes())
        entries = [
            Entry(file, header["modality"], "image", file, stamp=stamp, content=file_content(file, stamp))
            for file, stamp in zip(files, tensors["stamps"].tolist(), strict=True)
        ]
        with self._connection:
            self.rows("BEGIN")
            self.rows("UPDATE about SET model = ?, dimensions = ?", (header["model"], vectors.shape[1]))
            self.append(entries, vectors)

    def _format_version(self) -> int:
        return self.value("PRAGMA user_version")

    @contextmanager
    def changing(self) -> Iterator[None]:
        """All of what is done inside is stored, or none of it. A file of version 3 is brought up to date."""
        with super().changing():
            if self._format_version() < FORMAT_VERSION:
                self.rows(_FORGOTTEN)
                self._give_times_their_offsets()
                self.rows(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield

    def _give_times_their_offsets(self) -> None:
        """Or they would move with the machine's zone. Rows cannot grow, so all are written anew, in their order."""
        start = _detail("start")
        if self.rows(f"SELECT 1 FROM entries WHERE live AND typeof({start}) = 'text' AND {start} NOT GLOB '*T*[+-]*'"):
            slots, places = zip(*self.rows("SELECT slot, vector FROM entries WHERE live"), strict=True)
            for first in range(0, len(slots), _AT_ONCE):
                entries = self.at(part := slots[first : first + _AT_ONCE])
                self._blank(part)
                self._insert([entries[slot] for slot in part], places[first : first + _AT_ONCE])

    def _select(self, condition: str, values: Sequence[Any] = ()) -> Stored:
        query = f"SELECT slot, infrared, id, path, content, details FROM entries WHERE live AND {condition}"
        return {slot: _entry(*row) for slot, *row in self.rows(query, values)}

    def _among(self, column: str, values: list[Any]) -> Stored:
        parts = (values[start : start + _AT_ONCE] for start in range(0, len(values), _AT_ONCE))
        found = (self._select(f"{column} IN ({','.join('?' * len(part))})", part) for part in parts)
        return {slot: entry for part in found for slot, entry in part.items()}

    def everything(self) -> Stored:
        """Every entry. Call this and the other look-ups inside `reading`."""
        return self._select("1")

    def at(self, slots: Iterable[int]) -> Stored:
        """The entries in those slots."""
        return self._among("slot", list(slots))

    def with_ids(self, ids: Iterable[str]) -> Stored:
        """The entries with those ids."""
        return self._among("id", [os.fsencode(id) for id in ids])

    def with_contents(self, contents: Iterable[int]) -> Stored:
        """The entries with those `Entry.content` keys."""
        return self._among("content", [content.to_bytes(8) for content in contents if content])

    def below(self, path: str) -> Stored:
        """The entries whose source is `path`, or lies in it."""
        own = os.fsencode(path).rstrip(b"/")
        return self._select(
            "(path = ? OR (path > ? AND path < ?))", (own or b"/", own + b"/", own + b"0")
        )  # 0 follows /

    def ending_with(self, name: str) -> Stored:
        """The entries whose ids end so, as `gate.mp4#7` or `7` does for a track."""
        ending = os.fsencode(name)
        return self._select("substr(id, ?) IN (?, ?)", (-len(ending) - 1, b"/" + ending, b"#" + ending))

    def ids(self) -> set[bytes]:
        """Of every entry, as they are stored."""
        return set(chain.from_iterable(self.rows("SELECT id FROM entries WHERE live")))

    def last_slot(self) -> int:
        """0 if nothing was ever added."""
        return self.value("SELECT max(slot) FROM entries") or 0

    def _of_modality(self, columns: str, modality: str, slots: range) -> list[Any]:
        query = f"SELECT {columns} FROM entries WHERE slot >= ? AND slot < ? AND live AND infrared = ?"
        return self.rows(query, (slots.start, slots.stop, MODALITIES.index(modality)))

    def census(self, modality: str, slots: range) -> Census:
        """Counts that modality's entries in those slots."""
        columns = "count(*), ifnull(sum(track), 0), sum(slot * vector & 0xFFFFF), max(slot)"
        ((entries, tracks, checksum, last),) = self._of_modality(columns, modality, slots)
        return Census(entries, tracks, (checksum, *self.rows("SELECT id, details FROM entries WHERE slot = ?", [last])))

    def counts(self, modality: str) -> tuple[int, int]:
        """Of that modality's entries, and of the tracks among them. They are counted again only after a change."""
        version = self.version
        if modality not in self._counts or self._counts[modality][0] != version:
            self._counts[modality] = version, self.census(modality, range(self.last_slot() + 1))
        return self._counts[modality][1][:2]

    def places(self, modality: str, slots: range) -> tuple[np.ndarray, np.ndarray]:
        """The slots among those that hold an entry of that modality, in order, and the places of their vectors."""
        pairs = np.fromiter(chain.from_iterable(self._of_modality("slot, vector", modality, slots)), np.int64)
        return pairs[::2], pairs[1::2]

    def columns(self, modality: str, slots: range) -> Columns:
        """Of that modality's entries in those slots."""
        # Version 3 may have local times. Seconds into a video come back as they are, and are far below any date.
        zone = ", 'utc'" * (self._format_version() < 4)
        days = ", ".join(f"julianday({_detail(name)}{zone})" for name in ("start", "end"))
        rows = self._of_modality(f"slot, track, {days}, CAST({_detail('camera')} AS TEXT)", modality, slots)
        *numbers, cameras = list(zip(*rows, strict=True)) or [()] * 5
        (found, tracks), times = np.array(numbers[:2], np.int64), np.array(numbers[2:], float)
        starts, ends = np.where(times > _DAY_IN_YEAR_1, np.rint((times - _DAY_OF_1970) * 864e5), np.nan)
        names = {name: place for place, name in enumerate(dict.fromkeys(cameras))}
        places = np.fromiter(map(names.get, cameras), np.intp)
        ends[np.isnan(ends) & ~np.isnan(starts)] = np.inf
        return Columns(found, tracks > 0, list(names), places, starts, ends)

    def added_before(self, seconds: float) -> Stored:
        """The entries with no date that are known to have been added before that time, since 1970."""
        undated = f"typeof({_detail('start')}) != 'text'"
        return self._select(f"{undated} AND {_detail('added')} > 0 AND {_detail('added')} < ?", [seconds])

    def _rows_at(self, table: str, places: np.ndarray, size: int) -> np.ndarray:
        query = f"SELECT data FROM json_each(?) asked CROSS JOIN {table} ON slot = asked.value"
        data, end = (rows := np.empty(len(places) * size, np.uint8)).data, 0
        with self.connection_lock:
            for (row,) in self._connection.execute(query, (json.dumps(places.tolist()),)):
                if len(row) == size:
                    data[end : (end := end + size)] = row
        if end != len(rows):
            raise UserError(f"cannot use the index {self.path}: it is damaged")
        return rows.reshape(len(places), size)

    def vectors_at(self, places: np.ndarray) -> np.ndarray:
        """(n, D) float32."""
        return self._rows_at("vectors", places, 4 * self.dimensions).view("<f4")

    def codes_at(self, places: np.ndarray) -> np.ndarray:
        """The codes of those vectors."""
        return self._rows_at("codes", places, HEADER_BYTES + self.dimensions)

    def vector(self, slot: int) -> np.ndarray:
        """One entry's embedding."""
        return self.vectors_at(np.array([self.value("SELECT vector FROM entries WHERE slot = ?", slot)]))[0]

    def erase(self, slots: Iterable[int]) -> None:
        """Overwrites those entries with zeros. Call it inside `changing`."""
        rows, run = [(slot,) for slot in slots], self._connection.executemany
        its_place = "SELECT vector FROM entries WHERE slot = ? AND live"
        run(f"INSERT INTO unused_vectors {its_place}", rows)
        for table in "vectors", "codes":
            run(f"UPDATE {table} SET data = zeroblob(length(data)) WHERE slot = ({its_place})", rows)
        self._blank(slot for (slot,) in rows)

    def _blank(self, slots: Iterable[int]) -> None:
        zeros = ", ".join(f"{column} = zeroblob(length({column}))" for column in _TELLING)
        self._connection.executemany(f"UPDATE entries SET live = 0, {zeros} WHERE slot = ?", zip(slots))

    def _insert(self, entries: Sequence[Entry], places: Sequence[int]) -> None:
        columns = "live, vector, infrared, track, id, path, content, details"
        described = ((place, *_row(entry)) for place, entry in zip(places, entries, strict=True))
        self._connection.executemany(f"INSERT INTO entries ({columns}) VALUES (1, ?, ?, ?, ?, ?, ?, ?)", described)

    def append(self, entries: Sequence[Entry], vectors: Iterable[np.ndarray]) -> None:
        """Adds them after all others, with their vectors in any unused places. Call it inside `changing`."""
        database, run, vectors = self._connection, self._connection.executemany, iter(vectors)
        for start in range(0, len(entries), _AT_ONCE):
            part = entries[start : start + _AT_ONCE]
            unused = [place for (place,) in database.execute("SELECT slot FROM unused_vectors LIMIT ?", (len(part),))]
            run("DELETE FROM unused_vectors WHERE slot = ?", zip(unused))
            end = 1 + (self.value("SELECT max(slot) FROM vectors") or 0)
            places = [*unused, *range(end, end + len(part) - len(unused))]
            floats = np.array(list(islice(vectors, len(part))), "<f4")
            for table, rows in ("vectors", floats), ("codes", codes_of(floats)):
                values = list(zip(rows, places, strict=True))
                run(f"UPDATE {table} SET data = ? WHERE slot = ?", values[: len(unused)])
                run(f"INSERT INTO {table} (data, slot) VALUES (?, ?)", values[len(unused) :])
            self._insert(part, places)

    def has_marks(self) -> bool:
        """Whether anything that was forgotten is kept out."""
        return self._format_version() >= 4 and bool(self.rows("SELECT 1 FROM forgotten LIMIT 1"))

    def marks(self, among: Iterable[int] | None = None) -> dict[int, int]:
        """The marks of forgotten entries, each with its depth. See `forgetting.py`."""
        if not self.has_marks():
            return {}
        if among is None:
            return dict(self.rows("SELECT * FROM forgotten"))
        query = "SELECT mark, depth FROM json_each(?) asked CROSS JOIN forgotten ON mark = asked.value"
        return dict(self.rows(query, [json.dumps(list(among))]))

    def set_marks(self, depths: dict[int, int], lifted: Iterable[int] = ()) -> None:
        """Adds some marks and removes others. Call it inside `changing`."""
        self._connection.executemany("INSERT OR REPLACE INTO forgotten VALUES (?, ?)", depths.items())
        self._connection.executemany("DELETE FROM forgotten WHERE mark = ?", zip(lifted))
