"""A thread is free as soon as nobody runs it, and never has two runners."""

import asyncio
import gc
import inspect
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from tests.support.logs import THREAD, Logged, chain, side_by_side
from treadle import InMemorySaver, SqliteSaver, StateGraph, get_stream_writer
from treadle.errors import NodeTimeoutError, StorageError, ThreadBusyError
from treadle.flows.outbox import CAPACITY
from treadle.storage.log import hold
from treadle.storage.log.appender import Appender

REJECT = {"configurable": {"thread_id": "t", "on_busy": "reject"}}
SOON = {"configurable": {"thread_id": "t", "busy_timeout": 20}}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hold, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(hold, "_TICK_SECONDS", 0.005)


@pytest.fixture(params=["sync", "async"])
def opened(request):
    """Opens a stream, and gives a blocking iterator that is left unclosed until the test ends."""
    loop = asyncio.new_event_loop()
    runner = threading.Thread(target=loop.run_forever)
    runner.start()
    streams = []

    def on_loop(method):
        async def call():
            return await method()

        return asyncio.run_coroutine_threadsafe(call(), loop).result(30)

    def blocking(chunks):
        with suppress(StopAsyncIteration):
            while True:
                yield on_loop(chunks.__anext__)

    def open_stream(graph, **options):
        if request.param == "sync":
            streams.append(graph.stream({}, THREAD, **options))
            return streams[-1]
        streams.append(graph.astream({}, THREAD, **options))
        return blocking(streams[-1])

    yield open_stream
    for chunks in streams:
        chunks.close() if request.param == "sync" else on_loop(chunks.aclose)
    loop.call_soon_threadsafe(loop.stop)
    runner.join()
    loop.close()


