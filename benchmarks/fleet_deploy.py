"""A rolling deploy under load: each new process starts, and only then does an old one get SIGTERM.

Clients send their runs to any server that is up, as a load balancer would. The runs that go to a new server
need a node that only the new code has, and find that out at their last step.
"""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx

from benchmarks import fleet_graphs, fleet_graphs_next
from benchmarks.fleet_chaos import AUDIT, ENDINGS, judge, read_trace
from benchmarks.fleet_graphs import STEPS
from benchmarks.fleet_graphs_next import NEW_STEP
from tests.support.fleet import Fleet
from tests.support.server import eventually
from treadle import END
from treadle.server.service.tables.schema import SCHEMA
from treadle.server.service.tables.sql import Database
from treadle.storage.sql.database import is_postgres

_SQLITE_AUDIT = [
    "CREATE TABLE endings (place INTEGER PRIMARY KEY, thread_id, run_id, status)",
    """CREATE TRIGGER audit AFTER UPDATE ON treadle_runs WHEN NEW.status NOT IN ('pending', 'running') BEGIN
        INSERT INTO endings (thread_id, run_id, status) VALUES (NEW.thread_id, NEW.run_id, NEW.status);
        END""",
]


class _Load:
    """Clients, who each add a run to their thread whenever the deploy lets another round go."""

    def __init__(self, old_server, database, trace, threads, seed):
        self.servers = {old_server: END}
        """Those that the load balancer knows, and where their runs go after the last step."""
        self.accepted = {old_server.new_thread(): [] for _ in range(threads)}
        self.expected = {thread: [] for thread in self.accepted}
        self._database, self._trace, self._random = database, trace, random.Random(seed)

    def add_run(self, thread):
        name = f"{thread}/{len(self.accepted[thread])}"
        while True:
            server, then = self._random.choice([*self.servers.items()])
            given = {"name": name, "trace": str(self._trace), "seconds": 0.1, "then": then}
            if run_id := self._submit(server, thread, given):
                self.accepted[thread].append(run_id)
                self.expected[thread] += [f"{name}/{step}" for step in (*STEPS, then) if step != END]
                return

    def _submit(self, server, thread, given):
        with suppress(httpx.TransportError):
            reply = server.http.post(
                f"/threads/{thread}/runs", json={"assistant_id": "ledger", "input": given}
            )
            return reply.raise_for_status().json()["run_id"]
        # A server that is stopping may have accepted the run, though its reply was lost.
        server.process.wait()
        rows = self._database.query("SELECT run_id FROM treadle_runs WHERE thread_id = :id", {"id": thread})
        return next((run_id for (run_id,) in rows if run_id not in self.accepted[thread]), None)


def _audit(db, database):
    if is_postgres(db):
        import psycopg

        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(AUDIT)
    else:
        for statement in _SQLITE_AUDIT:
            database.query(statement, {})


def rolling_deploy(db, trace, *, workers, threads, turns, seed=1, limit=600):
    """With no `workers`, the servers execute the runs themselves. `turns` is at least 4."""
    trace.touch()
    faults, began = Counter(), time.monotonic()
    with (
        Fleet(db, *fleet_graphs.TARGETS) as old,
        Fleet(db, *fleet_graphs_next.TARGETS) as new,
        closing(Database(db, SCHEMA)) as database,
        ThreadPoolExecutor(4) as clients,
    ):
        old_server, old_workers = old.server(queue=bool(workers)), old.workers(workers)
        _audit(db, database)
        load = _Load(old_server, database, trace, threads, seed)

        def rounds(count, meanwhile=lambda: None):
            for turn in range(count):
                sent = clients.map(load.add_run, load.accepted)
                if turn == count - 1:
                    meanwhile()
                list(sent)

        def stop(process, kind):
            process.signal(signal.SIGTERM)
            faults[f"{kind} replaced"] += 1

        def replace_workers():
            for worker in old_workers:
                new.worker()
                stop(worker, "workers")

        rounds(turns // 4)
        new_server = new.server(queue=bool(workers))
        load.servers[new_server] = NEW_STEP
        rounds(turns - 3 * (turns // 4))
        rounds(turns // 4, lambda: stop(old_server.process, "servers"))
        del load.servers[old_server]
        rounds(turns // 4, replace_workers)
        with suppress(AssertionError):  # The report tells what is missing.
            eventually(lambda: time.sleep(0.2) or len(database.query(ENDINGS, {})) >= threads * turns, limit)
        for process in (old_server.process, *old_workers):
            process.wait()
        endings, state_of = database.query(ENDINGS, {}), new_server.client.threads.get_state
        logs = {thread: state_of(thread)["values"].get("log", []) for thread in load.accepted}
    seconds = time.monotonic() - began
    return judge(load.accepted, endings, logs, load.expected, read_trace(trace), faults, seconds)
