"""The delta log: exact, linear in size, and clear about damage."""

import json
import operator
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from itertools import count
from typing import Annotated, Any, TypedDict

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from treadle import (
    END,
    START,
    AIMessage,
    Command,
    ConfigError,
    InMemorySaver,
    MessagesState,
    Send,
    StateGraph,
    StorageError,
    interrupt,
    register_type,
)
from treadle.storage.codec import trees as codec
from treadle.storage.log.backend import Record
from treadle.storage.log.reader import Log
from treadle.storage.log.references import References

THREAD = {"configurable": {"thread_id": "t"}}


class Pair(TypedDict, total=False):
    a: Any
    b: Any


atoms = st.sampled_from([0, 1, 1.0, True, None, "", "x" * 70, "x" * 80, (1,)])
keys = st.sampled_from(["a", "b", "$", "v"])
trees = st.recursive(
    atoms, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(keys, inner), max_leaves=12
)
changes = st.sampled_from(
    [
        lambda old, other, new: new,
        lambda old, other, new: other,
        lambda old, other, new: [*old, new] if type(old) is list else [old, new, 1, 2],
        lambda old, other, new: [new, *old[1:], *old[:1]] if type(old) is list else old,
        lambda old, other, new: [*other, new] if type(other) is list else {"a": other},
        lambda old, other, new: {**old, "b": new} if type(old) is dict else {"a": old},
        lambda old, other, new: dict(reversed(old.items())) if type(old) is dict else old,
    ]
)


@seed(1)
@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["ab", "ba"]), changes, trees), min_size=1, max_size=14))
def test_any_series_of_writes_reads_back_exactly(script):
    saver, steps, states, writes = InMemorySaver(), iter(script), [], []

    def change(state):
        (key, other), make, new = next(steps)
        writes.append({key: make(state.get(key), state.get(other), new)})
        states.append({**state, **writes[-1]})
        return writes[-1]

    graph = StateGraph(Pair).add_node(change).add_edge(START, "change").compile(saver)
    for _ in script:
        graph.invoke({}, THREAD)
    saver.thread_cache.forget("t")
    history = list(graph.get_state_history(THREAD))[::-1]
    assert repr([sorted(s.values.items()) for s in history[2::3]]) == repr(
        [sorted(s.items()) for s in states]
    )
    assert repr([s.tasks[0].result for s in history[1::3]]) == repr(writes)
    saver.prune(keep_last=4)
    assert repr(list(graph.get_state_history(THREAD))[:3]) == repr(history[::-1][:3])


def test_items_changed_in_place_and_returned_are_stored(saver):
    def tick(state):
        state["a"][0]["n"] += 1
        return {"a": state["a"]}

    graph = StateGraph(Pair).add_node(tick).add_edge(START, "tick").compile(saver)
    graph.invoke({"a": [{"n": 0}, 1, 2, 3]}, THREAD)["a"][0]["n"] = "changed by the caller"
    graph.invoke({}, THREAD)
    assert [s.values["a"][0]["n"] for s in graph.get_state_history(THREAD) if s.values] == [2, 1, 1, 1, 0]


def size(saver):
    return sum(len(record.body) + len(record.scope) for record in saver.read("t"))


def reply(state):
    return {"messages": AIMessage(f"{len(state['messages']):>500}")}


def chat():
    return StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")


class Plain(TypedDict):
    messages: list
    text: Annotated[str, operator.add]
    index: Annotated[dict, operator.or_]


def rewrite_all(state):
    turn = str(len(state["index"]))
    return {"messages": [*state["messages"], {"n": turn}], "text": "x" * 500, "index": {turn: turn * 9}}


def around(node, schema=MessagesState):
    return StateGraph(schema).add_node("inner", node).add_edge(START, "inner")


def called(state):
    return {
        "messages": chat()
        .compile()
        .invoke({"messages": ["first", *state["messages"], "last"]})["messages"][-1]
    }


