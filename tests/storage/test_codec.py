import collections
import enum
import math
import sys
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

from treadle import START, InMemorySaver, StateGraph, StorageError, register_type
from treadle.storage.codec.decoding import Decoder, decode
from treadle.storage.codec.trees import encode

THREAD = {"configurable": {"thread_id": "t"}}


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: tuple


@dataclass
class Order:
    items: list
    total: Decimal = field(init=False)

    def __post_init__(self):
        self.total = Decimal(len(self.items))
        self.items.append("added once")


@dataclass(frozen=True, slots=True)
class Tag:
    name: str


class Person(pydantic.BaseModel, extra="allow"):
    name: str = pydantic.Field(alias="fullName")
    born: date | None = None
    site: pydantic.HttpUrl | None = None
    friends: list["Person"] = []


class Awkward(pydantic.BaseModel):
    cls: pydantic.RootModel[list[int]]
    name: str = pydantic.Field(alias="title")
    title: str = pydantic.Field(alias="heading")
    _secret: int = 1

    def model_post_init(self, context):
        self.name += "!"


class Box(TypedDict):
    value: Any


VALUES = [
    *(None, True, 0, 1.0, -0.0, math.inf, math.nan, 2**63, -(2**63) - 1, 7**900, 1 + 2j, range(1, 9, 2)),
    *("", "é😀", "a\0b", "\ud800", "\ud83d\ude00", "x" * 100, b"\xff\0", bytearray(b"a")),
    *((), (1, [2, (3,)]), {1, "a"}, frozenset({(1, 2)}), {1: "a", (2, 3): None, None: 1, "\ud800": 2}),
    *({"$": "tuple", "v": [1]}, {"$": [1, 0]}, {"b": 1, "a": {"$": "patch"}}, {"a\0": 1}),
    *(date(2026, 1, 2), time(1, 2, tzinfo=UTC), timedelta(-1, 2, 3), datetime(2026, 1, 2, 3, 4, 5, 6)),
    datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"), fold=1),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=2), "EET")),
    *(Decimal("1.10"), Fraction(1, 3), UUID(int=5), Path("a/b"), Colour.RED, Access.READ | Access.WRITE),
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.deque([1], maxlen=3)),
    *(collections.defaultdict(list, a=[1]), Point(1, (2,)), Order(["a"]), Tag("t"), {Tag("key"): [Tag("t")]}),
    Awkward(cls=[1], title="a", heading="b"),
    Person(fullName="A", born="2000-01-02", site="https://example.com", friends=[{"fullName": "B"}], age=3),
]


def boxed(saver, node=lambda state: None):
    return StateGraph(Box).add_node("put", node).add_edge(START, "put").compile(saver)


def test_values_come_back_as_they_went_in(saver):
    for value in VALUES:
        graph = boxed(saver, lambda state, value=value: {"value": value})
        graph.invoke({}, THREAD)
        saver.thread_cache.forget("t")
        back = graph.get_state(THREAD).values["value"]
        assert type(back) is type(value)
        assert back == value if isinstance(value, set) else repr(back) == repr(value)
    assert back.model_fields_set == value.model_fields_set


def test_an_int_too_long_to_print_comes_back():
    assert decode(encode(10**10_000)) == 10**10_000


class Opaque:
    def __init__(self, inside):
        self.inside = inside


class Sneaky(str):
    pass


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("value", [[Opaque(1)], Sneaky("a"), len, pydantic.SecretStr("hunter2")])
def test_anything_else_is_refused_by_key_and_the_thread_stays_usable(value):
    saver = InMemorySaver()
    with pytest.raises(StorageError, match=r"'value'.*node 'put'.*register_type") as caught:
        boxed(saver, lambda state: {"value": value}).invoke({"value": "kept"}, THREAD)
    assert "hunter2" not in str(caught.value)
    assert boxed(saver).invoke(None, THREAD) == {"value": "kept"}


def test_a_value_that_contains_itself_is_refused():
    with pytest.raises(StorageError, match=r"'value'.*contains itself"):
        boxed(InMemorySaver()).invoke({"value": looped()}, THREAD)


def test_a_registered_type_comes_back():
    class Money(Opaque):
        pass

    register_type(Money, name="money", encode=lambda money: money.inside, decode=Money)
    back = decode(encode([Money(Decimal("1.5"))]))[0]
    assert (type(back), back.inside) == (Money, Decimal("1.5"))
    with pytest.raises(TypeError, match="encode= and decode="):
        register_type(Opaque)


@pytest.mark.parametrize("name", ["this:Zen", "subprocess:Popen", "os:system"])
def test_stored_data_cannot_import_or_call_anything(name):
    tree = {"$": "object", "class": name, "v": {"args": "true"}}
    with pytest.raises(StorageError, match="no such class"):
        decode(tree)
    assert "this" not in sys.modules
    assert Decoder(lenient=True).decode(tree) == {"args": "true"}


def test_a_class_in_the_schema_is_found_after_its_module_moved_and_it_gained_a_field():
    @dataclass
    class Moved:
        old: int
        new: list = field(default_factory=list)

    tree = {"$": "object", "class": f"elsewhere:{Moved.__qualname__}", "v": {"old": 1}}
    assert Decoder([Moved]).decode(tree) == Moved(1, [])
