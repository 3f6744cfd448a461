import asyncio
import threading
from dataclasses import dataclass

import pytest

from tests.support.twins import on_both
from treadle import (
    START,
    AIMessage,
    Command,
    GraphDefinitionError,
    InMemorySaver,
    MessagesState,
    RetryPolicy,
    SqliteSaver,
    StateGraph,
    entrypoint,
    interrupt,
    task,
)

THREAD = {"configurable": {"thread_id": "1"}}


def test_turns_pauses_and_streams_are_as_in_langgraph():
    def scenario(lib):
        calls = []

        @lib.task
        def double(x):
            calls.append(x)
            return x * 2

        @lib.task
        def ask(x):
            return lib.interrupt(x)

        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def flow(x, *, previous=None, runtime):
            doubled = double(x).result()
            value = [ask(doubled).result(), previous, runtime.previous]
            return lib.entrypoint.final(value=value, save=doubled)

        seen, yes = [], lib.Command(resume="yes")
        for given, modes in ((1, ["values"]), (yes, []), (2, ["values"]), (yes, ["values"])):
            seen += flow.stream(given, THREAD, stream_mode=["updates", "tasks", *modes])
            state = flow.get_state(THREAD)
            seen += [state.values, state.next, state.interrupts]
        return [*seen, calls, *(flow.invoke(given, THREAD) for given in (3, yes, None))]

    assert on_both(scenario)[-1] == ["yes", 4, 4]


def test_a_paused_turn_does_not_give_the_last_turns_result():
    flow = entrypoint(InMemorySaver())(lambda asks: {"done": asks and interrupt("?")})
    assert flow.invoke(False, THREAD) == {"done": False}
    assert [*flow.invoke(True, THREAD)] == ["__interrupt__"]


def test_any_value_is_a_result_and_the_next_previous():
    def scenario(lib):
        @lib.entrypoint(checkpointer=lib.InMemorySaver())
        def flow(given, previous):
            seen.append(previous)
            return given["give"]

        seen = []
        for result in ({"a": 1}, None, [None, {}], 0, {}, "end"):
            seen.append(flow.invoke({"give": result}, THREAD))
        flow.update_state(THREAD, "edited")
        return [*seen, flow.invoke({"give": 1}, THREAD), seen[-1]]

    assert on_both(scenario)[-1] == "edited"


@dataclass
class Total:
    n: int


def test_an_async_entrypoint_is_retried_without_its_tasks_and_outlives_its_saver(tmp_path):
    calls = []

    @task
    async def fetch(n):
        calls.append(n)
        return n

    async def add(numbers: list[int], previous: Total | None) -> entrypoint.final[int, Total]:
        total = sum(await asyncio.gather(*map(fetch, numbers))) + (previous.n if previous else 0)
        calls.append("tried")
        if calls.count("tried") == 1:
            raise ConnectionError
        return entrypoint.final(value=total, save=Total(total))

    for numbers, total in (([1, 2], 3), ([4], 7)):
        with SqliteSaver(tmp_path / "db") as saver:
            flow = entrypoint(saver, retry_policy=RetryPolicy(initial_interval=0, jitter=False))(add)
            assert asyncio.run(flow.ainvoke(numbers, THREAD)) == total
    assert calls == [1, 2, "tried", "tried", 4, "tried"]
    assert flow.get_output_jsonschema() == {"type": "integer"}


def test_a_tasks_chunk_comes_while_the_entrypoint_runs():
    was_read = threading.Event()

    @entrypoint()
    def flow(text):
        return task(str.upper)(text).result(), was_read.wait(60)

    chunks = flow.stream("a")
    assert next(chunks) == {"upper": "A"}
    was_read.set()
    assert [*chunks] == [{"flow": ("A", True)}]


def test_an_entrypoint_is_a_node_and_may_be_called_from_another():
    @entrypoint()
    def inner(text):
        return AIMessage(text + interrupt("more?"))

    @entrypoint()
    def outer(state):
        return {"messages": [inner.invoke(state["messages"][-1].text)]}

    graph = StateGraph(MessagesState).add_node(outer).add_edge(START, "outer").compile(InMemorySaver())
    graph.invoke({"messages": ["a"]}, THREAD)
    assert [each.text for each in graph.invoke(Command(resume="b"), THREAD)["messages"]] == ["a", "ab"]


def test_what_cannot_be_an_entrypoint_is_refused():
    with pytest.raises(GraphDefinitionError, match="brackets"):
        entrypoint(lambda x: x)
    with pytest.raises(GraphDefinitionError, match="cannot be called"):
        entrypoint()(lambda: 1)
    with pytest.raises(GraphDefinitionError, match="cannot yield"):
        entrypoint()(lambda x: (yield x))
