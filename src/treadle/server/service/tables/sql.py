"""One way to run SQL with `:name` parameters on SQLite and on PostgreSQL, and to wait for it."""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from os import PathLike
from typing import Any, ParamSpec, TypeAlias, TypeVar

from treadle import flows
from treadle.storage.sql.database import Schema, is_postgres
from treadle.storage.sql.postgres import PostgresDatabase, fetch
from treadle.storage.sql.sqlite import SqliteDatabase

P = ParamSpec("P")
T = TypeVar("T")
Query: TypeAlias = Callable[[str, Mapping[str, Any]], list[Any]]
Statement: TypeAlias = tuple[str, Mapping[str, Any]]

_POOL_SIZE = 8
_WAL_PAGES = 2000

SHARED_POOL_SIZE = 3
"""In a fleet, so that half a dozen processes fit in PostgreSQL's default of 100 connections."""


async def off_loop(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a short blocking call on a worker thread. If the caller is cancelled, the call still finishes."""

    def flow() -> flows.Flow[T]:
        result: T = yield flows.IO(partial(function, *args, **kwargs))
        return result

    return await flows.arun(flow())


async def each_off_loop(items: Iterator[T]) -> AsyncIterator[T]:
    """The items of an iterator that blocks. Each is made on a worker thread, once it is asked for."""
    while taken := await off_loop(list, islice(items, 1)):
        yield taken.pop()


class Database:
    """In the schema, `{serial}` is the type of a key that counts up."""

    def __init__(self, db: str | PathLike[str], schema: Schema, pool_size: int = _POOL_SIZE) -> None:
        serial = "BIGINT GENERATED ALWAYS AS IDENTITY" if is_postgres(db) else "INTEGER"
        schema = schema._replace(statements=[sql.replace("{serial}", serial) for sql in schema.statements])
        self._db = PostgresDatabase(db, schema, pool_size) if is_postgres(db) else SqliteDatabase(db, schema)
        self._where = db
        self.is_sqlite = not is_postgres(db)
        self.needs_purge = False
        """Whether something was erased since the last `purge`."""
        if isinstance(self._db, SqliteDatabase):
            # Folding the WAL into the file waits for the disk. Savers do it as runs end, not as they begin.
            self._db.execute(f"PRAGMA wal_autocheckpoint = {_WAL_PAGES}")

    def install(self, *parts: Schema) -> None:
        """Make or check the tables of other parts. Those that are up to date cost no connection."""
        versions = dict(self.query("SELECT part, version FROM treadle_format", {}))
        for part in parts:
            if versions.get(part.part) != part.version:
                Database(self._where, part).close()

    def query(self, sql: str, values: Mapping[str, Any]) -> list[Any]:
        """Run one statement, which must be safe to repeat."""
        return self._db.execute(sql if isinstance(self._db, SqliteDatabase) else _for_psycopg(sql), values)

    def update_after(self, writes: Sequence[Statement], sql: str, values: Mapping[str, Any]) -> list[Any]:
        """Make some writes and then an UPDATE with WHERE and RETURNING, in one commit, and give its rows."""
        if isinstance(self._db, SqliteDatabase):
            return self.transact(lambda query: [query(*each) for each in (*writes, (sql, values))][-1])
        # As one statement, so that a process which freezes holds no lock. The count keeps the locks in order.
        clauses, values = [], dict(values)
        for number, (write, its_values) in enumerate(writes):
            name = f"write{number}"
            clauses.append(f"{name} AS ({write.replace(':', f':{name}_')} RETURNING 1)")
            values |= {f"{name}_{key}": value for key, value in its_values.items()}
            sql = sql.replace("RETURNING", f"AND (SELECT count(*) FROM {name}) >= 0 RETURNING")
        return self.query(f"WITH {', '.join(clauses)} {sql}", values)

    def transact(self, work: Callable[[Query], T]) -> T:
        """Do some work, which must be safe to repeat, in one transaction."""
        if isinstance(self._db, SqliteDatabase):
            return self._db.transact(lambda db: work(lambda sql, values: db.execute(sql, values).fetchall()))

        def attempt(connection: Any) -> T:
            with connection.transaction():
                return work(lambda sql, values: fetch(connection, _for_psycopg(sql), values))

        return self._db.run(attempt)

    def next_serial(self, table: str, key: str) -> str:
        """What to set a row's `{serial}` key to, for it to come after all others."""
        return f"(SELECT max({key}) + 1 FROM {table})" if isinstance(self._db, SqliteDatabase) else "DEFAULT"

    def purge(self, *, rebuild: bool = False) -> None:
        """Leave no copy of overwritten rows in SQLite's WAL, and with `rebuild` none in its free pages.

        PostgreSQL keeps old versions of rows until it vacuums, which it does by itself.
        """
        self.needs_purge = False
        if isinstance(self._db, SqliteDatabase):
            if rebuild:
                self._db.execute("VACUUM")
            self._db.purge()

    def close(self) -> None:
        self._db.close()


@lru_cache(maxsize=256)
def _for_psycopg(sql: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", sql)
