"""Opening one PostgreSQL connection: to a server that takes writes, in one schema, with our settings.

Settings normally last for a session. Behind a pooler such as PgBouncer, each transaction may get another
session, which other programs also use. There we keep nothing in the session: every transaction brings its
own settings, and no statement is prepared.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

from treadle.storage.sql.postgres_address import Address

_ISOLATION = "ISOLATION LEVEL READ COMMITTED"
_ABOUT_SESSION = """
    SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'on',
        current_setting('synchronous_commit') != 'off', current_setting('search_path'),
        current_schemas(false)::text[], current_user::text"""


class _Session(NamedTuple):
    process: int
    is_read_only: bool
    syncs_commits: bool
    search_path: str
    usable_schemas: list[str]
    user: str


class ManagedConnection(psycopg.Connection[Any]):
    """An autocommit connection whose `execute` and `transaction` have our settings, behind a pooler too."""

    schema: str
    """The only one in its search path, so that it can never see a neighbour's tables."""
    passed_over: list[str]
    """The other schemas of the search path that the user gave."""
    per_transaction: sql.Composed | None = None
    """Behind a pooler, the statement that makes the settings."""

    def execute(self, *args: Any, **options: Any) -> psycopg.Cursor[Any]:
        execute = super().execute
        if self.per_transaction is None or self.pgconn.transaction_status != TransactionStatus.IDLE:
            return execute(*args, **options)
        try:
            # A pipeline would save two round trips, but one was seen to hang behind PgBouncer 1.18.
            execute(sql.SQL(f"BEGIN {_ISOLATION}; ") + self.per_transaction)
            cursor: psycopg.Cursor[Any] = execute(*args, **options)
            self.commit()
        except BaseException:
            with suppress(psycopg.Error):
                self.rollback()
            raise
        return cursor

    @contextmanager
    def transaction(self, *args: Any, **options: Any) -> Iterator[psycopg.Transaction]:
        is_outermost = self.pgconn.transaction_status == TransactionStatus.IDLE
        with super().transaction(*args, **options) as transaction:
            if self.per_transaction is not None and is_outermost:
                self.execute(sql.SQL(f"SET TRANSACTION {_ISOLATION}; ") + self.per_transaction)
            yield transaction


def open_connection(address: Address, settings: Mapping[str, str], schema: str | None) -> ManagedConnection:
    """Without a `schema`, it is the first of the search path."""
    parameters = address.parameters()
    connection, session = _connect(address, parameters)
    try:
        if session.is_read_only and "target_session_attrs" not in parameters:
            # After a failover another of the hosts takes the writes. If none does, reads still work.
            with suppress(psycopg.OperationalError):
                writable = _connect(address, parameters | {"target_session_attrs": "read-write"})
                connection.close()
                connection, session = writable
        connection.schema = schema or _first_schema(address, session)
        connection.passed_over = [name for name in session.usable_schemas if name != connection.schema]
        wanted = {
            **address.place,
            **settings,
            "search_path": sql.Identifier(connection.schema).as_string(connection),
        }
        if not session.syncs_commits:
            wanted["synchronous_commit"] = "on"
        # A pooler makes up the process id that it tells a client on connecting.
        if session.process != connection.info.backend_pid:
            connection.per_transaction = _set(address.options | wanted, locally=True)
        else:
            connection.execute(
                _set({**wanted, "default_transaction_isolation": "read committed"}, locally=False)
            )
            connection.prepare_threshold = 5
    except BaseException:
        connection.close()
        raise
    return connection


def shares_sessions(one: ManagedConnection, other: ManagedConnection) -> bool:
    """Whether a pooler hands these connections' sessions around, and does not let each keep its own."""
    if one.per_transaction is None:
        return False
    ones, others = set(), set()
    for _ in range(5):
        ones.add(one.execute("SELECT pg_backend_pid()").fetchone())
        others.add(other.execute("SELECT pg_backend_pid()").fetchone())
    return len(ones) > 1 or len(others) > 1 or ones == others


def _connect(address: Address, parameters: dict[str, Any]) -> tuple[ManagedConnection, _Session]:
    try:
        connection = ManagedConnection.connect(autocommit=True, prepare_threshold=None, **parameters)
    except psycopg.OperationalError as error:
        # These are PgBouncer's words. The options will be set for each transaction.
        if "unsupported startup parameter" not in str(error) or parameters.get("options") == "":
            raise
        return _connect(address, parameters | {"options": ""})
    try:
        cursor = connection.execute(_set(address.place, locally=True) + sql.SQL(f"; {_ABOUT_SESSION}"))
        cursor.nextset()
        return connection, _Session(*cursor.fetchall()[0])
    except BaseException:
        connection.close()
        raise


def _set(settings: Mapping[str, str], *, locally: bool) -> sql.Composed:
    calls = (sql.SQL("set_config({}, {}, {})").format(*setting, locally) for setting in settings.items())
    return sql.SQL("SELECT ") + sql.SQL(", ").join(calls)


def _first_schema(address: Address, session: _Session) -> str:
    """PostgreSQL skips a schema that it cannot use, which would put one tenant's data among the next's."""
    for quoted, bare in re.findall(r'"((?:[^"]|"")*)"|([^\s,]+)', session.search_path):
        name: str = quoted.replace('""', '"') or bare.lower()
        if name == "$user" and session.user in session.usable_schemas:
            return session.user
        if name == "$user" or name.startswith("pg_"):
            continue
        if name in session.usable_schemas:
            return name
        raise address.failure(
            f"{name!r}, the first schema of the search path, does not exist or is closed to this user",
            "Create it with CREATE SCHEMA, or grant USAGE and CREATE on it.",
        )
    raise address.failure(
        "its search path names no schema", "Add ?options=-csearch_path%3Dpublic to the URL."
    )
