import operator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, NotRequired, Optional, TypedDict

import pydantic
import pytest

from treadle import (
    END,
    START,
    Command,
    GraphDefinitionError,
    InMemorySaver,
    InvalidUpdateError,
    Overwrite,
    Reducer,
    RetryPolicy,
    StateGraph,
    register_message,
)

THREAD = {"configurable": {"thread_id": "t"}}


class Totals(TypedDict):
    total: Annotated[int, operator.add]
    turn: NotRequired[str]


def single(schema, node, saver=None, **options):
    return StateGraph(schema).add_node("one", node, **options).add_edge(START, "one").compile(saver)


def test_a_thread_accumulates_and_another_starts_anew(drive, saver):
    graph = drive(single(Totals, lambda state: {"total": 1}, saver))
    assert graph.invoke({"total": 1, "turn": "First Turn"}, THREAD) == {"total": 2, "turn": "First Turn"}
    assert graph.invoke({"turn": "Next Turn"}, THREAD) == {"total": 3, "turn": "Next Turn"}
    assert graph.invoke({"total": 5}, THREAD) == {"total": 9, "turn": "Next Turn"}
    assert graph.invoke({"total": 5}, {"configurable": {"thread_id": 2}}) == {"total": 6}


def test_the_doubling_loop(drive, saver):
    builder = StateGraph(Totals).add_node("add_one", lambda state: {"total": 1}).add_entry("add_one")
    builder.add_node("double", lambda state: {"total": state["total"]}).add_edge("double", "add_one")
    builder.add_edge("add_one", condition=lambda state: "double" if state["total"] < 6 else END)
    graph = drive(builder.compile(saver))
    chunks = graph.stream({"total": 1}, THREAD, stream_mode=["values", "debug"])
    assert [chunk["total"] for mode, chunk in chunks if mode == "values"] == [1, 2, 4, 5, 10, 11]
    kinds = [chunk["type"] for mode, chunk in chunks if mode == "debug"]
    assert kinds == ["checkpoint"] * 2 + ["task", "task_result", "checkpoint"] * 5
    assert graph.invoke({"total": -2, "turn": "x"}, THREAD) == {"total": 10, "turn": "x"}


class Model(pydantic.BaseModel):
    credit: Annotated[int, operator.add] = pydantic.Field(100, ge=0)
    name: str = "anyone"


@dataclass
class Record:
    credit: Annotated[int, operator.add] = 100
    name: str = "anyone"
    seen: Annotated[list, operator.add] = field(default_factory=lambda: ["first"])


@pytest.mark.parametrize("schema", [Model, Record])
def test_defaults_start_reducer_keys_once(drive, schema):
    def spend(state):
        assert (type(state), state.name) == (schema, "anyone")
        return {"credit": -1}

    graph = drive(single(schema, spend))
    assert graph.invoke({})["credit"] == graph.invoke(schema())["credit"] == 99
    assert graph.invoke({"credit": 5})["credit"] == 104


def test_an_invalid_write_or_input_is_never_stored(drive, saver):
    amounts = [-500, -5]
    graph = drive(single(Model, lambda state: {"credit": amounts.pop(0)}, saver))
    with pytest.raises(pydantic.ValidationError):
        graph.invoke({"name": 5}, THREAD)
    assert saver.list_threads() == []
    with pytest.raises(InvalidUpdateError, match=r"Node 'one'.*Model at 'credit'"):
        graph.invoke({}, THREAD)
    assert graph.get_state(THREAD).values == {"credit": 100}
    assert graph.invoke(None, THREAD) == {"credit": 95}


def test_writes_that_are_invalid_only_together_run_again(drive):
    amounts = iter([-60, -60, -1, -1])
    builder = StateGraph(Model)
    for name in "ab":
        builder.add_node(name, lambda state: {"credit": next(amounts)}).add_entry(name)
    graph = drive(builder.compile(InMemorySaver()))
    with pytest.raises(InvalidUpdateError, match="credit"):
        graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD) == {"credit": 98}


