"""A pydantic state holds what its validators returned, and they run once for each write."""

import operator
from datetime import UTC, datetime
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from typing import Annotated, TypedDict

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from treadle import (
    AnyMessage,
    CachePolicy,
    Command,
    InMemoryCache,
    InMemorySaver,
    InvalidUpdateError,
    Overwrite,
    SqliteSaver,
    StateGraph,
    add_messages,
    interrupt,
)

THREAD = {"configurable": {"thread_id": "t"}}
Marked = Annotated[str, AfterValidator(lambda text: "#" + text)]


class Place(BaseModel):
    city: str


class Given(BaseModel):
    ticket: str = Field("", validation_alias=AliasChoices("ticketId", AliasPath("meta", "ids", 0)))
    title: Marked = ""

    @field_validator("ticket")
    @classmethod
    def tidy(cls, ticket):
        return ticket.strip().upper()


class Ticket(Given):
    count: int = 0
    place: Place | None = None
    words: list[str] = []
    tags: Annotated[list[Marked], operator.add] = []
    notes: Annotated[dict[str, Marked], operator.or_] = {}
    capped: Annotated[list[Marked], operator.add] = Field([], max_length=5)
    ranked: Annotated[list[int], operator.add] = []

    @field_validator("words", mode="before")
    @classmethod
    def split(cls, text):
        return text.split()

    @field_validator("ranked")
    @classmethod
    def rank(cls, ranked):
        return sorted(ranked)


def chain(schema, *nodes, **options):
    return (
        StateGraph(schema, **options)
        .add_sequence([(f"n{at}", node) for at, node in enumerate(nodes)])
        .add_entry("n0")
    )


@pytest.mark.parametrize("input_schema", [None, Given])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_node_the_caller_and_the_store_see_each_value_validated_once(
    drive, tmp_path, restarts, input_schema
):
    seen = []

    def grow(name, rank):
        return {"tags": [name], "notes": {name: name}, "capped": [name], "ranked": [rank]}

    builder = chain(
        Ticket,
        lambda state: {"count": "5", "place": {"city": "Oslo"}, "words": "a b", **grow("x", 2)},
        lambda state: {"title": state.title, **grow("y", "1")},
        seen.append,
        input_schema=input_schema,
    )
    given = {"ticketId": " t-17 ", "title": "hi"}
    for _ in range(4 if restarts else 1):
        with SqliteSaver(tmp_path / "db") as saver:
            graph = drive(builder.compile(saver, interrupt_before="*" if restarts else None))
            result, given = graph.invoke(given, THREAD), None
            stored = graph.get_state(THREAD).values
    assert type(seen[0]) is Ticket
    assert result == stored == dict(seen[0])
    assert result == {
        "ticket": "T-17",
        "title": "#hi",
        "count": 5,
        "place": Place(city="Oslo"),
        "words": ["a", "b"],
        "tags": ["#x", "#y"],
        "notes": {"x": "#x", "y": "#y"},
        "capped": ["#x", "#y"],
        "ranked": [1, 2],
    }


def test_an_edit_is_validated_and_a_bad_item_is_named_by_its_place():
    graph = chain(Ticket, lambda state: {"tags": ["a"]}).compile(InMemorySaver())
    assert graph.invoke({"meta": {"ids": ["t-1"]}}, THREAD)["ticket"] == "T-1"
    graph.update_state(THREAD, {"ticket": " t-2"})
    assert graph.get_state(THREAD).values["ticket"] == "T-2"
    with pytest.raises(InvalidUpdateError, match=r"tags\.1"):
        graph.update_state(THREAD, {"tags": [5]})


def test_a_pydantic_input_to_a_typed_dict_is_stored_validated():
    State = TypedDict("State", {"ticket": str, "title": str})  # noqa: UP013
    graph = chain(State, lambda state: None, input_schema=Given).compile()
    assert graph.invoke({"ticketId": " t ", "title": "a"}) == {"ticket": "T", "title": "#a"}


def test_an_input_that_only_the_state_refuses_is_not_stored():
    saver, Loose = InMemorySaver(), pydantic.create_model("Loose", count=(str, ...))
    with pytest.raises(pydantic.ValidationError, match="count"):
        chain(Ticket, lambda state: None, input_schema=Loose).compile(saver).invoke({"count": "x"}, THREAD)
    assert saver.list_threads() == []


def test_what_a_validator_of_the_whole_model_sets_is_stored_or_seen():
    class Order(BaseModel):
        prices: list[int]
        total: int = 0
        _label: str = ""

        @model_validator(mode="after")
        def add_up(self):
            self.total, self._label = sum(self.prices), f"{len(self.prices)} items"
            return self

    seen = []
    builder = chain(
        Order, lambda state: {"prices": [*state.prices, "4"]}, lambda state: seen.append(state._label)
    )
    graph = builder.compile(InMemorySaver())
    assert (
        graph.invoke({"prices": [1]}, THREAD)
        == graph.get_state(THREAD).values
        == {"prices": [1, 4], "total": 5}
    )
    assert seen == ["2 items"]


