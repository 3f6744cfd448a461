import asyncio
import contextvars
import threading
import time
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import partial

import pytest

from tests.support.logs import THREAD, Logged, chain, logs, side_by_side
from treadle import (
    END,
    START,
    CachePolicy,
    Command,
    GraphRecursionError,
    InMemoryCache,
    InMemorySaver,
    NodeTimeoutError,
    RetryPolicy,
    RunControl,
    RunDrainedError,
    Send,
    StateGraph,
    get_config,
    interrupt,
    task,
)

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def fan_out(worker, count):
    builder = StateGraph(Logged).add_node("work", worker)
    return builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(count)])


def test_parallel_nodes_really_overlap_and_write_in_plan_order(drive):
    meeting = threading.Barrier(3, timeout=20)

    def work(number):
        meeting.wait()
        return {"log": [number]}

    assert drive(fan_out(work, 3).compile()).invoke({}) == {"log": [0, 1, 2]}


@pytest.mark.parametrize("is_async", [False, True])
def test_max_concurrency(drive, is_async):
    running, seen = set(), []

    def work(number):
        running.add(number)
        time.sleep(0.002)
        seen.append(len(running))
        running.remove(number)

    async def awork(number):
        await asyncio.to_thread(work, number)

    drive(fan_out(awork if is_async else work, 12).compile()).invoke({}, {"max_concurrency": 2})
    assert len(seen) == 12 and max(seen) <= 2


def test_a_deferred_node_waits_for_sends(drive):
    builder = fan_out(lambda n: Command(update={"log": [n]}, goto=[Send("work", 9)] if n == 0 else []), 2)
    builder.add_node("sum", logs("sum"), defer=True).add_edge("work", "sum")
    assert drive(builder.compile()).invoke({}) == {"log": [0, 1, 9, "sum"]}


def test_a_half_reached_join_does_not_carry_into_the_next_turn(drive):
    builder = StateGraph(Logged).add_conditional_edges(START, lambda state: state["note"])
    for name in ("a", "b", "both"):
        builder.add_node(name, logs(name))
    graph = drive(builder.add_edge(["a", "b"], "both").compile(InMemorySaver()))
    graph.invoke({"note": "a"}, THREAD)
    assert graph.invoke({"note": "b"}, THREAD)["log"] == ["a", "b"]


def test_the_recursion_limit_leaves_the_thread_usable(drive):
    builder = chain(a=None).add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 5 else END)
    graph = drive(builder.compile(InMemorySaver()))
    with pytest.raises(GraphRecursionError, match="of 3 steps at node 'a'"):
        graph.invoke({}, {**THREAD, "recursion_limit": 3})
    assert len(graph.get_state(THREAD).values["log"]) == 3
    assert len(graph.invoke(None, THREAD)["log"]) == 5


def test_a_router_that_raises_once(drive, saver):
    faults = [KeyError("once")]

    def route(state):
        if faults:
            raise faults.pop()
        return "b"

    graph = drive(chain(a=None).add_node("b", logs("b")).add_conditional_edges("a", route).compile(saver))
    with pytest.raises(KeyError) as caught:
        graph.invoke({}, THREAD)
    assert "router after 'a'" in caught.value.__notes__[0]
    assert (saver.get_thread("t").status, graph.get_state(THREAD).tasks[0].error) == (
        "error",
        "KeyError('once')",
    )
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}
    assert saver.get_thread("t").status == "idle"


def test_siblings_of_a_failed_node_finish_and_do_not_run_again(drive, saver):
    failed, runs = threading.Event(), []

    def bad(state):
        if not failed.is_set():
            failed.set()
            raise ValueError("first time")

    def slow(state):
        failed.wait(20)
        runs.append(1)
        return {"log": ["slow"]}

    graph = drive(side_by_side(bad=bad, slow=slow).compile(saver))
    with pytest.raises(ValueError, match="In node 'bad'"):
        graph.invoke({}, THREAD)
    assert graph.get_state(THREAD)[:2] == ({"log": ["slow"]}, ("bad",))
    assert (graph.invoke(None, THREAD), runs) == ({"log": ["slow"]}, [1])


