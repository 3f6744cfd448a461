import asyncio
import operator
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest

from tests.support.logs import THREAD, Logged, chain, logs, side_by_side
from treadle import (
    END,
    START,
    AIMessage,
    Command,
    GraphDefinitionError,
    InMemorySaver,
    MessagesState,
    NodeTimeoutError,
    Overwrite,
    RemoveMessage,
    RetryPolicy,
    Send,
    StateGraph,
    interrupt,
)
from treadle.engine.run import attempt


class Added(TypedDict):
    total: Annotated[int, operator.add]


class Replaced(TypedDict):
    total: int


@dataclass
class Defaulted:
    total: Annotated[int, operator.add] = 100


def writing(schema, *values):
    nodes = [(f"n{place}", lambda state, value=value: {"total": value}) for place, value in enumerate(values)]
    return StateGraph(schema).add_sequence(nodes).add_entry("n0").compile()


def around(schema, child):
    return StateGraph(schema).add_node("child", child).add_entry("child")


def ask(state):
    return {"log": [interrupt("q")]}


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        (Added, writing(Added, 1), 11),
        (Added, writing(Added, 1, 2), 13),
        (Added, writing(Replaced, 1, 2), 12),
        (Replaced, writing(Added, 1, 2), 13),
        (Replaced, writing(Defaulted, 1), 11),
        (Added, writing(Added, 1, Overwrite(0), 2), 2),
        (Added, around(Added, writing(Added, 1, 1)).compile(), 12),
    ],
)
def test_a_subgraph_hands_over_its_writes(drive, saver, parent, child, expected):
    assert drive(around(parent, child).compile(saver)).invoke({"total": 10}, THREAD) == {"total": expected}


def test_parallel_subgraphs_do_not_clash_on_a_key_that_they_only_read(drive):
    graph = drive(side_by_side(a=chain(x=None, y=None).compile(), b=chain(z=None).compile()).compile())
    assert graph.invoke({"note": "read"}) == {"log": ["x", "y", "z"], "note": "read"}
    assert {"a": {"log": ["x", "y"]}} in graph.stream({})


def test_a_subgraph_can_remove_messages_old_and_new(drive, saver):
    def tidy(state):
        return {"messages": [RemoveMessage(id=message.id) for message in state["messages"][:-1]]}

    nodes = [("draft", lambda state: {"messages": ["draft", AIMessage("final")]}), tidy]
    child = StateGraph(MessagesState).add_sequence(nodes).add_entry("draft").compile()
    result = drive(around(MessagesState, child).compile(saver)).invoke({"messages": "old"}, THREAD)
    assert [message.text for message in result["messages"]] == ["final"]


def test_commands_to_the_parent_from_parallel_tasks(drive, saver):
    def leave(name):
        return lambda state: Command(graph=Command.PARENT, update={"log": [f"to {name}"]}, goto=name)

    child = side_by_side(x=leave("left"), y=leave("right"), z=None).add_node("never", logs("never"))
    builder = chain(child=child.add_edge("z", "never").compile())
    graph = builder.add_node("left", logs("left")).add_node("right", logs("right")).compile(saver)
    assert drive(graph).invoke({}, THREAD)["log"] == ["z", "to left", "to right", "left", "right"]


def test_a_called_graph_commands_its_callers_graph(drive):
    child = chain(x=lambda state: Command(graph=Command.PARENT, goto="next")).compile()
    graph = chain(call=lambda state: child.invoke({})).add_node("next", logs("next")).compile()
    assert drive(graph).invoke({}) == {"log": ["next"]}


@pytest.mark.parametrize("style", ["plain", "gather", "threads"])
def test_called_graphs_resume_where_they_were(drive, saver, style):
    runs = []
    child = chain(first=lambda state: runs.append(state["note"]), ask=ask).compile()

    def plain(state):
        return [{"log": child.invoke({"note": note})["log"]} for note in "ab"]

    async def gather(state):
        both = await asyncio.gather(*(child.ainvoke({"note": note}) for note in "ab"))
        return {"log": [entry for result in both for entry in result["log"]]}

    def threads(state, config):
        with ThreadPoolExecutor(1) as pool:
            return {
                "log": [pool.submit(child.invoke, {"note": note}, config).result()["log"][0] for note in "ab"]
            }

    graph = drive(chain(call={"plain": plain, "gather": gather, "threads": threads}[style]).compile(saver))
    result = graph.invoke({}, THREAD)
    for number in range(2):
        result = graph.invoke(Command(resume={result["__interrupt__"][0].id: number}), THREAD)
    assert (sorted(result["log"]), sorted(runs)) == ([0, 1], ["a", "b"])