def elsewhere(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def until_free(saver):
    until(lambda: saver.get_thread("t").status != "busy")


def flood(state):
    for number in range(CAPACITY * 2):
        get_stream_writer()(number)
    return {"log": ["flood"]}


async def aflood(state, writer):
    for number in range(CAPACITY * 2):
        writer(number)
        await asyncio.sleep(0)
    return {"log": ["flood"]}


WAITING_GRAPHS = {
    "between steps": (lambda: chain(a=None, b=None), {}),
    "nothing committed": (lambda: chain(a=None, b=None), {"durability": "exit"}),
    "in mid-token": (lambda: chain(a=flood, b=None), {"stream_mode": "custom"}),
    "async node": (lambda: chain(a=aflood, b=None), {"stream_mode": "custom"}),
    "nested siblings": (
        lambda: chain(outer=side_by_side(a=flood, b=aflood, c=None).compile()),
        {"stream_mode": "custom", "subgraphs": True},
    ),
}


@pytest.mark.parametrize("case", WAITING_GRAPHS)
def test_a_slow_reader_gets_its_whole_run_though_the_thread_was_free(saver, opened, impatient, case):
    build, options = WAITING_GRAPHS[case]
    graph, other = build().compile(saver), {"configurable": {"thread_id": "other"}}
    expected = len(list(graph.stream({}, other, **options)))
    chunks = opened(graph, **options)
    next(chunks)
    until_free(saver)
    assert 1 + len(list(chunks)) == expected
    assert graph.get_state(THREAD)[:2] == graph.get_state(other)[:2]
    assert saver.get_thread("t").status == "idle"


@pytest.mark.parametrize("case", WAITING_GRAPHS)
def test_a_reader_that_returns_to_a_used_thread_is_told(saver, opened, impatient, case):
    build, options = WAITING_GRAPHS[case]
    graph = build().compile(saver)
    chunks = opened(graph, **options)
    next(chunks)
    result = elsewhere(graph.invoke, {"note": "next"}, SOON)
    with pytest.raises(ThreadBusyError, match="while this stream waited for its reader"):
        list(chunks)
    assert graph.get_state(THREAD)[:2] == (result, ())
    assert saver.get_thread("t").status == "idle"


def test_a_namesake_of_a_deleted_thread_is_not_mistaken_for_it(saver):
    graph = chain(a=None, b=None).compile(saver)
    chunks = graph.stream({}, THREAD)
    next(chunks)
    saver.delete_thread("t")
    graph.invoke({}, THREAD, interrupt_after=["a"])
    with pytest.raises(ThreadBusyError):
        next(chunks)


def test_a_finished_node_is_stored_without_its_reader(saver, opened):
    left = threading.Event()

    def talk(state, writer):
        writer("token")
        left.wait(20)
        return {"log": ["said"]}

    graph = chain(talk=talk).compile(saver)
    chunks = opened(graph, stream_mode=["custom", "updates"])
    next(chunks)
    left.set()
    until_free(saver)
    assert graph.get_state(THREAD)[:2] == ({"log": ["said"]}, ())
    assert graph.invoke({}, REJECT) == {"log": ["said", "said"]}
    assert list(chunks) == [("updates", {"talk": {"log": ["said"]}})]


def test_a_stream_keeps_its_thread_while_any_node_really_runs(opened, impatient):
    saver, finish = InMemorySaver(), threading.Event()
    graph = side_by_side(a=flood, b=lambda state: finish.wait(20) and None).compile(saver)
    next(opened(graph, stream_mode="custom"))
    with pytest.raises(ThreadBusyError):
        graph.invoke({}, {"configurable": {"thread_id": "t", "busy_timeout": 0.15}})
    finish.set()
    until_free(saver)


def test_a_brisk_reader_does_not_lose_its_thread_to_a_rival(opened, monkeypatch):
    monkeypatch.setattr(hold, "IDLE_SECONDS", 60)
    graph = chain(a=None, b=None).compile(InMemorySaver())
    chunks = opened(graph)
    next(chunks)
    with pytest.raises(ThreadBusyError):
        elsewhere(graph.invoke, {}, {"configurable": {"thread_id": "t", "busy_timeout": 0.06}})
    assert list(chunks) == [{"b": {"log": ["b"]}}]


def test_the_reader_itself_need_not_wait_for_the_thread(saver, monkeypatch):
    monkeypatch.setattr(hold, "IDLE_SECONDS", 60)
    graph = chain(a=None, b=None).compile(saver)
    with pytest.raises(ThreadBusyError, match="continue the thread with input None"):
        for _ in graph.stream({}, THREAD):
            graph.update_state(REJECT, {"note": "edited"})
    assert graph.invoke(None, REJECT) == {"log": ["a", "b"], "note": "edited"}

    async def main():
        chunks = graph.astream({}, THREAD)
        async for _ in chunks:
            break
        return await graph.ainvoke(None, REJECT)

    assert asyncio.run(main())["log"] == ["a", "b", "a", "b"]


@contextmanager
def serving(app):
    import socket

    import uvicorn

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("method", ["stream", "astream"])
def test_a_browser_leaves_a_streaming_response_and_sends_its_next_message(tmp_path, impatient, method):
    import httpx
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from starlette.routing import Route

    def talk(state, writer):
        for _ in count() if state["note"] == "endless" else range(1):
            writer(state["note"] + "\n")

    def chat(request):
        kept.append(getattr(graph, method)(dict(request.query_params), SOON, stream_mode="custom"))
        return StreamingResponse(kept[-1])

    kept = []
    with SqliteSaver(tmp_path / "db") as saver, serving(Starlette(routes=[Route("/", chat)])) as url:
        graph = chain(talk=talk).compile(saver)
        with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
            with client.stream("GET", "/?note=endless") as response:
                assert next(response.iter_lines()) == "endless"
            assert client.get("/?note=next").text == "next\n"
        if method == "stream":
            kept[0].close()


SCRIPT = """
import asyncio, sys, time
from tests.support.logs import THREAD, chain, side_by_side
from treadle import PostgresSaver, SqliteSaver

def talk(state, writer):
    while True:
        writer("token")

def on(name):
    return {"configurable": {"thread_id": name}}

saver = (PostgresSaver if "://" in sys.argv[1] else SqliteSaver)(sys.argv[1])
graph = chain(a=None, b=talk).compile(saver)
nested = chain(a=None, b=side_by_side(x=talk, y=None).compile()).compile(saver)
waiting = graph.stream({}, on("waiting"))
next(waiting)
print(flush=True)
input()
streams = [
    graph.stream({}, on("steps")),
    graph.stream({}, on("lazy"), durability="exit"),
    graph.stream({}, on("tokens"), stream_mode="custom"),
    nested.stream({}, on("nested"), stream_mode="custom", subgraphs=True),
]

async def main():
    streams.append(graph.astream({}, on("async"), stream_mode="custom"))
    await anext(streams[-1])

asyncio.run(main())
for stream in streams[:-1]:
    next(stream)
"""


def test_another_process_that_waits_or_ends_in_mid_stream_leaves_its_threads_free(db):
    from treadle import PostgresSaver

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with (
        subprocess.Popen([sys.executable, "-c", SCRIPT, db], text=True, **pipes) as script,
        (PostgresSaver if "://" in db else SqliteSaver)(db) as saver,
    ):
        script.stdout.readline()
        graph = chain(a=None, b=None).compile(saver)
        waiting = {"configurable": {"thread_id": "waiting", "busy_timeout": 20}}
        assert graph.invoke(None, waiting) == {"log": ["a", "b"]}
        assert (script.communicate("\n", timeout=30)[1], script.returncode) == ("", 0)
        for name in ("steps", "lazy", "tokens", "nested", "async"):
            assert saver.get_thread(name).status == "idle"
            assert graph.get_state({"configurable": {"thread_id": name}})[:2] == ({"log": ["a"]}, ("b",))


def test_the_collector_may_close_a_stream_while_a_lock_is_held(monkeypatch):
    monkeypatch.setattr(hold, "IDLE_SECONDS", 60)
    lock, got_lock = threading.Lock(), []

    class Locking(InMemorySaver):
        def release(self, *args):
            got_lock.append(lock.acquire(timeout=10))
            super().release(*args)

    saver = Locking()
    cycle = [chain(a=None, b=None).compile(saver).stream({}, THREAD)]
    cycle.append(cycle)
    next(cycle[0])
    with lock:
        del cycle
        gc.collect()
    until_free(saver)
    assert got_lock == [True]


@pytest.mark.parametrize("method", ["invoke", "stream", "update_state", "prune"])
def test_ctrl_c_at_any_point_leaves_the_thread_free(saver, method):
    graph = chain(a=None).compile(saver)
    graph.invoke({}, THREAD)
    act = {
        "invoke": lambda: graph.invoke({}, REJECT),
        "stream": lambda: list(graph.stream({}, REJECT)),
        "update_state": lambda: graph.update_state(REJECT, {"note": "x"}),
        "prune": lambda: saver.prune("t", keep_last=10**6),
    }[method]
    watched = ("turns.py", "hold.py", "holding.py", "appender.py", "threaded.py", "paced.py")
    if saver.blocking:  # Their commits are slow, and the rest of the code is the same.
        watched = ("turns.py",)

    def strike(frame, event, arg):
        """Python handles a signal as a function begins, and after a call has returned."""
        nonlocal countdown
        files = frame.f_code.co_filename, frame.f_back.f_code.co_filename
        if event == "return" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # Unlike a signal, an error raised here would skip the generator's handlers.
        if event in ("call", "return", "c_return") and any(file.endswith(watched) for file in files):
            countdown -= 1
            if countdown == 0:
                struck.append((event, frame.f_code.co_qualname, frame.f_lineno))
                raise KeyboardInterrupt

    struck = []
    for moment in count(1):
        countdown = moment
        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(strike)
                act()
            finally:
                sys.setprofile(None)
        assert saver.get_thread("t").status != "busy", struck[-1]
        if countdown > 0:
            break
    assert moment > 20
    assert graph.invoke({"note": "end"}, REJECT)["note"] == "end"


def in_child(fn):
    """Fork, and give a function that waits for the child and says whether `fn` returned something true."""
    if pid := os.fork():
        return lambda: os.waitpid(pid, 0)[1] == 0
    import signal

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(30)
    try:
        os._exit(0 if fn() else 1)
    finally:
        os._exit(2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
class TestForks:
    def test_a_child_cannot_write_to_its_parents_log(self):
        saver = InMemorySaver()
        log = Appender(saver, saver.acquire("t"))
        log.add("!parent", {})

        def write():
            for attempt in (lambda: log.add("!child", {}), log.flush):
                with pytest.raises(StorageError, match="forked process"):
                    attempt()
            return not log.close("idle") and not saver.read("t")

        assert in_child(write)()
        assert log.close("idle") and [record.scope for record in saver.read("t")] == ["!parent"]

    def test_a_child_forked_during_a_turn_uses_the_thread_once_it_is_free(self, tmp_path):
        children = []

        def fork(state):
            if state["note"] == "parent":
                children.append(in_child(next_turn))
            return {"log": [state["note"]]}

        def next_turn():
            return elsewhere(graph.invoke, {"note": "child"}, SOON)

        with SqliteSaver(tmp_path / "db") as saver:
            graph = chain(fork=fork).compile(saver)
            graph.invoke({"note": "parent"}, THREAD)
            assert children[0]()
            assert graph.get_state(THREAD).values["log"] == ["parent", "child"]

    def test_a_child_neither_reads_nor_ends_its_parents_stream(self, tmp_path):
        def read():
            with pytest.raises(RuntimeError, match="before a fork"):
                next(chunks)
            return True

        with SqliteSaver(tmp_path / "db") as saver:
            chunks = chain(a=None, b=None).compile(saver).stream({}, THREAD)
            next(chunks)
            assert in_child(read)()
            assert list(chunks) == [{"b": {"log": ["b"]}}]

    def test_locks_and_a_full_stream_do_not_stop_a_child(self):
        from treadle.flows import background
        from treadle.storage.log import turns

        def run():
            return elsewhere(list, chain(a=aflood).compile(InMemorySaver()).stream({}, THREAD))

        with background._lock, turns._queues._lock, hold._watcher._lock:
            assert in_child(run)()

        def fork(state, writer):
            return {"note": in_child(lambda: [writer(n) for n in range(CAPACITY * 2)])()}

        chunks = chain(fork=fork).compile().stream({}, stream_mode=["custom", "updates"])
        assert list(chunks) == [("updates", {"fork": {"note": True}})]


class Straggler:
    """A sync node whose first call runs until it is let go."""

    def __init__(self):
        self.began, self.let_go, self.calls = threading.Event(), threading.Event(), []

    def __call__(self, state):
        self.calls.append("begin")
        if not self.began.is_set():
            self.began.set()
            self.let_go.wait(20)
        self.calls.append("end")
        return {"log": ["done"]}


@pytest.fixture
def node(limits_count_from):
    straggler = Straggler()
    limits_count_from(straggler.began.is_set)
    return straggler


def cut_short(how, node, saver):
    builder = StateGraph(Logged).add_node("slow", node, timeout=0.05 if how == "timeout" else None)
    graph = builder.add_entry("slow").compile(saver)

    async def cancel():
        run = asyncio.create_task(graph.ainvoke({}, THREAD))
        await asyncio.to_thread(node.began.wait, 20)
        run.cancel()
        await run

    with pytest.raises((NodeTimeoutError, asyncio.CancelledError)):
        graph.invoke({}, THREAD) if how == "timeout" else asyncio.run(cancel())
    return chain(slow=node).compile(saver)


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_the_next_run_waits_for_a_sync_node_that_runs_on(saver, monkeypatch, node, how):
    monkeypatch.setattr(hold, "LINGER_SECONDS", 60)
    graph = cut_short(how, node, saver)
    assert saver.get_thread("t").status == "busy"
    threading.Timer(0.05, node.let_go.set).start()
    assert graph.invoke(None, REJECT) == {"log": ["done"]}
    assert node.calls == ["begin", "end", "begin", "end"]


def test_a_node_that_never_returns_does_not_keep_its_thread(saver, monkeypatch, node):
    monkeypatch.setattr(hold, "LINGER_SECONDS", 0.02)
    graph = cut_short("timeout", node, saver)
    until_free(saver)
    assert saver.get_thread("t").status == "error"
    assert graph.invoke(None, REJECT) == {"log": ["done"]}
    node.let_go.set()
    until(lambda: len(node.calls) == 4)
    assert graph.get_state(THREAD).values == {"log": ["done"]}
