"""Homes for threads: in memory, in a SQLite file, or in PostgreSQL."""

from os import PathLike

from treadle.storage.log.backend import Lease, Letter, Record, ThreadInfo
from treadle.storage.saver import Saver
from treadle.storage.savers.memory import InMemorySaver
from treadle.storage.savers.postgres import PostgresSaver
from treadle.storage.savers.sqlite import SqliteSaver
from treadle.storage.sql.database import is_postgres

__all__ = [
    "AsyncPostgresSaver",
    "AsyncSqliteSaver",
    "InMemorySaver",
    "Lease",
    "Letter",
    "MemorySaver",
    "PostgresSaver",
    "Record",
    "Saver",
    "SqliteSaver",
    "ThreadInfo",
    "open_saver",
]

MemorySaver = InMemorySaver
AsyncSqliteSaver = SqliteSaver
AsyncPostgresSaver = PostgresSaver


def open_saver(db: str | PathLike[str]) -> Saver:
    """The saver for a postgresql:// URL or a SQLite path."""
    return PostgresSaver(db) if is_postgres(db) else SqliteSaver(db)
