import operator
import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

from tests.support.twins import on_both
from treadle import (
    START,
    Command,
    EphemeralValue,
    InMemorySaver,
    IsLastStep,
    RemainingSteps,
    Send,
    SqliteSaver,
    StateGraph,
    UntrackedValue,
    interrupt,
)

THREAD = {"configurable": {"thread_id": "1"}}


def test_marked_keys_live_as_they_do_in_langgraph():
    def scenario(lib):
        class State(TypedDict, total=False):
            n: int
            brief: Annotated[str, lib.EphemeralValue]
            client: Annotated[object, lib.UntrackedValue]
            left: lib.RemainingSteps
            last: lib.IsLastStep

        seen = []

        def node(update, asks=False):
            def run(state):
                seen.append(dict(state))
                if asks:
                    lib.interrupt("go on?")
                return update

            return run

        builder = lib.StateGraph(State).add_edge(START, "a").add_edge("a", "b").add_edge("c", "d")
        builder.add_node("a", node({"brief": "A", "client": print, "left": 3})).add_node("b", node({"n": 2}))
        builder.add_node("c", node({"brief": "C"}, asks=True)).add_node("d", node({"brief": "D"}))
        graph = builder.add_conditional_edges("b", node("c")).compile(lib.InMemorySaver())
        config = {**THREAD, "recursion_limit": 4}
        given = {"n": 1, "brief": "in", "client": "in", "left": 9}
        seen += graph.invoke(given, config, stream_mode=["values", "updates", "tasks"])
        seen += [graph.get_state(config).values, graph.invoke(lib.Command(resume=1, update={"n": 7}), config)]
        seen += [
            graph.invoke({"n": 5}, config),
            [each.values for each in graph.get_state_history(config, filter={"source": "loop"})],
        ]
        return seen

    assert {"n": 2, "client": print, "left": 1, "last": True} in on_both(scenario)


@dataclass
class Plain:
    n: int = 0
    left: RemainingSteps = 25
    last: IsLastStep = False


class Model(BaseModel):
    n: int = 0
    left: RemainingSteps
    last: IsLastStep = False


@pytest.mark.parametrize("schema", [Plain, Model])
def test_a_loop_on_an_object_state_stops_itself_before_the_limit(schema):
    def count(state):
        state.n += state.left
        return state

    builder = StateGraph(schema).add_node(count).add_edge(START, "count")
    builder.add_conditional_edges("count", lambda state: "__end__" if state.last else "count")
    assert builder.compile(InMemorySaver()).invoke({}, {**THREAD, "recursion_limit": 5}) == {
        "n": 4 + 3 + 2 + 1
    }


class Private(TypedDict, total=False):
    log: Annotated[list, operator.add]
    secret: Annotated[str, UntrackedValue]
    lock: Annotated[object, UntrackedValue(object, guard=False)]
    brief: Annotated[str, EphemeralValue]
    left: RemainingSteps


def test_an_untracked_value_reaches_no_record(tmp_path):
    def work(given):
        return {"log": [given.get("state", given)["secret"][:3]], "lock": threading.Lock()}

    builder = StateGraph(Private).add_node("open", lambda state: {"lock": threading.Lock()}).add_node(work)
    builder.add_node("ask", lambda state: {"log": [interrupt("?"), "secret" in state]}).add_edge(
        START, "open"
    )
    builder.add_conditional_edges("open", lambda s: [Send("work", s), Send("work", {"state": s}), "ask"])
    with SqliteSaver(tmp_path / "db") as saver:
        graph = builder.compile(saver)
        assert graph.invoke({"secret": "hunter2"}, THREAD)["secret"] == "hunter2"
        assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["yes", False, "hun", "hun"]}
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())


def test_an_untracked_value_is_the_very_object_that_was_written():
    class State(TypedDict):
        session: Annotated[Plain, UntrackedValue]

    session, seen = Plain(), []
    builder = StateGraph(State).add_edge(START, "open")
    builder.add_sequence(
        [("open", lambda s: {"session": session}), ("use", lambda s: seen.append(s["session"]))]
    )
    assert builder.compile(InMemorySaver()).invoke({}, THREAD)["session"] is seen[0] is session


@pytest.mark.parametrize("is_called", [False, True])
def test_a_command_to_the_parent_may_carry_the_whole_state(is_called):
    class Parent(TypedDict):
        log: Annotated[list, operator.add]

    def leave(state):
        return Command(graph=Command.PARENT, goto=Send("after", state), update={**state, "log": ["left"]})

    child = StateGraph(Private).add_edge(START, "open")
    child = child.add_sequence(
        [("open", lambda s: {"lock": threading.Lock(), "brief": "x"}), leave]
    ).compile()
    builder = StateGraph(Parent).add_node("child", (lambda s: child.invoke(s)) if is_called else child)
    builder.add_node("after", lambda state: {"log": [state["brief"]]}).add_edge(START, "child")
    assert builder.compile(InMemorySaver()).invoke({"log": []}, THREAD) == {"log": ["left", "x"]}
