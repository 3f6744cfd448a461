"""Any run equals the same run paused, restarted cold and resumed at every step.

What `invoke` returns, what nodes see, and what is read with or without the graph are all one state.
"""

import operator
import os
from typing import Annotated, NamedTuple, TypedDict

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from tests.support.drivers import AsyncDriver, SyncDriver
from tests.support.logs import THREAD
from treadle import START, Command, InMemorySaver, Overwrite, Send, StateGraph, ThreadReader, interrupt
from treadle.storage.log.export import export_thread


def merge_in_place(current, write):
    for key, items in write.items():
        current.setdefault(key, []).extend(items)
    return current


class Plain(TypedDict):
    log: Annotated[list, operator.add]
    groups: Annotated[dict, merge_in_place]
    user: dict
    code: str


class Validated(BaseModel):
    log: Annotated[list, operator.add] = Field(default_factory=list)
    groups: Annotated[dict, merge_in_place] = Field(default_factory=dict)
    user: dict
    code: str

    @field_validator("code")
    @classmethod
    def tidy(cls, code):
        return f"{code.strip().upper()}!"  # Applied twice, it would show.


class Step(NamedTuple):
    """Nodes that run side by side, each with what it does. Only the first may set a plain key."""

    actions: list
    child: "list[Step] | None"
    how: str


ACTIONS = ["append", "mutate", "mutate and return", "group", "code", "ask", "overwrite"]


def steps(depth=0):
    children = (
        st.none() if depth == 2 else st.one_of(st.none(), st.none(), st.deferred(lambda: steps(depth + 1)))
    )
    step = st.builds(
        Step,
        st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=3),
        children,
        st.sampled_from(["node", "called", "sent"]),
    )
    return st.lists(step, min_size=1, max_size=3 - min(depth, 1))


def as_dict(state):
    return (
        dict(state)
        if isinstance(state, dict)
        else {key: getattr(state, key) for key in Validated.model_fields}
    )


def acting(name, action, is_first, asks):
    def node(state):
        state = as_dict(state)
        saw = f"{name} saw {len(state['log'])} {state['groups']} {state['user']} {state['code']}"
        update = {"log": [saw]}
        if action.startswith("mutate"):
            state["user"]["cart"].append(name)
            state["log"].append("never returned")
        if action == "ask" and asks:
            assert interrupt(name) == name
        if action == "group":
            update["groups"] = {"all": [name]}
        if is_first:
            update |= {
                "mutate and return": {"user": state["user"]},
                "code": {"code": f" {name} "},
                "overwrite": {"groups": Overwrite({"all": []})},
            }.get(action, {})
        return update

    return node


def build(schema, plan, asks, prefix="n", **options):
    builder, before = StateGraph(schema), START
    for number, step in enumerate(plan):
        names = [f"{prefix}{number}{letter}" for letter in "abc"[: len(step.actions)]]
        for name, action in zip(names, step.actions, strict=True):
            builder.add_node(name, acting(name, action, name == names[0], asks)).add_edge(before, name)
        builder.add_node(before := f"{prefix}{number}_join", lambda state: None).add_edge(names, before)
        if step.child:
            before = add_child(builder, before, build(Plain, step.child, asks, before, **options), step.how)
    return builder.compile(**options)


def add_child(builder, before, child, how):
    name = f"{before}_child"
    if how == "sent":
        only_log = TypedDict("OnlyLog", {"log": Annotated[list, operator.add]})  # noqa: UP013
        inner = (
            StateGraph(Plain, output_schema=only_log).add_node("inner", child).add_entry("inner").compile()
        )
        builder.add_node(name, inner)
        builder.add_conditional_edges(before, lambda state: [Send(name, as_dict(state)) for _ in range(2)])
    else:
        called = lambda state: {"log": child.invoke(as_dict(state))["log"][-1:]}  # noqa: E731
        builder.add_node(name, child if how == "node" else called).add_edge(before, name)
    return name


def first_input():
    return {"log": ["in"], "user": {"cart": []}, "code": " start "}


def assert_one_state(graph, saver, returned):
    returned.pop("__interrupt__", None)
    warm = graph.get_state(THREAD, subgraphs=True)
    saver.thread_cache.forget("t")
    assert graph.get_state(THREAD, subgraphs=True) == warm
    shown = export_thread(saver, "t")
    assert returned == warm.values == shown["values"] == ThreadReader(saver, "t").state().values
    assert sorted(warm.next) == sorted(shown["next"])
    return warm


@seed(6)
@settings(
    max_examples=int(os.environ.get("TREADLE_CASES", 30)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    steps(),
    st.sampled_from([Plain, Validated]),
    st.sampled_from([SyncDriver(), AsyncDriver()]),
    st.sampled_from([None, {"log": ["edit"]}, {"code": " edit ", "user": {"cart": ["edit"]}}]),
    st.booleans(),
)
def test_a_run_that_is_stopped_at_every_step_ends_the_same(plan, schema, drive, edit, prunes):
    # Both runs get the edit after the first join, which is step 2.
    def straight(saver):
        graph = build(schema, plan, False).with_storage(saver)
        if edit is None:
            return graph.invoke(first_input(), THREAD)
        graph.invoke(first_input(), THREAD, interrupt_after=["n0_join"])
        graph.update_state(THREAD, edit)
        return graph.invoke(None, THREAD)

    expected, saver, given = straight(InMemorySaver()), InMemorySaver(), first_input()
    if edit is None:
        assert build(schema, plan, False).invoke(first_input()) == expected
    while True:
        graph = build(schema, plan, True, interrupt_after="*").with_storage(saver)
        state = assert_one_state(graph, saver, drive(graph).invoke(given, THREAD))
        if edit is not None and state.metadata["step"] == 2:
            graph.update_state(THREAD, edit)
            edit = None
        elif not state.tasks:
            break
        if prunes:
            saver.prune(keep_last=1)
        saver.thread_cache.forget("t")
        given = (
            Command(resume={each.id: each.value for each in state.interrupts}) if state.interrupts else None
        )
    assert state.values == expected
