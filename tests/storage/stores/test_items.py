import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from treadle.errors import ConfigError, StorageError
from treadle.storage.savers import Record, open_saver
from treadle.storage.stores import BaseStore, InMemoryStore, open_store
from treadle.storage.stores import sqlite as sqlite_store

NS = ("users", "ada")


@dataclass
class Pet:
    name: str


def test_put_get_replace_delete(store):
    assert store.get(NS, "k") is None
    store.put(NS, "k", {"n": 1})
    first = store.get(NS, "k")
    assert (first.namespace, first.key, first.value) == (NS, "k", {"n": 1})
    assert abs(first.created_at - datetime.now(UTC)) < timedelta(minutes=1)
    store.put(list(NS), "k", {"m": 2})
    second = store.get(NS, "k")
    assert (second.value, second.created_at) == ({"m": 2}, first.created_at)
    assert second.updated_at > first.updated_at
    assert second.dict() == {
        "namespace": ["users", "ada"],
        "key": "k",
        "value": {"m": 2},
        "created_at": second.created_at.isoformat(),
        "updated_at": second.updated_at.isoformat(),
    }
    assert [item.dict() for item in store.search(NS)] == [{**second.dict(), "score": None}]
    assert len({first, first, *store.search(NS)}) == 2
    store.delete(NS, "k")
    store.delete(NS, "k")
    assert store.get(NS, "k") is None
    store.put(NS, 7, {})
    assert store.get(NS, "7").value == {}
    store.put(NS, 7, None)
    assert store.search(()) == []


def test_values_come_back_as_they_went_in(store):
    value = {
        "z": (1, {2}, b"\0\xff", 10**30, 1.0),
        "a": {1: date(2020, 1, 2), "$": Decimal("1.10")},
        "text": "nul \0 and \ud800 and 🧵 %s :key",
        "nul": "\0",
        "pet": Pet("Rex"),
    }
    store.put(NS, "k", value)
    store.get(NS, "k").value.clear()
    assert repr(store.get(NS, "k").value) == repr(value)


def test_an_unstorable_value_is_refused_and_the_old_one_stays(store):
    store.put(NS, "k", {"n": 1})
    with pytest.raises(StorageError, match=r"'k'.*register_type"):
        store.put(NS, "k", {"n": object()})
    assert store.get(NS, "k").value == {"n": 1}


def test_namespaces_never_run_into_each_other(store):
    labels = ["a", "A", "ab", "a/b", "a%2Fb", "a.b", "a0", "%", "_", "*", "'", "é", "🧵"]
    for label in labels:
        store.put((label,), "k", {"label": label})
    store.put(("a", "b"), "k", {"label": "nested"})
    for label in labels[1:]:
        assert [(item.namespace, item.value["label"]) for item in store.search((label,))] == [
            ((label,), label)
        ]
    assert [item.value["label"] for item in store.search(("a",))] == ["nested", "a"]


def test_list_namespaces(store):
    names = [("a", "b", "c"), ("a", "b", "d"), ("a", "x", "c"), ("ab",), ("b", "c")]
    for name in reversed(names):
        store.put(name, "1", {})
        store.put(name, "2", {})
    assert store.list_namespaces() == names
    assert store.list_namespaces(prefix=("a",)) == names[:3]
    assert store.list_namespaces(prefix=("a", "*", "c")) == [names[0], names[2]]
    assert store.list_namespaces(suffix=("b", "*")) == [*names[:2], names[4]]
    assert store.list_namespaces(prefix=("a",), suffix=("c",), max_depth=2) == [("a", "b"), ("a", "x")]
    assert store.list_namespaces(max_depth=1, offset=1, limit=1) == [("ab",)]


def test_a_view_cannot_leave_its_prefix(store):
    ada, star = store.under(("owners", "ada")), store.under(("owners",)).under(("*",))
    ada.put(("notes",), "k", {"text": "ada's tea"})
    store.put(("owners", "adam", "notes"), "k", {"text": "adam's tea"})
    assert store.get(("owners", "ada", "notes"), "k").value == {"text": "ada's tea"}
    assert [(item.namespace, item.value["text"]) for item in ada.search((), query="tea")] == [
        (("notes",), "ada's tea")
    ]
    assert ada.list_namespaces(prefix=("*",)) == [("notes",)]
    assert star.list_namespaces() == star.search(()) == []
    assert ada.get(("..", "adam", "notes"), "k") is None
    star.delete(("notes",), "k")
    ada.close()
    assert len(store.search(())) == 2


def test_async_twins(store):
    async def use():
        await store.setup()
        await asyncio.gather(*(store.aput(NS, f"k{n}", {"n": n, "text": "tea"}) for n in range(20)))
        assert (await store.aget(NS, "k3")).value["n"] == 3
        await store.adelete(NS, "k3")
        found = await store.asearch(NS, query="tea", filter={"n": {"$lt": 5}}, limit=20)
        assert {item.key for item in found} == {"k0", "k1", "k2", "k4"}
        assert await store.alist_namespaces(max_depth=1) == [("users",)]

    asyncio.run(use())


