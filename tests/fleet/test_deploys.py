"""Old and new code on one database."""

from contextlib import ExitStack, closing

import pytest

from benchmarks.fleet_deploy import rolling_deploy
from tests.fleet import new_release, releases
from tests.server.graphs import GRAPHS
from tests.support.fleet import Fleet
from tests.support.server import eventually, serving
from treadle import SqliteSaver
from treadle.server import Limits
from treadle.server.service.tables.schema import SCHEMA
from treadle.server.service.tables.sql import Database

YES = {"command": {"resume": "yes"}}


def _begin(server, graph, given):
    thread = server.new_thread()
    server.client.runs.wait(thread, graph, input=given)
    return thread


def _was_passed_on(db, run):
    with closing(Database(db, SCHEMA)) as database:
        sql = "SELECT status, attempts, epoch FROM treadle_runs WHERE run_id = :run_id"
        eventually(lambda: database.query(sql, {"run_id": run["run_id"]}) == [("pending", 0, 1)])


def test_an_old_worker_passes_on_what_needs_a_node_or_a_migration_that_it_lacks(postgres_url):
    with serving(new_release.GRAPHS, db=postgres_url) as alone:
        work = [
            (_begin(alone, "case", {"then": "review"}), "case", YES),
            (_begin(alone, "nested", {"then": "review"}), "nested", YES),
            (_begin(alone, "team", {"messages": "Go."}), "team", YES),
            (_begin(alone, "migrated", {}), "migrated", {"input": {}}),
            (alone.new_thread(), "case", {"input": {"then": "review"}}),
            (_begin(alone, "case", {}), "case", {"command": {"goto": "review"}}),
            (alone.new_thread(), "case", {"input": {"then": "review"}, "interrupt_before": ["review"]}),
        ]
    with serving(new_release.GRAPHS, db=postgres_url, queue=True) as server, Fleet(postgres_url) as fleet:
        fleet.worker_for(releases.__name__)
        runs = server.client.runs
        accepted = [runs.create(thread, graph, **request) for thread, graph, request in work]
        for run in accepted:
            _was_passed_on(postgres_url, run)
        assert runs.wait(None, "case", input={})["log"] == ["first by old"], "it does what it can"
        typo = runs.wait(None, "case", input={"then": "reveiw"}, raise_error=False)
        assert "not a node" in typo["__error__"]["message"]
        fleet.worker_for(new_release.__name__)
        root, nested, team, migrated, *routed, gated = (
            runs.join(run["thread_id"], run["run_id"]) for run in accepted
        )
        events = [part.event for part in runs.join_stream(work[0][0], accepted[0]["run_id"])]
    assert root["log"] == nested["log"] == ["first by new", "review said yes"]
    assert team["messages"][-1]["content"] == "review said yes"
    assert migrated["log"] == ["first by new"] * 2
    assert [(each["log"], len(each["__interrupt__"])) for each in routed] == [(["first by new"], 1)] * 2
    assert gated["log"] == ["first by new"] and "gap" not in events


def test_a_run_fails_with_its_own_error_if_the_code_that_it_needs_never_comes(postgres_url):
    with serving(new_release.GRAPHS, db=postgres_url, queue=True) as server, Fleet(postgres_url) as fleet:
        fleet.worker_for(releases.__name__, Limits(handover_seconds=0.1))
        result = server.client.runs.wait(None, "case", input={"then": "review"}, raise_error=False)
    assert "'review', which is not a node" in result["__error__"]["message"]


def test_an_old_server_passes_on_to_a_new_one_and_fails_the_run_if_there_is_none(db):
    with serving(releases.GRAPHS, db=db) as old:
        with serving(new_release.GRAPHS, db=db):
            assert old.client.runs.wait(old.new_thread(), "case", input={"then": "review"})["__interrupt__"]
        result = old.client.runs.wait(None, "case", input={"then": "review"}, raise_error=False)
    assert "'review', which is not a node" in result["__error__"]["message"]


def test_an_old_server_says_that_a_thread_is_newer_and_spoils_no_summary(tmp_path):
    db = tmp_path / "db"
    with SqliteSaver(db) as saver:
        graph = new_release.GRAPHS["migrated"].with_storage(saver, name="migrated")
        graph.invoke({"then": "review"}, {"configurable": {"thread_id": "t"}})
    with serving(releases.GRAPHS, db=db) as old:
        reply = old.http.get("/threads/t/state")
        assert (reply.status_code, "Newer code" in reply.text) == (503, True)
        assert [thread["status"] for thread in old.client.threads.search()] == ["interrupted"]
        result = old.client.runs.wait("t", "migrated", input={}, raise_error=False)
        assert "written by newer code" in result["__error__"]["message"]
    with serving(new_release.GRAPHS, db=db) as new:
        [listed] = new.http.get("/inspector/threads").json()
    assert [question["value"] for question in listed["interrupts"]] == ["Is it fine?"]


def test_a_fleet_takes_up_what_the_single_server_before_it_accepted_last(postgres_url, jobs):
    with ExitStack() as first, Fleet(postgres_url) as fleet:
        alone = first.enter_context(serving(GRAPHS, db=postgres_url, limits=Limits(drain_seconds=0.05)))
        with serving(GRAPHS, db=postgres_url, queue=True) as server:
            fleet.worker_for("tests.server.graphs", Limits(replay_seconds=0.1))
            run = alone.client.runs.create(alone.new_thread(), "job", input=jobs.input("a"))
            jobs.held("a")
            first.close()
            jobs.release("a")
            assert server.client.runs.join(run["thread_id"], run["run_id"])["log"] == ["a begun", "a done"]
    assert jobs.trace() == ["a begin", "a hold", "a hold", "a finish"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rolling_deploy_under_load_finishes_every_accepted_run_once(request, tmp_path, workers):
    db = request.getfixturevalue("postgres_url") if workers else str(tmp_path / "db")
    report = rolling_deploy(db, tmp_path / "trace", workers=workers, threads=4, turns=4, limit=60)
    assert report.is_clean and report.accepted == 16, report
