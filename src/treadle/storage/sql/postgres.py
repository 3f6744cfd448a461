"""A pool of PostgreSQL connections that rides out restarts and never shows its password."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import Lock
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from treadle.errors import ConfigError, StorageError, import_extra
from treadle.storage.sql.database import FORMAT_TABLE, POSTGRES_SCHEME, Schema

if TYPE_CHECKING:
    import psycopg
    from psycopg_pool import ConnectionPool

T = TypeVar("T")
Connection: TypeAlias = "psycopg.Connection[Any]"
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

PATIENCE = 10.0

_DEFAULTS = {
    "application_name": "treadle",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
_SESSION = """
    SELECT set_config('default_transaction_isolation', 'read committed', false),
           set_config('idle_in_transaction_session_timeout', '10s', false),
           CASE current_setting('synchronous_commit')
               WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END"""
_COLUMNS = """
    SELECT relname, attname FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relname = ANY(%s) AND pg_table_is_visible(pg_class.oid)"""
_INSTALL_LOCK = int.from_bytes(b"treadle")
# Lost connections, a server that is stopping or starting, and deadlocks.
_PASSING_STATES = ("08", "57P", "40")


class PostgresDatabase:
    """`session` is SQL to run on each new connection."""

    def __init__(self, url: Any, schema: Schema | None, pool_size: int, session: str = "") -> None:
        import_extra("psycopg", "postgres")
        import_extra("psycopg_pool", "postgres")
        if pool_size < 1:
            raise ConfigError(f"pool_size must be at least 1, not {pool_size}.")
        self._settings: dict[str, Any] = _DEFAULTS | _parse(url)
        host, port, database = (self._settings.get(name, "") for name in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._pool_size = pool_size
        self._session = f"{_SESSION}; {session}"
        # By process id: a forked child must neither use nor close its parent's connections.
        self._pools: dict[int, ConnectionPool[Any]] = {}
        self._lock = Lock()
        self._closed = False
        if schema:
            self._install(schema)

    def execute(self, sql: str, parameters: Parameters = (), patience: float = PATIENCE) -> list[Any]:
        """Run one statement, which must be safe to repeat, as its own transaction, and give its rows."""
        return self.run(lambda connection: fetch(connection, sql, parameters), patience)

    def run(self, work: Callable[[Connection], T], patience: float = PATIENCE) -> T:
        """Lend an autocommit connection to `work`, and another if that one is lost."""
        import psycopg
        from psycopg_pool import PoolTimeout

        deadline = monotonic() + patience
        while True:
            pool = self._pool()
            try:
                connection = pool.getconn(timeout=0.5)
                try:
                    return work(connection)
                finally:
                    pool.putconn(connection)
            except psycopg.Error as error:
                state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
                if not state.startswith(_PASSING_STATES):
                    raise self._failure(error) from error
                if monotonic() >= deadline:
                    cause = "no connection could be had" if isinstance(error, PoolTimeout) else error
                    raise self._failure(cause, "Check that the server is up and reachable.") from error
            sleep(0.01)

    def disconnect(self) -> None:
        """Drop this process's connections until they are next needed."""
        if pool := self._pools.pop(os.getpid(), None):
            pool.close(timeout=1)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.disconnect()

    def _failure(self, cause: object, advice: str = "") -> StorageError:
        reason = str(cause).partition("\n")[0].rstrip(".")
        return StorageError(f"Cannot use the database {self.name}: {reason}. {advice}".rstrip())

    def _pool(self) -> "ConnectionPool[Any]":
        if pool := self._pools.get(os.getpid()):
            return pool
        from psycopg_pool import ConnectionPool

        with self._lock:
            if self._closed:
                raise StorageError(f"The database {self.name} was closed. Use it inside its `with` block.")
            if os.getpid() not in self._pools:
                self._pools[os.getpid()] = ConnectionPool(
                    kwargs={**self._settings, "autocommit": True},
                    min_size=1,
                    max_size=self._pool_size,
                    configure=partial(_configure, self._session),
                    num_workers=1,
                    # The pool's own retries back off for seconds. It gives up early, and `run` asks again.
                    reconnect_timeout=0.25,
                    name="treadle",
                    open=True,
                )
            return self._pools[os.getpid()]

    def _install(self, schema: Schema) -> None:
        import psycopg

        # Not through the pool, which would hide why a first connection fails.
        try:
            with psycopg.connect(autocommit=True, **self._settings) as connection:
                _configure(self._session, connection)
                if self._has(connection, schema):
                    return
                # Taken before the transaction begins, so that it sees the tables of whoever went first.
                connection.execute("SELECT pg_advisory_lock(%s)", [_INSTALL_LOCK])
                with connection.transaction():
                    if not self._has(connection, schema):
                        for statement in (FORMAT_TABLE, *schema.statements):
                            connection.execute(statement)
                        connection.execute("INSERT INTO treadle_format VALUES (%s, %s)", schema[:2])
        except psycopg.Error as error:
            raise self._failure(error, "Check the URL, the server and the user's rights.") from None

    def _has(self, connection: Connection, schema: Schema) -> bool:
        tables = ["treadle_format", schema.langgraph_column and schema.langgraph_column[0]]
        columns = fetch(connection, _COLUMNS, [tables])
        versions = {}
        if ("treadle_format", "version") in columns:
            versions = dict(fetch(connection, "SELECT part, version FROM treadle_format"))
        return schema.exists(versions.get(schema.part), columns, f"The database {self.name}")


def fetch(connection: Connection, sql: str, parameters: Parameters = ()) -> list[Any]:
    cursor = connection.execute(sql, parameters, binary=True)
    return [] if cursor.rownumber is None else cursor.fetchall()


def digest(text: str) -> bytes:
    """A short key for a text of any length, since an index entry must fit in a third of a page."""
    from hashlib import sha256

    return sha256(text.encode()).digest()[:16]


def _configure(session: str, connection: Connection) -> None:
    connection.execute(session)


def _parse(url: Any) -> dict[str, Any]:
    """Connection settings from a URL, or from the psycopg connection or pool that ported code passes."""
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    if isinstance(url, psycopg.Connection | psycopg.AsyncConnection):
        return conninfo_to_dict(url.info.dsn, password=url.info.password or None)
    url = getattr(url, "conninfo", url)
    if not isinstance(url, str):
        raise ConfigError(f"Give a postgresql:// URL, not a {type(url).__name__}.")
    if scheme := POSTGRES_SCHEME.match(url):
        url = "postgresql://" + url[scheme.end() :]
    # After a bare / or @, the rest of a password would be taken for a host or a database, and be shown.
    if url and not re.match(r"postgresql://[^/@]*(/[^?]*|@[^/]*|@[^?]*)@", url):
        try:
            return conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            pass  # Its message quotes the URL.
    raise ConfigError(
        "That is not a valid PostgreSQL URL. Write postgresql://user:password@host:port/database, "
        "with any @, / or % in the password percent-encoded."
    )