@pytest.mark.parametrize(("error", "attempts"), [(ConnectionError, 3), (ValueError, 1)])
def test_retries(drive, error, attempts):
    made = []

    def fail(state):
        made.append(1)
        raise error

    with pytest.raises(error):
        drive(StateGraph(Logged).add_node(fail, retry_policy=AT_ONCE).add_entry("fail").compile()).invoke({})
    assert len(made) == attempts


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_ends_the_attempt_and_its_late_result_is_dropped(drive, is_async):
    release = threading.Event()

    def stuck(state):
        release.wait(20)
        return {"log": ["late"]}

    async def astuck(state):
        await asyncio.sleep(20)

    builder = (
        StateGraph(Logged).add_node("stuck", astuck if is_async else stuck, timeout=0.02).add_entry("stuck")
    )
    graph = drive(builder.compile(InMemorySaver()))
    with pytest.raises(NodeTimeoutError, match=r"'stuck' ran for more than 0.02 s"):
        graph.invoke({}, THREAD)
    release.set()
    assert graph.get_state(THREAD)[:2] == ({"log": []}, ("stuck",))


def test_the_cache(drive):
    runs, cache = [], InMemoryCache()

    def work(state):
        runs.append(state["note"])
        return {"log": [state["note"]]}

    def graph(**policy):
        builder = StateGraph(Logged).add_node(work, cache_policy=CachePolicy(**policy))
        return drive(builder.add_entry("work").compile(cache=cache))

    graph().invoke({"note": "a"})["log"].append("spoilt")
    assert graph().stream({"note": "a"}) == [{"work": {"log": ["a"]}, "__metadata__": {"cached": True}}]
    for note in "bb":
        graph(ttl=0).invoke({"note": note})
    for note in "cC":
        graph(key_func=lambda state: state["note"].lower()).invoke({"note": note})
    assert runs == ["a", "b", "b", "c"]


def test_config_context_and_store_reach_nodes_and_routers_but_not_the_thread(drive):
    @dataclass
    class Context:
        user: str

    def look(state, config, runtime, store):
        assert get_config()["configurable"] == config["configurable"]
        return {"log": [runtime.context, store, config["metadata"]["langgraph_node"], config["tags"]]}

    def route(state, config):
        assert config["configurable"]["api_key"] == "hunter2"
        return END

    saver = InMemorySaver()
    builder = (
        StateGraph(Logged, Context).add_node(look).add_entry("look").add_conditional_edges("look", route)
    )
    graph = drive(
        builder.compile(saver, store="shelf").with_config(tags=["x"], configurable={"api_key": "hunter2"})
    )
    assert graph.invoke({}, THREAD, context={"user": "me"})["log"] == [Context("me"), "shelf", "look", ["x"]]
    assert not any(b"hunter2" in record.body for record in saver.read("t"))


def test_context_variables_flow_in_and_not_out(drive):
    variable = contextvars.ContextVar("variable")

    def plain(state):
        return {"log": [variable.set("changed").old_value]}

    async def awaited(state):
        return plain(state)

    variable.set("caller's")
    graph = drive(chain(a=plain, b=awaited, c=awaited, d=plain).compile())
    assert graph.invoke({})["log"] == [variable.get()] * 4 == ["caller's"] * 4


