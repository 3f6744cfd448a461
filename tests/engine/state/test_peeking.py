"""A node that only peeks at a long list does not pay for all of it, and cannot tell."""

import asyncio
import copy
import operator
import threading
from collections.abc import Mapping
from typing import Annotated, TypedDict

import orjson
import pytest

from treadle import START, Send, StateGraph
from treadle.engine.program.state import isolated, lending, lent, owned, spares


@pytest.fixture(autouse=True)
def empty_shelf():
    spares.shelf.clear()


def make(length):
    rows = [{"n": [n]} for n in range(length)]
    return {
        "i": 3,
        "items": rows,
        "by_id": {str(n): {"n": [n]} for n in range(length)},
        "in": {"items": rows},
    }


def by_variable(state):
    items = state["items"]
    place = state["i"]
    if not items or len(items) < 3:
        return None
    items[place]["n"].append("x")
    return items[-1], items[place], items[-2:]


def by_get(state):
    items = state.get("items", [])
    return items[state.get("i")]


PEEKS = [
    lambda state: state["items"][-1],
    lambda state: state["items"][state["i"] + 1]["n"].append("x"),
    lambda state: state["items"][len(state["items"]) - 1],
    lambda state: state["items"][-3:][0].clear(),
    lambda state: state["items"][3] is state["items"][3 - len(state["items"])],
    lambda state: len(state["by_id"]),
    lambda state: 1 if state["items"] else 0,
    lambda state: state["by_id"][str(state["i"])]["n"].pop(),
    lambda state: state["by_id"].get("4").clear(),
    lambda state: state["by_id"].get("none", 5),
    lambda state: state["in"]["items"][5].update(more=1),
    lambda state: (isinstance(state, list), isinstance(state, Mapping)),
    by_variable,
    by_get,
]


def kept_and_returned(state):
    items = state["items"]
    items[0]["n"].append("x")
    return items


def in_closure(state):
    items = state["items"]
    return (lambda: items)()


def by_name(state):
    items = state["items"]
    return items[0], locals()["items"]


def assigned(state):
    state["items"][0] = "new"
    state["items"][1]["n"] += [1]
    del state["items"][2]
    return state["items"]


def extended(state):
    mine = kept = []
    mine += state["items"]
    return kept


HOLDS = [
    lambda state: state["items"],
    lambda state: [state["items"]][0],
    lambda state: (state["items"], 0)[0],
    lambda state: (state["items"] or [])[:],
    lambda state: (state["items"] + [1])[1:],
    lambda state: state["items"][1:],
    lambda state: max(state["items"], [], key=len),
    lambda state: operator.getitem(state, "items"),
    lambda state: next(map(state.get, ["items"])),
    lambda state: {}.get("none", state["items"]),
    lambda state: (items := state["items"])[0] and items,
    lambda state: state["items"] if state["i"] else state["by_id"][0],
    lambda state: state["in"]["items"],
    lambda state: state["by_id"].copy(),
    lambda state: {**state},
    kept_and_returned,
    in_closure,
    by_name,
    assigned,
    extended,
]


@pytest.mark.parametrize("peek", PEEKS)
def test_a_peek_copies_only_what_it_sees(peek):
    original = owned(make(200))
    for _ in range(20):  # Python rewrites the instructions of code that has run a few times.
        state = lent(original)
        found = peek(state)
        assert not spares.shelf.samples
    plain = orjson.loads(orjson.dumps(make(200)))
    assert found == peek(plain)
    assert orjson.dumps(state) == orjson.dumps(plain) and original == make(200)


@pytest.mark.parametrize("length", [200, 520])
def test_what_is_got_hold_of_is_plain_and_has_what_was_changed_by_peeks(length):
    original, stored = owned(make(length)), orjson.dumps(make(length))
    for place, hold in enumerate(HOLDS):
        state, plain = lent(original), orjson.loads(stored)
        for peek in PEEKS[place % 3 :: 3]:
            assert peek(state) == peek(plain)
        found = hold(state)
        assert orjson.dumps(found, option=orjson.OPT_PASSTHROUGH_SUBCLASS) == orjson.dumps(hold(plain))
        assert owned(state) == plain == state
    assert original == make(length)


def test_a_copy_of_the_state_shares_its_items_as_a_plain_ones_does():
    state = lent(owned(make(520)))
    other, first = state.copy(), state["items"][0]
    other["items"][1].clear()
    assert other["items"][0] is first and state["items"] is other["items"]
    assert isolated(state)["items"][1] == copy.deepcopy(other)["items"][1] == {}


@pytest.mark.parametrize(
    ("peek", "error"),
    [
        (lambda state: state["items"][999], IndexError),
        (lambda state: state["items"]["a"], TypeError),
        (lambda state: state["items"].get(0), AttributeError),
        (lambda state: state["by_id"]["none"], KeyError),
    ],
)
def test_a_bad_peek_fails_as_it_would_on_a_plain_value(peek, error):
    with pytest.raises(error) as expected:
        peek(make(200))
    with pytest.raises(error) as raised:
        peek(lent(make(200)))
    assert raised.value.args == expected.value.args


def test_a_variable_that_is_found_by_its_name_holds_a_plain_value():
    pandas = pytest.importorskip("pandas")

    def node(state):
        ids = state["ids"]
        return pandas.DataFrame({"id": [1, 500]}).query("id == @ids") if ids else None

    assert node(lent({"ids": [*range(300)]}))["id"].tolist() == [1]


@pytest.mark.parametrize("read", [lambda state: state["items"], lambda state: state.values()])
def test_a_key_that_one_thread_sets_stays_set_though_another_was_copying_it(read, monkeypatch):
    state, plain_copy = lent(owned(make(200))), lending.plain_copy

    def slow_copy(value):
        setter = threading.Thread(target=state.update, kwargs={"items": ["new"]})
        setter.start()
        setter.join()
        monkeypatch.undo()
        return plain_copy(value)

    monkeypatch.setattr(lending, "plain_copy", slow_copy)
    read(state)
    assert state["items"] == ["new"]


class Done(TypedDict):
    done: Annotated[list, operator.add]


class Batch(Done):
    items: list
    i: int


@pytest.mark.parametrize("is_nested", [False, True])
def test_sends_of_the_whole_state_copy_its_list_once(is_nested):
    async def work(state):
        items = state["items"]
        await asyncio.sleep(0)
        return {"done": items[state["i"]]["n"]}

    def fan_out(state):
        sends = [Send("work", {**state, "i": i}) for i in range(20)]
        spares.shelf.clear()
        return sends

    child = StateGraph(Batch, output_schema=Done).add_node(work).add_entry("work").compile()
    builder = StateGraph(Batch, output_schema=Done).add_node("work", child if is_nested else work)
    graph = builder.add_conditional_edges(START, fan_out).compile()
    assert asyncio.run(graph.ainvoke({"items": make(200)["items"]})) == {"done": [*range(20)]}
    assert not spares.shelf.samples
