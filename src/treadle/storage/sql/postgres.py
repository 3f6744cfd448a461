"""A pool of PostgreSQL connections that rides out restarts and failovers, and makes its own tables."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic, sleep
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from treadle.errors import ConfigError, StorageError, import_extra
from treadle.storage.sql.database import FORMAT_TABLE, Schema
from treadle.storage.sql.forks import ForkAware

if TYPE_CHECKING:
    import psycopg
    from psycopg_pool import ConnectionPool

    from treadle.storage.sql.postgres_connection import ManagedConnection

T = TypeVar("T")
Connection: TypeAlias = "psycopg.Connection[Any]"
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

PATIENCE = 10.0
READ_ONLY = "25006"
"""The SQLSTATE of a write to a standby, which is what a primary becomes in a failover."""

_SETTINGS = {"idle_in_transaction_session_timeout": "10s"}
_COLUMNS = """
    SELECT relname, attname FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relname = ANY(%s) AND pg_table_is_visible(pg_class.oid)"""
_NEIGHBOURS = """
    SELECT schemaname FROM pg_tables WHERE tablename = 'treadle_format' AND schemaname = ANY(%s)
    AND to_regclass('treadle_format') IS NULL"""
_INSTALL_LOCK = int.from_bytes(b"treadle")
# Lost connections, a server that is stopping or starting, deadlocks, and failovers.
_PASSING_STATES = ("08", "57P", "40", READ_ONLY)

# A forked child must neither use nor close its parent's connections, so it keeps them from the collector.
_inherited_pools: list[object] = []


class PostgresDatabase(ForkAware):
    """`settings` are PostgreSQL's, and hold for all that is run through this object."""

    def __init__(
        self, url: object, schema: Schema | None, pool_size: int, settings: Mapping[str, str] | None = None
    ) -> None:
        import_extra("psycopg", "postgres")
        import_extra("psycopg_pool", "postgres")
        from treadle.storage.sql.postgres_address import Address

        if pool_size < 1:
            raise ConfigError(f"pool_size must be at least 1, not {pool_size}.")
        self.address = url if isinstance(url, Address) else Address(url)
        self.name = self.address.name
        self._pool_size = pool_size
        self._settings = {**_SETTINGS, **(settings or {})}
        self._schema_name: str | None = None
        self._pool: ConnectionPool[Any] | None = None
        self._closed = False
        super().__init__()
        if schema:
            statements = (FORMAT_TABLE, *schema.statements)
            version = f"INSERT INTO treadle_format VALUES ('{schema.part}', {schema.version})"
            self.install(lambda connection: self._has_tables(connection, schema), (*statements, version))

    def connect(self) -> "ManagedConnection":
        """A connection outside the pool, for the caller to close. Raises psycopg's errors."""
        from treadle.storage.sql.postgres_connection import open_connection

        connection = open_connection(self.address, self._settings, self._schema_name)
        self._schema_name = connection.schema
        return connection

    def install(self, is_there: Callable[[Connection], bool], statements: Sequence[str]) -> None:
        """Run the statements unless what they make is there. Any number of processes may try at once."""
        import psycopg

        # Not through the pool, which would hide why a first connection fails.
        try:
            with self.connect() as connection:
                if is_there(connection):
                    return
                with connection.transaction():
                    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_INSTALL_LOCK])
                    # Locking a table makes the session drop what it remembers of the catalog, and so see
                    # the work of whoever went first.
                    connection.execute("SELECT FROM pg_catalog.pg_am LIMIT 0")
                    if not is_there(connection):
                        _tell_of_neighbours(connection)
                        for statement in statements:
                            connection.execute(statement)
        except psycopg.Error as error:
            raise self.address.failure(error, "Check the URL, the server and the user's rights.") from None

    def execute(self, sql: str, parameters: Parameters = (), patience: float = PATIENCE) -> list[Any]:
        """Run one statement, which must be safe to repeat, as its own transaction, and give its rows."""
        return self.run(lambda connection: fetch(connection, sql, parameters), patience)

    def run(self, work: Callable[[Connection], T], patience: float = PATIENCE) -> T:
        """Lend an autocommit connection to `work`, and another if that one is lost."""
        import psycopg

        deadline = monotonic() + patience
        while True:
            pool = self._pool or self._open_pool()
            try:
                connection = pool.getconn(timeout=0.5)
                try:
                    return work(connection)
                finally:
                    pool.putconn(connection)
            except KeyboardInterrupt:
                self.disconnect()  # It may have struck inside the pool, which would then be one place short.
                raise
            except psycopg.Error as error:
                state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
                if state == READ_ONLY and pool is self._pool:
                    self.disconnect()
                if not state.startswith(_PASSING_STATES):
                    raise self.address.failure(error) from error
                if monotonic() >= deadline:
                    raise self._lasting_failure(error) from error
            sleep(0.1 if state == READ_ONLY else 0.01)

    def disconnect(self) -> None:
        """Drop this process's connections until they are next needed."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool:
            pool.close(timeout=1)

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    def _in_child(self) -> None:
        _inherited_pools.append(self._pool)
        self._pool = None

    def _lasting_failure(self, error: "psycopg.Error") -> StorageError:
        from psycopg_pool import PoolTimeout

        if error.sqlstate == READ_ONLY:
            return self.address.failure(error, "The server is read-only. Name the primary in the URL.")
        cause = "no connection could be had" if isinstance(error, PoolTimeout) else error
        return self.address.failure(cause, "Check that the server is up and reachable.")

    def _open_pool(self) -> "ConnectionPool[Any]":
        from psycopg_pool import ConnectionPool

        with self._lock:
            if self._closed:
                raise StorageError(f"The database {self.name} was closed. Use it inside its `with` block.")
            if self._pool is None:
                self._pool = ConnectionPool(
                    connection_class=cast(Any, SimpleNamespace(connect=lambda *_, **__: self.connect())),
                    min_size=1,
                    max_size=self._pool_size,
                    num_workers=1,
                    # The pool's own retries back off for seconds. It gives up early, and `run` asks again.
                    reconnect_timeout=0.25,
                    name="treadle",
                    open=True,
                )
            return self._pool

    def _has_tables(self, connection: Connection, schema: Schema) -> bool:
        tables = ["treadle_format", schema.langgraph_column and schema.langgraph_column[0]]
        columns = fetch(connection, _COLUMNS, [tables])
        versions = {}
        if ("treadle_format", "version") in columns:
            versions = dict(fetch(connection, "SELECT part, version FROM treadle_format"))
        return schema.exists(versions.get(schema.part), columns, f"The database {self.name}")


def _tell_of_neighbours(connection: "ManagedConnection") -> None:
    """Someone who expected the tables further along the search path would think that their data was lost."""
    import logging

    for (neighbour,) in fetch(connection, _NEIGHBOURS, [connection.passed_over]):
        logging.getLogger("treadle").warning(
            "Making new tables in the schema %r. To use those in %r, put that first in the search path.",
            connection.schema,
            neighbour,
        )


def fetch(connection: Connection, sql: str, parameters: Parameters = ()) -> list[Any]:
    cursor = connection.execute(sql, parameters, binary=True)
    return [] if cursor.rownumber is None else cursor.fetchall()


def digest(text: str) -> bytes:
    """A short key for a text of any length, since an index entry must fit in a third of a page."""
    from hashlib import sha256

    return sha256(text.encode()).digest()[:16]
