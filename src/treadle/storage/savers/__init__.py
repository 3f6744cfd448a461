"""Homes for threads: in memory, in a SQLite file, or in PostgreSQL."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

from treadle.storage.log.backend import Lease, Letter, Record, ThreadInfo
from treadle.storage.saver import Saver
from treadle.storage.savers.memory import InMemorySaver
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
_MODULES = {"SqliteSaver": "sqlite", "PostgresSaver": "postgres"}

if TYPE_CHECKING:
    from treadle.storage.savers.postgres import PostgresSaver
    from treadle.storage.savers.sqlite import SqliteSaver

    AsyncSqliteSaver = SqliteSaver
    AsyncPostgresSaver = PostgresSaver
else:

    def __getattr__(name):
        """A program loads only the saver that it names."""
        if (saver := name.removeprefix("Async")) not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[saver]}"), saver)

    def __dir__():
        return sorted({*globals(), *__all__})


def open_saver(db: str | PathLike[str]) -> Saver:
    """The saver for a postgresql:// URL or a SQLite path."""
    if is_postgres(db):
        from treadle.storage.savers.postgres import PostgresSaver

        return PostgresSaver(db)
    from treadle.storage.savers.sqlite import SqliteSaver

    return SqliteSaver(db)
