"""Run the scenarios at full size: `python -m benchmarks.reliability [SCENARIO...]`."""

import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.reliability import crashes, growth, guards, long_task, mishaps, outages, rivals
from tests.support.pgbouncer import pgbouncer
from tests.support.postgres import PostgresServer


def storage(new_db):
    ratios = [
        f"{growth.storage_ratio(new_db(), turns, nested=bool(how)):.2f} at {turns} turns{how}"
        for how in ("", " as a subgraph")
        for turns in (200, 2000)
    ]
    return f"Bytes on disk for each byte of text: {', '.join(ratios)}."


def behind_pooler(db, server):
    with pgbouncer(server, pool_mode="transaction", default_pool_size=3) as pooled:
        return rivals.one_thread(pooled(db), 8, 25)


def scenarios(new_db, folder, server):
    """`server` is None for SQLite."""
    breaks = [*[(False, 0), (True, 0)] * 5, (True, 25)]
    for_sqlite = {
        "copies": lambda: mishaps.copied_files(new_db(), folder, 50),
        "openings": lambda: mishaps.opened_files(new_db(), 3, 500),
    }
    for_postgres = {
        "restarts": lambda: outages.restarts(new_db(), server, breaks),
        "failover": lambda: outages.failover(new_db(), server, 50),
        "pooler": lambda: behind_pooler(new_db(), server),
    }
    return {
        "kills": lambda: crashes.random_kills(new_db(), folder, 200),
        "appends": lambda: crashes.failing_appends(new_db(), folder, ("refusal", "lost reply", "kill")),
        "long-task": lambda: long_task.killed_again_and_again(new_db(), folder, 200, 20),
        "turns": lambda: rivals.one_thread(new_db(), 8, 100),
        "approval": lambda: rivals.one_approval(new_db(), folder, 8, 25),
        "cut-off": lambda: guards.killed_after_approval(new_db(), folder, 5),
        "budget": lambda: guards.killed_on_a_budget(new_db(), folder),
        "frozen": lambda: rivals.frozen_holder(new_db()),
        "killed": lambda: rivals.killed_holder(new_db()),
        "disk": lambda: outages.full_disk(new_db(), server),
        "clock": lambda: mishaps.clock_steps(new_db(), [60, -60, 8 * 3600, -8 * 3600] * 5),
        "pools": lambda: mishaps.pools(new_db(), 10),
        "forks": lambda: mishaps.forks(new_db(), 50),
        "streams": lambda: mishaps.abandoned_streams(new_db(), 20),
        "ctrl-c": lambda: mishaps.interrupts(new_db(), 100),
        "prunes": lambda: mishaps.pruned_resends(new_db(), 20),
        "restores": lambda: mishaps.restored_backups(new_db(), 20),
        **(for_postgres if server else for_sqlite),
        "storage": lambda: storage(new_db),
        "memory": lambda: growth.many_threads(new_db(), 10_240),
    }


def main(wanted):
    with TemporaryDirectory() as scratch, PostgresServer(fsync=True) as server:
        numbers = count()
        backends = {
            "SQLite": scenarios(
                lambda: str(Path(scratch, f"{next(numbers)}.db")), mkdtemp(dir=scratch), None
            ),
            "PostgreSQL": scenarios(server.create_database, mkdtemp(dir=scratch), server),
        }
        names = backends["SQLite"] | backends["PostgreSQL"]
        if unknown := set(wanted) - names.keys():
            sys.exit(f"No scenario is called {unknown.pop()}. Choose from: {', '.join(names)}.")
        for backend, runs in backends.items():
            for name, run in runs.items():
                if name in wanted or not wanted:
                    print(f"{backend}, {name}: {run()}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
