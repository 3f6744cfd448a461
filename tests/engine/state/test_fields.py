"""A dataclass or a model costs a node only the fields that it reads, and the node cannot tell."""

import asyncio
import copy
import operator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import pydantic
import pytest

from treadle import END, START, RemainingSteps, Send, StateGraph
from treadle.engine.interface.current import current_task
from treadle.engine.interface.task import Function
from treadle.engine.program.state import lending
from treadle.flows import Call


def rows():
    return [{"n": [n]} for n in range(100)]


@dataclass
class Plain:
    items: Annotated[list, operator.add]
    i: int = 0
    done: Annotated[list, operator.add] = field(default_factory=list)

    def first(self):
        return self.items[0]

    @property
    def all(self):
        return self.items


@dataclass(frozen=True)
class Frozen:
    items: Annotated[list, operator.add]
    i: int = 0
    done: Annotated[list, operator.add] = field(default_factory=list)


@dataclass(slots=True)
class Slim:
    items: Annotated[list, operator.add]
    i: int = 0
    done: Annotated[list, operator.add] = field(default_factory=list)


@dataclass
class Counted(Plain):
    left: RemainingSteps = 0


class Model(pydantic.BaseModel):
    items: Annotated[list, operator.add]
    i: int = 0
    done: Annotated[list, operator.add] = []


SCHEMAS = [Plain, Frozen, Slim, Counted, Model]


@pytest.fixture
def long_copies(monkeypatch):
    """The length of each long list that is copied for a reader."""
    lengths, copy_many = [], lending._Lender.copy_many
    monkeypatch.setattr(
        lending._Lender, "copy_many", lambda self, items: lengths.append(len(items)) or copy_many(self, items)
    )
    return lengths


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_loop_does_not_copy_the_list_that_it_appends_to(schema, long_copies):
    class Writer:
        def step(self, state):
            state.items[-1]["n"].append("not returned")
            return {"i": state.i + 1, "items": [{"n": [len(state.items) + state.i]} for _ in range(1)]}

    def count_copies(steps):
        builder = StateGraph(schema).add_node("step", Writer().step).add_entry("step")
        builder.add_conditional_edges("step", lambda state: "step" if state.i < steps else END)
        long_copies.clear()
        result = builder.compile().invoke({"items": rows()})
        assert result["items"] == [*rows(), *({"n": [100 + 2 * n]} for n in range(steps))]
        return len(long_copies)

    assert count_copies(2) == count_copies(10)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_sends_of_the_whole_state_do_not_each_copy_its_list(schema, long_copies):
    async def work(state):
        items = state.items
        await asyncio.sleep(0)
        items[state.i]["n"].append(items[0]["n"][-1])
        return {"done": [items[state.i]["n"]]}

    def fan_out(state):
        vary = (
            (lambda i: state.model_copy(update={"i": i}))
            if schema is Model
            else lambda i: replace(state, i=i)
        )
        return [Send("work", vary(i)) for i in range(20)]

    graph = StateGraph(schema).add_node(work).add_conditional_edges(START, fan_out).compile()
    result = asyncio.run(graph.ainvoke({"items": rows()}))
    assert result["done"] == [[n, 0] for n in range(20)] and result["items"] == rows()
    assert len(long_copies) < 5


def in_closure(state):
    return (lambda: state.items)() if state.items[0] else None


def rebound(state):
    other, state = state, None
    return other.items


@pytest.mark.parametrize(
    "hold",
    [
        lambda state: state.items,
        lambda state: state.items[0] and state.items,
        lambda state: state.all,
        lambda state: state.first() and state.first.__self__.items,
        lambda state: state.__dict__["items"],
        lambda state: vars(state)["items"],
        lambda state: locals()["state"].items,
        lambda state: copy.copy(state).items,
        lambda state: (None if state.i else state).items,
        lambda state: next(each.items for each in [state]),
        lambda state: next(state.items for _ in range(1)),
        lambda *given: given[0].items,
        in_closure,
        rebound,
    ],
)
def test_what_is_got_hold_of_is_a_plain_copy(hold):
    original = Plain(rows())
    found = hold(lending.lent(original, Function(hold, Call, ())))
    assert type(found) is list and found == rows() and found[0] is not original.items[0]


def seen_by_own_code(seen):
    @dataclass
    class Checks(Plain):
        def __post_init__(self):
            seen.append(self.items)

    @dataclass
    class Watches(Plain):
        def __setattr__(self, name, value):
            seen.append(value)
            object.__setattr__(self, name, value)

    class Starts(Plain):
        def __init__(self, items, **rest):
            seen.append(items)
            super().__init__(items, **rest)

    class Derives(Model):
        size: int = pydantic.Field(default_factory=lambda data: seen.append(data.get("items")) or 0)

    return Checks, Watches, Starts, Derives


@pytest.mark.parametrize("place", range(4))
def test_a_class_that_runs_code_of_its_own_sees_plain_values(place):
    seen: list[Any] = []
    builder = StateGraph(seen_by_own_code(seen)[place]).add_node("node", lambda state: {"i": state.i + 1})
    builder.add_entry("node").compile().invoke({"items": rows()})
    assert rows() in seen and lending.Loan not in map(type, seen)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_the_input_of_a_task_is_plain_and_has_what_the_node_changed(schema):
    def node(state):
        state.items[1]["n"].append("x")
        items = current_task().input.items
        return {"done": [type(items) is list, items[1], items[2] is state.items[2]]}

    result = StateGraph(schema).add_node(node).add_entry("node").compile().invoke({"items": rows()})
    assert result["done"] == [True, {"n": [1, "x"]}, True] and result["items"] == rows()


class Open(Model, extra="allow"):
    pass


@pytest.mark.parametrize("schema", [Plain, Open])
def test_what_a_sent_object_has_besides_its_fields_is_copied_too(schema):
    original = schema(items=rows())
    original.more = ["kept"]
    given = lending.lent(original, Function(lambda state: state.i, Call, ()))
    lending.without_loans(given).more.clear()
    assert original.more == ["kept"]
