"""Databases that released servers and fleets wrote. They never change, and every later version serves them.

For a new format version, add its files with `python -m tests.server.test_old_databases server-N fleet-N`.
A fleet's dump leaves out DBOS's schema, which DBOS migrates itself, and the workers' rows, which name hosts.
"""

import asyncio
import operator
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TypedDict

import psycopg
import pytest
from langgraph_sdk.errors import NotFoundError

from tests.support.fleet import Fleet, working
from tests.support.postgres import PostgresServer
from tests.support.server import ROOT, Endpoint, eventually, serving
from treadle import AIMessage, StateGraph, create_agent, tool
from treadle.server import Caller, Limits
from treadle.testing import ScriptedModel

FIXTURES = Path(__file__).parent / "fixtures"
METADATA = {"topic": "blåbær", "order": {"id": 7, "tags": ["late"]}}
END_TIME = datetime(2999, 1, 1, tzinfo=UTC)
HOLD, HELD = threading.Event(), threading.Event()


# The fixtures hold threads of these graphs, so they are not shared with tests that may change them.
def reply(request):
    last = request.messages[-1]
    if last.text == "Refund it.":
        return AIMessage("On it.", tool_calls=[{"name": "refund", "args": {"amount": 5}, "id": "a"}])
    return f"Heard: {last.text}"


@tool(needs_approval=True)
def refund(amount: int) -> str:
    """Pay back."""
    return f"refunded {amount}"


class Job(TypedDict, total=False):
    name: str
    log: Annotated[list[str], operator.add]


def begin(state):
    if state["name"] == "broken":
        raise ValueError("out of stock")
    return {"log": [f"{state['name']} begun"]}


async def finish(state, config):
    if HOLD.is_set():
        HELD.set()
        await asyncio.Event().wait()
    settings = config["configurable"]
    return {"log": [f"{state['name']} done for {settings['owner']} by {settings.get('by', 'post')}"]}


GRAPHS = {
    "shop": create_agent(ScriptedModel(reply), [refund]),
    "job": StateGraph(Job).add_sequence([begin, finish]).add_entry("begin").compile(),
}
MODELS = ()


@contextmanager
def owners(db, **options):
    """A client for each of two owners. The second may read the text of errors."""
    callers = {"one": "one", "two": Caller("two", ["read"])}
    with serving(
        GRAPHS, db=db, auth=lambda request: callers[request.headers["x-owner"]], **options
    ) as server:
        one, two = (Endpoint(server.url, {"X-Owner": owner}) for owner in ("one", "two"))
        with one.http, two.http:
            yield one.client, two.client


def write(db, queue=False):
    HOLD.clear()
    HELD.clear()
    with owners(db, queue=queue, limits=Limits(drain_seconds=0.05)) as (one, two):
        for name in ("chat", "line", "later", "empty"):
            one.threads.create(thread_id=name, metadata=METADATA if name == "chat" else None)
        two.threads.create(thread_id="failed")
        one.assistants.create("job", {"configurable": {"by": "sea"}}, name="shipper")
        with working(GRAPHS, db) if queue else nullcontext():
            one.runs.wait("chat", "shop", input={"messages": "Hello."}, metadata={"turn": 1})
            one.runs.wait("chat", "shop", input={"messages": "Refund it."}, metadata={"turn": 2})
            two.runs.wait("failed", "job", input={"name": "broken"}, raise_error=False)
            HOLD.set()
            one.runs.create("line", "job", input={"name": "a"})
            assert HELD.wait(30)
            one.runs.cancel("line", one.runs.create("line", "job", input={"name": "never"})["run_id"])
            one.runs.create("line", "job", input={"name": "b"}, config={"configurable": {"by": "air"}})
            one.runs.create("later", "job", input={"name": "c"}, after_seconds=3600)
        if queue:
            one.threads.create(thread_id="ticks")
            one.crons.create_for_thread(
                "ticks", "job", schedule="* * * * * *", input={"name": "tick"}, enabled=False
            )
            two.crons.create(
                "shop",
                schedule="30 9 * * *",
                timezone="Asia/Tokyo",
                end_time=END_TIME,
                input={"messages": "Morning."},
                metadata=METADATA,
                on_run_completed="keep",
            )


def copy_of(fixture, request):
    """In the copy, the delayed run is due, whatever the date."""
    time_passes = "UPDATE {}treadle_runs SET due_at = 1 WHERE due_at IS NOT NULL"
    if fixture.suffix == ".sqlite":
        path = shutil.copy(fixture, request.getfixturevalue("tmp_path") / "old.db")
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            assert connection.execute(time_passes.format("")).rowcount == 1
        return path
    url = request.getfixturevalue("postgres_url")
    with psycopg.connect(url) as connection:
        connection.execute(fixture.read_bytes())
        assert connection.execute(time_passes.format("public.")).rowcount == 1
    return url


def ids(threads):
    return sorted(thread["thread_id"] for thread in threads)


def texts(state):
    return [message["content"] for message in state["messages"]]


