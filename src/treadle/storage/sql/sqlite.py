"""One SQLite connection shared by a process's threads, with waits, syncs and clear errors."""

import os
import re
import sqlite3
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from inspect import getclosurevars
from itertools import count
from pathlib import Path
from time import monotonic, sleep
from typing import Any, TypeAlias, TypeVar

from treadle.errors import ConfigError, StorageError
from treadle.storage.sql.database import FORMAT_TABLE, Schema, SqliteAddress, is_postgres
from treadle.storage.sql.file_locks import NO_LOCK
from treadle.storage.sql.forks import ForkAware
from treadle.storage.sql.private_files import make_private, write_private
from treadle.storage.sql.wal_guard import WalGuard, close_spare_descriptors

T = TypeVar("T")
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

PATIENCE = 30.0

# A commit writes a few whole pages for a few hundred bytes, so small pages nearly halve its cost.
_PAGE_BYTES = 512
_CACHE_KB = 256  # A log is read once, so to fill a larger cache only costs time.
_LONG_RUN = 12
_MIN_WAL_BYTES, _MAX_WAL_BYTES = 96 * 1024, 4 * 2**20
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another process has kept it locked for too long; it may be frozen.",
    sqlite3.SQLITE_CANTOPEN: "Check that the path names a file in a folder that you can write to.",
    sqlite3.SQLITE_CORRUPT: "The file is corrupt. Restore a backup, or try sqlite3's .recover.",
    sqlite3.SQLITE_FULL: "Free some disk space and try again; earlier commits are safe.",
    sqlite3.SQLITE_IOERR: "The disk may be full or failing; earlier commits are safe.",
    sqlite3.SQLITE_NOTADB: "It is not a SQLite database, and was left untouched. Choose another path.",
    sqlite3.SQLITE_READONLY: "Check the permissions of the file and its folder.",
}


class _Busy(sqlite3.OperationalError):
    """One of the guard's locks is taken, which is waited out just as SQLite's are."""

    sqlite_errorcode = sqlite3.SQLITE_BUSY

    def __init__(self) -> None:
        super().__init__("database is locked")