def test_batch(drive):
    graph = drive(chain(a=lambda state: {"log": [1 / state["note"]]}).compile())
    first, second = graph.batch([{"note": 2}, {"note": 0}], return_exceptions=True)
    assert (first["log"], type(second)) == ([0.5], ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        graph.batch([{"note": 2}, {"note": 0}])


def test_a_sync_node_does_not_block_the_event_loop():
    async def main():
        ticked = threading.Event()
        asyncio.get_running_loop().call_later(0.01, ticked.set)
        return await chain(a=lambda state: {"log": [ticked.wait(20)]}).compile().ainvoke({})

    assert asyncio.run(main()) == {"log": [True]}


def test_async_nodes_under_invoke_share_a_loop_and_may_invoke_too():
    async def which(state):
        return {"log": [asyncio.get_running_loop()]}

    graph = chain(a=which).compile()

    async def nested(state):
        return graph.invoke({})

    assert graph.invoke({}) == graph.invoke({}) != chain(a=nested).compile().invoke({})


def test_cancelling_keeps_finished_work_and_frees_the_thread(saver):
    async def main():
        waits, runs = [asyncio.Event()], []

        async def quick(state):
            runs.append(1)
            return {"log": ["quick"]}

        async def stuck(state):
            if waits:
                await waits.pop().wait()

        graph = side_by_side(quick=quick, stuck=stuck).compile(saver)
        run = asyncio.create_task(graph.ainvoke({}, THREAD))
        while (await graph.aget_state(THREAD)).next != ("stuck",):
            await asyncio.sleep(0.001)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        assert await graph.ainvoke(None, {"configurable": {"thread_id": "t", "on_busy": "reject"}}) == {
            "log": ["quick"]
        }
        assert runs == [1]

    asyncio.run(main())


def test_draining_stops_between_steps(drive):
    control = RunControl()
    graph = drive(chain(a=lambda state: control.drain() or {"log": ["a"]}, b=None).compile(InMemorySaver()))
    with pytest.raises(RunDrainedError, match="before node 'b'"):
        graph.invoke({}, THREAD, control=control)
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}


@pytest.mark.parametrize("is_async", [False, True])
def test_recorded_tasks_do_not_repeat_across_a_retry_or_a_pause(drive, saver, is_async):
    runs, faults = [], [ConnectionError()]

    @task
    def double(number):
        runs.append(number)
        return (number * 2,)

    @task(retry_policy=AT_ONCE)
    async def ask(number):
        return interrupt(number)

    def finish(results):
        if faults:
            raise faults.pop()
        return {"log": results}

    def node(state):
        return finish([future.result() for future in [double(1), double(2), ask(3), ask(4)]])

    async def anode(state):
        return finish([await future for future in [double(1), double(2), ask(3), ask(4)]])

    builder = (
        StateGraph(Logged).add_node("a", anode if is_async else node, retry_policy=AT_ONCE).add_entry("a")
    )
    graph = drive(builder.compile(saver))
    answers = {question.id: -question.value for question in graph.invoke({}, THREAD)["__interrupt__"]}
    assert graph.invoke(Command(resume=answers), THREAD) == {"log": [(2,), (4,), -3, -4]}
    assert sorted(runs) == [1, 2]


def test_an_uncollected_task_error_fails_its_node(drive):
    fail = task(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        drive(chain(a=lambda state: fail() and None).compile()).invoke({})


@pytest.mark.parametrize("work", [lambda: 1, partial(asyncio.sleep, 0, 1)])
def test_a_task_under_a_blocking_invoke_inside_an_event_loop(work):
    async def main():
        return chain(a=lambda state: {"log": [task(work)().result(20)]}).compile().invoke({})

    assert asyncio.run(main()) == {"log": [1]}


def test_tasks_keep_to_max_concurrency_and_are_ordinary_futures(drive):
    running = []

    @task
    def work():
        running.append(1)
        time.sleep(0.002)
        seen = len(running)
        running.pop()
        return seen

    graph = chain(
        a=lambda state: {"log": [done.result() for done in as_completed([work() for _ in range(9)])]}
    )
    log = drive(graph.compile()).invoke({}, {"max_concurrency": 2})["log"]
    assert len(log) == 9 and max(log) <= 2


def test_a_cached_command_is_not_shared_with_the_state(drive):
    @dataclass
    class Unhashable:
        def __call__(self, state):
            return Command(update={"note": [[1]]})

    builder = StateGraph(Logged).add_node("a", Unhashable(), cache_policy=CachePolicy()).add_entry("a")
    graph = drive(builder.compile(cache=InMemoryCache()))
    for _ in range(2):
        graph.invoke({})["note"][0].append("spoilt")
    assert graph.invoke({})["note"] == [[1]]


def test_ctrl_c_just_after_the_thread_is_taken_frees_it(saver, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    graph = chain(a=None).compile(saver)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("treadle.engine.run.holding.Appender", interrupted)
        graph.invoke({}, THREAD)
    assert graph.invoke({}, {"configurable": {"thread_id": "t", "on_busy": "reject"}}) == {"log": ["a"]}