def test_rival_writers_leave_one_whole_item(store):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.put(NS, "k", {"text": f"word{n}"}), range(40)))
    [item] = store.search(NS)
    assert [n for n in range(40) if store.search(NS, query=f"word{n}")] == [int(item.value["text"][4:])]


def test_expired_items_vanish_and_are_swept(make_store):
    store = make_store(ttl={"default_ttl": 0.0005})
    store.put(("kept",), "for ever", {"text": "tea"}, ttl=None)
    store.put(("kept",), "for an hour", {"text": "tea"}, ttl=60)
    store.put(("gone",), "a", {"text": "tea"})
    store.put(("gone",), "b", {"text": "tea"})
    time.sleep(0.06)
    assert store.get(("gone",), "a") is None
    assert len(store.search(())) == len(store.search((), query="tea")) == 2
    assert store.list_namespaces() == [("kept",)]
    store.put(("gone",), "b", {}, ttl=None)
    reborn = store.get(("gone",), "b")
    assert reborn.created_at == reborn.updated_at
    assert (store.sweep_ttl(), store.sweep_ttl()) == (1, 0)


def test_reading_an_item_renews_its_life(store):
    def expiry():
        return store.backend.execute("SELECT expires_at FROM treadle_items", {})[0][0]

    store.put(NS, "k", {}, ttl=1)
    for read in (lambda **how: store.get(NS, "k", **how), lambda **how: store.search(NS, **how)):
        before = expiry()
        read(refresh_ttl=False)
        assert expiry() == before
        read()
        assert before < expiry() < before + 30


def test_renewal_can_be_off_by_default(monkeypatch):
    store = InMemoryStore(ttl={"refresh_on_read": False})
    monkeypatch.setattr(sqlite_store, "time", lambda: now)
    now = 0
    store.put(NS, "a", {}, ttl=1.5)
    store.put(NS, "b", {}, ttl=1.5)
    now = 60
    assert store.get(NS, "a")
    assert store.get(NS, "b", refresh_ttl=True)
    now = 120
    assert [item.key for item in store.search(NS)] == ["b"]


def test_items_outlast_the_store_and_share_a_database_with_threads(db):
    with open_store(db) as store, open_saver(db) as saver:
        store.put(NS, "k", {"text": "tea"})
        saver.release(saver.acquire("t"), "idle", [Record(1, "", b"")])
    with pytest.raises(StorageError, match="closed"):
        store.get(NS, "k")
    with open_saver(db) as saver, open_store(db) as store:
        assert store.search(NS, query="tea")[0].key == "k"
        assert len(saver.read("t")) == 1


def test_a_corrupt_item_is_named_and_others_stay_readable(store):
    store.put(NS, "bad", {})
    store.put(NS, "good", {})
    store.backend.execute("UPDATE treadle_items SET value = '{' WHERE key = 'bad'", {})
    with pytest.raises(StorageError, match="'bad' is corrupt"):
        store.get(NS, "bad")
    assert store.get(NS, "good").value == {}


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda store: store.put("users", "k", {}), "tuple of strings"),
        (lambda store: store.put((), "k", {}), "at least one label"),
        (lambda store: store.put(("users", None), "k", {}), "non-empty string"),
        (lambda store: store.search(("",)), "non-empty string"),
        (lambda store: store.get(("a\0",), "k"), "NUL"),
        (lambda store: store.put(NS, "\ud800", {}), "surrogate"),
        (lambda store: store.put(NS, "k" * 2000, {}), "2000 bytes"),
        (lambda store: store.put(NS, "k", {}, ttl=-1), "minutes above zero"),
        (lambda store: store.put(NS, "k", {}, index="text"), "list of paths"),
        (lambda store: store.put(NS, "k", {}, index=["a[b"]), "list of paths"),
        (lambda store: store.search(NS, limit=-1), "limit must be"),
        (lambda store: store.search(NS, query=["tea"]), "is a string"),
        (lambda store: store.search(NS, filter="n > 1"), "is a dict"),
        (lambda store: store.search(NS, filter={"n": {"$gtee": 1}}), "Did you mean '.gte'"),
        (lambda store: store.search(NS, filter={"n": {"$in": "ab"}}), "list of values"),
        (lambda store: store.under(()), "at least one label"),
        (lambda store: InMemoryStore(index={"feilds": []}), "Did you mean 'fields'"),
        (lambda store: InMemoryStore(index={"embed": "openai:small"}), "must be a function"),
        (lambda store: InMemoryStore(ttl=5), "takes a dict"),
        (lambda store: BaseStore({}), "takes a StoreBackend"),
    ],
)
def test_misuse_gets_advice(misuse, advice):
    with InMemoryStore() as store, pytest.raises(ConfigError, match=advice):
        misuse(store)
