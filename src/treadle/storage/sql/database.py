"""What the SQLite and PostgreSQL plumbing share: versioned groups of tables, and telling the two apart."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from treadle.errors import StorageError

FORMAT_TABLE = "CREATE TABLE IF NOT EXISTS treadle_format (part TEXT PRIMARY KEY, version INTEGER NOT NULL)"
POSTGRES_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://")


class Schema(NamedTuple):
    """One part's tables. Parts share a database, each with its own version in `treadle_format`."""

    part: str
    version: int
    statements: Sequence[str]
    langgraph_column: tuple[str, str] | None = None
    """A table and column that mark LangGraph's form of this part, whose data would look empty here."""

    def exists(self, version: object, columns: Collection[tuple[str, str]], where: str) -> bool:
        """Whether the part is in a database with this stored version and these columns, or must be made."""
        if version is None and self.langgraph_column in columns:
            raise StorageError(
                f"{where} holds LangGraph's {self.part}, which Treadle cannot read. "
                "It was left untouched. Give Treadle a database of its own."
            )
        if version not in (None, self.version):
            raise StorageError(
                f"{where} holds {self.part} in format version {version!r}, and this Treadle reads version "
                f"{self.version}. It was left untouched. Upgrade Treadle to open a newer format."
            )
        return version is not None


def is_postgres(db: object) -> bool:
    return isinstance(db, str) and POSTGRES_SCHEME.match(db) is not None
