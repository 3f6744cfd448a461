"""A store's methods, written once for every back end and for both blocking and async callers."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime
from functools import partial
from itertools import islice, takewhile
from math import inf
from sys import maxsize
from time import time
from types import EllipsisType
from typing import Any, Self, TypeAlias, TypedDict, TypeVar

from treadle import flows
from treadle.errors import ConfigError, StorageError
from treadle.flows import IO, Flow
from treadle.storage.codec.decoding import Decoder
from treadle.storage.codec.trees import encode
from treadle.storage.stores.backend import StoreBackend, StoredItem
from treadle.storage.stores.filters import compile_filter, required_strings
from treadle.storage.stores.index import (
    Fields,
    Index,
    IndexConfig,
    Vector,
    check_options,
    similarity,
    texts_in,
)
from treadle.storage.stores.items import (
    MAX_ADDRESS_BYTES,
    Item,
    Namespace,
    SearchItem,
    check_text,
    checked,
    from_path,
    starts_with,
    to_path,
)
from treadle.storage.stores.words import indexed_words, query_words

T = TypeVar("T")
Minutes: TypeAlias = float | EllipsisType | None

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_MAX_REQUIRED_STRINGS = 8


class TTLConfig(TypedDict, total=False):
    """How long a store's items live."""

    default_ttl: float | None
    """In minutes."""
    refresh_on_read: bool
    # Ported code may pass these two. Expired items are always left out, and need no sweeper.
    sweep_interval_minutes: float | None
    omit_expired: bool