def test_input_output_private_and_internal_keys(drive):
    In, Out = TypedDict("In", {"question": str}), TypedDict("Out", {"answer": str})
    Private = TypedDict("Private", {"secret": str})  # noqa: UP013

    class All(In, Out):
        draft: str

    def think(state):
        assert state == {"question": "q"}
        return {"draft": "d", "secret": "s"}

    def answer(state: Private):
        assert state == {"secret": "s"}
        return {"answer": "a"}

    builder = (
        StateGraph(All, input_schema=In, output_schema=Out).add_sequence([think, answer]).add_entry("think")
    )
    with pytest.warns(UserWarning, match="'draft'.*ignored"):
        assert drive(builder.compile()).invoke({"question": "q", "draft": "mine"}) == {"answer": "a"}


@pytest.mark.parametrize(
    ("schema", "given", "write", "expected"),
    [(dict, {"a": 1}, {"b": 2}, {"b": 2}), (Annotated[list, operator.add], [1], [2], [1, 2]), (int, 1, 0, 0)],
)
def test_a_state_that_is_one_value(drive, saver, schema, given, write, expected):
    graph = drive(single(schema, lambda state: write, saver))
    assert graph.invoke(given, THREAD) == graph.get_state(THREAD).values == expected


def test_overwrite_wins_its_step_and_two_clash(drive):
    def graph(first, second):
        builder = (
            StateGraph(Totals)
            .add_node("a", lambda s: {"total": first})
            .add_node("b", lambda s: {"total": second})
        )
        return drive(builder.add_entry("a").add_entry("b").compile())

    assert (
        graph(Overwrite(0), 5).invoke({"total": 9})
        == graph(5, {"__overwrite__": 0}).invoke({})
        == {"total": 0}
    )
    with pytest.raises(InvalidUpdateError, match="'a' and 'b' both overwrote 'total'"):
        graph(Overwrite(0), Overwrite(1)).invoke({})


class Nested(TypedDict):
    rows: list


def test_neither_the_input_nor_a_later_attempt_sees_changes_in_place(drive):
    attempts = []

    def spoil(state):
        attempts.append(repr(state["rows"]))
        state["rows"][0]["n"] += 1
        state["rows"].append("junk")
        if len(attempts) == 1:
            raise ConnectionError

    given = {"rows": [{"n": 0}]}
    assert drive(single(Nested, spoil, retry_policy=RetryPolicy(initial_interval=0))).invoke(given) == given
    assert attempts == ["[{'n': 0}]"] * 2
    drive(single(Nested, spoil)).invoke(given)
    assert given == {"rows": [{"n": 0}]}


def test_a_reducer_that_works_in_place_counts_each_write_once(drive, saver):
    def gather(old, new):
        for key, items in new.items():
            old.setdefault(key, []).extend(items)
        return old

    builder = StateGraph(TypedDict("Found", {"found": Annotated[dict, gather]}))
    for name in "ab":
        builder.add_node(name, lambda state, name=name: {"found": {"k": [name]}}).add_entry(name)
        builder.add_conditional_edges(name, lambda state: END)
    graph = drive(builder.compile(saver))
    assert graph.invoke({"found": {"k": ["in"]}}, THREAD) == {"found": {"k": ["in", "a", "b"]}}
    assert graph.get_state_history(THREAD)[1].values == {"found": {"k": ["in"]}}


def test_a_node_may_return_a_list_of_updates_and_commands(drive):
    graph = drive(
        single(Totals, lambda state: [{"total": 1}, None, Command(update={"total": 2, "turn": "x"})])
    )
    assert graph.invoke({}) == {"total": 3, "turn": "x"}


def test_a_reducer_key_added_later_starts_from_its_default(saver):
    single(TypedDict("Old", {"name": str}), lambda state: None, saver).invoke({"name": "A"}, THREAD)
    assert single(Model, lambda state: {"credit": -1}, saver).invoke({}, THREAD) == {
        "credit": 99,
        "name": "A",
    }


def test_only_the_states_own_schema_checks_writes(drive):
    class Short(pydantic.BaseModel):
        turn: str = pydantic.Field(max_length=1)

    builder = StateGraph(Totals, input_schema=Short).add_node("grow", lambda state: {"turn": "longer"})
    assert drive(builder.add_entry("grow").compile()).invoke({"turn": "a"})["turn"] == "longer"


