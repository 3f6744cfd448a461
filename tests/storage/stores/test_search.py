import asyncio
import random
from dataclasses import dataclass
from datetime import date

import pytest

from treadle.errors import ConfigError
from treadle.storage.stores import InMemoryStore, open_store

NS = ("notes",)


@dataclass
class Owner:
    name: str


def keys(items):
    return [item.key for item in items]


def fill(store, **texts):
    for key, text in texts.items():
        store.put(NS, key, {"text": text})


def embed(texts):
    return [[text.count(word) for word in ("tea", "cat", "rain")] for text in texts]


def test_without_a_query_the_newest_come_first(store):
    for n in range(12):
        store.put(NS, str(n), {"n": n})
    store.put(NS, "0", {"n": 0})
    assert keys(store.search(NS)) == keys(store.search(NS, query=" ")) == ["0", *map(str, range(11, 2, -1))]
    assert keys(store.search(NS, offset=10, limit=10**30)) == ["2", "1"]
    assert keys(store.search(NS, filter={"n": {"$lt": 5}}, offset=1, limit=2)) == ["4", "3"]
    assert store.search(NS, limit=0) == []


def test_filters(store):
    store.put(NS, "a", {"n": 1, "kind": 'te"a', "at": {"city": "Oslo", "floor": 2}, "on": date(2020, 1, 1)})
    store.put(NS, "b", {"n": 2.5, "kind": "é\n", "at": {"city": "Rome"}, "tags": ["x"], "on": "2021-05"})
    store.put(NS, "c", {"n": "10", "about": 'te"a', "owner": Owner("Ada"), "at.city": "literal"})
    cases = [
        ({}, "abc"),
        ({"n": 1.0}, "a"),
        ({"kind": 'te"a'}, "a"),
        ({"kind": {"$eq": "é\n"}}, "b"),
        ({"kind": {"$ne": 'te"a'}}, "bc"),
        ({"kind": None}, "c"),
        ({"kind": "\0\ud800"}, ""),
        ({"n": {"$gt": 1}}, "bc"),
        ({"n": {"$gte": 1, "$lt": 2.5}}, "a"),
        ({"n": {"$lte": 2.5}, "at": {"city": "Rome"}}, "b"),
        ({"n": {"$in": [1, "10"]}}, "ac"),
        ({"n": {"$nin": [1, "10"]}}, "b"),
        ({"at": {"floor": {"$gt": 1}}}, "a"),
        ({"at": {"$eq": {"city": "Oslo"}}}, ""),
        ({"at.city": "Oslo"}, "a"),
        ({"at.city": "literal"}, "c"),
        ({"tags": ["x"]}, "b"),
        ({"tags": "x"}, ""),
        ({"on": {"$lt": date(2021, 1, 1)}}, "a"),
        ({"on": {"$gte": "2021"}}, "b"),
        ({"owner": {"name": "Ada"}}, "c"),
        ({"') OR 1=1 --": 1}, ""),
    ]
    for conditions, expected in cases:
        assert "".join(sorted(keys(store.search(NS, filter=conditions)))) == expected, conditions


def test_a_question_finds_items_with_any_of_its_words_best_first(store):
    fill(
        store, both="Ada drinks green tea", one="The green door is hers", no="What is the time?", cat="A cat"
    )
    fill(store, dog="A dog", bird="A bird")
    store.put(("other",), "elsewhere", {"text": "green tea"})
    found = store.search(NS, query="What is the green thing that she was drinking?")
    assert keys(found) == ["both", "one"]
    assert found[0].score > found[1].score > 0
    assert keys(store.search(NS, query="green tea", offset=1)) == ["one"]
    assert keys(store.search(NS, query="green", filter={"text": {"$gt": "B"}})) == ["one"]
    assert keys(store.search(NS, query="what")) == ["no"]
    assert store.search(NS, query="text") == store.search(NS, query="?!") == []


def test_a_store_that_gives_unmatched_items_ranks_and_leaves_nothing_out(store):
    store.gives_unmatched = True
    fill(store, tea="Drinks tea", a="Lives in Oslo", b="Has a dog", c="Has a cat")
    store.put(("other",), "elsewhere", {"text": "tea"})
    assert (
        keys(store.search(NS, query="Hello!")) == keys(store.search(NS, query="?!")) == ["c", "b", "a", "tea"]
    )
    pages = [keys(store.search(NS, query="drinking cats", offset=offset, limit=1)) for offset in range(5)]
    assert sorted(pages[:2]) + pages[2:] == [["c"], ["tea"], ["b"], ["a"], []]
    found = store.search(NS, query="tea", filter={"text": {"$lt": "I"}})
    assert [(item.key, item.score is None) for item in found] == [("tea", False), ("c", True), ("b", True)]


def test_words_are_found_however_they_are_written(store):
    fill(
        store,
        cafe="Café Straße",
        mail="ada@example.com/x_y",
        ja="私は緑茶が好きです",
        ru="Чай",
        hi="मुझे चाय पसंद है",
    )
    store.put(NS, "deep", {"list": [{"room": 4711}, (Owner("Grace"),)]})
    queries = {"CAFE": "cafe", "strasse": "cafe", "example": "mail", "緑茶": "ja", "茶": "ja", "чай": "ru"}
    for query, key in {**queries, "चाय": "hi", "4711": "deep", "grace": "deep"}.items():
        assert keys(store.search(NS, query=query)) == [key], query
    assert store.search(NS, query="tuple object Owner") == []


