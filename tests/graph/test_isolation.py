"""Only what a node returns changes the state, whatever anybody does to the values that they were given."""

import copy
import heapq
import json
import operator
import pickle
from collections import deque
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypedDict

import orjson
import pydantic
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import (
    END,
    START,
    Command,
    InMemorySaver,
    RetryPolicy,
    Send,
    SqliteSaver,
    StateGraph,
    register_type,
)
from treadle.engine.program.state import isolated, lent, owned
from treadle.storage.codec.decoding import decode
from treadle.storage.codec.trees import encode

THREAD = {"configurable": {"thread_id": "t"}}


class Pair(NamedTuple):
    cart: list


@dataclass(frozen=True)
class Frozen:
    cart: list


class Model(pydantic.BaseModel):
    cart: Any


class Box:
    def __init__(self, cart):
        self.cart = cart

    def __eq__(self, other):
        return self.cart == other.cart


register_type(Box, name="test-box", encode=lambda box: box.cart, decode=Box)

# Each makes a value around a list, and finds that list again.
SHAPES = {
    "dict": (lambda: {"cart": []}, lambda user: user["cart"]),
    "named tuple": (lambda: Pair([]), lambda user: user.cart),
    "tuple in deque": (lambda: deque([([],)]), lambda user: user[0][0]),
    "frozen dataclass": (lambda: Frozen([]), lambda user: user.cart),
    "model": (lambda: [Model(cart=[])], lambda user: user[0].cart),
    "registered": (lambda: Box([]), lambda user: user.cart),
    "long list": (lambda: [{"cart": []} for _ in range(520)], lambda user: user[70]["cart"]),
    "big model": (lambda: Model(cart=[[] for _ in range(150)]), lambda user: user.cart[70]),
    "wide dict": (lambda: {str(n): [[]] for n in range(150)}, lambda user: user.get("70")[0]),
}


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


@pytest.fixture(params=["unsaved", "saved"])
def maybe_saver(request):
    return InMemorySaver() if request.param == "saved" else None


class State(TypedDict):
    user: Any
    seen: Annotated[list, operator.add]


def test_a_change_that_is_not_returned_reaches_nobody(shape, maybe_saver):
    make, cart = shape

    def spoil(state):
        seen = len(cart(state["user"]))
        cart(state["user"]).append("junk")
        return {"seen": [seen]}

    def route(state):
        return [Send("sent", state), Send("sent", {**state})]

    def spoil_and_end(state):
        spoil(state)
        return END

    builder = StateGraph(State).add_node("first", spoil).add_node("sent", spoil).add_node("last", spoil)
    builder.add_entry("first").add_conditional_edges("first", route).add_edge("sent", "last")
    graph = builder.add_conditional_edges("last", spoil_and_end).compile(maybe_saver)
    given, expected = {"user": make()}, {"user": make(), "seen": [0, 0, 0, 0]}
    for mode, chunk in graph.stream(given, THREAD, stream_mode=["values", "tasks"]):
        shown = chunk if mode == "values" else chunk.get("input")
        if shown:
            last = isolated(chunk) if mode == "values" else None
            cart(shown["user"]).append("from a reader")
    assert last == expected and given == {"user": make()}
    if maybe_saver:
        cart(graph.get_state(THREAD).values["user"]).append("from a reader")
        assert graph.get_state(THREAD).values == expected
        cart(graph.invoke({}, THREAD)["user"]).append("from the caller")
        assert graph.invoke({}, THREAD) == {"user": make(), "seen": [0] * 12}


def test_a_change_that_is_returned_counts_as_it_was_when_returned(shape, tmp_path):
    make, cart = shape
    returned = []

    def add(state):
        for user in returned:
            cart(user).append("too late")
        cart(state["user"]).append("wanted")
        returned.append(state["user"])
        return state if len(returned) == 1 else Command(update={"user": state["user"]})

    builder = (
        StateGraph(TypedDict("User", {"user": Any})).add_sequence([("a", add), ("b", add)]).add_entry("a")
    )
    expected = make()
    cart(expected).extend(["wanted"] * 2)
    with SqliteSaver(tmp_path / "db") as saver:
        for chunk in builder.compile(saver).stream({"user": make()}, THREAD, stream_mode="updates"):
            cart(next(iter(chunk.values()))["user"]).append("from a reader")
        assert builder.compile(saver).get_state(THREAD).values == {"user": expected}
    with SqliteSaver(tmp_path / "db") as saver:
        assert builder.compile(saver).get_state(THREAD).values == {"user": expected}


def test_a_reducer_that_works_in_place_applies_once_however_often_its_node_fails(drive, shape, maybe_saver):
    make, cart = shape
    failures = [ConnectionError(), ConnectionError()]

    def merge(user, write):
        cart(user).append(write)
        return user

    def flaky(state):
        if failures:
            raise failures.pop()
        return END

    builder = StateGraph(TypedDict("Merged", {"user": Annotated[Any, merge]}))
    builder.add_node(
        "add", lambda state: {"user": "x"}, retry_policy=RetryPolicy(initial_interval=0, jitter=False)
    )
    graph = drive(builder.add_entry("add").add_conditional_edges("add", flaky).compile(maybe_saver))
    assert cart(graph.invoke({"user": make()}, THREAD)["user"]) == ["x"]