class BaseStore:
    """Values under a namespace and a key, shared by all threads. Safe to call from any thread.

    To keep items somewhere new, write a `StoreBackend` and pass it here.
    """

    gives_unmatched = False
    """Whether, with no `index`, the items that match a query are followed by the others."""

    def __init__(
        self, backend: StoreBackend, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None
    ) -> None:
        if not isinstance(backend, StoreBackend):
            raise ConfigError(f"BaseStore takes a StoreBackend, not a {type(backend).__name__}.")
        self.backend = backend
        expiry = check_options("ttl", ttl, list(TTLConfig.__annotations__))
        self._default_ttl = _seconds(expiry.get("default_ttl"))
        self._refresh_on_read = bool(expiry.get("refresh_on_read", True))
        self._index = Index(index)
        self._root: Namespace = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.backend!r})" + (f".under({self._root})" if self._root else "")

    def put(
        self, namespace: Sequence[str], key: str, value: Any, index: Fields = None, *, ttl: Minutes = ...
    ) -> None:
        """Add or replace an item. A `value` of None deletes it.

        `index` lists the paths to search in this item, or is False for none. `ttl` is the minutes that the
        item lives after it was last written or read, or None for ever.
        """
        flows.run(self._put(namespace, key, value, index, ttl))

    def get(self, namespace: Sequence[str], key: str, *, refresh_ttl: bool | None = None) -> Item | None:
        """The item under this namespace and key, or None."""
        address = self._address(namespace, key)
        row = self.backend.get(*address)
        if row is None:
            return None
        self._refresh([row], refresh_ttl)
        return Item(*self._item_fields(row))

    def delete(self, namespace: Sequence[str], key: str) -> None:
        """Remove an item, if it is there."""
        self.backend.delete(*self._address(namespace, key))

    def search(
        self,
        namespace_prefix: Sequence[str] = (),
        *,
        query: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """Items in or below a namespace that pass the filter: the best for the query, or else the newest."""
        return flows.run(self._search(namespace_prefix, query, filter, limit, offset, refresh_ttl))

    def list_namespaces(
        self,
        *,
        prefix: Sequence[str] | None = None,
        suffix: Sequence[str] | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """Namespaces that hold items, sorted and cut to `max_depth`. In a pattern, "*" is any one label."""
        _check_counts(limit=limit, offset=offset, max_depth=max_depth or 0)
        head, tail = checked(prefix or ()), checked(suffix or ())[::-1]
        paths = self.backend.paths(self._path(tuple(takewhile(lambda label: label != "*", head))))
        found = filter(None, map(self._namespace, paths))
        kept = {
            name[:max_depth] for name in found if starts_with(name, head) and starts_with(name[::-1], tail)
        }
        return sorted(kept)[offset : offset + limit]

    def under(self, prefix: Sequence[str]) -> Self:
        """A view whose namespaces are all below `prefix`, which it neither shows nor lets anyone leave."""
        if not checked(prefix):
            raise ConfigError("A view needs a prefix of at least one label.")
        view = copy(self)
        view._root = (*self._root, *prefix)
        return view

    def with_backend(self, backend: StoreBackend) -> Self:
        """A store with this one's index and times to live, which keeps its items in another back end."""
        moved = copy(self)
        moved.backend = backend
        return moved

    def sweep_ttl(self) -> int:
        """Free the space of expired items now, and count them. Writes also do this, once a minute."""
        return self.backend.sweep()

    def close(self) -> None:
        """Give up the connections. Closing a view leaves its store open."""
        if not self._root:
            self.backend.close()

    async def aput(
        self, namespace: Sequence[str], key: str, value: Any, index: Fields = None, *, ttl: Minutes = ...
    ) -> None:
        await flows.arun(self._put(namespace, key, value, index, ttl))

    async def aget(
        self, namespace: Sequence[str], key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        return await flows.arun(_io(lambda: self.get(namespace, key, refresh_ttl=refresh_ttl)))

    async def adelete(self, namespace: Sequence[str], key: str) -> None:
        await flows.arun(_io(lambda: self.delete(namespace, key)))

    async def asearch(
        self,
        namespace_prefix: Sequence[str] = (),
        *,
        query: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        return await flows.arun(self._search(namespace_prefix, query, filter, limit, offset, refresh_ttl))

    async def alist_namespaces(
        self,
        *,
        prefix: Sequence[str] | None = None,
        suffix: Sequence[str] | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        listing = partial(
            self.list_namespaces,
            prefix=prefix,
            suffix=suffix,
            max_depth=max_depth,
            limit=limit,
            offset=offset,
        )
        return await flows.arun(_io(listing))

    async def aclose(self) -> None:
        await flows.arun(_io(self.close))

    @classmethod
    def from_conn_string(cls, *args: Any, **kwargs: Any) -> Self:
        """The constructor, under the name that ported code uses."""
        return cls(*args, **kwargs)

    def setup(self) -> Awaitable[None]:
        """Nothing to do: a store is ready on construction. Ported code may call or await this."""
        return _Ready()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _put(self, namespace: Sequence[str], key: str, value: Any, index: Fields, ttl: Minutes) -> Flow[None]:
        path, key = self._address(namespace, key)
        if not namespace:
            raise ConfigError("An item needs a namespace of at least one label, such as ('memories',).")
        if len((path + key).encode()) > MAX_ADDRESS_BYTES:
            raise ConfigError(
                f"A namespace and key may take {MAX_ADDRESS_BYTES} bytes together. Shorten them."
            )
        if value is None:
            yield IO(self.backend.delete, path, key)
            return
        text = _to_json(encode(value, f"the item {key!r}"))
        seconds = self._default_ttl if ttl is ... else _seconds(ttl)
        parts = self._index.parts(value, index)
        dims, vectors = yield from self._index.embed_parts(parts)

        def write() -> None:
            words, now = indexed_words(texts_in(parts)), time()
            expires_at = None if seconds is None else now + seconds
            self.backend.put(
                StoredItem(path, key, text, now, now, seconds, expires_at, None, dims, vectors, words)
            )

        yield IO(write)

    def _search(
        self,
        prefix: Sequence[str],
        query: str | None,
        conditions: Mapping[str, Any] | None,
        limit: int,
        offset: int,
        refresh_ttl: bool | None,
    ) -> Flow[list[SearchItem]]:
        _check_counts(limit=limit, offset=offset)
        if not isinstance(query, str | None):
            raise ConfigError(f"A query is a string, not a {type(query).__name__}.")
        path, passes = self._path(prefix), compile_filter(conditions or {})
        vector: Vector = ()
        if not (query and query.strip()):
            query = None
        elif self._index.embedder is not None:
            vector = yield from self._index.embed_query(query)

        def find() -> list[SearchItem]:
            strings = islice(required_strings(conditions or {}), _MAX_REQUIRED_STRINGS)
            select = partial(
                self.backend.select,
                path,
                containing=[_to_json(string) for string in strings],
                vectors=bool(vector),
                limit=None if conditions or vector else offset + limit,
            )
            rows: Iterable[StoredItem] = (
                self._by_words(select, query) if query and not vector else select(words=())
            )
            if vector:
                rows = _nearest_first(vector, rows)
            if conditions:
                rows = (row for row in rows if passes(_value(row)))
            page = list(islice(rows, min(offset, maxsize), min(offset + limit, maxsize)))
            self._refresh(page, refresh_ttl)
            return [SearchItem(*self._item_fields(row), row.score) for row in page]

        return (yield from _io(find))

    def _by_words(self, select: Callable[..., list[StoredItem]], query: str) -> Iterator[StoredItem]:
        """The items that match and then perhaps the others. Those are read only if wanted."""
        words = query_words(query)
        matches = select(words=words) if words else []
        yield from matches
        if self.gives_unmatched and not self._index.is_configured:
            matched = {(row.path, row.key) for row in matches}
            yield from (row for row in select(words=()) if (row.path, row.key) not in matched)

    def _path(self, namespace: Sequence[str]) -> str:
        return to_path(self._root + checked(namespace))

    def _namespace(self, path: str) -> Namespace:
        return from_path(path)[len(self._root) :]

    def _address(self, namespace: Sequence[str], key: object) -> tuple[str, str]:
        check_text(str(key), "key")
        return self._path(namespace), str(key)

    def _item_fields(self, row: StoredItem) -> tuple[Namespace, str, Any, datetime, datetime]:
        created, updated = (datetime.fromtimestamp(at, UTC) for at in (row.created_at, row.updated_at))
        return self._namespace(row.path), row.key, _value(row), created, updated

    def _refresh(self, rows: Sequence[StoredItem], wanted: bool | None) -> None:
        expiring = [row for row in rows if row.ttl is not None]
        if expiring and (self._refresh_on_read if wanted is None else wanted):
            self.backend.refresh(expiring)


class _Ready:
    """Unlike a coroutine, this does not warn if it is never awaited."""

    def __await__(self) -> Flow[None]:
        yield from ()


def _io(function: Callable[[], T]) -> Flow[T]:
    result: T = yield IO(function)
    return result


def _value(row: StoredItem) -> Any:
    try:
        return Decoder(lenient=True).decode(json.loads(row.value))
    except ValueError as error:
        raise StorageError(f"The stored item {row.key!r} is corrupt. Delete it or put it again.") from error


def _nearest_first(query: Vector, rows: Iterable[StoredItem]) -> list[StoredItem]:
    scored = []
    for row in rows:
        if row.dims not in (None, len(query)):
            raise ConfigError(
                f"The item {row.key!r} was embedded in {row.dims} dimensions and the query in {len(query)}. "
                "After changing the embedding model, put each item again."
            )
        scored.append(row._replace(score=similarity(query, row.vectors)) if row.vectors else row)
    return sorted(scored, key=lambda row: inf if row.score is None else -row.score)


def _seconds(minutes: object) -> float | None:
    if minutes is None:
        return None
    if not (isinstance(minutes, int | float) and 0 < minutes < inf):
        raise ConfigError(f"A ttl is a number of minutes above zero, or None, not {minutes!r}.")
    return minutes * 60.0


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not (isinstance(count, int) and count >= 0):
            raise ConfigError(f"{name} must be a whole number, zero or more, not {count!r}.")
