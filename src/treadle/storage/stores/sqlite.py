"""Stores on SQLite, searched with FTS5."""

from collections.abc import Sequence
from time import time
from typing import Any

from treadle.storage.sql.database import Schema, SqliteAddress
from treadle.storage.stores.base import BaseStore, TTLConfig
from treadle.storage.stores.index import IndexConfig
from treadle.storage.stores.table import ItemTable

_INDEX = "INSERT INTO treadle_words (rowid, words) VALUES (new.id, new.words);"
_UNINDEX = "INSERT INTO treadle_words (treadle_words, rowid, words) VALUES ('delete', old.id, old.words);"
_SCHEMA = Schema(
    "memories",
    1,
    [
        """CREATE TABLE treadle_items (
            id INTEGER PRIMARY KEY, path TEXT NOT NULL, key TEXT NOT NULL, created_at REAL NOT NULL,
            updated_at REAL NOT NULL, ttl REAL, expires_at REAL, value TEXT NOT NULL, dims INTEGER,
            vectors BLOB, words TEXT NOT NULL, UNIQUE (path, key))""",
        "CREATE INDEX treadle_items_by_expiry ON treadle_items (expires_at) WHERE expires_at IS NOT NULL",
        """CREATE VIRTUAL TABLE treadle_words
            USING fts5(words, content = treadle_items, content_rowid = id, tokenize = 'porter ascii')""",
        f"CREATE TRIGGER treadle_item_added AFTER INSERT ON treadle_items BEGIN {_INDEX} END",
        f"CREATE TRIGGER treadle_item_removed AFTER DELETE ON treadle_items BEGIN {_UNINDEX} END",
        f"""CREATE TRIGGER treadle_item_changed AFTER UPDATE OF words ON treadle_items
            BEGIN {_UNINDEX} {_INDEX} END""",
    ],
    langgraph_column=("store", "prefix"),
)


class _SqliteTable(ItemTable):
    NOW = ":now"
    WORDS = ":words"
    MATCHING = """
        (SELECT rowid AS hit, -rank AS score FROM treadle_words WHERE treadle_words MATCH :query)
        CROSS JOIN treadle_items ON id = hit"""
    POSITION = "instr"

    def __init__(self, path: SqliteAddress) -> None:
        from treadle.storage.sql.sqlite import SqliteDatabase

        super().__init__()
        self._db = SqliteDatabase(path, _SCHEMA)
        self.name = self._db.name
        self._db.disconnect_after(self)

    def execute(self, sql: str, values: dict[str, Any], sync: bool = False) -> list[Any]:
        values = {**values, "now": time()}
        if sync:
            return self._db.transact(lambda connection: connection.execute(sql, values).fetchall(), sync=True)
        return self._db.execute(sql, values)

    def any_of(self, words: Sequence[str]) -> str:
        return " OR ".join(f'"{word}"' for word in words)

    def close(self) -> None:
        self._db.close()


class SqliteStore(BaseStore):
    """Keeps items in the SQLite file at `path`, which is created if need be."""

    def __init__(
        self,
        path: SqliteAddress,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
    ) -> None:
        super().__init__(_SqliteTable(path), index=index, ttl=ttl)


class InMemoryStore(BaseStore):
    """Keeps items in this process's memory, for tests and experiments."""

    def __init__(self, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> None:
        super().__init__(_SqliteTable(":memory:"), index=index, ttl=ttl)
