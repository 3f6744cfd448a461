"""The table of items, in the SQL that SQLite and PostgreSQL have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from time import monotonic
from typing import Any, ClassVar

from treadle.storage.stores.backend import StoreBackend, StoredItem

_SWEEP_SECONDS = 60
_ITEMS_PER_REFRESH = 200
_NO_LIMIT = 2**63 - 1
_COLUMNS = "path, key, value, created_at, updated_at, ttl, expires_at"
_UNDER = "path >= :low AND path < :high"


class ItemTable(StoreBackend):
    """Times are the database's. Expired items are removed now and then, as others are written."""

    name: str
    NOW: ClassVar[str]
    WORDS: ClassVar[str]
    """What the `words` column is set to."""
    MATCHING: ClassVar[str]
    """The items that contain any word of `:query`, each with a `score`."""
    POSITION: ClassVar[str]
    """The function that finds one string in another."""

    def __init__(self) -> None:
        self._alive = f"(expires_at IS NULL OR expires_at > {self.NOW})"
        self._next_sweep = 0.0

    @abstractmethod
    def execute(self, sql: str, values: dict[str, Any], sync: bool = False) -> list[Any]:
        """Run one statement, whose parameters are written `:name`."""

    @abstractmethod
    def any_of(self, words: Sequence[str]) -> str:
        """The full-text query for any of these words."""

    def __repr__(self) -> str:
        return repr(self.name)

    def put(self, item: StoredItem) -> None:
        if monotonic() >= self._next_sweep:
            self.sweep()
        sql = f"""
            INSERT INTO treadle_items AS old
                (path, key, value, words, dims, vectors, created_at, updated_at, ttl, expires_at)
            VALUES (:path, :key, :value, {self.WORDS}, :dims, :vectors, {self.NOW}, {self.NOW},
                :ttl, {self.NOW} + :ttl)
            ON CONFLICT (path, key) DO UPDATE SET
                value = excluded.value, words = excluded.words, dims = excluded.dims,
                vectors = excluded.vectors, ttl = excluded.ttl, expires_at = excluded.expires_at,
                updated_at = {self.NOW},
                created_at = CASE WHEN old.expires_at <= {self.NOW} THEN {self.NOW} ELSE old.created_at END"""
        self.execute(sql, item._asdict(), sync=True)

    def get(self, path: str, key: str) -> StoredItem | None:
        sql = f"SELECT {_COLUMNS} FROM treadle_items WHERE path = :path AND key = :key AND {self._alive}"
        rows = self.execute(sql, {"path": path, "key": key})
        return StoredItem(*rows[0]) if rows else None

    def delete(self, path: str, key: str) -> None:
        sql = "DELETE FROM treadle_items WHERE path = :path AND key = :key"
        self.execute(sql, {"path": path, "key": key}, sync=True)

    def scan(self, prefix: str) -> list[StoredItem]:
        return self.select(prefix, words=(), containing=(), vectors=True, limit=None)

    def select(
        self,
        prefix: str,
        *,
        words: Sequence[str],
        containing: Sequence[str],
        vectors: bool,
        limit: int | None,
    ) -> list[StoredItem]:
        needles = {f"needle{number}": text for number, text in enumerate(containing)}
        conditions = [_UNDER, self._alive, *(f"{self.POSITION}(value, :{name}) > 0" for name in needles)]
        sql = f"""
            SELECT {_COLUMNS}, {"score" if words else "NULL"} {", dims, vectors" if vectors else ""}
            FROM {self.MATCHING if words else "treadle_items"} WHERE {" AND ".join(conditions)}
            ORDER BY {"score DESC," if words else ""} updated_at DESC, id DESC LIMIT :limit"""
        most = _NO_LIMIT if limit is None else min(limit, _NO_LIMIT)
        values = {**_bounds(prefix), **needles, "query": self.any_of(words), "limit": most}
        return [StoredItem(*row) for row in self.execute(sql, values)]

    def paths(self, prefix: str) -> list[str]:
        sql = f"SELECT DISTINCT path FROM treadle_items WHERE {_UNDER} AND {self._alive}"
        return [found for (found,) in self.execute(sql, _bounds(prefix))]

    def refresh(self, items: Sequence[StoredItem]) -> None:
        for start in range(0, len(items), _ITEMS_PER_REFRESH):
            batch = dict(enumerate(items[start : start + _ITEMS_PER_REFRESH]))
            named = " OR ".join(f"(path = :path{n} AND key = :key{n})" for n in batch)
            values = {
                f"{name}{n}": getattr(item, name) for n, item in batch.items() for name in ("path", "key")
            }
            sql = f"UPDATE treadle_items SET expires_at = {self.NOW} + ttl WHERE ({named}) AND {self._alive}"
            self.execute(sql, values)

    def sweep(self) -> int:
        self._next_sweep = monotonic() + _SWEEP_SECONDS
        return len(self.execute(f"DELETE FROM treadle_items WHERE expires_at <= {self.NOW} RETURNING id", {}))


def _bounds(path: str) -> dict[str, str]:
    # "0" is the character after "/".
    return {"low": path, "high": path[:-1] + "0"}
