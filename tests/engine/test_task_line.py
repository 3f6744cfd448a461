"""@tasks wait their turn without a thread each."""

import asyncio
import threading
from concurrent.futures import wait

import pytest

from treadle import NodeTimeoutError, entrypoint, task
from treadle.engine.run import futures
from treadle.flows.pool import THREADS_PER_GROUP


@pytest.fixture
def begun(monkeypatch):
    """The futures that have been given a thread."""
    seen, begin = [], futures.TaskFuture.begin
    monkeypatch.setattr(futures.TaskFuture, "begin", lambda self: seen.append(self) or begin(self))
    return seen


@pytest.mark.parametrize("limit", [1, 3, None])
@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_tasks_hold_no_thread(limit, is_async, begun):
    go = threading.Event()
    work = task(lambda n: go.wait(60) and n)

    def start(count):
        started = [work(n) for n in range(count)]
        assert len(begun) == (limit or THREADS_PER_GROUP)
        go.set()
        return started

    async def awaiting(count):
        return [await future for future in start(count)]

    flow = entrypoint()(awaiting if is_async else lambda count: [each.result() for each in start(count)])
    config = {"max_concurrency": limit}
    assert (asyncio.run(flow.ainvoke(200, config)) if is_async else flow.invoke(200, config)) == [*range(200)]


@pytest.mark.parametrize("limit", [1, 3])
def test_tasks_that_wait_for_tasks_share_the_limit_and_finish(limit, begun):
    @task
    def tree(depth):
        running.append(sum(not future.done() for future in begun))
        return sum(each.result() for each in wait([tree(depth - 1) for _ in range(4)]).done) if depth else 1

    running = []
    assert entrypoint()(lambda depth: tree(depth).result()).invoke(3, {"max_concurrency": limit}) == 64
    assert max(running) <= 4 * limit


def test_a_task_may_wait_for_a_later_sibling():
    later, is_known = [], threading.Event()

    @entrypoint()
    def flow(n):
        first = task(lambda: is_known.wait(60) and later[0].result() + 1, name="first")()
        later.append(task(lambda: n, name="second")())
        is_known.set()
        return first.result()

    assert flow.invoke(1, {"max_concurrency": 1}) == 2


def test_tasks_in_line_never_run_once_their_caller_is_stopped():
    go, ran, started = threading.Event(), [], []
    work = task(lambda n: ran.append(n) or go.wait(60))

    @entrypoint(timeout=0.05)
    def flow(count):
        started.extend(work(n) for n in range(count))

    with pytest.raises(NodeTimeoutError):
        flow.invoke(5, {"max_concurrency": 1})
    wait(started[1:], 60)
    go.set()
    assert ran in ([], [0])


def test_a_task_has_its_own_timeout():
    go = threading.Event()
    with pytest.raises(NodeTimeoutError, match="@task wait"):
        entrypoint()(lambda seconds: task(timeout=0.01)(go.wait)(seconds).result()).invoke(60)
    go.set()
