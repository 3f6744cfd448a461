"""Stored objects come back though their classes have changed, or have namesakes."""

from dataclasses import dataclass, make_dataclass
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypedDict

import pydantic
import pytest
from pydantic import AliasChoices, BaseModel, Field, PrivateAttr

from treadle import Command, SqliteSaver, StateGraph, StorageError, interrupt, register_type
from treadle.storage.codec import classes

THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(params=["same process", "new process"])
def deploy(request, tmp_path, monkeypatch):
    """Compiles each version of a graph on one database."""
    savers, registered = [], dict(classes._by_name)

    def deploy(schema, *nodes):
        if request.param == "new process" or not savers:
            monkeypatch.setattr(classes, "_by_name", dict(registered))
            savers.append(SqliteSaver(tmp_path / "db"))
        builder = StateGraph(TypedDict("State", schema) if isinstance(schema, dict) else schema)
        for at, node in enumerate(nodes or [lambda state: None]):
            builder.add_node(f"n{at}", node).add_entry(f"n{at}")
        return builder.compile(savers[-1])

    yield deploy
    for saver in savers:
        saver.close()


def as_user(cls):
    cls.__qualname__ = "User"
    return cls


@as_user
class OldModel(BaseModel):
    name: str
    age: int = 3


@as_user
@dataclass
class OldRecord:
    name: str
    age: int = 3


@as_user
class OldTuple(NamedTuple):
    name: str
    age: int = 3


@as_user
class WithPrivate(BaseModel):
    name: str
    _cache: dict = PrivateAttr(default_factory=dict)
    _level: int = 2


@as_user
class Renamed(BaseModel):
    full_name: str = Field("", validation_alias=AliasChoices("full_name", "name"))
    years: int = Field(0, alias="age")


@as_user
@pydantic.dataclasses.dataclass
class RenamedRecord:
    full_name: str = Field("", alias="name")
    tags: list = Field(default_factory=list)


@as_user
class Open(BaseModel, extra="allow"):
    name: str


@as_user
@dataclass
class Computed:
    name: str
    age = property(lambda self: 40)


@as_user
class Shorter(NamedTuple):
    name: str
    city: str = "Oslo"


@pytest.mark.parametrize("old", [OldModel, OldRecord, OldTuple])
@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (WithPrivate, {"name": "Ada", "_cache": {}, "_level": 2}),
        (Renamed, {"full_name": "Ada", "years": 3}),
        (RenamedRecord, {"full_name": "Ada", "tags": []}),
        (Open, {"name": "Ada", "age": 3}),
        (Computed, {"name": "Ada", "age": 40}),
        (Shorter, {"name": "Ada", "city": "Oslo"}),
    ],
)
def test_a_stored_object_takes_its_new_class(deploy, old, new, expected):
    deploy({"user": old}).invoke({"user": old(name="Ada")}, THREAD)
    graph = deploy({"user": new})
    for user in (graph.get_state(THREAD).values["user"], graph.invoke({}, THREAD)["user"]):
        assert type(user) is new
        assert {name: getattr(user, name) for name in expected} == expected


def test_a_state_key_that_is_renamed_by_alias_keeps_its_value_and_its_pending_write(deploy):
    def ask(state):
        interrupt("go on?")

    deploy(OldModel, ask, lambda state: {"age": 4}).invoke({"name": "Ada"}, THREAD)
    expected = {"full_name": "Ada", "years": 4}
    assert deploy(Renamed, ask, dict).invoke(Command(resume=True), THREAD) == expected
    assert deploy(Renamed, ask, dict).get_state(THREAD).values == expected


def test_a_key_and_its_class_may_leave_the_schema_and_come_back(deploy):
    def ask(state):
        return {"answer": interrupt("go on?")}

    Gone = make_dataclass("Gone", ["x"])
    old = {"gone": list[Gone], "written": Gone, "answer": str}
    deploy(old, ask, lambda state: {"written": Gone(2)}).invoke({"gone": [Gone(1)]}, THREAD)
    graph = deploy({"answer": str}, ask, dict)
    assert graph.invoke(Command(resume="yes"), THREAD) == {"answer": "yes"}
    assert [state.values for state in graph.get_state_history(THREAD)] == [{"answer": "yes"}, {}, {}]
    assert deploy(old).get_state(THREAD).values["gone"] == [Gone(1)]


def test_namesakes_keep_their_own_fields(deploy):
    def schema():
        one, other = make_dataclass("Row", ["a"]), make_dataclass("Row", ["b", "c"])
        return one, other, {"rows": list[one | other]}

    one, other, keys = schema()
    deploy(keys).invoke({"rows": [one(1), other(2, 3)]}, THREAD)
    one, other, keys = schema()
    assert deploy(keys).get_state(THREAD).values == {"rows": [one(1), other(2, 3)]}


def test_a_namesake_that_the_schema_does_not_mention_keeps_its_fields(saver):
    one, other = (pydantic.create_model("Item", **{name: (int, 0)}) for name in "ab")
    builder = StateGraph(TypedDict("State", {"one": one, "other": Any})).add_node("n", lambda state: None)
    graph, given = builder.add_entry("n").compile(saver), {"one": one(a=1), "other": other(b=2)}
    graph.invoke(given, THREAD)
    graph.invoke({"one": one(a=5), "other": None}, THREAD)
    assert [*graph.get_state_history(THREAD)][-2].values == given


def test_namesakes_that_cannot_be_told_apart_are_not_stored(deploy):
    one, other = Enum("Kind", "A B"), Enum("Kind", "C D")
    with pytest.raises(StorageError, match=r"two classes named .*Kind.*register_type"):
        deploy({"one": one, "other": other}).invoke({"one": one.A}, THREAD)


def test_values_that_were_stored_unvalidated_are_validated_once(deploy):
    class Profile(BaseModel):
        user: OldModel
        tag: Annotated[str, pydantic.AfterValidator(lambda tag: "#" + tag)]

    deploy({"user": dict, "tag": str}).invoke({"user": {"name": "Ada"}, "tag": "x"}, THREAD)
    for _ in range(2):
        assert deploy(Profile).invoke({}, THREAD) == {"user": OldModel(name="Ada"), "tag": "#x"}


@pytest.mark.parametrize("module", ["shop", "treadle.shop"])
def test_a_graph_declares_the_classes_inside_a_registered_one(module):
    line = make_dataclass("Line", [("price", int)])
    order = make_dataclass("Order", [("lines", list[line])])
    order.__module__ = module
    register_type(order)
    builder = StateGraph(TypedDict("State", {"order": order})).add_node("n", lambda state: None)
    assert line in builder.add_entry("n").compile().describe().classes
