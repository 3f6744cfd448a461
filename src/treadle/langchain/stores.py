"""Treadle's stores, whose index may also name its embeddings, as in `{"embed": "openai:NAME"}`."""

from typing import Any

from treadle.langchain.providers import init_embeddings
from treadle.storage import stores


class _NamingEmbeddings:
    def __init__(self, *args: Any, index: Any = None, **options: Any) -> None:
        if isinstance(index, dict) and isinstance(index.get("embed"), str):
            index = {**index, "embed": init_embeddings(index["embed"])}
        options["index"] = index
        super().__init__(*args, **options)


class InMemoryStore(_NamingEmbeddings, stores.InMemoryStore):
    """Treadle's store in memory, whose `embed` may also be a model's name."""


class SqliteStore(_NamingEmbeddings, stores.SqliteStore):
    """Treadle's store on SQLite, whose `embed` may also be a model's name."""


class PostgresStore(_NamingEmbeddings, stores.PostgresStore):
    """Treadle's store on PostgreSQL, whose `embed` may also be a model's name."""


AsyncSqliteStore = SqliteStore
AsyncPostgresStore = PostgresStore