class SqliteDatabase(ForkAware):
    def __init__(
        self,
        location: SqliteAddress,
        schema: Schema,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.path = locate(location)
        self.name = str(self.path or ":memory:")
        self._functions = functions or {}
        self._schema = schema
        self._guard = WalGuard()
        self._file_lock = NO_LOCK
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        self._wal_pages = 0
        self._is_wal_large = False
        self._syncs = count()
        self._unsynced = 0
        super().__init__()
        try:
            self._make_way()
            if not self.run(self._has_tables, only_reads=True):
                self.transact(self._install)
        except BaseException:
            self.close()
            raise

    def execute(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """Run one statement as a transaction of its own, and give its rows."""
        return self.run(
            lambda connection: connection.execute(sql, parameters).fetchall(), only_reads=_is_select(sql)
        )

    def write(self, sql: str, parameters: Parameters) -> int:
        """Do one unsynced write, and count its rows.

        Many in a row get a large WAL, as folding it is slow. It shrinks at a sync that follows only a few.
        """
        self._unsynced += 1
        if self._unsynced == _LONG_RUN:
            self.run(self._size_wal)
        return self.run(lambda connection: self._writer.execute(sql, parameters).rowcount)

    def transact(
        self, work: Callable[[sqlite3.Connection], T], *, sync: bool = False, patience: float = PATIENCE
    ) -> T:
        """Do `work` in one write transaction. With `sync`, the commit waits for the disk."""

        return self.run(partial(self._commit_synced if sync else _commit, work), patience)

    def run(
        self, work: Callable[[sqlite3.Connection], T], patience: float = PATIENCE, *, only_reads: bool = False
    ) -> T:
        """Lend the connection to `work`, again and again while another connection has the file locked."""
        deadline = 0.0
        while True:
            try:
                with self._lock:
                    connection = self._connection or self._connect()
                    # The garbage collector may end an abandoned run in the middle of another call.
                    outer, lock = self._file_lock, self._guard.reading if only_reads else self._guard.writing
                    try:
                        self._file_lock = lock
                        if not lock.acquire():
                            raise _Busy
                        return work(connection)
                    finally:
                        self._file_lock = outer
                        if lock is not outer:
                            lock.release()
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                deadline = deadline or monotonic() + patience
                if code != sqlite3.SQLITE_BUSY or monotonic() >= deadline:
                    raise self._failure(error, code) from error
            sleep(0.001)

    def purge(self) -> None:
        """Empty the WAL, which may still hold deleted text. If others keep it in use, this gives up."""

        def empty(connection: sqlite3.Connection) -> None:
            [(is_blocked, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if is_blocked:
                raise _Busy

        with suppress(StorageError):
            self.run(empty, patience=0.25)

    def disconnect(self) -> None:
        """Drop the connection until it is next needed. The last one to go folds the WAL into the file."""
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                self._writer.close()  # It may hold a failed statement, which would keep the files open.
                self._close(connection)

    def disconnect_after(self, owner: object) -> None:
        """Disconnect once `owner` is collected, and from a file also when the process exits."""
        weakref.finalize(owner, self.disconnect).atexit = self.path is not None

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    def _commit_synced(self, work: Callable[[sqlite3.Connection], T], connection: sqlite3.Connection) -> T:
        if self._unsynced < _LONG_RUN and (self._is_wal_large or next(self._syncs) % 16 == 0):
            self._size_wal(connection)
        self._unsynced = 0
        if self._guard.wal is None or not hasattr(os, "fdatasync"):
            try:
                connection.execute("PRAGMA synchronous = FULL")
                return _commit(work, connection)
            finally:
                connection.execute("PRAGMA synchronous = NORMAL")
        # SQLite parses those two pragmas anew each time, which takes 3% of a short turn. This is the same
        # sync, just after readers can see the commit. If it fails, the commit stands, but may not last.
        result = _commit(work, connection)
        try:
            os.fdatasync(self._guard.wal)
        except OSError as error:
            raise self._failure(error, sqlite3.SQLITE_IOERR) from error
        return result

    def _before_fork(self) -> None:
        """A child that inherits a connection believes that it holds the parent's locks, and loses data."""
        if self.path:
            self.disconnect()

    def _close(self, connection: sqlite3.Connection) -> None:
        self._guard.detach()
        connection.close()
        close_spare_descriptors()

    def _failure(self, cause: object, code: int) -> StorageError:
        return StorageError(f"Cannot use the database {self.name}: {cause}. {_ADVICE.get(code, '')}".rstrip())

    def _make_way(self) -> None:
        if self.path is None:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                with suppress(FileExistsError):
                    write_private(self.path, b"")  # SQLite gives its other files the same mode.
            # SQLite takes a file of one byte for an empty one, and would overwrite it.
            if self.path.is_file() and self.path.stat().st_size == 1:
                raise self._failure("file is not a database", sqlite3.SQLITE_NOTADB)
        except OSError as error:
            raise self._failure(error, sqlite3.SQLITE_CANTOPEN) from error

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise StorageError(f"The database {self.name} was closed. Use it inside its `with` block.")
        # SQLite's own waits grow long, which starves whoever has waited most, so `run` restarts them.
        connection = sqlite3.connect(self.name, timeout=0.02, isolation_level=None, check_same_thread=False)
        try:
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA fullfsync = ON")
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # Only a new database takes it.
            [(self._page_bytes,)] = connection.execute("PRAGMA page_size")
            self._wal_pages = 0
            if self.path:
                self._open_wal(connection, self.path)
            for name, function in self._functions.items():
                connection.create_function(name, -1, function)
        except BaseException:
            self._close(connection)
            raise
        self._writer = connection.cursor()  # A new one for each `write` would cost a step 2%.
        self._connection = connection
        return connection

    def _open_wal(self, connection: sqlite3.Connection, path: Path) -> None:
        self._has_tables(connection)  # A database that is refused is left exactly as it was.
        for suffix in ("", "-wal", "-shm"):
            make_private(Path(f"{path}{suffix}"))
        connection.execute("PRAGMA journal_mode = WAL")
        self._size_wal(connection)  # It reads, which makes the files that the guard locks.
        try:
            if not self._guard.attach(path):
                raise _Busy
        except OSError as error:
            raise self._failure(error, sqlite3.SQLITE_CANTOPEN) from error

    def _size_wal(self, connection: sqlite3.Connection) -> None:
        """Keep the WAL in proportion to the file: a small database stays small, a large one syncs less."""
        [(pages,)] = connection.execute("PRAGMA page_count")
        size = self._page_bytes
        wanted = min(max(pages // 256 * 32, _MIN_WAL_BYTES // size), _MAX_WAL_BYTES // size)
        self._is_wal_large = self._unsynced >= _LONG_RUN
        if self._is_wal_large:
            wanted = _MAX_WAL_BYTES // size
        if wanted != self._wal_pages:
            connection.execute(f"PRAGMA wal_autocheckpoint = {wanted}")
            # Room to spare, because syncing a file that has to grow again is much slower.
            connection.execute(f"PRAGMA journal_size_limit = {wanted * size * 5 // 4}")
            self._wal_pages = wanted

    def _install(self, connection: sqlite3.Connection) -> None:
        if not self._has_tables(connection):
            for statement in (f"{FORMAT_TABLE} WITHOUT ROWID", *self._schema.statements):
                connection.execute(statement)
            connection.execute("INSERT INTO treadle_format VALUES (?, ?)", self._schema[:2])

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        schema = self._schema
        tables = ("treadle_format", schema.langgraph_column and schema.langgraph_column[0])
        query = "SELECT ?1, name FROM pragma_table_info(?1) UNION SELECT ?2, name FROM pragma_table_info(?2)"
        columns = connection.execute(query, tables).fetchall()
        versions = {}
        if ("treadle_format", "version") in columns:
            versions = dict(connection.execute("SELECT part, version FROM treadle_format"))
        return schema.exists(versions.get(schema.part), columns, f"The database {self.name}")


def _commit(work: Callable[[sqlite3.Connection], T], connection: sqlite3.Connection) -> T:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        result = work(connection)
        connection.execute("COMMIT")  # The `with` would prepare this statement anew each time.
    return result


def locate(location: SqliteAddress) -> Path | None:
    """The database's real path, or None for one in memory."""
    if isinstance(location, sqlite3.Connection):
        location = location.execute("PRAGMA database_list").fetchone()[2] or ":memory:"
    elif type(location).__module__.startswith("aiosqlite."):
        # It answers queries only on an event loop, but keeps the function that opens its database.
        location = getclosurevars(vars(location)["_connector"]).nonlocals.get("database", location)
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"Give the path of a SQLite file, not a {type(location).__name__}.")
    text = os.fspath(location)
    has_password = "=" in text and re.search(r"(?i)password\s*=", text)
    if not text or "\0" in text or "://" in text or is_postgres(text) or has_password:
        # An address may hold a password, so it is not shown.
        raise ConfigError(
            "A SQLite database is named by a plain path, such as 'threads.db', or ':memory:'. "
            "A postgresql:// URL or a `host=... dbname=...` string goes to PostgresSaver or PostgresStore."
        )
    return None if text == ":memory:" else Path(text).expanduser().resolve()


@lru_cache(maxsize=512)
def _is_select(sql: str) -> bool:
    return sql.lstrip().startswith("SELECT")
