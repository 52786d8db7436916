"""An index on disk: a SQLite database. A change is one transaction, which touches only its own pages.

Nothing is ever deleted from a table. When SQLite rebalances its pages it leaves stale copies of rows behind, even under
`secure_delete`, and those could outlive the rows. So rows are only appended, or overwritten in place at the same size:
with zeros to erase them, and a vector's with a later entry's.

An entry's *slot* is its number in the order of adding, and is never used again. Its vector, and that vector's code (see
`ops/search.py`), lie at its *place* in two tables of their own, so that a search can read the codes alone.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mid_fast.gallery.entries import Entry, file_content
from mid_fast.ops.search import HEADER_BYTES, codes_of
from mid_fast.runtime import tensorfile
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import exclusive, replacing
from mid_fast.settings.modality import MODALITIES

FORMAT_VERSION = 3
_APPLICATION = int.from_bytes(b"MIDf")
_WAIT_SECONDS = 600  # for another process's change or reading
_AT_ONCE = 10_000  # values in one statement
_CODES = "CREATE TABLE codes (slot INTEGER PRIMARY KEY, data BLOB)"  # new in version 3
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
{_CODES};
CREATE TABLE unused_vectors (slot INTEGER PRIMARY KEY);
"""
_TELLING = "id", "path", "content", "details"
_DETAILS = "kind", "camera", "start", "end", "frames", "stamp", "decoding", "stated", "added"
_details_of, _to_json = attrgetter(*_DETAILS), json.JSONEncoder(default=datetime.isoformat).encode

Stored = dict[int, Entry]  # by slot, which is the order of adding


class Census(NamedTuple):
    """Of one modality's entries in some slots. Entries only come last or go, so any change to them changes this."""

    entries: int
    tracks: int
    last_slot: int | None


def _row(entry: Entry) -> tuple[Any, ...]:
    details = _to_json(_details_of(entry)).encode()
    texts = os.fsencode(entry.id), os.fsencode(entry.path or ""), entry.content.to_bytes(8), details
    return MODALITIES.index(entry.modality), entry.is_track, *texts


def _entry(infrared: int, id: bytes, path: bytes, content: bytes, details: bytes) -> Entry:
    fields = dict(zip(_DETAILS, json.loads(details.decode()), strict=True))
    fields |= {name: datetime.fromisoformat(fields[name]) for name in ("start", "end") if isinstance(fields[name], str)}
    return Entry(
        os.fsdecode(id), MODALITIES[infrared], path=os.fsdecode(path) or None, content=int.from_bytes(content), **fields
    )