def by_operator(old, new):
    cart = old["cart"]
    cart += new
    return old


def by_assignment(old, new):
    old["cart"][:0] = new
    return old


@pytest.mark.parametrize("reducer", [by_operator, by_assignment])
def test_a_reducer_that_calls_nothing_may_still_work_in_place(reducer):
    builder = StateGraph(TypedDict("Merged", {"user": Annotated[Any, reducer]}))
    for name in "ab":
        builder.add_node(name, lambda state: {"user": ["x"]}).add_entry(name)
        builder.add_conditional_edges(name, lambda state: END)
    assert builder.compile().invoke({"user": {"cart": []}}) == {"user": {"cart": ["x", "x"]}}


def test_one_list_in_two_places_is_two_lists_as_it_would_be_after_a_restart():
    def mark(state):
        state["user"][0]["row"].append(1)
        return state

    graph = StateGraph(TypedDict("User", {"user": list})).add_node(mark).add_entry("mark").compile()
    assert graph.invoke({"user": [{"row": []}] * 2}) == {"user": [{"row": [1]}, {"row": []}]}


@dataclass(eq=False)
class Branch:
    parent: "Branch | None" = None
    children: list = field(default_factory=list)
    visits: int = 0


@dataclass(unsafe_hash=True)
class Tag:
    name: str
    hits: int = field(default=0, compare=False)


@pytest.mark.parametrize("kind", [set, frozenset])
@pytest.mark.parametrize("count", [1, 70])
def test_the_members_of_a_set_are_the_readers_own(kind, count):
    def count_hits(state):
        for tag in state["tags"]:
            tag.hits += 1

    builder = StateGraph(TypedDict("Tags", {"tags": Any})).add_sequence([(n, count_hits) for n in "abc"])
    tags = kind(Tag(str(number)) for number in range(count))
    result = builder.add_entry("a").compile().invoke({"tags": tags})["tags"]
    assert type(result) is kind and result == tags
    assert {tag.hits for tag in (*result, *tags)} == {0}


def test_a_member_that_is_in_a_pair_is_copied_too():
    [(_, tag)] = pairs = {(1, Tag("a"))}
    [(_, twin)] = isolated(pairs)
    assert twin == tag and twin is not tag


def test_a_value_that_contains_itself_keeps_its_shape_and_a_client_is_shared():
    client, root = object(), Branch()
    root.children = [Branch(root) for _ in range(100)]

    def visit(state):
        assert state["seen"][0] is client
        state["user"].children[-1].parent.visits += 1
        return {"user": state["user"]}

    graph = StateGraph(State).add_sequence([("a", visit), ("b", visit)]).add_entry("a").compile()
    after = graph.invoke({"user": root, "seen": [client]})["user"]
    assert (after.visits, root.visits) == (2, 0) and after.children[0].parent is after


def touch(item):
    item["n"].append(1)


LIST_USES = [
    lambda items: touch(items[3]),
    lambda items: touch(items[-1]),
    lambda items: touch(items[2:5][0]),
    lambda items: touch(items[1:][-2]),
    lambda items: touch(items.pop()),
    lambda items: touch(items.pop(0)),
    lambda items: touch(next(reversed(items))),
    lambda items: touch(items.copy()[7]),
    lambda items: touch(copy.copy(items)[8]),
    lambda items: touch(copy.deepcopy(items)[8]),
    lambda items: touch((items + [{"n": []}])[9]),  # noqa: RUF005
    lambda items: touch(([{"n": []}] + items)[9]),  # noqa: RUF005
    lambda items: touch((items * 2)[10]),
    lambda items: touch([*items][11]),
    lambda items: touch(max(items, key=lambda item: len(item["n"]))),
    lambda items: touch(deque(items)[12]),
    lambda items: items.append({"n": [5]}),
    lambda items: items.insert(1, {"n": [6]}),
    lambda items: operator.iadd(items, [{"n": [7]}]),
    lambda items: operator.setitem(items, 4, {"n": [8]}),
    lambda items: operator.setitem(items, slice(0, 2), items[5:8]),
    lambda items: operator.delitem(items, 2),
    lambda items: items.sort(key=lambda item: -len(item["n"])),
    lambda items: items.reverse(),
]
DICT_USES = [
    lambda items: touch(items["3"]),
    lambda items: touch(items.get("4")),
    lambda items: touch(items.setdefault("5", None)),
    lambda items: touch(items.setdefault("new", {"n": []})),
    lambda items: touch(items.pop("6", {"n": []})),
    lambda items: touch(items.popitem()[1]),
    lambda items: touch(next(iter(items.values()))),
    lambda items: touch([*items.items()][7][1]),
    lambda items: touch({**items}["8"]),
    lambda items: touch(dict(items)["9"]),
    lambda items: touch(items.copy()["10"]),
    lambda items: touch((items | {"x": 1})["11"]),
    lambda items: touch(({"x": 1} | items)["12"]),
    lambda items: touch(copy.deepcopy(items)["13"]),
    lambda items: items.update({"14": {"n": [9]}}),
]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(uses=st.lists(st.sampled_from([*LIST_USES, len]), max_size=7))
def test_a_long_list_in_a_send_keeps_its_changes_though_nobody_holds_it(uses):
    original, plain = ({"items": [{"n": []} for _ in range(520)]} for _ in range(2))
    borrowed = lent(original)
    for use in uses:
        use(plain["items"])
        use(borrowed["items"])
    assert owned(borrowed) == plain and borrowed == plain and borrowed.pop("items") == plain["items"]
    assert original == {"items": [{"n": []}] * 520}