SHAPES = {
    "chat": chat,
    "subgraph": lambda: around(chat().compile()),
    "called subgraph": lambda: around(called),
    "send": lambda: (
        StateGraph(MessagesState)
        .add_node("reply", lambda arg: reply({"messages": arg["history"]}))
        .add_conditional_edges(START, lambda state: [Send("reply", {"history": state["messages"]})])
    ),
    "whole state returned": lambda: around(
        lambda state: {"messages": [*state["messages"], AIMessage("y" * 500)]}
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_turn_adds_the_same_few_bytes_however_long_the_chat(shape):
    saver, sizes = InMemorySaver(), []
    graph = SHAPES[shape]().compile(saver)
    for turn in range(120):
        graph.invoke({"messages": f"{turn:<500}"}, THREAD)
        sizes.append(size(saver))
    assert sizes[-1] - sizes[-41] < 1.1 * (sizes[59] - sizes[19])
    assert sizes[-1] < (4.5 if shape == "called subgraph" else 3.3) * 120 * 1000


def test_growing_lists_strings_and_dicts_are_stored_as_their_growth():
    saver, sizes = InMemorySaver(), []
    graph = around(rewrite_all, Plain).compile(saver)
    for turn in range(120):
        graph.invoke({} if turn else {"messages": []}, THREAD)
        sizes.append(size(saver))
    assert sizes[-1] - sizes[-41] < 1.1 * (sizes[59] - sizes[19])


@dataclass(frozen=True)
class Draft:
    text: str
    version: int


@register_type
@dataclass(frozen=True)
class RegisteredDraft(Draft):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Draft("x" * 5000, n),
        lambda n: {"text": "x" * 5000, "version": n},
        lambda n: {**dict.fromkeys(map(str, range(500)), "short"), "version": n},
        lambda n: [*range(1000), n],
        lambda n: RegisteredDraft("x" * 5000, n),
        lambda n: AIMessage("x" * 5000 + "y" * n, id="1"),
        lambda n: [AIMessage("x" * 5000, id="1"), AIMessage("new", id=str(n))],
        lambda n: {"k" * 5000: 1, "version": n},
    ],
    ids=[
        "frozen object",
        "long text",
        "many keys",
        "many items",
        "registered",
        "message",
        "window",
        "long key",
    ],
)
def test_a_small_change_to_a_large_value_adds_few_bytes(make):
    saver, versions = InMemorySaver(), count()
    graph = around(lambda state: {"a": make(next(versions))}, Pair).compile(saver)
    graph.invoke({}, THREAD)
    before = size(saver)
    graph.invoke({}, THREAD)
    assert size(saver) - before < 700
    saver.thread_cache.forget("t")
    assert graph.get_state(THREAD).values == {"a": make(1)}


def test_node_names_of_other_string_classes_are_stored_as_text():
    class Name(str):
        pass

    builder = StateGraph(Pair).add_node(Name("one"), dict).add_node("two", dict).add_edge(START, "one")
    builder.add_conditional_edges("one", lambda state: Send(StrEnum("Step", "two").two, {"a": 1}))
    graph = builder.compile(InMemorySaver())
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"b": 2}, as_node=Name("one"))
    assert [s.next for s in graph.get_state_history(THREAD)] == [("two",), (), ("two",), ("one",), (START,)]


def test_a_long_name_is_not_taken_for_a_stored_text_that_equals_it():
    class Name(str):
        pass

    name = "a node with a long name " * 4
    builder = StateGraph(Pair).add_node(Name(name), lambda state: {"a": name}).add_node("two", dict)
    graph = builder.add_edge(START, Name(name)).add_edge(Name(name), "two").compile(saver := InMemorySaver())
    graph.invoke({"b": name}, THREAD)
    saver.thread_cache.forget("t")
    assert [s.next for s in graph.get_state_history(THREAD)] == [(), ("two",), (name,), (START,)]


def test_ctrl_c_while_a_record_is_written_stays_ctrl_c(monkeypatch):
    def interrupted(self, tree):
        raise KeyboardInterrupt

    graph = chat().compile(InMemorySaver())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(References, "__missing__", interrupted)
        graph.invoke({"messages": "lost"}, THREAD)
    assert len(graph.invoke({"messages": "hello"}, THREAD)["messages"]) == 2


def test_a_turn_encodes_no_old_message(monkeypatch):
    graph, counts = chat().compile(InMemorySaver()), []
    original = codec.Memo.keep  # Each message that is encoded comes this way.
    monkeypatch.setattr(codec.Memo, "keep", lambda *args: counts.append(1) or original(*args))
    per_turn = []
    for _ in range(50):
        counts.clear()
        graph.invoke({"messages": "hello"}, THREAD)
        per_turn.append(len(counts))
    assert per_turn[-1] == per_turn[5] > 0


def test_a_small_state_with_a_long_past_loads_from_a_recent_snapshot():
    saver = InMemorySaver()
    builder = around(lambda state: {"a": state["a"] + 1}, Pair)
    graph = builder.add_conditional_edges(
        "inner", lambda state: END if state["a"] == 3000 else "inner"
    ).compile(saver)
    graph.invoke({"a": 0}, THREAD)
    log = Log(saver, "t", "")
    assert log.state(log.latest("").seq) == {"a": 3000}
    assert len(log._entries) < 300


