"""Tests that every store must pass. To run them on your back end with pytest:

class TestMyBackend(StoreConformance):
    @pytest.fixture
    def backend(self):
        return MyBackend(...)
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from time import sleep

from treadle.storage.stores.backend import StoreBackend
from treadle.storage.stores.base import BaseStore
from treadle.storage.stores.items import Item

_NOTES = ("notes",)
_TICK = 0.02
"""Long enough for any clock to move."""


def _keys(items: Iterable[Item]) -> list[str]:
    return [item.key for item in items]


def _item(store: BaseStore, key: str) -> Item:
    item = store.get(_NOTES, key)
    assert item is not None, f"the item {key!r} should exist"
    return item


def _fill(store: BaseStore, **texts: str) -> None:
    for key, text in texts.items():
        store.put(_NOTES, key, {"text": text})
        sleep(_TICK)


def _expiry(backend: StoreBackend, key: str) -> float | None:
    stored = backend.get("/notes/", key)
    assert stored is not None, f"the item {key!r} should exist"
    return stored.expires_at


class StoreConformance:
    """Subclass this under a name that pytest collects, and give it a `backend` fixture that starts empty."""

    def test_an_item_is_added_replaced_and_deleted(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)
        assert store.get(_NOTES, "k") is None
        _fill(store, k="first", other="other")
        first = _item(store, "k")
        assert abs(first.created_at - datetime.now(UTC)) < timedelta(minutes=5)
        _fill(store, k="second")
        second = _item(store, "k")
        assert (second.value, second.created_at) == ({"text": "second"}, first.created_at)
        assert second.updated_at > first.updated_at
        for _ in range(2):
            store.delete(_NOTES, "k")
        assert store.get(_NOTES, "k") is None
        assert _keys(store.search(())) == ["other"]

    def test_a_value_comes_back_exactly(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)
        value = {"z": (10**30, 1.0, b"\0\xff"), "a": date(2020, 1, 2), "text": "\0 🧵 %s :key '" * 20_000}
        store.put(_NOTES, "k", value)
        assert repr(_item(store, "k").value) == repr(value)

    def test_namespaces_and_keys_never_run_into_each_other(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)
        names = ["a", "A", "a ", "ab", "a/b", "a%2Fb", "a0", "%", "_", "*", "?", "[a]", "'", "\\", "é", "🧵"]
        for name in names:
            store.put((name,), "k", {"name": name})
            store.put(("keys",), name, {"name": name})
        store.put(("keys", "a"), "b", {"name": "nested"})
        for name in names:
            assert [item.value["name"] for item in store.search((name,))] == [name]
            assert getattr(store.get(("keys",), name), "value", None) == {"name": name}
        assert len(store.search(("keys",), limit=100)) == len(names) + 1
        assert store.list_namespaces() == sorted([*zip(names), ("keys",), ("keys", "a")])
        assert store.list_namespaces(prefix=("keys",)) == [("keys",), ("keys", "a")]

    def test_a_search_lists_the_newest_first_and_filters_before_it_pages(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)
        _fill(store, a="tea", b="tea", c="milk", d="milk")
        _fill(store, a="tea")
        assert _keys(store.search(_NOTES)) == ["a", "d", "c", "b"]
        assert _keys(store.search(_NOTES, offset=1, limit=2)) == ["d", "c"]
        assert _keys(store.search(_NOTES, filter={"text": "tea"}, offset=1, limit=1)) == ["b"]
        assert store.search(_NOTES, limit=0) == []

    def test_a_query_puts_the_best_matches_first(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)
        _fill(store, both="Green tea", one="Green door", old="Green tea", cat="A cat", dog="A dog")
        _fill(store, old="Black coffee")
        found = store.search(_NOTES, query="green TEA")
        assert _keys(found) == ["both", "one"]
        assert all(item.score for item in found)
        assert _keys(store.search(_NOTES, query="green tea", offset=1, limit=2)) == ["one"]

    def test_embeddings_are_kept_and_replaced(self, backend: StoreBackend) -> None:
        def embed(texts: list[str]) -> list[list[int]]:
            return [[text.count("tea"), text.count("cat")] for text in texts]

        store = BaseStore(backend, index={"embed": embed})
        _fill(store, tea="tea", mixed="tea cat", cat="cat")
        assert _keys(store.search(_NOTES, query="tea")) == ["tea", "mixed", "cat"]
        store.put(_NOTES, "tea", {"text": "tea"}, index=False)
        assert _keys(store.search(_NOTES, query="tea")) == ["mixed", "cat", "tea"]

    def test_an_expired_item_is_absent(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)
        store.put(("kept",), "k", {"text": "tea"}, ttl=60)
        store.put(_NOTES, "k", {"text": "tea"}, ttl=_TICK / 60)
        sleep(3 * _TICK)
        assert store.list_namespaces() == [("kept",)]
        assert store.search(_NOTES) == store.search(_NOTES, query="tea") == []
        assert store.get(_NOTES, "k") is None
        _fill(store, k="again")
        store.sweep_ttl()
        assert _item(store, "k").created_at == _item(store, "k").updated_at
        assert len(store.search(())) == 2

    def test_reading_an_item_renews_its_life_and_nothing_else(self, backend: StoreBackend) -> None:
        store = BaseStore(backend, ttl={"default_ttl": 60})
        _fill(store, read="tea", unread="tea")
        read, unread, item = _expiry(backend, "read"), _expiry(backend, "unread"), _item(store, "read")
        assert 0 < (_expiry(backend, "read") or 0) - (read or 0) < 600
        assert (_expiry(backend, "unread"), _item(store, "read")) == (unread, item)

    def test_a_late_refresh_undoes_no_write(self, backend: StoreBackend) -> None:
        store = BaseStore(backend, ttl={"default_ttl": 60})
        _fill(store, replaced="old", deleted="old")
        stale = list(backend.scan("/notes/"))
        store.put(_NOTES, "replaced", {"text": "new"}, ttl=None)
        store.delete(_NOTES, "deleted")
        backend.refresh(stale)
        assert [item.value for item in store.search(_NOTES)] == [{"text": "new"}]
        assert _expiry(backend, "replaced") is None

    def test_rivals_lose_nothing(self, backend: StoreBackend) -> None:
        store = BaseStore(backend)

        def use(number: int) -> None:
            store.put(_NOTES, str(number), {"n": number})
            store.put(_NOTES, "shared", {"n": number})
            assert str(number) in _keys(store.search(_NOTES, limit=100))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(use, range(24)))
        assert len(store.search(_NOTES, limit=100)) == 25
