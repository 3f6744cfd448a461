"""Servers and workers as processes of their own, and what happens when those end."""

import signal
import time

import pytest
from typer.testing import CliRunner

from benchmarks.fleet_chaos import chaos
from tests.server.graphs import GRAPHS
from tests.support.backends import private_postgres
from tests.support.fleet import Fleet
from tests.support.server import eventually, serving
from treadle import ConfigError, PostgresSaver
from treadle.cli.app import app
from treadle.server import Limits

JOB = "tests.server.graphs:job"


def statuses(server, thread):
    return [run["status"] for run in reversed(server.client.runs.list(thread))]


def test_any_server_streams_rejoins_and_cancels(fleet, servers, jobs):
    one, other = (server.client.runs for server in servers)
    thread = servers[0].new_thread()
    stream = one.stream(thread, "job", input=jobs.input("a"), stream_mode=["updates", "custom"])
    run_id = next(stream).data["run_id"]
    assert statuses(servers[1], thread) == ["pending"], "a server executes nothing"
    fleet.worker()
    before = [next(stream), next(stream)]
    stream.close()
    jobs.release("a")
    after = list(other.join_stream(thread, run_id, last_event_id=before[-1].id))
    assert before + after == list(one.join_stream(thread, run_id))[1:]
    assert [part.data for part in before + after if part.event in ("custom", "gap")] == ["begun", "released"]

    held, following = (one.create(thread, "job", input=jobs.input(name))["run_id"] for name in "ba")
    jobs.held("b")
    other.cancel(thread, held, wait=True)
    other.join(thread, following)
    assert statuses(servers[0], thread) == ["success", "interrupted", "success"]

    big = one.stream(None, "counter", input={"count": 2, "size": 300_000}, stream_mode="custom")
    assert [len(part.data["padding"]) for part in big if part.event == "custom"] == [300_000] * 2


def test_a_cancel_whose_signal_is_lost_still_stops_the_run(fleet, servers, jobs, sql):
    fleet.worker()
    run = servers[0].client.runs.create(servers[0].new_thread(), "job", input=jobs.input("a"))
    jobs.held("a")
    sql(f"UPDATE treadle_runs SET cancel_reason = 'unheard' WHERE run_id = '{run['run_id']}'")
    eventually(lambda: statuses(servers[1], run["thread_id"]) == ["interrupted"])


def test_a_pause_holds_no_place_and_local_storage_gives_way(fleet, servers, jobs):
    fleet.worker("--concurrency", 1)
    runs, (paused, first, second) = servers[0].client.runs, (servers[0].new_thread() for _ in range(3))
    assert runs.wait(paused, "questions", input={})["__interrupt__"]
    runs.create(first, "job", input=jobs.input("a"))
    jobs.held("a")
    waiting = runs.create(second, "laptop", input={"name": "shared"})
    time.sleep(0.3)
    assert statuses(servers[0], second) == ["pending"]
    jobs.release("a")
    runs.join(second, waiting["run_id"])
    assert servers[1].client.threads.get_state(second)["values"]["log"] == ["shared"]
    assert servers[1].client.store.get_item(["notes"], "shared")["value"] == {"owner": None}


def test_runs_are_taken_over_long_after_every_worker_died(fleet, servers, jobs, time_passes, sql):
    worker, runs, thread = fleet.worker(), servers[0].client.runs, servers[0].new_thread()
    first, last = (runs.create(thread, "job", input=jobs.input(name))["run_id"] for name in "ab")
    jobs.held("a")
    worker.kill()
    time_passes("30 days")
    sql("DELETE FROM treadle_workers")
    jobs.release("a", "b")
    fleet.worker()
    assert runs.join(thread, last)["log"] == ["a begun", "a done", "b begun", "b done"]
    assert jobs.trace()[:4] == ["a begin", "a hold", "a hold", "a finish"]
    assert "gap" in [part.event for part in runs.join_stream(thread, first)]


def test_a_script_soon_gets_the_thread_of_a_dead_worker_that_nobody_replaces(
    fleet, servers, jobs, time_passes
):
    worker, runs, thread = fleet.worker(), servers[0].client.runs, servers[0].new_thread()
    run_id = runs.create(thread, "job", input=jobs.input("a"))["run_id"]
    jobs.held("a")
    worker.kill()
    time_passes()
    with PostgresSaver(fleet.url) as saver:
        config = {"configurable": {"thread_id": thread, "on_busy": "reject"}}
        jobs.release("a")
        assert GRAPHS["job"].with_storage(saver, None).invoke(None, config)["log"] == ["a begun", "a done"]
    fleet.worker()
    runs.join(thread, run_id)
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish"]


def test_a_worker_that_was_only_frozen_changes_nothing(fleet, servers, jobs, time_passes, sql):
    frozen, runs, thread = fleet.worker(), servers[0].client.runs, servers[0].new_thread()
    run_id = runs.create(thread, "job", input=jobs.input("a"))["run_id"]
    jobs.held("a")
    frozen.signal(signal.SIGSTOP)
    time_passes()
    other = fleet.worker()
    jobs.held("a", times=2)
    other.signal(signal.SIGSTOP)
    jobs.release("a")
    frozen.signal(signal.SIGCONT)
    time.sleep(0.7)
    other.signal(signal.SIGCONT)
    assert runs.join(thread, run_id)["log"] == ["a begun", "a done"]
    assert (statuses(servers[0], thread), jobs.trace().count("a finish")) == (["success"], 1)
    other.kill()
    assert runs.wait(None, "job", input={"name": "b"})["log"], "it goes on working"


