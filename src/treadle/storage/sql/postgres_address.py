"""Where a user's PostgreSQL database is, from whatever they passed, without ever showing its password."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from treadle import flows
from treadle.errors import ConfigError, StorageError
from treadle.flows import Flow
from treadle.storage.sql.database import POSTGRES_SCHEME

_DEFAULTS = {
    "application_name": "treadle",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
# These arguments of psycopg's `connect` say how its caller wants to work, and not where the database is.
_HABITS = ("autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory")
_PLACE = ("role", "search_path")


class Address:
    """A URL, a libpq string, or the psycopg connection or pool that ported code passes."""

    def __init__(self, source: object) -> None:
        self.parameters: Callable[[], dict[str, Any]]
        """Gives libpq's parameters for a new connection. A pool's may change, as short-lived tokens do."""
        self.place: dict[str, str] = {}
        """The role and the search path that the user chose, as far as they did."""
        if isinstance(source, psycopg.Connection | psycopg.AsyncConnection):
            self.place = _place_of(source)
            given = conninfo_to_dict(source.info.dsn, password=source.info.password or None)
            self.parameters = (_DEFAULTS | given).copy
        elif isinstance(source, str):
            self.parameters = (_DEFAULTS | _parse(source)).copy
        elif hasattr(source, "conninfo"):
            self.parameters = partial(_parameters_of_pool, source)
        else:
            raise ConfigError(f"Give a postgresql:// URL, not a {type(source).__name__}.")
        parameters = self.parameters()
        host, port, database = (parameters.get(name, "") for name in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self.options = _parse_options(str(parameters.get("options", os.environ.get("PGOPTIONS", ""))))
        """The settings in libpq's `options`, which a pooler does not pass on."""
        # psycopg_pool has no public name for the `configure=` that it was given.
        if configure := getattr(source, "_configure", None):
            try:
                self.place = flows.run(_place_after(configure, source, parameters))
            except psycopg.Error as error:
                raise self.failure(error, "Check the pool's settings and the server.") from None
        self.place = {name: self.options[name] for name in _PLACE if name in self.options} | self.place

    def failure(self, cause: object, advice: str = "") -> StorageError:
        reason = str(cause).partition("\n")[0].rstrip(".")
        return StorageError(f"Cannot use the database {self.name}: {reason}. {advice}".rstrip())


def _parse(text: str) -> dict[str, Any]:
    if scheme := POSTGRES_SCHEME.match(text):
        text = "postgresql://" + text[scheme.end() :]
    # After a bare / or @, the rest of a password would be taken for a host or a database, and be shown.
    if text and not re.match(r"postgresql://[^/@]*(/[^?]*|@[^/]*|@[^?]*)@", text):
        try:
            return conninfo_to_dict(text)
        except (psycopg.Error, UnicodeError):
            pass  # Its message quotes the text.
    raise ConfigError(
        "That is not a valid PostgreSQL URL. Write postgresql://user:password@host:port/database, "
        "with any @, / or % in the password percent-encoded, "
        "or host=... dbname=... user=... password='...'."
    )


def _parse_options(options: str) -> dict[str, str]:
    """PostgreSQL reads `-c name=value` and `--name=value`, in which a backslash escapes a space."""
    found = re.findall(r"(?:^|\s)(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)", options)
    return {name.replace("-", "_").lower(): re.sub(r"\\(.)", r"\1", value) for name, value in found}


def _parameters_of_pool(pool: Any) -> dict[str, Any]:
    conninfo, extra = (
        flows.run(_value_of(given)) for given in (pool.conninfo, getattr(pool, "kwargs", None))
    )
    kept = {name: value for name, value in (extra or {}).items() if name not in _HABITS and value is not None}
    return _DEFAULTS | (_parse(conninfo) if conninfo else {}) | kept


def _value_of(given: Any) -> Flow[Any]:
    return (yield flows.call(given)) if callable(given) else given


def _place_after(configure: Any, pool: Any, parameters: dict[str, Any]) -> Flow[dict[str, str]]:
    """Where a connection points once the pool has configured it. The pool itself may not be open yet."""
    extra = yield from _value_of(pool.kwargs)
    connection = yield flows.call(partial(pool.connection_class.connect, **{**(extra or {}), **parameters}))
    try:
        yield flows.call(configure, connection)
        return _place_of(connection)
    finally:
        yield flows.call(connection.close)


def _place_of(connection: "psycopg.Connection[Any] | psycopg.AsyncConnection[Any]") -> dict[str, str]:
    """Asked through libpq, which serves both kinds of connection and begins no transaction on them."""
    query = b"SELECT current_setting('role'), current_setting('search_path')"
    if connection.info.transaction_status.name in ("IDLE", "INTRANS"):
        result = connection.pgconn.exec_(query)
        if result.ntuples:
            values = ((result.get_value(0, column) or b"") for column in range(len(_PLACE)))
            return {
                name: value.decode(connection.info.encoding)
                for name, value in zip(_PLACE, values, strict=True)
            }
    raise ConfigError(
        "That connection is closed, busy or in a failed transaction, so it cannot tell which schema it uses. "
        "Pass an idle connection, or the database's URL."
    )
