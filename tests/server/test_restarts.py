"""Accepted runs against the end of the server's process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tests.server.graphs import GRAPHS
from tests.support.server import eventually, serve_process, serving
from treadle import ConfigError
from treadle.cli.app import app
from treadle.server import Limits
from treadle.server.service.tables.runs import RunTable
from treadle.server.service.tables.schema import SCHEMA
from treadle.server.service.tables.sql import Database

JOB = "tests.server.graphs:job"
HASTY = Limits(drain_seconds=0.05)


def test_runs_survive_a_kill_and_then_a_sigterm(tmp_path, jobs):
    db = tmp_path / "db"
    with ThreadPoolExecutor(1) as pool:
        with serve_process(JOB, "--db", db) as first:
            thread = first.new_thread()
            first.client.runs.create(thread, "job", input=jobs.input("a"))
            last = first.client.runs.create(thread, "job", input=jobs.input("b"))["run_id"]
            jobs.held("a")
        with serve_process(JOB, "--db", db) as second:
            jobs.held("a", times=2)
            jobs.release("a")
            jobs.held("b")
            with second.http.stream("GET", f"/threads/{thread}/runs/{last}/stream") as reply:
                reading = pool.submit(reply.read)
                second.process.terminate()
                eventually(lambda: not _is_listening(second.port))
                jobs.release("b")
                second.process.wait(30)
                assert reading.exception(30), "a client reconnects only if its stream breaks"
    assert jobs.trace()[-1] == "b hold"
    with serving(GRAPHS, db=db) as third:
        assert third.client.runs.join(thread, last)["log"] == ["a begun", "a done", "b begun", "b done"]
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish", "b begin", "b hold", "b finish"]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_step_that_outlasts_the_drain_is_run_again_and_readers_hear_of_the_gap(db, jobs):
    with serving(GRAPHS, db=db, limits=HASTY) as first:
        thread = first.new_thread()
        with closing(first.client.runs.stream(thread, "job", input=jobs.input("a"))) as stream:
            opening, seen = next(stream), next(stream)
        jobs.held("a")
    jobs.release("a")
    with serving(GRAPHS, db=db) as second:
        parts = list(second.client.runs.join_stream(thread, opening.data["run_id"], last_event_id=seen.id))
    assert (parts[0].event, parts[-2].data["log"]) == ("gap", ["a begun", "a done"])
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish"]


@pytest.mark.parametrize(("cancelled", "status"), [(False, "error"), (True, "interrupted")])
def test_a_run_that_keeps_dying_or_was_being_cancelled_is_not_taken_up(tmp_path, jobs, cancelled, status):
    db = tmp_path / "db"
    with serving(GRAPHS, db=db, limits=HASTY) as first:
        run = first.client.runs.create(first.new_thread(), "job", input=jobs.input("a"))
        jobs.held("a")
    with closing(Database(db, SCHEMA)) as database:
        table = RunTable(database, HASTY)
        table.start(run["run_id"])
        if cancelled:
            table.cancel(table.get(run["run_id"]), "by a client")
    with serving(GRAPHS, db=db, limits=Limits(attempts=1)) as second:
        eventually(lambda: second.client.runs.get(run["thread_id"], run["run_id"])["status"] == status)
    assert jobs.trace() == ["a begin", "a hold"]


def test_the_command_says_why_it_cannot_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in [
            (["no-such-agent", "--host", "0.0.0.0"], "needs a bearer token"),
            ([JOB, JOB], "Two targets"),
            ([JOB, "--port", str(taken.getsockname()[1])], "Choose another"),
        ]:
            result = CliRunner(env={"TREADLE_TOKEN": None}).invoke(
                app, ["serve", *arguments, "--db", str(tmp_path / "db")]
            )
            assert isinstance(result.exception, ConfigError) and words in str(result.exception)
