"""Threads outlive the code that wrote them."""

import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel, field_validator

from tests.support.logs import THREAD
from treadle import (
    Command,
    GraphDefinitionError,
    InMemorySaver,
    InvalidUpdateError,
    StateGraph,
    ThreadVersionError,
    interrupt,
)
from treadle.testing import export_thread, replay


class Old(TypedDict, total=False):
    name: str
    notes: Annotated[list, operator.add]


class New(TypedDict, total=False):
    first: str
    last: str
    log: Annotated[list, operator.add]


def split_name(values):
    first, last = values.pop("name").split()
    return {**values, "first": first, "last": last}


def rename_notes(values):
    values["log"] = values.pop("notes")
    return values


MIGRATIONS = [split_name, rename_notes]
ADA = {"name": "Ada Lovelace"}


def build(schema, nodes, saver=None, parallel=False, **options):
    builder = StateGraph(schema)
    if parallel:
        for name, node in nodes.items():
            builder.add_node(name, node).add_entry(name)
    else:
        builder.add_sequence(list(nodes.items())).add_entry(next(iter(nodes)))
    return builder.compile(saver, **options)


def old_nodes(runs):
    return {
        "note": lambda s: runs.append(1) or {"notes": ["noted"]},
        "ask": lambda s: {"notes": [interrupt("q")]},
    }


def new_nodes(runs):
    return {
        "note": lambda s: runs.append(1) or {"log": ["noted"]},
        "ask": lambda s: {"log": [f"{interrupt('q')} {s['last']}"]},
    }


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_a_paused_thread_gets_its_migrations_and_keeps_its_progress(drive, saver, parallel, warm):
    runs = []
    build(Old, old_nodes(runs), saver, parallel).invoke(ADA, THREAD)
    if not warm:
        saver.thread_cache.forget("t")
    graph, stored = (
        drive(build(New, new_nodes(runs), saver, parallel, migrations=MIGRATIONS)),
        saver.read("t"),
    )
    assert graph.get_state(THREAD)[:2] == ({"first": "Ada", "last": "Lovelace", "log": ["noted"]}, ("ask",))
    assert saver.read("t") == stored
    expected = {"first": "Ada", "last": "Lovelace", "log": ["noted", "yes Lovelace"]}
    assert graph.invoke(Command(resume="yes"), THREAD) == expected == export_thread(saver, "t")["values"]
    assert runs == [1]


@pytest.mark.parametrize("use", ["turn", "edit", "fork", "pause again"])
def test_each_migration_is_stored_once_however_the_thread_is_next_used(saver, use):
    calls = []

    def count(values):
        calls.append(1)
        return {**values, "log": [*values["log"], "migrated"]}

    nodes = {"ask": lambda state: {"log": [interrupt("q")]}}
    build(New, nodes, saver).invoke({}, THREAD)
    graph = build(New, nodes, saver, migrations=[count])
    old = graph.get_state(THREAD).config
    {
        "turn": lambda: graph.invoke({}, THREAD),
        "edit": lambda: graph.update_state(THREAD, {"first": "Ada"}),
        "fork": lambda: graph.invoke(None, old),
        "pause again": lambda: graph.invoke(None, THREAD),
    }[use]()
    calls.clear()
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == ["migrated", "yes"]
    assert calls == []


def test_a_thread_gets_only_the_migrations_that_it_has_not_had(saver):
    def adds(mark):
        return lambda values: {**values, "log": [*values["log"], mark]}

    nodes = {"idle": lambda state: None}
    assert build(New, nodes, saver, migrations=[adds(1)]).invoke({}, THREAD) == {"log": []}
    assert build(New, nodes, saver, migrations=[adds(1), adds(2), adds(3)]).invoke({}, THREAD) == {
        "log": [2, 3]
    }


@pytest.mark.parametrize("how", ["node", "called", "own list"])
def test_a_paused_subgraph_is_migrated_too(drive, saver, how):
    runs = []

    def parent(schema, nodes, **options):
        child = build(schema, nodes, **(options if how == "own list" else {}))
        node = (lambda state: child.invoke(state)) if how == "called" else child
        builder = StateGraph(schema).add_node("child", node, subgraphs=[child]).add_entry("child")
        return drive(builder.compile(saver, **options))

    parent(Old, old_nodes(runs)).invoke(ADA, THREAD)
    graph = parent(New, new_nodes(runs), migrations=MIGRATIONS)
    inside = graph.get_state(THREAD, subgraphs=True).tasks[0].state
    assert inside.values == {"first": "Ada", "last": "Lovelace", "log": ["noted"]}
    assert graph.invoke(Command(resume="yes"), THREAD) == {**inside.values, "log": ["noted", "yes Lovelace"]}
    assert runs == [1]


class Strict(BaseModel):
    count: int = 0
    tag: str = ""

    @field_validator("tag")
    @classmethod
    def marked(cls, tag):
        return f"#{tag}"