def test_any_text_is_a_safe_query(store):
    fill(store, tea="tea")
    pieces = [
        *"\"'\\()*:^&|!<>-+{}%_;\0\ud800ำ्ー²",
        " AND ",
        " NOT ",
        "NEAR(",
        "words:",
        "é",
        "中",
        "x" * 3000,
    ]
    chance = random.Random(4)
    for _ in range(60):
        noise = "".join(chance.choices(pieces, k=6))
        assert keys(store.search(NS, query=f"{noise} tea {noise}")) == ["tea"], noise


def test_a_huge_item_and_a_huge_query(store):
    text = " ".join(f"w{n:x}" for n in range(200_000))
    fill(store, huge=text)
    assert [item.value["text"] for item in store.search(NS, query=text)] == [text]


def test_the_index_follows_changes(store):
    fill(store, a="tea", b="tea")
    fill(store, a="coffee")
    store.delete(NS, "b")
    fill(store, c="milk")
    assert store.search(NS, query="tea") == []
    assert keys(store.search(NS, query="coffee")) == ["a"]


def test_fields_choose_what_is_searched(make_store):
    store = make_store(index={"fields": ["title"]})
    value = {"title": "tea", "body": "cat"}
    store.put(NS, "default", value)
    store.put(NS, "body", value, index=["body"])
    store.put(NS, "none", value, index=False)
    assert keys(store.search(NS, query="tea")) == ["default"]
    assert keys(store.search(NS, query="cat")) == ["body"]


@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("$", ['{"at": {"a": "é", "b": 2}, "list": [{"x": "p"}, {"x": "q"}]}']),
        ("at.a", ["é"]),
        ("at.*", ["2", "é"]),
        ("list[*].x", ["p", "q"]),
        ("list[-1].x", ["q"]),
        ("{at.a, list[0].x}", ["é", "p"]),
        ("list[2].x", []),
        ("missing.a", []),
    ],
)
def test_paths_select_the_texts_to_embed(path, texts):
    seen = []
    with InMemoryStore(
        index={"embed": lambda batch: seen.extend(batch) or embed(batch), "fields": [path]}
    ) as store:
        store.put(NS, "k", {"list": [{"x": "p"}, {"x": "q"}], "at": {"b": 2, "a": "é"}})
    assert seen == texts


def test_semantic_search_ranks_by_cosine(make_store):
    store = make_store(index={"embed": embed, "dims": 3, "fields": ["text", "also"]})
    fill(store, mixed="tea tea tea cat cat cat cat", zero="nothing")
    store.put(NS, "best field", {"text": "rain", "also": "tea tea"})
    store.put(NS, "unindexed", {"text": "tea"}, index=False)
    found = store.search(NS, query="tea")
    assert keys(found) == ["best field", "mixed", "zero", "unindexed"]
    assert [item.score for item in found] == [pytest.approx(1), pytest.approx(0.6), 0, None]
    assert keys(store.search(NS, query="tea", filter={"also": None}, limit=1)) == ["mixed"]


async def embed_async(texts):
    await asyncio.sleep(0)
    return embed(texts)


class Documents:
    embed_documents = staticmethod(embed)


class Asymmetric(Documents):
    aembed_documents = staticmethod(embed_async)

    def embed_query(self, text):
        return embed([text.replace("kitten", "cat")])[0]


@pytest.mark.parametrize(
    ("embedder", "query"),
    [(embed, "cat"), (embed_async, "cat"), (Documents(), "cat"), (Asymmetric(), "kitten")],
)
def test_each_kind_of_embedder_works_for_both_kinds_of_caller(embedder, query):
    with InMemoryStore(index={"embed": embedder}) as store:
        store.put(NS, "cat", {"text": "cat"})
        asyncio.run(store.aput(NS, "tea", {"text": "tea"}))
        assert keys(store.search(NS, query=query)) == ["cat", "tea"]
        assert keys(asyncio.run(store.asearch(NS, query=query))) == ["cat", "tea"]


def test_langchains_embeddings_are_an_index():
    class Counts(pytest.importorskip("langchain_core.embeddings").Embeddings):
        embed_documents = staticmethod(embed)
        embed_query = Asymmetric.embed_query

    test_each_kind_of_embedder_works_for_both_kinds_of_caller(Counts(), "kitten")


@pytest.mark.parametrize("reply", [[], [1, 2, 3], [[1, 2]], [[1, 2, float("nan")]], None])
def test_a_bad_embedding_stores_nothing(reply):
    with InMemoryStore(index={"embed": lambda texts: reply, "dims": 3}) as store:
        with pytest.raises(ConfigError, match="embed"):
            fill(store, a="tea")
        assert store.search(NS) == []


def test_a_changed_embedding_model_is_noticed(db):
    with open_store(db, index={"embed": embed}) as store:
        fill(store, a="tea")
    with open_store(db, index={"embed": lambda texts: [[1.0]]}) as store:
        with pytest.raises(ConfigError, match="put each item again"):
            store.search(NS, query="tea")
        fill(store, a="tea")
        assert keys(store.search(NS, query="tea")) == ["a"]
