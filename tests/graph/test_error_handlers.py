from typing import TypedDict

import pytest

from tests.support.twins import on_both
from treadle import START, Command, InMemorySaver, RetryPolicy, StateGraph, interrupt

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict, total=False):
    n: int


@pytest.mark.parametrize("does", ["write", "jump", "nothing", "ask"])
@pytest.mark.parametrize("is_default", [False, True])
def test_a_handler_takes_over_after_the_last_retry_as_in_langgraph(does, is_default):
    def scenario(lib):
        seen = []

        def fragile(state, runtime):
            seen.append(runtime.execution_info.node_attempt)
            raise ConnectionError("down")

        def handler(state, error: lib.NodeError):
            seen.append((state, error.node, "down" in str(error.error)))
            if does == "ask":
                return {"n": lib.interrupt("what now?")}
            return {"write": {"n": 5}, "jump": lib.Command(update={"n": 6}, goto="mend")}.get(does)

        retry = lib.RetryPolicy(initial_interval=0, max_attempts=2, jitter=False)
        policies, builder = {"retry_policy": retry, "error_handler": handler}, lib.StateGraph(State)
        builder.add_node("fragile", fragile, **({} if is_default else policies))
        if is_default:
            builder.set_node_defaults(**policies)
        for name in ("after", "mend", "side", "joined"):
            builder.add_node(name, lambda *args, name=name: seen.append(name))
        builder.add_edge(START, "side").add_edge("side", "fragile").add_edge("fragile", "after")
        graph = builder.add_edge(["side", "fragile"], "joined").compile(lib.InMemorySaver())
        chunks = [*graph.stream({"n": 0}, THREAD)]
        if does == "ask":
            seen.append(graph.invoke(lib.Command(resume=7), THREAD))
        return seen, graph.get_state(THREAD).values, None if is_default else chunks

    assert on_both(scenario)[0][:4] == ["side", 1, 2, ({"n": 0}, "fragile", True)]


def test_a_handler_that_raises_fails_the_run_and_the_node_is_then_tried_again():
    def node(state):
        if errors:
            raise errors.pop()
        return {"n": interrupt("n?")}

    def handler(state, error):
        raise KeyError("no better") from error.error

    errors = [ValueError("first")]
    builder = StateGraph(State).add_node(
        node, error_handler=handler, retry_policy=RetryPolicy(max_attempts=1)
    )
    graph = builder.add_edge(START, "node").compile(InMemorySaver())
    with pytest.raises(KeyError) as raised:
        graph.invoke({}, THREAD)
    assert raised.value.__cause__.args == ("first",)
    graph.invoke(None, THREAD)
    assert [*graph.stream(Command(resume=2), THREAD)] == [{"node": {"n": 2}}]