@pytest.mark.parametrize(
    ("migration", "error"),
    [
        (lambda v: v["absent"], KeyError),
        (lambda v: None, InvalidUpdateError),
        (lambda v: {"count": "many"}, InvalidUpdateError),
    ],
)
def test_a_migration_that_fails_leaves_the_thread_as_it_was(drive, saver, migration, error):
    nodes = {"ask": lambda state: {"count": interrupt("q")}}
    old = build(Strict, nodes, saver)
    old.invoke({"count": 1}, THREAD)
    stored = saver.read("t")
    with pytest.raises(error) as caught:
        drive(build(Strict, nodes, saver, migrations=[migration])).invoke(Command(resume=2), THREAD)
    assert "In migration 1 (<lambda>) of thread 't'" in caught.value.__notes__[-1]
    assert (saver.read("t"), saver.get_thread("t").status) == (stored, "interrupted")
    assert old.invoke(Command(resume=2), THREAD)["count"] == 2


def test_validators_see_only_what_a_migration_changed():
    saver, nodes = InMemorySaver(), {"idle": lambda state: None}
    build(Strict, nodes, saver).invoke({"count": 1, "tag": "a"}, THREAD)
    graph = build(Strict, nodes, saver, migrations=[lambda values: {**values, "count": "5"}])
    assert graph.get_state(THREAD).values == graph.invoke({}, THREAD) == {"count": 5, "tag": "#a"}


def test_older_code_refuses_a_newer_thread(drive, saver):
    nodes = {"idle": lambda state: None}
    build(New, nodes, saver, migrations=[dict]).invoke({}, THREAD)
    old, stored = drive(build(New, nodes, saver)), saver.read("t")
    for use in (
        lambda: old.invoke({}, THREAD),
        lambda: old.get_state(THREAD),
        lambda: old.update_state(THREAD, {}),
    ):
        with pytest.raises(
            ThreadVersionError, match="newer code: it has had 1 migration, and this graph has 0"
        ):
            use()
    assert saver.read("t") == stored


def test_a_migration_gets_an_object_of_a_class_that_is_gone_as_a_dict():
    @dataclass
    class Person:
        name: str

    saver, nodes = InMemorySaver(), {"idle": lambda state: None}
    build(TypedDict("Before", {"who": Person}), nodes, saver).invoke({"who": Person("Ada")}, THREAD)
    renamed = [record._replace(body=record.body.replace(b"Person", b"Former")) for record in saver.read("t")]
    lease = saver.acquire("t")
    saver.rewrite(lease, renamed[::-1])
    saver.release(lease, None)
    saver.thread_cache.forget("t")
    graph = build(New, nodes, saver, migrations=[lambda values: {"first": values["who"]["name"]}])
    assert graph.invoke({}, THREAD) == {"first": "Ada", "log": []}


def test_a_thread_from_before_a_migration_replays():
    saver, nodes = InMemorySaver(), {"note": lambda state: {"log": ["noted"]}}
    build(New, nodes, saver).invoke({"first": "Ada"}, THREAD)
    assert replay(build(New, nodes, migrations=[dict]), export_thread(saver, "t")).difference is None


def test_migrations_are_a_list_of_functions():
    with pytest.raises(GraphDefinitionError, match="list of plain functions"):
        build(New, {"idle": lambda state: None}, migrations=split_name)


class Payment(TypedDict, total=False):
    log: Annotated[list, operator.add]
    to: str
    fee: int


class OldPayment(TypedDict, total=False):
    log: Annotated[list, operator.add]
    payee: str
    cost: int


def paying(saver, *, is_old, is_called=False):
    schema, to, fee = (OldPayment, "payee", "cost") if is_old else (Payment, "to", "fee")
    steps = [
        ("quote", lambda state: {fee: 5, "log": ["quoted"]}),
        ("pay", lambda state: {"log": [interrupt(state[to]) and f"paid {state[to]}"]}),
    ]
    child = StateGraph(schema).add_sequence(steps).add_entry("quote").compile()
    node = (lambda state: {"log": child.invoke({to: state[to]})["log"]}) if is_called else child
    names = {"payee": "to", "cost": "fee"}
    migrations = [] if is_old else [lambda values: {names.get(key, key): values[key] for key in values}]
    return StateGraph(schema).add_node("child", node).add_entry("child").compile(saver, migrations=migrations)


@pytest.mark.parametrize("is_called", [False, True])
@pytest.mark.parametrize(("edit", "payee"), [({"to": "B"}, "B"), ({"log": ["note"]}, "A")])
def test_an_edit_reaches_a_subgraph_that_began_before_a_migration(drive, saver, is_called, edit, payee):
    drive(paying(saver, is_old=True, is_called=is_called)).invoke({"payee": "A"}, THREAD)
    graph = drive(paying(saver, is_old=False, is_called=is_called))
    graph.update_state(THREAD, edit)
    assert graph.invoke(None, THREAD)["__interrupt__"][0].value == payee
    log = graph.invoke(Command(resume=True), THREAD)["log"]
    assert log == [*edit.get("log", ()), "quoted", f"paid {payee}"]


@pytest.mark.parametrize("edits", [False, True])
def test_a_migrated_subgraph_that_is_edited_or_forked_hands_over_its_old_writes(drive, saver, edits):
    drive(paying(saver, is_old=True)).invoke({"payee": "A", "log": ["in"]}, THREAD)
    graph = drive(paying(saver, is_old=False))
    inner = graph.get_state(THREAD, subgraphs=True).tasks[0].state.config
    graph.invoke(None, graph.update_state(inner, {"log": ["note"]}) if edits else inner)
    log = ["in", "quoted", *["note"] * edits, "paid A"]
    assert graph.invoke(Command(resume=True), THREAD) == {"to": "A", "fee": 5, "log": log}
