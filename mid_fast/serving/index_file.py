"""An index on disk: a SQLite database. A change is one transaction, which touches only its own pages.

Nothing is ever deleted from a table. When SQLite rebalances its pages it leaves stale copies of rows behind, even under
`secure_delete`, and those could outlive the rows. So rows are only appended, or overwritten in place at the same size:
with zeros to erase them, and a vector's with a later entry's.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from mid_fast.runtime import tensorfile
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import exclusive, replacing
from mid_fast.serving.entries import Entry, file_content
from mid_fast.settings.modality import MODALITIES

FORMAT_VERSION = 2
_APPLICATION = int.from_bytes(b"MIDf")
_WAIT_SECONDS = 600  # for another process's change or reading
_AT_ONCE = 10_000  # values in one statement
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
CREATE TABLE unused_vectors (slot INTEGER PRIMARY KEY);
"""
_TELLING = "id", "path", "content", "details"
_DETAILS = "kind", "camera", "start", "end", "frames", "stamp", "decoding", "stated", "added"

Stored = dict[int, Entry]  # by slot, which is the order of adding


def _row(entry: Entry) -> tuple[Any, ...]:
    details = json.dumps([getattr(entry, name) for name in _DETAILS], default=datetime.isoformat).encode()
    texts = os.fsencode(entry.id), os.fsencode(entry.path or ""), entry.content.to_bytes(8), details
    return MODALITIES.index(entry.modality), entry.is_track, *texts


def _entry(infrared: int, id: bytes, path: bytes, content: bytes, details: bytes) -> Entry:
    fields = dict(zip(_DETAILS, json.loads(details), strict=True))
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
        self._changes = 0
        with self._errors():
            self._open()

    def _open(self) -> None:
        path = self.path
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
                self._changes += 1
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
        self._changes += 1
        with self._transaction("IMMEDIATE"):
            yield

    def _value(self, query: str, *values: Any) -> Any:
        return self._database.execute(query, values).fetchone()[0]

    def version(self) -> tuple[int, int]:
        """Differs after any change, by any process."""
        return self._changes, self._value("PRAGMA data_version")

    def _select(self, condition: str, values: Sequence[Any] = ()) -> Stored:
        query = f"SELECT slot, infrared, id, path, content, details FROM entries WHERE live AND {condition}"
        return {slot: _entry(*row) for slot, *row in self._database.execute(query, values)}

    def _among(self, column: str, values: list[Any]) -> Stored:
        parts = (values[start : start + _AT_ONCE] for start in range(0, len(values), _AT_ONCE))
        found = (self._select(f"{column} IN ({','.join('?' * len(part))})", part) for part in parts)
        return {slot: entry for part in found for slot, entry in part.items()}

    def everything(self) -> Stored:
        return self._select("1")

    def at(self, slots: Iterable[int]) -> Stored:
        return self._among("slot", list(slots))

    def with_ids(self, ids: Iterable[str]) -> Stored:
        return self._among("id", [os.fsencode(id) for id in ids])

    def with_contents(self, contents: Iterable[int]) -> Stored:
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

    def counts(self, modality: str) -> tuple[int, int]:
        """Of that modality's entries, and of the tracks among them."""
        query = "SELECT count(*), total(track) FROM entries WHERE live AND infrared = ?"
        entries, tracks = self._database.execute(query, (MODALITIES.index(modality),)).fetchone()
        return entries, int(tracks)

    def vectors(self, modality: str) -> tuple[np.ndarray, np.ndarray]:
        """The slots of that modality's entries, in order, and their embeddings."""
        count = self.counts(modality)[0]
        slots, data, size = np.empty(count, np.int64), bytearray(4 * count * self.dimensions), 4 * self.dimensions
        query = "SELECT e.slot, data FROM entries e CROSS JOIN vectors v ON v.slot = vector WHERE live AND infrared = ?"
        for row, (slots[row], vector) in enumerate(self._database.execute(query, (MODALITIES.index(modality),))):
            data[row * size : (row + 1) * size] = vector
        return slots, np.frombuffer(data, "<f4").reshape(count, self.dimensions)

    def vector(self, slot: int) -> np.ndarray:
        query = "SELECT data FROM vectors WHERE slot = (SELECT vector FROM entries WHERE slot = ?)"
        return np.frombuffer(self._value(query, slot), "<f4").copy()

    def erase(self, slots: Iterable[int]) -> None:
        rows, run = [(slot,) for slot in slots], self._database.executemany
        its_vector = "SELECT vector FROM entries WHERE slot = ? AND live"
        run(f"INSERT INTO unused_vectors {its_vector}", rows)
        run(f"UPDATE vectors SET data = zeroblob(length(data)) WHERE slot = ({its_vector})", rows)
        zeros = ", ".join(f"{column} = zeroblob(length({column}))" for column in _TELLING)
        run(f"UPDATE entries SET live = 0, {zeros} WHERE slot = ?", rows)

    def append(self, entries: Sequence[Entry], vectors: Iterable[np.ndarray]) -> None:
        database = self._database
        unused = [slot for (slot,) in database.execute("SELECT slot FROM unused_vectors LIMIT ?", (len(entries),))]
        database.executemany("DELETE FROM unused_vectors WHERE slot = ?", ((slot,) for slot in unused))
        for entry, vector in zip(entries, vectors, strict=True):
            data = vector.astype("<f4", copy=False).tobytes()
            if unused:
                database.execute("UPDATE vectors SET data = ? WHERE slot = ?", (data, slot := unused.pop()))
            else:
                slot = database.execute("INSERT INTO vectors (data) VALUES (?)", (data,)).lastrowid
            infrared, track, *texts = _row(entry)
            database.execute(
                "INSERT INTO entries VALUES (NULL, 1, ?, ?, ?, ?, ?, ?, ?)", (infrared, track, slot, *texts)
            )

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
        self._database.close()
