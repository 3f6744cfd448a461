"""Requests that could take much memory or time."""

import json
import random
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.server.graphs import GRAPHS
from tests.support.collector import collecting_as_usual
from tests.support.server import eventually, running, serving
from treadle import SqliteSaver
from treadle.graph import ThreadReader
from treadle.server import Limits, create_app
from treadle.server.listening import Server
from treadle.server.service import TooLargeError
from treadle.server.service.listing import Listing
from treadle.server.service.sizes import check_items
from treadle.storage.savers import open_saver


def test_items_are_counted_exactly_whatever_strings_hold():
    dice = random.Random(1)

    def text():
        return "".join(dice.choices('\\",[]{}: a', k=dice.randrange(6)))

    def tree(depth):
        children = [tree(depth - 1) for _ in range(dice.randrange(5) if depth else 0)]
        return dice.choice([text(), 1, children, children, {text(): child for child in children}])

    def items(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return sum(1 + items(child) for child in children)

    for _ in range(300):
        value = [tree(3)]
        body = json.dumps(value, indent=dice.choice([None, 1])).encode()
        check_items(items(value), body)
        with pytest.raises(TooLargeError):
            check_items(items(value) - 1, body)


def test_too_many_items_messages_or_keys_are_refused_and_nothing_is_stored(tmp_path):
    four, chat = [{"role": "user", "content": "a"}] * 4, {"assistant_id": "chat"}
    with serving(GRAPHS, db=tmp_path / "db", limits=Limits(messages=3)) as server:
        thread = f"/threads/{server.new_thread(graph_id='chat')}"
        for path, body, words in [
            (f"{thread}/runs", {**chat, "input": {"messages": ["a"] * 1_000_000}}, "100000 items"),
            (f"{thread}/runs", {**chat, "input": {"messages": four}}, "4 messages"),
            (f"{thread}/runs", {**chat, "input": {"messages": {"__overwrite__": four}}}, "4 messages"),
            (f"{thread}/runs", {**chat, "command": {"update": [["messages", four[:2]]] * 2}}, "4 messages"),
            (f"{thread}/runs", {**chat, "input": dict.fromkeys(range(1000))}, "1000 keys"),
            (f"{thread}/state", {"values": {"messages": four}}, "4 messages"),
            ("/v1/chat/completions", {"model": "chat", "messages": four}, "4 messages"),
        ]:
            reply = server.http.post(path, json=body)
            assert (reply.status_code, words in reply.text) == (413, True), reply.text
        assert server.http.get(f"{thread}/runs").json() == server.http.get(f"{thread}/history").json() == []
        wordy = {**chat, "input": {"messages": [*four[:2], '",[' * 200_000]}}
        assert len(server.http.post(f"{thread}/runs/wait", json=wordy).json()["messages"]) == 4


@collecting_as_usual()
def test_a_long_history_takes_the_memory_of_a_few_states(tmp_path, monkeypatch):
    # Or, on a slow machine, the server would index the thread while its memory is being measured.
    monkeypatch.setattr("treadle.server.service.service._PURGE_SECONDS", 3600)
    with SqliteSaver(tmp_path / "db") as saver:
        graph = GRAPHS["plain"].with_storage(saver, name="plain")
        for turn in range(40):
            graph.invoke({"messages": f"{turn} " * 4000}, {"configurable": {"thread_id": "long"}})
    with serving(GRAPHS, db=tmp_path / "db") as server:
        server.client.threads.get_history("long", limit=1)
        tracemalloc.start()
        try:
            with server.http.stream("POST", "/threads/long/history", json={"limit": 1000}) as reply:
                size = sum(map(len, reply.iter_raw()))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        states = server.client.threads.get_history("long", limit=7)
        assert server.http.post("/threads/missing/history", json={}).status_code == 404
    assert size > 25e6 and peak < size / 4
    assert [len(state["values"]["messages"]) for state in states] == [80, 79, 78, 78, 77, 76, 76]


def test_the_first_listing_reads_only_the_logs_of_its_page(db, monkeypatch):
    with open_saver(db) as saver:
        plain, questions = (GRAPHS[name].with_storage(saver, name=name) for name in ("plain", "questions"))
        questions.invoke({}, {"configurable": {"thread_id": "asking"}})
        for number in range(140):
            plain.invoke({"messages": f"topic {number}."}, {"configurable": {"thread_id": f"t{number}"}})
    read, state = set(), ThreadReader.state
    monkeypatch.setattr(
        ThreadReader, "state", lambda self, *a, **k: read.add(self._thread_id) or state(self, *a, **k)
    )
    with serving(GRAPHS, db=db) as server:
        threads = server.client.threads
        assert [thread["thread_id"] for thread in threads.search(limit=2)] == ["t139", "t138"]
        assert threads.count() == 141 and threads.count(metadata={"graph_id": "plain"}) == 140
        assert [thread["thread_id"] for thread in threads.search(status="interrupted")] == ["asking"]
        assert read == {"t139", "t138", "asking"}
        [found] = server.http.get("/inspector/threads", params={"q": "topic 7."}).json()
    assert found["thread_id"] == "t7"


def test_listings_that_wait_hold_up_no_run(tmp_path, monkeypatch):
    begun, go_on, changed_in = Event(), Event(), Listing._changed_in

    def slowly(self, saver):
        begun.set()
        assert go_on.wait(60)
        return changed_in(self, saver)

    monkeypatch.setattr(Listing, "_changed_in", slowly)
    app = create_app(GRAPHS, db=tmp_path / "db")
    with running(app) as server, ThreadPoolExecutor(20) as clients:
        listings = [clients.submit(server.client.threads.count) for _ in range(20)]
        try:
            eventually(
                lambda: begun.is_set() and len(app.state.service.turn("/listing")._waiters or ()) == 19
            )
            assert server.client.runs.wait(None, "job", input={"name": "a"})["log"] == ["a begun", "a done"]
        finally:
            go_on.set()
        assert [listing.result() for listing in listings] == [0] * 20


def test_an_idle_connection_is_kept_for_longer_than_ten_minutes(tmp_path, monkeypatch):
    servers, serve = [], Server.serve
    monkeypatch.setattr(
        Server, "serve", lambda self, **options: servers.append(self) or serve(self, **options)
    )
    with serving(GRAPHS, db=tmp_path / "db") as server, socket.socket() as idle:
        idle.connect(("127.0.0.1", server.http.base_url.port))
        idle.sendall(b"GET /ok HTTP/1.1\r\nHost: localhost\r\n\r\n")
        [connection] = eventually(lambda: [*servers[0].server_state.connections])
        timer = eventually(lambda: connection.timeout_keep_alive_task)
        assert timer.when() - connection.loop.time() > 600