def test_an_annotated_dict_subclass_and_a_postponed_reducer_factory():
    class Plain(dict):
        log: "Annotated[list, partial(operator.add)]"
        other: int

    class Wider(TypedDict):
        log: "Annotated[list, partial(operator.add)]"

    graph = single(Plain, lambda state: {"log": [2]}, input_schema=Wider)
    assert graph.invoke({"log": [1], "other": 1}) == {"log": [1, 2], "other": 1}


def test_a_returned_dataclass_may_write_a_value_that_equals_the_default():
    assert single(Record, lambda state: Record(seen=[])).invoke({})["credit"] == 200


def unique(old, new):
    return sorted({*(old or ()), *new})


@pytest.mark.parametrize(
    ("hint", "first", "expected"),
    [
        (Annotated[list | None, unique], [2, 1, 2], [1, 2]),
        (Annotated[Optional[list[int]], lambda old, new: sorted(old + new)], [2, 1], [1, 2]),  # noqa: UP045
        (NotRequired[Annotated[int | None, lambda old, new: (old or 0) + len(new)]], "abc", 3),
        (Annotated[str | None, lambda old, new: new if old is None else old], "kept", "kept"),
        (Annotated[list | None, operator.add], [1], [1]),
        (Annotated[int | None, min], 5, 5),
    ],
)
def test_the_first_write_to_an_optional_key_goes_through_its_reducer(hint, first, expected):
    schema = TypedDict("Maybe", {"key": hint})  # noqa: UP013
    assert single(schema, lambda state: {"key": first}).invoke({}) == {"key": expected}
    assert single(schema, lambda state: None).invoke({}) == {}


def last(count):
    return lambda old, new: (old + new)[-count:]


def keep(old, new, count):
    return (old + new)[-count:]


class Last:
    def __init__(self, count):
        self.count = count

    def __call__(self, old, new):
        return keep(old, new, self.count)


@pytest.mark.parametrize(
    "factory",
    [
        last,
        Last,
        lambda count: Last(count).__call__,
        lambda count: partial(keep, count=count),
        lambda count: lambda old, new, count=count: keep(old, new, count),
        lambda count: (lambda old, new: new) if count == 1 else (lambda old, new: old),
    ],
)
def test_reducers_from_one_factory_must_agree(factory):
    def graph(*counts):
        state, given = (TypedDict("Log", {"log": Annotated[list, factory(count)]}) for count in counts)
        return (
            StateGraph(state, input_schema=given).add_node("one", lambda state: {"log": [3]}).add_entry("one")
        )

    assert graph(1, 1).compile().invoke({"log": [1, 2]}) == {"log": [3]}
    with pytest.raises(GraphDefinitionError, match="'log' has different reducers"):
        graph(1, 5)


def test_a_declared_reducer_prepares_each_write_once_and_starts_the_key(saver):
    numbers = iter(range(9))

    class Numbered(Reducer):
        pure = True

        def __call__(self, current, write):
            return current | write

        def first(self, write):
            return {"first": True} | write

        def prepare(self, write):
            return write if isinstance(write, dict) else {write: next(numbers)}

    graph = single(
        TypedDict("Names", {"names": Annotated[object | None, Numbered()]}),
        lambda state: {"names": "b"},
        saver,
    )
    assert list(graph.stream({"names": "a"}, THREAD, stream_mode="updates")) == [{"one": {"names": {"b": 1}}}]
    assert graph.get_state(THREAD).values == {"names": {"first": True, "a": 0, "b": 1}}


def test_a_registered_class_is_streamed_as_a_message_without_being_taken_for_immutable():
    @dataclass
    class Note:
        id: str
        lines: list

    register_message(Note)
    graph = single(Nested, lambda state: {"rows": [Note("1", [])]}, InMemorySaver())
    [(note, _)] = graph.stream({}, THREAD, stream_mode="messages")
    note.lines.append("junk")
    assert graph.get_state(THREAD).values == {"rows": [Note("1", [])]}