@pytest.mark.parametrize(
    "body", [b"{oops", b"[]", b"{}", b'{"step":1}', b'{"step":1,"parent":1,"delta":7}', None]
)
def test_a_damaged_thread_says_so_and_others_are_not_affected(saver, body):
    graph, other = chat().compile(saver), {"configurable": {"thread_id": "other"}}
    for config in (THREAD, other):
        graph.invoke({"messages": "hello"}, config)
    records = saver.read("t")[::-1]
    place = 1 if body is None else -1
    damaged = [r for r in records if r is not records[place]]
    if body is not None:
        damaged.append(Record(records[place].seq, "", body))
    lease = saver.acquire("t")
    saver.rewrite(lease, damaged)
    saver.release(lease, None)
    saver.thread_cache.forget("t")
    for read in (lambda: graph.get_state(THREAD), lambda: graph.invoke({"messages": "hi"}, THREAD)):
        with pytest.raises(StorageError, match="'t' is damaged"):
            read()
    assert len(graph.invoke({"messages": "hi"}, other)["messages"]) == 4
    saver.delete_thread("t")
    assert len(graph.invoke({"messages": "hi"}, THREAD)["messages"]) == 2


def test_a_garbled_field_name_or_a_lost_parent_is_damage():
    saver = InMemorySaver()
    graph = chat().compile(saver)
    for text in ("one", "two"):
        graph.invoke({"messages": text}, THREAD)
    records = saver.read("t")[::-1]
    cases = [(record, field, field.upper()) for record in records for field in json.loads(record.body)]
    assert {"delta", "next", "parent", "done"} < {field for _, field, _ in cases}
    for record, field, garbled in [*cases, *((record, "parent", None) for record in records[1:])]:
        body = json.loads(record.body)
        value = body.pop(field)
        damaged = record._replace(body=json.dumps(body | ({garbled: value} if garbled else {})).encode())
        lease = saver.acquire("t")
        saver.rewrite(lease, [damaged if each is record else each for each in records])
        saver.release(lease, None)
        saver.thread_cache.forget("t")
        with pytest.raises(StorageError, match="'t' is damaged"):
            graph.get_state(THREAD)


def test_prune_keeps_the_present_state_and_a_nested_question(saver, drive):
    def ask(state):
        is_asked = any(message.text == "ask" for message in state["messages"])
        return {"messages": AIMessage(interrupt("ok?"))} if is_asked else None

    child = chat().add_node(ask).add_edge(START, "ask").compile()
    graph = around(child).compile(saver)
    for text in ("one", "two", "ask"):
        graph.invoke({"messages": text}, THREAD)
    graph.update_state(THREAD, {"messages": "edited"})
    before, bytes_before = graph.get_state(THREAD, subgraphs=True), size(saver)
    assert drive(saver).prune(older_than=timedelta(days=1)) == 0
    assert drive(saver).prune(keep_last=1) == 8
    saver.thread_cache.forget("t")
    assert size(saver) < bytes_before / 1.5
    assert len(list(graph.get_state_history(THREAD))) == 1
    after = graph.get_state(THREAD, subgraphs=True)
    assert (after.values, after.interrupts) == (before.values, before.interrupts)
    assert saver.get_thread("t").status == "interrupted"
    assert [m.text for m in graph.invoke(Command(resume="yes"), THREAD)["messages"]][-3:-1] == [
        "edited",
        "yes",
    ]


def test_prune_by_age_and_its_mistakes(saver):
    graph = chat().compile(saver)
    graph.invoke({"messages": "one"}, THREAD)
    old = list(graph.get_state_history(THREAD))[-1].config
    assert saver.prune("t", older_than=timedelta(0)) == 2
    assert len(graph.invoke({"messages": "two"}, THREAD)["messages"]) == 4
    with pytest.raises(ConfigError, match="pruned"):
        graph.get_state(old)
    with pytest.raises(ConfigError, match="keep_last"):
        saver.prune()


def test_a_deleted_thread_starts_anew(saver, drive):
    graph = chat().compile(saver)
    graph.invoke({"messages": "one"}, THREAD)
    old = graph.get_state(THREAD).config
    drive(saver).delete_thread("t")
    assert saver.list_threads() == []
    assert graph.get_state(THREAD).values == {}
    assert len(graph.invoke({"messages": "two"}, THREAD)["messages"]) == 2
    with pytest.raises(ConfigError, match="no checkpoint"):
        graph.get_state(old)