def check_threads_and_finished_runs(one, two):
    assert ids(one.threads.search(ids=["chat", "empty", "failed"])) == ["chat", "empty"]
    assert ids(two.threads.search()) == ["failed"]
    with pytest.raises(NotFoundError):
        two.threads.get("chat")
    chat = one.threads.get("chat")
    assert chat["metadata"] == METADATA | {"graph_id": "shop", "assistant_id": "shop"}
    assert ids(one.threads.search(metadata={"order": {"id": 7}}, status="interrupted")) == ["chat"]
    assert (one.threads.get("empty")["status"], two.threads.get("failed")["status"]) == ("idle", "error")

    second, first = one.runs.list("chat")
    assert [(run["status"], run["metadata"]) for run in (first, second)] == [
        ("success", {"turn": 1}),
        ("success", {"turn": 2}),
    ]
    assert chat["created_at"] < first["created_at"] < first["updated_at"] < second["created_at"]
    assert texts(one.runs.join("chat", first["run_id"])) == ["Hello.", "Heard: Hello."]
    [question] = one.runs.join("chat", second["run_id"])["__interrupt__"]
    assert list(chat["interrupts"].values()) == [[question]]
    [failed] = two.runs.list("failed")
    assert (failed["status"], failed["error"]) == (
        "error",
        {"error": "ValueError", "message": "out of stock"},
    )


def check_that_work_goes_on(one):
    copy = one.threads.copy("chat")["thread_id"]
    one.threads.update(copy, metadata={}, ttl=60)
    saved = one.assistants.create("shop")["assistant_id"]
    assert texts(one.runs.wait(copy, saved, command={"resume": True}))[-1] == "Heard: refunded 5"
    assert one.threads.get(copy, include=["ttl"])["ttl"]["ttl_minutes"] == 60
    one.threads.delete(copy)

    state = one.runs.wait("chat", "shop", command={"resume": True})
    assert texts(state)[2:] == ["Refund it.", "On it.", "refunded 5", "Heard: refunded 5"]
    assert [run["metadata"] for run in one.runs.list("chat")] == [{}, {"turn": 2}, {"turn": 1}]

    log = one.runs.join("line", one.runs.list("line")[0]["run_id"])["log"]
    assert log == ["a begun", "a done for one by post", "b begun", "b done for one by air"]
    assert [run["status"] for run in one.runs.list("line")] == ["success", "interrupted", "success"]
    [delayed] = one.runs.list("later")
    assert one.runs.join("later", delayed["run_id"])["log"] == ["c begun", "c done for one by post"]
    assert {one.threads.get(name)["status"] for name in ("chat", "line", "later")} == {"idle"}


def check_what_format_2_adds(one):
    [saved] = one.assistants.search(name="shipper")
    state = one.runs.wait("empty", saved["assistant_id"], input={"name": "d"})
    assert state["log"] == ["d begun", "d done for one by sea"]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("server-*")), ids=lambda path: path.name)
def test_an_old_servers_threads_and_runs_come_back_and_go_on(fixture, request):
    with owners(copy_of(fixture, request)) as (one, two):
        check_threads_and_finished_runs(one, two)
        check_that_work_goes_on(one)
        if fixture.stem != "server-1":
            check_what_format_2_adds(one)


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("fleet-*")), ids=lambda path: path.name)
def test_an_old_fleets_threads_runs_and_crons_come_back_and_go_on(fixture, request):
    url = copy_of(fixture, request)
    with owners(url, queue=True) as (one, two), Fleet(url) as fleet:
        check_threads_and_finished_runs(one, two)
        assert ids(one.threads.search(status="busy")) == ["later", "line"]
        assert [run["status"] for run in one.runs.list("line")] == ["pending", "interrupted", "pending"]

        [paused], [daily] = one.crons.search(), two.crons.search()
        assert (paused["thread_id"], paused["enabled"], paused["next_run_date"]) == ("ticks", False, None)
        assert (daily["user_id"], daily["metadata"], daily["on_run_completed"]) == ("two", METADATA, "keep")
        assert (daily["assistant_id"], daily["payload"]["input"]) == ("shop", {"messages": "Morning."})
        assert daily["next_run_date"][11:16] == "00:30"
        assert datetime.fromisoformat(daily["end_time"]) == END_TIME

        one.crons.update(paused["cron_id"], enabled=True)
        fleet.worker_for("tests.server.test_old_databases")
        check_that_work_goes_on(one)
        tick = eventually(lambda: one.runs.list("ticks", status="success"))[-1]
        assert tick["metadata"] == {"cron_id": paused["cron_id"]}
        assert one.runs.join("ticks", tick["run_id"])["log"] == ["tick begun", "tick done for one by post"]
        one.threads.delete("ticks")
        assert one.crons.search() == []


def as_sqlite():
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "treadle.db"))
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("VACUUM")  # Free space still holds old rows, with the names of hosts.
        return path.read_bytes()


def as_dump(queue):
    left_out = ["--exclude-schema=treadle_queue", "--exclude-table-data=treadle_workers"]
    with PostgresServer() as server:
        write(url := server.create_database(), queue)
        return server.dump(url, *left_out)


if __name__ == "__main__":
    for stem in sys.argv[1:]:
        is_fleet = stem.startswith("fleet-")
        files = {".sql": as_dump(is_fleet)} | ({} if is_fleet else {".sqlite": as_sqlite()})
        for suffix, content in files.items():
            for private in (socket.gethostname().encode(), bytes(ROOT)):
                assert private not in content and private.hex().encode() not in content, private
            with (FIXTURES / (stem + suffix)).open("xb") as file:
                file.write(content)
