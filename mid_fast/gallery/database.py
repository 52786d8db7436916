"""A SQLite file that threads and processes share, and that may be replaced while it is open."""

import logging
import os
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import exclusive, replacing

log = logging.getLogger(__name__)

# SQLite waits for a lock in C, where Ctrl-C cannot reach it, so it gets one short wait after another.
_ATTEMPT_SECONDS, _QUIET_SECONDS, _WAIT_SECONDS = 0.2, 1, 600
_SHARED_SECONDS = 1  # threads join a read for only this long, so that another process gets its turn to write

Stamp = tuple[int, int, int, int] | None


class Database(ABC):
    """One connection, whose transaction is shared by any number of reading threads or held by one that writes.

    A read holds SQLite's shared lock, so nothing can change while any thread is inside it. Until its first change, a
    file that does not exist or is no database is held in memory. With no `path` it stays there.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path and path.absolute()
        self.version = 0, 0  # differs after any change, by any process
        self.connection_lock = threading.RLock()  # readers hold it for each statement, and work side by side between
        self._turnstile, self._emptied = threading.Lock(), threading.Condition(threading.Lock())
        self._inside: set[int] = set()
        self._shared_until, self._changes = 0.0, 0
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._on_disk = self._closed = False
        with self._errors():
            self._open()

    @abstractmethod
    def _fill(self) -> None:
        """Makes the tables of a database in memory, with whatever the file at `path` holds."""

    @abstractmethod
    def _check(self) -> None:
        """Raises unless the database that was just opened can be used."""

    def _connect(self, address: str) -> None:
        self._connection.close()
        self._connection = sqlite3.connect(
            address, timeout=_ATTEMPT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )

    def _open(self) -> None:
        self._stamp: Stamp = 0, 0, 0, 0  # no file's, so that a failure here is met again at the next use
        stamp = self._file_stamp()
        if stamp and self.path:
            if not self.path.is_file():
                raise UserError(f"{self.path} is a folder, and not a mid_fast index")
            self._connect(f"{self.path.resolve().as_uri()}?mode=rw")
            self._on_disk = self._is_database()
        elif self._on_disk:
            raise UserError(f"the index {self.path} has gone since it was opened")
        if not self._on_disk:
            self._connect(":memory:")
        self._patiently("PRAGMA secure_delete = ON")  # for the first page of a table, when it is outgrown
        if not self._on_disk:
            self._fill()
        with self._connection:
            self._begin_reading()
            self._check()
        self._stamp, self._changes = stamp, self._changes + 1

    def _is_database(self) -> bool:
        """Asks SQLite: closing a file of our own would drop the locks that this process's connections hold on it."""
        try:
            self._patiently("PRAGMA schema_version")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            return False
        return True

    def _file_stamp(self) -> Stamp:
        try:
            status = os.stat(self.path or "")  # noqa: PTH116 (every search pays for it)
        except FileNotFoundError:
            return None
        return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)

    def _follow_the_file(self) -> None:
        """SQLite notices another process's change, but not that the file was replaced with `mv` or `cp`."""
        if self._closed:
            raise UserError(f"the index {self.path} has been closed")
        if self._file_stamp() != self._stamp:
            self._open()

    def _patiently(self, statement: str) -> list[Any]:
        """Runs a statement that takes a lock."""
        began, quiet = time.monotonic(), True
        while True:
            try:
                return self._connection.execute(statement).fetchall()
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - began
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or waited > _WAIT_SECONDS:
                    raise
            if quiet and waited > _QUIET_SECONDS:
                log.warning("Waiting for another program, which is using the index %s.", self.path)
                quiet = False

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            damaged = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT
            raise UserError(f"cannot use the index {self.path}: {'it is damaged' if damaged else error}") from None

    def _begin_reading(self) -> None:
        self._connection.execute("BEGIN")
        self.version = self._changes, self._patiently("PRAGMA data_version")[0][0]

    def _begin_changing(self) -> None:
        if self.path and not self._on_disk:
            with exclusive(self.path):
                self._follow_the_file()  # another process may have made it meanwhile
                if not self._on_disk:
                    with replacing(self.path, private=True) as scratch, closing(sqlite3.connect(scratch)) as file:
                        self._connection.backup(file)
                    self._open()
        self._patiently("BEGIN EXCLUSIVE")  # any weaker lock would wait again later, in the middle of the change
        self._changes += 1

    def _enter(self, changing: bool) -> None:
        # Whoever must wait does so in the turnstile, so that a stream of later readers cannot keep them out.
        with self._turnstile, self._emptied:
            if self._inside and (
                changing or time.monotonic() > self._shared_until or self._file_stamp() != self._stamp
            ):
                self._emptied.wait_for(lambda: not self._inside)
            if not self._inside:
                self._follow_the_file()
                self._begin_changing() if changing else self._begin_reading()
                self._shared_until = 0 if changing else time.monotonic() + _SHARED_SECONDS
            self._inside.add(threading.get_ident())

    def _leave(self) -> None:
        with self._emptied:
            self._inside.discard(threading.get_ident())
            if not self._inside:
                self._emptied.notify()
                if not self._closed:
                    self._connection.rollback()

    @contextmanager
    def _transaction(self, changing: bool) -> Iterator[None]:
        if threading.get_ident() in self._inside:
            assert not changing
            yield
            return
        with self._errors():
            try:
                self._enter(changing)
                yield
                if changing:
                    self._connection.commit()
            finally:
                self._leave()

    def reading(self) -> Any:
        """Whatever is read inside is of one moment."""
        return self._transaction(changing=False)

    def changing(self) -> Any:
        """All of what is done inside is stored, or none of it."""
        return self._transaction(changing=True)

    def rows(self, query: str, values: Sequence[Any] = ()) -> list[Any]:
        """All the rows of a query. Call it inside `reading` or `changing`."""
        with self.connection_lock:
            return self._connection.execute(query, values).fetchall()

    def value(self, query: str, *values: Any) -> Any:
        """The first cell of a query."""
        return self.rows(query, values)[0][0]

    def close(self) -> None:
        """Lets go of the file, once other threads have finished what they began."""
        with self._turnstile, self._emptied:
            self._emptied.wait_for(lambda: not self._inside)
            self._closed = True
            self._connection.close()