def test_a_pause_waits_for_a_graph_that_was_called_beside_the_one_that_asked(drive, saver):
    runs, began, gave_up = [], threading.Event(), threading.Event()

    def first(state):
        if state["note"] == "slow":
            began.set()
            assert gave_up.wait(30)
            time.sleep(0.02)  # A run that did not wait would have ended by now.
        assert began.wait(30)
        runs.append(state["note"])

    async def gather(state):
        try:
            await asyncio.gather(*(child.ainvoke({"note": note}) for note in ("quick", "slow")))
        finally:
            gave_up.set()

    child = chain(first=first, ask=ask).compile()
    graph = drive(chain(call=gather).compile(saver))
    result = graph.invoke({}, THREAD)
    assert sorted(runs) == ["quick", "slow"]
    for number in range(2):
        result = graph.invoke(Command(resume={result["__interrupt__"][0].id: number}), THREAD)
    assert sorted(runs) == ["quick", "slow"] and "__interrupt__" not in result


@pytest.mark.parametrize("fails", [False, True])
def test_a_graph_that_waits_for_a_sibling_that_has_stopped_holds_nothing_up(drive, monkeypatch, fails):
    monkeypatch.setattr(attempt, "_SIBLING_SECONDS", 600 if fails else 0.01)
    began, released = threading.Event(), threading.Event()

    def work(state):
        if state["note"] == "waits":
            began.set()
            return released.wait() and None
        assert began.wait(30)
        return 1 / 0 if fails else ask(state)

    async def gather(state):
        await asyncio.gather(*(child.ainvoke({"note": note}) for note in ("stops", "waits")))

    child = chain(work=work).compile()
    graph = chain(call=gather).compile(InMemorySaver())
    try:
        with pytest.raises(ZeroDivisionError) if fails else nullcontext():
            drive(graph).invoke({}, THREAD)
        assert graph.get_state(THREAD).next == ("call",)
    finally:
        released.set()


def test_sends_into_a_subgraph_pause_and_resume_apart(drive, saver):
    child = chain(first=None, ask=lambda state: {"log": [interrupt(state["note"])]}).compile()
    builder = StateGraph(Logged).add_node("child", child)
    builder.add_conditional_edges(START, lambda state: [Send("child", {"note": note}) for note in "ab"])
    graph = drive(builder.compile(saver))
    answers = {question.id: question.value.upper() for question in graph.invoke({}, THREAD)["__interrupt__"]}
    assert graph.invoke(Command(resume=answers), THREAD) == {"log": ["first", "A", "first", "B"]}


class Counting(TypedDict):
    calls: Annotated[int, operator.add]
    note: str


def counter(checkpointer):
    count = lambda state: {"calls": 1, "note": state["calls"] + 1}  # noqa: E731
    return around(Counting, count).compile(checkpointer)


@pytest.mark.parametrize(("setting", "notes"), [(None, [1, 1, 1]), (False, [1, 1, 1]), (True, [1, 2, 3])])
def test_the_three_checkpointer_settings(drive, saver, setting, notes):
    graph = drive(chain(middle=chain(child=counter(setting)).compile()).compile(saver))
    assert [graph.invoke({}, THREAD)["note"] for _ in range(3)] == notes
    assert any("child" in record.scope for record in saver.read("t")) == (setting is not False)
    saver.prune(keep_last=1)
    assert graph.invoke({}, THREAD)["note"] == (4 if setting else 1)


def test_a_subgraph_that_keeps_its_state_follows_a_fork(drive, saver):
    graph = drive(chain(child=counter(True)).compile(saver))
    for _ in range(3):
        graph.invoke({}, THREAD)
    second_turn = [state for state in graph.get_state_history(THREAD) if state.next == ("child",)][1]
    assert graph.invoke(None, second_turn.config)["note"] == 2
    assert graph.invoke({}, THREAD)["note"] == 3


def test_a_subgraph_that_keeps_its_state_cannot_run_twice_at_once():
    async def slow(state):
        await asyncio.sleep(0.01)

    builder = StateGraph(Logged).add_node("child", chain(slow=slow).compile(True))
    builder.add_conditional_edges(START, lambda state: [Send("child", {})] * 2)
    with pytest.raises(GraphDefinitionError, match="checkpointer=None"):
        asyncio.run(builder.compile(InMemorySaver()).ainvoke({}, THREAD))


def test_a_subgraph_that_stores_nothing_can_still_ask(drive):
    graph = drive(chain(child=chain(first=None, ask=ask).compile(False)).compile(InMemorySaver()))
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="a"), THREAD) == {"log": ["first", "a"]}


@pytest.mark.parametrize("thread_id", ["t", "other"])
def test_a_graph_with_its_own_saver_and_thread_is_no_subgraph(drive, thread_id):
    own = chain(x=None).compile(InMemorySaver())
    other = {"configurable": {"thread_id": thread_id}}
    graph = drive(chain(call=lambda state: {"note": own.invoke({}, other)["log"]}).compile(InMemorySaver()))
    assert [graph.invoke({}, THREAD)["note"] for _ in range(2)] == [["x"], ["x", "x"]]