@pytest.mark.parametrize("kind", [list, dict])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data())
def test_a_lent_container_behaves_as_a_deep_copy_does(kind, data):
    def make():
        return [{"n": []} for _ in range(90)] if kind is list else {str(n): {"n": []} for n in range(90)}

    original, plain = make(), make()
    borrowed = lent(original)
    for use in data.draw(st.lists(st.sampled_from(LIST_USES if kind is list else DICT_USES), max_size=8)):
        use(plain)
        use(borrowed)
    assert original == make()
    assert borrowed == plain and not borrowed != plain and repr(borrowed) == repr(plain)  # noqa: SIM202
    assert json.dumps(borrowed) == json.dumps(plain)
    for back in (
        owned(borrowed),
        isolated(borrowed),
        decode(encode(borrowed)),
        pickle.loads(pickle.dumps(borrowed)),
    ):
        assert type(back) is kind and back == plain


class Queued(TypedDict):
    queue: list


@dataclass(order=True)
class Entry:
    priority: int
    job: dict = field(compare=False)


@pytest.mark.parametrize("length", [100, 600])
@pytest.mark.parametrize("entry", [lambda *parts: parts, lambda *parts: [*parts], Entry])
def test_what_heapq_takes_from_a_long_list_is_the_nodes_own(entry, length):
    def take(state):
        first = heapq.heappop(state["queue"])
        (first.job if isinstance(first, Entry) else first[1])["tries"] = 1

    queue = [entry(number, {"tries": 0}) for number in range(length)]
    graph = StateGraph(Queued).add_node(take).add_entry("take").compile()
    assert graph.invoke({"queue": queue}) == {"queue": queue}


@pytest.mark.parametrize("dump", [yaml.safe_dump, yaml.dump, json.dumps, orjson.dumps])
def test_a_large_state_is_written_out_as_a_plain_one_is(dump):
    given, seen = {"queue": [{"number": number} for number in range(600)]}, []
    graph = StateGraph(Queued).add_node("write", lambda state: seen.append(dump(state))).add_entry("write")
    assert dump(graph.compile().invoke(given)) == seen[0] == dump(given)


class Holder(pydantic.BaseModel, from_attributes=True):
    user: list[Any]


@pydantic.dataclasses.dataclass
class Held:
    user: list


# Each reads a container's storage without calling its methods.
TAKERS = [
    lambda state: Holder(user=state["user"]).user[5],
    lambda state: Holder.model_validate(state).user[5],
    lambda state: pydantic.TypeAdapter(Held).validate_python(state).user[5],
    lambda state: pydantic.TypeAdapter(list).validate_python(state["user"][1:])[4],
    lambda state: list.__getitem__(state["user"], 5),
]


@pytest.mark.parametrize("length", [100, 600])
@pytest.mark.parametrize("take", TAKERS)
def test_what_c_code_takes_from_a_long_list_is_the_readers_own(take, length, maybe_saver):
    def spoil(state):
        take(state).cart.append("junk")
        return {"seen": [len(take(state).cart)]}

    def keep(state):
        take(state).cart.append("wanted")
        return {"user": state["user"]}

    builder = StateGraph(State).add_sequence([("sent", spoil), ("next", spoil), keep, ("last", spoil)])
    builder.add_conditional_edges(START, lambda state: [Send("sent", state), Send("sent", {**state})])
    graph = builder.compile(maybe_saver)
    given = [Frozen([]) for _ in range(length)]
    result = graph.invoke({"user": given}, THREAD)
    expected = {"user": [*given[:5], Frozen(["wanted"]), *given[6:]], "seen": [1, 1, 1, 2]}
    assert result == expected
    if maybe_saver:
        spoil(result)
        spoil(graph.get_state(THREAD).values)
        assert graph.get_state(THREAD).values == expected


class Tally(pydantic.BaseModel):
    rows: list
    n: int = 0

    @pydantic.field_validator("n")
    @classmethod
    def meddle(cls, value, info):
        info.data["rows"][0]["cart"].append("junk")
        return value


def test_a_validator_cannot_change_another_field():
    graph = StateGraph(Tally).add_node("count", lambda state: {"n": 1}).add_entry("count").compile()
    assert graph.invoke({"rows": [{"cart": []}]}) == {"rows": [{"cart": []}], "n": 1}
