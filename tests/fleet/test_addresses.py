"""Fleets that share a database, a pooler or a clock."""

import psycopg
import pytest

from tests.support.fleet import Fleet
from tests.support.pgbouncer import pgbouncer
from tests.support.server import eventually
from treadle import ConfigError
from treadle.server.runners.fleet.heartbeat import Heartbeat
from treadle.server.runners.fleet.queue import Queue, queue_schema
from treadle.server.runners.fleet.relay import IS_UP

JOB = "tests.server.graphs:job"


def test_two_fleets_in_two_schemas_keep_their_own_runs_and_crons(fleet, servers, jobs, sql):
    sql("CREATE SCHEMA tenant")
    fleet.worker()
    with Fleet(f"{fleet.url}?options=-csearch_path%3Dtenant,public", JOB) as tenant:
        server = tenant.server()
        thread = server.new_thread()
        run = server.client.runs.create(thread, "job", input=jobs.input("a"))
        cron = server.client.crons.create("job", schedule="0 0 1 1 *", input={})
        jobs.release("a")
        servers[0].client.runs.wait(None, "job", input=jobs.input("a"))
        assert not sql(f"SELECT 1 FROM treadle_queue.workflow_status WHERE workflow_uuid = '{run['run_id']}'")

        # This is how a fleet finds things when its runs and crons were last in the public queue.
        server.process.kill()
        sql("DROP SCHEMA treadle_queue_tenant CASCADE")
        server = tenant.server()
        tenant.worker()
        eventually(lambda: server.client.runs.get(thread, run["run_id"])["status"] == "success")
        assert sql("SELECT schedule_name FROM treadle_queue_tenant.workflow_schedules") == [
            (cron["cron_id"],)
        ]


def test_every_schema_gets_a_plain_name_for_its_queue():
    names = {queue_schema(name) for name in ("public", "a", "A", 'a"; --', "x" * 62 + "1", "x" * 62 + "2")}
    assert len(names) == 6 and all(name.isidentifier() and len(name) < 64 for name in names)


def test_a_pooler_in_transaction_mode_is_refused_at_start(postgres, postgres_url):
    with (
        pgbouncer(postgres, pool_mode="transaction") as pooled,
        pytest.raises(ConfigError, match="session mode"),
    ):
        Queue(pooled(postgres_url))


WORKERS = """
    CREATE TABLE treadle_workers (worker_id text PRIMARY KEY, concurrency int, seen_at timestamptz);
    CREATE TABLE workflow_status (executor_id text, status text);"""


def test_a_heartbeat_writes_only_beside_an_earlier_release_and_outlasts_its_connection(
    postgres_url, monkeypatch
):
    now = 0
    monkeypatch.setattr("treadle.server.runners.fleet.heartbeat.monotonic", lambda: now)
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        sql, written = connection.execute, "SELECT FROM treadle_workers WHERE seen_at > '2000-01-01'"
        sql(f"{WORKERS} INSERT INTO workflow_status VALUES ('well', 'PENDING')")
        judge, well = (Heartbeat(postgres_url, "public", *each) for each in (("judge", 9), ("well", 2)))
        judge.beat(), well.beat()
        sql("UPDATE treadle_workers SET seen_at = '2000-01-01'")
        assert (well.beat(), judge.beat()) == ((2, False, []), (2, True, []))
        assert not sql(written).rowcount

        well._db.disconnect()
        eventually(lambda: judge.beat().concurrency == 9)
        verdicts = []
        for seconds in (1, 1, 2):
            now += seconds
            verdicts.append(judge.beat().lost)
        assert verdicts == [[], [], ["well"]]

        sql("INSERT INTO treadle_workers VALUES ('earlier', 1, now())")
        assert judge.beat() == (1, False, ["well"])
        assert sql(written).rowcount == 2
    judge.leave()
    well.leave()


def test_a_copy_of_a_database_does_not_take_the_workers_and_servers_of_the_original_for_its_own(
    postgres, postgres_url, sql, monkeypatch
):
    now = 0
    monkeypatch.setattr("treadle.server.runners.fleet.heartbeat.monotonic", lambda: now)
    original = postgres.create_database()
    for url in (original, postgres_url):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"""{WORKERS} INSERT INTO workflow_status VALUES ('well', 'PENDING');
                INSERT INTO treadle_workers VALUES ('well', 1, '2000-01-01')""")
    well, judge = Heartbeat(original, "public", "well", 1), Heartbeat(postgres_url, "public", "judge", 1)
    well.beat(), judge.beat()
    now = 1
    lost = judge.beat().lost
    judge.leave()
    well.leave()
    [(session,), *_] = eventually(lambda: sql(f"SELECT session FROM treadle_relays WHERE {IS_UP}"))
    servers = postgres.execute(f"SELECT session FROM (SELECT '{session}' AS session) AS copied WHERE {IS_UP}")
    assert (lost, servers) == (["well"], [])


@pytest.mark.parametrize("step", ["1 hour", "-1 hour"])
def test_a_step_of_the_clock_loses_only_a_silent_worker(postgres_url, monkeypatch, step):
    now = 0
    monkeypatch.setattr("treadle.server.runners.fleet.heartbeat.monotonic", lambda: now)
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"""{WORKERS}
            INSERT INTO workflow_status VALUES ('well', 'PENDING'), ('dead', 'PENDING');
            INSERT INTO treadle_workers
            SELECT executor_id, 1, now() - interval '{step}' FROM workflow_status""")
    judge, well = (Heartbeat(postgres_url, "public", name, 1) for name in ("judge", "well"))
    assert judge.beat().lost == []
    now = 1
    well.beat()
    assert judge.beat().lost == ["dead"]
    judge.leave()
    well.leave()