def test_config_context_and_store_flow_down(drive):
    def look(state, config, runtime):
        return {"log": [config["configurable"]["who"], runtime.context, runtime.store]}

    inner = chain(look=look).compile()
    graph = drive(chain(middle=chain(call=lambda state: inner.invoke({})).compile()).compile(store="shelf"))
    assert graph.invoke({}, {"configurable": {"who": "me"}}, context=7) == {"log": ["me", 7, "shelf"]}


def test_a_subgraph_in_a_loop_starts_fresh_each_time(drive, saver):
    builder = chain(child=chain(ask=ask).compile())
    graph = drive(
        builder.add_edge("child", condition=lambda s: END if len(s["log"]) == 2 else "child").compile(saver)
    )
    graph.invoke({}, THREAD)
    assert "__interrupt__" in graph.invoke(Command(resume=1), THREAD)
    assert graph.invoke(Command(resume=2), THREAD) == {"log": [1, 2]}


@pytest.mark.parametrize("written", [["a"], Overwrite(["a"])])
def test_a_command_to_the_parent_comes_after_the_childs_writes(drive, written):
    leave = Command(graph=Command.PARENT, update={"note": "command", "log": ["b"]})
    first = {"note": "write", "log": written}
    graph = chain(child=chain(a=lambda state: first, b=lambda state: leave).compile()).compile()
    assert drive(graph).invoke({}) == {"note": "command", "log": ["a", "b"]}


def test_a_subgraph_may_remove_a_message_that_its_parent_never_had(drive):
    child = around(MessagesState, lambda state: {"messages": [RemoveMessage(id="task"), AIMessage("done")]})
    builder = StateGraph(MessagesState).add_node("child", child.compile())
    builder.add_conditional_edges(START, lambda state: Send("child", {"messages": AIMessage("x", id="task")}))
    assert [message.text for message in drive(builder.compile()).invoke({})["messages"]] == ["done"]


def test_a_subgraph_that_keeps_its_state_counts_nothing_twice_and_survives_a_rename(drive, saver):
    child = chain(count=lambda state: {"log": [len(state["log"])]}).compile(True)
    drive(chain(child=child).compile(saver)).invoke({}, THREAD)
    assert drive(chain(child=child).compile(saver)).invoke({}, THREAD) == {"log": [0, 1]}
    chain(old=counter(True)).compile(saver).invoke({}, THREAD)
    assert chain(new=counter(True)).compile(saver, renamed={"old": "new"}).invoke({}, THREAD)["note"] == 2


@pytest.mark.parametrize(("fails_inside", "runs"), [(False, 2), (True, 1)])
def test_a_retry_calls_a_graph_again_unless_it_was_the_graph_that_failed(drive, fails_inside, runs):
    firsts, faults = [], [ConnectionError()]

    def fail_once(state):
        if faults:
            raise faults.pop()

    child = chain(first=lambda state: firsts.append(1), second=fail_once if fails_inside else None).compile()
    builder = StateGraph(Logged).add_node(
        "call", lambda state: fail_once(child.invoke({})), retry_policy=RetryPolicy(initial_interval=0)
    )
    drive(builder.add_entry("call").compile(InMemorySaver())).invoke({}, THREAD)
    assert len(firsts) == runs


def test_a_graph_started_in_the_background_outlives_the_run():
    started = []

    async def fire(state):
        started.append(asyncio.create_task(chain(later=None).compile().ainvoke({})))

    async def main():
        await chain(fire=fire).compile(InMemorySaver()).ainvoke({}, THREAD)
        return await started[0]

    assert asyncio.run(main()) == {"log": ["later"]}


def test_a_subgraph_that_keeps_its_state_is_retried_after_a_timeout(drive, limits_count_from):
    attempts, retried = [], threading.Event()
    limits_count_from(lambda: attempts and not retried.is_set())

    def slow_at_first(state):
        attempts.append(len(attempts))
        if len(attempts) == 1:
            assert retried.wait(10)
        return {"log": ["done"]}

    def release_the_first(error):
        threading.Timer(0.02, retried.set).start()
        return isinstance(error, NodeTimeoutError)

    policy = RetryPolicy(initial_interval=0, max_attempts=20, retry_on=release_the_first)
    child = chain(slow=slow_at_first).compile(checkpointer=True)
    builder = StateGraph(Logged).add_node("child", child, timeout=0.2, retry_policy=policy).add_entry("child")
    assert drive(builder.compile(InMemorySaver())).invoke({}, THREAD) == {"log": ["done"]}
    assert len(attempts) > 1
