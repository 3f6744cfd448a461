"""What the SQLite and PostgreSQL plumbing share: versioned groups of tables, and telling the two apart."""

import re
from collections.abc import Collection, Sequence
from os import PathLike
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

from treadle.errors import StorageError

FORMAT_TABLE = "CREATE TABLE IF NOT EXISTS treadle_format (part TEXT PRIMARY KEY, version INTEGER NOT NULL)"
POSTGRES_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://")
_CONNECTION_SETTING = (
    r"(?i)(^|[\s;])(host|hostaddr|port|dbname|password|passfile|service|sslmode|options)\s*="
)


class SqliteConnection(Protocol):
    """A `sqlite3.Connection`, named by its shape so that no driver has to be loaded."""

    def iterdump(self) -> Any: ...


class PsycopgConnection(Protocol):
    @property
    def pgconn(self) -> Any: ...


class PsycopgPool(Protocol):
    @property
    def conninfo(self) -> Any: ...


SqliteAddress: TypeAlias = str | PathLike[str] | SqliteConnection
PostgresAddress: TypeAlias = str | PsycopgConnection | PsycopgPool


class Schema(NamedTuple):
    """One part's tables. Parts share a database, each with its own version in `treadle_format`."""

    part: str
    version: int
    statements: Sequence[str]
    langgraph_column: tuple[str, str] | None = None
    """A table and column that mark LangGraph's form of this part, whose data would look empty here."""
    older: Collection[int] = ()
    """Earlier versions with the same tables. Run `raise_version` before writing to them."""

    @property
    def raise_version(self) -> str:
        """The statement after which earlier releases refuse the part, and do not misread it."""
        return (
            f"UPDATE treadle_format SET version = {self.version} "
            f"WHERE part = '{self.part}' AND version < {self.version}"
        )

    def exists(self, version: object, columns: Collection[tuple[str, str]], where: str) -> bool:
        """Whether the part is in a database with this stored version and these columns, or must be made."""
        if version is None and self.langgraph_column in columns:
            raise StorageError(
                f"{where} holds LangGraph's {self.part}, which Treadle cannot read. "
                "It was left untouched. Give Treadle a database of its own."
            )
        if version not in (None, self.version, *self.older):
            raise StorageError(
                f"{where} holds {self.part} in format version {version!r}, and this Treadle reads version "
                f"{self.version}. It was left untouched. Upgrade Treadle to open a newer format."
            )
        return version is not None


def is_postgres(db: object) -> TypeGuard[str]:
    """Whether this is a postgresql:// URL, or libpq's `host=... dbname=...`, and so not a file's name."""
    if not isinstance(db, str):
        return False
    if POSTGRES_SCHEME.match(db):
        return True
    if "=" not in db:  # The patterns below take half a millisecond to compile.
        return False
    is_file_name = re.fullmatch(r"\S*\.(db|sqlite3?)", db)
    return bool(re.match(r"\s*\w+\s*=", db) and re.search(_CONNECTION_SETTING, db) and not is_file_name)