def test_a_key_that_is_still_missing_fails_only_the_node_that_needs_it():
    class Late(BaseModel):
        first: Marked
        second: int

    Early = TypedDict("Early", {"first": str})  # noqa: UP013

    def fill(state: Early):
        return {"second": "2"}

    assert chain(Late, fill, dict, input_schema=Early).compile().invoke({"first": "a"}) == {
        "first": "#a",
        "second": 2,
    }
    with pytest.raises(pydantic.ValidationError, match="second"):
        chain(Late, dict, input_schema=Early).compile().invoke({"first": "a"})


def test_a_write_that_is_only_equal_is_still_a_write():
    graph = chain(pydantic.create_model("Rows", rows=(list, ...)), lambda state: {"rows": [{"on": True}]})
    assert graph.compile().invoke({"rows": [{"on": 1}]})["rows"][0]["on"] is True


def test_a_generated_default_is_generated_once():
    numbers, seen = count(1), []
    Job = pydantic.create_model("Job", id=(int, Field(default_factory=lambda: next(numbers))))
    graph = chain(Job, *[lambda state: seen.append(state.id)] * 2).compile()
    assert [graph.invoke({})["id"]] * 2 == seen


def test_a_default_that_is_always_the_same_is_not_stored():
    Keyed = pydantic.create_model(
        "Keyed", n=int, key=(Marked, Field(default_factory=lambda: "secret", validate_default=True))
    )
    graph = chain(Keyed, lambda state: {"n": len(state.key)}).compile(InMemorySaver())
    assert graph.invoke({"n": 0}, THREAD) == graph.get_state(THREAD).values == {"n": len("#secret")}


def test_a_field_whose_validated_value_cannot_be_stored_keeps_what_was_written():
    Host = pydantic.create_model("Host", address=IPv4Address)
    Net = pydantic.create_model("Net", hosts=Annotated[list[Host], operator.add], title=Marked)
    found = {"hosts": [{"address": "10.0.0.2"}]}
    builder = chain(Net, lambda state: found, lambda state: {"title": str(state.hosts[0].address + 4)})
    result = builder.compile(InMemorySaver()).invoke(
        {"hosts": [{"address": "10.0.0.1"}], "title": ""}, THREAD
    )
    assert result == {"hosts": [{"address": "10.0.0.1"}, {"address": "10.0.0.2"}], "title": "#10.0.0.5"}


def test_paths_and_dates_are_stored_as_validated():
    Job = pydantic.create_model("Job", file=Path, at=pydantic.AwareDatetime)
    graph = chain(Job, lambda state: None).compile(InMemorySaver())
    graph.invoke({"file": "a.txt", "at": "2020-01-01T00:00Z"}, THREAD)
    assert graph.get_state(THREAD).values == {"file": Path("a.txt"), "at": datetime(2020, 1, 1, tzinfo=UTC)}


def test_messages_in_a_pydantic_state_are_not_validated_again_when_read():
    checks = []

    class Chat(BaseModel):
        messages: Annotated[
            list[AnyMessage], add_messages, AfterValidator(lambda all: checks.append(1) or all)
        ]

    graph = chain(Chat, *[lambda state: None] * 3).compile()
    assert graph.invoke({"messages": "hi"})["messages"][0].text == "hi" and checks == [1]


class Priced(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)] = 0
    tags: Annotated[list[Annotated[str, AfterValidator(lambda text: f"{text}!")]], operator.add] = []
    seen: int = 0


class WiderPriced(Priced):
    more: str = ""


def _around(node, schema=Priced, **policies):
    return StateGraph(schema).add_node("work", node, **policies).add_entry("work")


def _prices(state):
    return {"seen": state.cents, "cents": 2, "tags": ["new"]}


PRICES = _around(_prices).compile()


@pytest.mark.parametrize("has_pause", [False, True])
@pytest.mark.parametrize(
    "node",
    [
        PRICES,
        _around(PRICES).compile(),
        _around(_prices, WiderPriced).compile(),
        _around(lambda state: _prices(state) | {"tags": Overwrite([*state.tags, "new"])}).compile(),
        lambda state: PRICES.invoke(state) | {"tags": ["new"]},
    ],
    ids=["node", "two deep", "wider schema", "overwrite", "called"],
)
def test_a_value_meets_its_validators_once_across_subgraphs(drive, node, has_pause):
    builder = _around(node, cache_policy=CachePolicy())
    if has_pause:
        builder.add_node("ask", lambda state: interrupt("Go on?") and None).add_entry("ask")
    graph = drive(builder.compile(InMemorySaver(), cache=InMemoryCache()))
    for thread_id in ("first", "cached"):
        thread = {"configurable": {"thread_id": thread_id}}
        result = graph.invoke({"cents": 1, "tags": ["old"]}, thread)
        if has_pause:
            result = graph.invoke(Command(resume=True), thread)
        assert result == {"cents": 200, "tags": ["old!", "new!"], "seen": 100}


def test_a_subgraph_with_other_rules_still_validates_what_it_is_given():
    class Strict(BaseModel):
        cents: int = Field(0, le=50)

    with pytest.raises(ValidationError):
        _around(_around(lambda state: None, Strict).compile()).compile().invoke({"cents": 1})
