"""Treadle's stores, whose index may also name its embeddings, as in `{"embed": "openai:NAME"}`."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from types import EllipsisType
from typing import Any

from treadle.langchain.providers import init_embeddings
from treadle.storage import stores
from treadle.storage.stores.backend import StoreBackend, StoredItem

NOT_PROVIDED = ...
"""The default of a store's `ttl` argument."""
NotProvided = EllipsisType
"""The type of `NOT_PROVIDED`."""


class _Ported:
    gives_unmatched = True

    def __init__(self, *args: Any, index: Any = None, **options: Any) -> None:
        if isinstance(index, dict) and isinstance(index.get("embed"), str):
            index = {**index, "embed": init_embeddings(index["embed"])}
        options["index"] = index
        super().__init__(*args, **options)


class _OldestFirst(StoreBackend):
    """The order in which ported code has always found its items, and so put them into prompts."""

    def __init__(self, inner: StoreBackend, ranks_by_words: bool) -> None:
        self._inner, self._ranks_by_words = inner, ranks_by_words

    def __repr__(self) -> str:
        return repr(self._inner)

    def select(
        self, prefix: str, *, words: Sequence[str], limit: int | None, **options: Any
    ) -> list[StoredItem]:
        if words:
            return (
                self._inner.select(prefix, words=words, limit=limit, **options)
                if self._ranks_by_words
                else []
            )
        found = self._inner.select(prefix, words=(), limit=None, **options)
        found.reverse()  # A coarse clock gives ties, and the newest came first.
        by_path: dict[str, list[StoredItem]] = {}
        for item in sorted(found, key=attrgetter("created_at")):
            by_path.setdefault(item.path, []).append(item)
        return [item for items in by_path.values() for item in items][:limit]

    def put(self, item: StoredItem) -> None:
        self._inner.put(item)

    def get(self, path: str, key: str) -> StoredItem | None:
        return self._inner.get(path, key)

    def delete(self, path: str, key: str) -> None:
        self._inner.delete(path, key)

    def scan(self, prefix: str) -> Iterable[StoredItem]:
        return self._inner.scan(prefix)

    def refresh(self, items: Sequence[StoredItem]) -> None:
        self._inner.refresh(items)

    def sweep(self) -> int:
        return self._inner.sweep()

    def close(self) -> None:
        self._inner.close()


class InMemoryStore(_Ported, stores.InMemoryStore):
    """Its `embed` may be a model's name. With no index, a search gives the oldest items for any query."""

    def __init__(self, *, index: Any = None, **options: Any) -> None:
        super().__init__(index=index, **options)
        self.backend = _OldestFirst(self.backend, ranks_by_words=bool(index))


class SqliteStore(_Ported, stores.SqliteStore):
    """Treadle's store on SQLite, whose `embed` may also be a model's name."""


class PostgresStore(_Ported, stores.PostgresStore):
    """Treadle's store on PostgreSQL, whose `embed` may also be a model's name."""


AsyncSqliteStore = SqliteStore
AsyncPostgresStore = PostgresStore