def test_sigterm_finishes_the_step_and_hands_the_run_on(fleet, servers, jobs):
    old, runs, thread = fleet.worker("--attempts", 1), servers[0].client.runs, servers[0].new_thread()
    stream = runs.stream(thread, "job", input=jobs.input("a"), stream_mode="updates")
    next(stream)
    jobs.held("a")
    old.signal(signal.SIGTERM)
    fleet.worker("--attempts", 1)
    jobs.release("a")
    assert [next(iter(part.data)) for part in stream] == ["begin", "hold", "finish", "status"]
    assert jobs.trace() == ["a begin", "a hold", "a finish"]
    assert old.wait() == 0


def test_a_run_that_kills_workers_ends_as_an_error_and_takes_no_other_with_it(
    fleet, servers, jobs, time_passes
):
    server, runs = servers[0], servers[0].client.runs
    worker, (innocent, guilty) = fleet.worker("--attempts", 3), (server.new_thread() for _ in range(2))
    held = runs.create(innocent, "job", input=jobs.input("a"))["run_id"]
    jobs.held("a")
    poison = runs.create(guilty, "poison", input=jobs.input("p"))["run_id"]
    after = runs.create(guilty, "job", input={"name": "b"})["run_id"]

    def replace_the_dead():
        nonlocal worker
        if not worker.is_alive:
            time_passes()
            worker = fleet.worker("--attempts", 3)
        if jobs.trace().count("a hold") > 1:
            time.sleep(0.2)  # Were the poison allowed beside it, this would be its death.
            jobs.release("a")
        return statuses(server, guilty)[0] == "error"

    eventually(replace_the_dead, 60)
    jobs.release("a", "b")
    assert "3 attempts" in runs.join(guilty, poison)["__error__"]["message"]
    assert runs.join(guilty, after)["log"] == ["b begun", "b done"]
    assert runs.join(innocent, held)["log"] == ["a begun", "a done"]
    assert (jobs.trace().count("p kill"), jobs.trace().count("a hold")) == (3, 2)


def test_a_fleet_takes_up_what_one_machine_left_and_a_run_waits_for_its_graph(postgres_url, jobs):
    with serving(GRAPHS, db=postgres_url, limits=Limits(drain_seconds=0.05)) as alone:
        thread = alone.new_thread()
        *_, last = (alone.client.runs.create(thread, "job", input=jobs.input(name)) for name in "ab")
        jobs.held("a")
    jobs.release("a", "b")
    with Fleet(postgres_url, JOB) as fleet, Fleet(postgres_url, "tests.server.graphs:chat") as others:
        others.worker()
        server = fleet.server()
        fleet.worker()
        log = server.client.runs.join(thread, last["run_id"])["log"]
    assert log == ["a begun", "a done", "b begun", "b done"]


def test_a_run_outlasts_an_outage_that_its_saver_gives_up_on(fleet, servers, jobs, sql):
    fleet.worker()
    runs, thread = servers[0].client.runs, servers[0].new_thread()
    run_id = runs.create(thread, "job", input=jobs.input("a"))["run_id"]
    jobs.held("a")
    # One failure of a kind that is not retried stands for ten seconds of those that are.
    sql("""CREATE SEQUENCE faults; CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('faults') = 1 THEN RAISE 'out of memory' USING ERRCODE = '53200'; END IF;
        RETURN NEW; END $$;
        CREATE TRIGGER fault BEFORE INSERT ON treadle_records FOR EACH ROW EXECUTE FUNCTION fail_once()""")
    jobs.release("a")
    assert runs.join(thread, run_id)["log"] == ["a begun", "a done"]
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish"]


def test_workers_use_the_models_that_the_server_chose(fleet):
    server = fleet.server("--model", "nowhere:default", "--allow-model", "elsewhere:chosen")
    fleet.worker()
    for choice, provider in (({}, "nowhere"), ({"model": "elsewhere:chosen"}, "elsewhere")):
        config = {"configurable": choice}
        *_, last = server.client.runs.stream(None, "chat", input={"messages": "hi"}, config=config)
        assert provider in last.data["message"] and "not allowed" not in last.data["message"]


def test_every_run_ends_once_and_in_order_through_kills_freezes_drains_and_a_crash(tmp_path):
    with private_postgres() as postgres:
        report = chaos(postgres, tmp_path, threads=10, turns=4, strikes=3, pause=0.2, freeze=3, limit=90)
    assert report.is_clean and report.accepted == 40, report
    assert len(report.faults) == 4


@pytest.mark.parametrize("command", [["worker"], ["serve", "--queue", "--port", "0"]])
def test_a_queue_needs_postgres(command, tmp_path):
    result = CliRunner().invoke(app, [*command, JOB, "--db", str(tmp_path / "db")])
    assert isinstance(result.exception, ConfigError) and "postgresql:// URL" in str(result.exception)
