"""Accepted runs against the end of the server's process."""

import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from typer.testing import CliRunner

from tests.server.graphs import GRAPHS
from tests.support.fleet import Fleet
from tests.support.server import eventually, serve_process, serving
from treadle import END, Command, ConfigError, open_saver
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
        with Fleet(db, JOB) as processes:
            first = processes.server(queue=False)
            thread = first.new_thread()
            first.client.runs.create(thread, "job", input=jobs.input("a"))
            last = first.client.runs.create(thread, "job", input=jobs.input("b"))["run_id"]
            jobs.held("a")
        with Fleet(db, JOB) as processes:
            second = processes.server(queue=False)
            jobs.held("a", times=2)
            jobs.release("a")
            jobs.held("b")
            with second.http.stream("GET", f"/threads/{thread}/runs/{last}/stream") as reply:
                reading = pool.submit(reply.read)
                second.process.signal(signal.SIGTERM)
                eventually(lambda: not _is_listening(second.http.base_url.port))
                jobs.release("b")
                second.process.wait(30)
                assert reading.exception(30), "a client reconnects only if its stream breaks"
    assert jobs.trace()[-1] == "b hold"
    with serving(GRAPHS, db=db) as third:
        assert third.client.runs.join(thread, last)["log"] == ["a begun", "a done", "b begun", "b done"]
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish", "b begin", "b hold", "b finish"]


def test_sigterm_lets_a_graphs_own_saver_clean_up(tmp_path):
    (tmp_path / "shop.py").write_text(
        "from tests.server.graphs import job\nfrom treadle import SqliteSaver\n"
        f"graph = job.with_storage(SqliteSaver({str(tmp_path / 'db')!r}))"
    )
    with serve_process(f"{tmp_path / 'shop.py'}:graph", "--db", tmp_path / "db") as server:
        server.client.runs.wait(server.new_thread(), "graph", input={"name": "a"})
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert [path.name for path in tmp_path.glob("db*")] == ["db"]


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


SCRIPTS = {
    "edit": lambda graph, config, other: graph.update_state(config, {"log": ["edited"]}),
    "ending": lambda graph, config, other: graph.invoke(Command(goto=END), config),
    "turn": lambda graph, config, other: graph.invoke(other, config),
    "pruned turn": lambda graph, config, other: (
        graph.invoke(other, config),
        graph.checkpointer.prune(keep_last=1),
    ),
}


def _after_a_script(db, jobs, script):
    """How a run ends, and the thread's log, if the script runs between its server and the next."""
    with serving(GRAPHS, db=db, limits=HASTY) as first:
        thread = first.new_thread()
        run_id = first.client.runs.create(thread, "job", input=jobs.input("a"))["run_id"]
        jobs.held("a")
    jobs.release("a", "b")
    graph, config = GRAPHS["job"], {"configurable": {"thread_id": thread}}
    with open_saver(db) as saver:
        script(graph.with_storage(saver), config, jobs.input("b"))
        left = graph.with_storage(saver).get_state(config)
        with serving(GRAPHS, db=db) as second:
            result = second.http.get(f"/threads/{thread}/runs/{run_id}/join").json()
            status = second.client.runs.get(thread, run_id)["status"]
        assert graph.with_storage(saver).get_state(config) == left
    return status, result


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_whose_turn_a_script_cut_into_fails_and_leaves_the_thread_alone(tmp_path, jobs, script):
    status, result = _after_a_script(tmp_path / "db", jobs, SCRIPTS[script])
    assert status == "error" and "did not finish its turn" in result["__error__"]["message"]


def test_a_run_whose_turn_a_script_finished_succeeds(tmp_path, jobs):
    status, result = _after_a_script(
        tmp_path / "db", jobs, lambda graph, config, _: graph.invoke(None, config)
    )
    assert (status, result["log"]) == ("success", ["a begun", "a done"])


def _statuses(server, thread):
    return [run["status"] for run in reversed(server.client.runs.list(thread))]


def test_what_the_old_server_accepts_after_the_new_one_has_started_is_finished_once(db, jobs):
    with ExitStack() as first:
        old = first.enter_context(serving(GRAPHS, db=db, limits=HASTY))
        with serving(GRAPHS, db=db) as new:
            thread = old.new_thread()
            for server, name in ((old, "a"), (new, "b"), (old, "c")):
                last = server.client.runs.create(thread, "job", input=jobs.input(name))["run_id"]
            delayed = old.client.runs.create(thread, "job", input={"name": "d"}, after_seconds=3600)
            jobs.held("a")
            jobs.release("b", "c")
            time.sleep(0.6)
            assert jobs.trace() == ["a begin", "a hold"], "the new server leaves them to their turns"
            first.close()
            jobs.held("a", times=2)
            jobs.release("a")
            log = new.client.runs.join(thread, last)["log"]
            new.client.runs.cancel(thread, delayed["run_id"], wait=True)
            assert _statuses(new, thread) == ["success"] * 3 + ["interrupted"]
    assert log == [f"{name} {what}" for name in "abc" for what in ("begun", "done")]
    assert Counter(jobs.trace()).most_common(2) == [("a hold", 2), ("a begin", 1)]


def test_a_server_cancels_and_joins_the_runs_of_another(db, jobs):
    with serving(GRAPHS, db=db) as one, serving(GRAPHS, db=db) as other:
        thread = one.new_thread()
        runs = [one.client.runs.create(thread, "job", input=jobs.input(name))["run_id"] for name in "abc"]
        jobs.held("a")
        jobs.release("c")
        for run_id in reversed(runs[:2]):
            other.client.runs.cancel(thread, run_id, wait=True)
            one.client.runs.join(thread, run_id)
        assert other.client.runs.join(thread, runs[2])["log"] == ["a begun", "c begun", "c done"]
        assert _statuses(other, thread) == ["interrupted", "interrupted", "success"]


def test_a_live_server_takes_over_from_one_that_is_killed(tmp_path, jobs):
    db = str(tmp_path / "db")
    with Fleet(db, JOB) as processes, serving(GRAPHS, db=db) as new:
        old, thread = processes.server(queue=False), new.new_thread()
        run = old.client.runs.create(thread, "job", input=jobs.input("a"))
        jobs.held("a")
        old.process.kill()
        jobs.release("a")
        assert new.client.runs.join(thread, run["run_id"])["log"] == ["a begun", "a done"]


def test_a_server_that_was_only_frozen_changes_nothing_and_goes_on(postgres_url, jobs):
    with Fleet(postgres_url, JOB) as processes, serving(GRAPHS, db=postgres_url) as new:
        old, thread = processes.server(queue=False), new.new_thread()
        run = old.client.runs.create(thread, "job", input=jobs.input("a"))
        jobs.held("a")
        old.process.signal(signal.SIGSTOP)
        with psycopg.connect(postgres_url, autocommit=True) as connection:  # As if its silence had lasted.
            connection.execute("UPDATE treadle_servers SET expires_at = expires_at - 5")
            connection.execute("UPDATE treadle_threads SET expires_at = expires_at - interval '5 seconds'")
        jobs.held("a", times=2)
        old.process.signal(signal.SIGCONT)
        jobs.release("a", "b")
        assert old.client.runs.wait(thread, "job", input=jobs.input("b"))["log"][:2] == ["a begun", "a done"]
        assert new.client.runs.get(thread, run["run_id"])["status"] == "success"
    assert jobs.trace().count("a finish") == 1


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
