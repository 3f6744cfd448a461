"""Long-term memory that threads share: in memory, in a SQLite file, or in PostgreSQL."""

from os import PathLike
from typing import Any

from treadle.storage.sql.database import is_postgres
from treadle.storage.stores.backend import StoreBackend, StoredItem
from treadle.storage.stores.base import BaseStore, TTLConfig
from treadle.storage.stores.index import IndexConfig
from treadle.storage.stores.items import Item, SearchItem
from treadle.storage.stores.postgres import PostgresStore
from treadle.storage.stores.sqlite import InMemoryStore, SqliteStore

__all__ = [
    "AsyncPostgresStore",
    "AsyncSqliteStore",
    "BaseStore",
    "InMemoryStore",
    "IndexConfig",
    "Item",
    "PostgresStore",
    "SearchItem",
    "SqliteStore",
    "StoreBackend",
    "StoredItem",
    "TTLConfig",
    "open_store",
]

AsyncSqliteStore = SqliteStore
AsyncPostgresStore = PostgresStore


def open_store(db: str | PathLike[str], **options: Any) -> BaseStore:
    """The store for a postgresql:// URL or a SQLite path. It may share the database with a saver."""
    return PostgresStore(db, **options) if is_postgres(db) else SqliteStore(db, **options)