def _is_database(path: Path) -> bool:
    """Asks SQLite: closing a file of our own would drop the locks that this process's connections hold on it."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", timeout=_WAIT_SECONDS, uri=True)) as database:
        try:
            database.execute("PRAGMA schema_version")
        except sqlite3.DatabaseError as error:
            return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB
    return True


class IndexFile:
    """The entries and vectors of one model. Until its first change, a new file or one of version 1 is held in memory.

    With no `path` it stays there. With no `model`, any model's index is opened.
    """

    def __init__(self, path: Path | None, model: str | None = None, dimensions: int = 0) -> None:
        self.path, self.model, self.dimensions = path, model, dimensions
        self._openings = self._changes = 0
        self._counts: dict[str, tuple[object, Census]] = {}
        with self._errors():
            self._open()

    def _open(self) -> None:
        path = self.path
        self._openings += 1
        if path and path.exists() and not path.is_file():
            raise UserError(f"{path} is a folder, and not a mid_fast index")
        self._on_disk = bool(path and path.exists() and _is_database(path))
        self._database = sqlite3.connect(
            str(path) if self._on_disk else ":memory:", _WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._database.execute("PRAGMA secure_delete = ON")  # for the first page of a table, when it is outgrown
        if not self._on_disk:
            self._database.executescript(_SCHEMA)
            self._database.execute("INSERT INTO about VALUES (?, ?)", (self.model, self.dimensions))
            if path and path.exists():
                self._take_version_1(path)
        elif self._value("PRAGMA application_id") != _APPLICATION:
            raise UserError(f"{path} is not a mid_fast index")
        elif (version := self._value("PRAGMA user_version")) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; upgrade mid_fast to open it")
        model, self.dimensions = self._database.execute("SELECT * FROM about").fetchone()
        if self.model not in (None, model):
            raise UserError(f"the index {path} was made by another model; build a new one from its images")

    def _take_version_1(self, path: Path) -> None:
        tensors, header = tensorfile.load(path, "index")
        vectors, files = tensors["embeddings"].numpy(), json.loads(tensors["paths"].numpy().tobytes())
        self._database.execute("UPDATE about SET model = ?, dimensions = ?", (header["model"], vectors.shape[1]))
        entries = [
            Entry(file, header["modality"], "image", file, stamp=stamp, content=file_content(file, stamp))
            for file, stamp in zip(files, tensors["stamps"].tolist(), strict=True)
        ]
        with self._transaction("DEFERRED"):
            self.append(entries, vectors)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            damaged = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT
            raise UserError(f"cannot use the index {self.path}: {'it is damaged' if damaged else error}") from None

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        if self._database.in_transaction:
            yield
            return
        with self._errors(), self._database:
            self._database.execute(f"BEGIN {kind}")
            yield

    def reading(self) -> Any:
        """Whatever is read inside is of one moment."""
        if not self._on_disk and self.path and not self._database.in_transaction:
            self._follow_the_file()
        return self._transaction("DEFERRED")

    def _follow_the_file(self) -> None:
        """Another process may have made or converted it."""
        assert self.path
        with self._errors():
            if self.path.is_file() and _is_database(self.path):
                self._open()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """All of what is done inside is stored, or none of it."""
        if self.path and not self._on_disk:
            with self._errors(), exclusive(self.path):
                if not (self.path.exists() and _is_database(self.path)):
                    with replacing(self.path, private=True) as scratch, closing(sqlite3.connect(scratch)) as file:
                        self._database.backup(file)
                self._open()
        try:
            with self._transaction("IMMEDIATE"):
                if not self._has_codes():
                    self._add_codes()
                yield
        finally:
            self._changes += 1

    def _has_codes(self) -> bool:
        return self._value("PRAGMA user_version") >= 3

    def _add_codes(self) -> None:
        """Brings a file of version 2 up to date."""
        self._database.execute(_CODES)
        places = np.array([place for (place,) in self._database.execute("SELECT slot FROM vectors")], np.int64)
        for part in np.array_split(places, len(places) // _AT_ONCE + 1):
            self._database.executemany(
                "INSERT INTO codes VALUES (?, ?)", zip(part.tolist(), self.codes_at(part), strict=True)
            )
        self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _value(self, query: str, *values: Any) -> Any:
        return self._database.execute(query, values).fetchone()[0]

    def version(self) -> tuple[int, int, int]:
        """Differs after any change, by any process. Its first number differs if the file was opened anew."""
        return self._openings, self._changes, self._value("PRAGMA data_version")

    def _select(self, condition: str, values: Sequence[Any] = ()) -> Stored:
        query = f"SELECT slot, infrared, id, path, content, details FROM entries WHERE live AND {condition}"
        return {slot: _entry(*row) for slot, *row in self._database.execute(query, values)}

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

    def named(self, name: str) -> Stored:
        """The entry with that id or else those whose ids end so, as `gate.mp4#7` or `7` does for a track."""
        ending = os.fsencode(name)
        whole = self.with_ids([name]) or self.with_ids([os.path.realpath(name)])
        return whole or self._select("substr(id, ?) IN (?, ?)", (-len(ending) - 1, b"/" + ending, b"#" + ending))

    def last_slot(self) -> int:
        """0 if nothing was ever added."""
        return self._value("SELECT max(slot) FROM entries") or 0

    def _of_modality(self, columns: str, modality: str, slots: range) -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM entries WHERE slot >= ? AND slot < ? AND live AND infrared = ?"
        return self._database.execute(query, (slots.start, slots.stop, MODALITIES.index(modality)))

    def census(self, modality: str, slots: range) -> Census:
        """Counts that modality's entries in those slots."""
        return Census(*self._of_modality("count(*), ifnull(sum(track), 0), max(slot)", modality, slots).fetchone())

    def counts(self, modality: str) -> tuple[int, int]:
        """Of that modality's entries, and of the tracks among them. They are counted again only after a change."""
        version = self.version()
        if modality not in self._counts or self._counts[modality][0] != version:
            self._counts[modality] = version, self.census(modality, range(self.last_slot() + 1))
        return self._counts[modality][1][:2]

    def places(self, modality: str, slots: range) -> tuple[np.ndarray, np.ndarray]:
        """The slots among those that hold an entry of that modality, in order, and the places of their vectors."""
        pairs = np.fromiter(chain.from_iterable(self._of_modality("slot, vector", modality, slots)), np.int64)
        return pairs[::2], pairs[1::2]

    def _rows_at(self, table: str, places: np.ndarray, size: int) -> np.ndarray:
        query = f"SELECT data FROM json_each(?) asked CROSS JOIN {table} ON slot = asked.value"
        data, end = (rows := np.empty(len(places) * size, np.uint8)).data, 0
        for (row,) in self._database.execute(query, (json.dumps(places.tolist()),)):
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
        if self._has_codes():
            return self._rows_at("codes", places, HEADER_BYTES + self.dimensions)
        return codes_of(self.vectors_at(places))

    def vector(self, slot: int) -> np.ndarray:
        """One entry's embedding."""
        return self.vectors_at(np.array([self._value("SELECT vector FROM entries WHERE slot = ?", slot)]))[0]

    def erase(self, slots: Iterable[int]) -> None:
        """Overwrites those entries with zeros. Call it inside `changing`."""
        rows, run = [(slot,) for slot in slots], self._database.executemany
        its_place = "SELECT vector FROM entries WHERE slot = ? AND live"
        run(f"INSERT INTO unused_vectors {its_place}", rows)
        for table in "vectors", "codes":
            run(f"UPDATE {table} SET data = zeroblob(length(data)) WHERE slot = ({its_place})", rows)
        zeros = ", ".join(f"{column} = zeroblob(length({column}))" for column in _TELLING)
        run(f"UPDATE entries SET live = 0, {zeros} WHERE slot = ?", rows)

    def append(self, entries: Sequence[Entry], vectors: Iterable[np.ndarray]) -> None:
        """Adds them after all others, with their vectors in any unused places. Call it inside `changing`."""
        database, run, vectors = self._database, self._database.executemany, iter(vectors)
        for start in range(0, len(entries), _AT_ONCE):
            part = entries[start : start + _AT_ONCE]
            unused = [place for (place,) in database.execute("SELECT slot FROM unused_vectors LIMIT ?", (len(part),))]
            run("DELETE FROM unused_vectors WHERE slot = ?", zip(unused))
            end = 1 + (self._value("SELECT max(slot) FROM vectors") or 0)
            places = [*unused, *range(end, end + len(part) - len(unused))]
            floats = np.array(list(islice(vectors, len(part))), "<f4")
            for table, rows in ("vectors", floats), ("codes", codes_of(floats)):
                values = list(zip(rows, places, strict=True))
                run(f"UPDATE {table} SET data = ? WHERE slot = ?", values[: len(unused)])
                run(f"INSERT INTO {table} (data, slot) VALUES (?, ?)", values[len(unused) :])
            columns = "live, vector, infrared, track, id, path, content, details"
            described = ((place, *_row(entry)) for place, entry in zip(places, part, strict=True))
            run(f"INSERT INTO entries ({columns}) VALUES (1, ?, ?, ?, ?, ?, ?, ?)", described)

    def forget(self, ids: Sequence[str]) -> int:
        """Erases the entries of those ids, or all that came from those files or folders. Returns how many."""
        with self.changing():
            slots = self.with_ids(ids)
            for name in set(ids) - {entry.id for entry in slots.values()}:
                from_there = self.below(os.path.realpath(name)) if name else {}
                if not (found := from_there or (name and self.named(name))):
                    raise UserError(f"the index has no entry {name}, and none from there. Nothing was forgotten")
                if len(found) > 1 and not from_there:
                    raise UserError(
                        f"{name} could be any of {some(e.id for e in found.values())}. Nothing was forgotten"
                    )
                slots |= found
            self.erase(slots)
        return len(slots)

    def close(self) -> None:
        """Lets go of the file."""
        self._database.close()
