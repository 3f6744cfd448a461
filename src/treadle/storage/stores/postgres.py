"""Stores on PostgreSQL, searched with tsvector. They need no extension."""

import re
import weakref
from collections.abc import Sequence
from typing import Any

from treadle.storage.sql.database import PostgresAddress, Schema
from treadle.storage.sql.postgres import PostgresDatabase, fetch
from treadle.storage.stores.base import BaseStore, TTLConfig
from treadle.storage.stores.index import IndexConfig
from treadle.storage.stores.table import ItemTable

_SCHEMA = Schema(
    "memories",
    1,
    [
        """CREATE TABLE treadle_items (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, path text COLLATE "C" NOT NULL,
            key text COLLATE "C" NOT NULL, created_at float8 NOT NULL, updated_at float8 NOT NULL, ttl float8,
            expires_at float8, value text NOT NULL, dims integer, vectors bytea, words tsvector NOT NULL,
            UNIQUE (path, key))""",
        "CREATE INDEX treadle_items_by_expiry ON treadle_items (expires_at) WHERE expires_at IS NOT NULL",
        "CREATE INDEX treadle_items_by_words ON treadle_items USING gin (words)",
    ],
    langgraph_column=("store", "prefix"),
)
# English stems with no stop list, which would make "Will" or "IT" impossible to find.
_STEMMING = [
    "DROP TEXT SEARCH DICTIONARY IF EXISTS treadle_stems CASCADE",
    "CREATE TEXT SEARCH DICTIONARY treadle_stems (TEMPLATE = snowball, LANGUAGE = english)",
    "CREATE TEXT SEARCH CONFIGURATION treadle_words (COPY = simple)",
    "ALTER TEXT SEARCH CONFIGURATION treadle_words ALTER MAPPING FOR asciiword WITH treadle_stems",
]
_HAS_STEMMING = "SELECT 1 FROM pg_ts_config WHERE cfgname = 'treadle_words' AND pg_ts_config_is_visible(oid)"


class _PostgresTable(ItemTable):
    NOW = "date_part('epoch', now())"
    WORDS = "to_tsvector('treadle_words', :words)"
    MATCHING = """
        (SELECT *, ts_rank(words, query, 1) AS score
        FROM treadle_items, to_tsquery('treadle_words', :query) AS query WHERE words @@ query) AS matching"""
    POSITION = "strpos"

    def __init__(self, url: PostgresAddress, pool_size: int) -> None:
        super().__init__()
        self._db = PostgresDatabase(url, _SCHEMA, pool_size)
        # Apart from the table, as it is not dropped with the table, and can be dropped without it.
        self._db.install(lambda connection: bool(fetch(connection, _HAS_STEMMING)), _STEMMING)
        self.name = self._db.name
        weakref.finalize(self, self._db.disconnect)

    def execute(self, sql: str, values: dict[str, Any], sync: bool = False) -> list[Any]:
        return self._db.execute(re.sub(r":(\w+)", r"%(\1)s", sql), values)

    def any_of(self, words: Sequence[str]) -> str:
        return " | ".join(f"'{word}'" for word in words)

    def close(self) -> None:
        self._db.close()


class PostgresStore(BaseStore):
    """Keeps items in the PostgreSQL database at `url`."""

    def __init__(
        self,
        url: PostgresAddress,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        pool_size: int = 5,
    ) -> None:
        super().__init__(_PostgresTable(url, pool_size), index=index, ttl=ttl)
