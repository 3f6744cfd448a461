"""Servers and workers as real processes on loopback, around a private PostgreSQL that syncs its commits.

    python -m benchmarks.fleet [start] [takeover] [scaling] [writes] [chaos] [deploy] [--seed N]

It takes about seven minutes, and exits with 1 if a target is missed. It reads /proc, so it needs Linux.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

from benchmarks.fleet_chaos import chaos, read_trace
from benchmarks.fleet_deploy import rolling_deploy
from benchmarks.fleet_graphs import TARGETS
from tests.support.fleet import Fleet
from tests.support.postgres import PostgresServer
from tests.support.server import eventually

START_TARGET_MS, TAKEOVER_TARGET_SECONDS, SCALING_TARGET, WRITES_TARGET = 200, 10, 3, 10


def start(postgres, folder, _):
    """From before the request is sent until the run's first node has begun, with four idle workers."""
    trace, sent = folder / "start", {}
    with Fleet(postgres.create_database(), *TARGETS) as fleet:
        server, _ = fleet.server(), fleet.workers(4)
        for number in range(220):
            thread, given = server.new_thread(), {"name": str(number), "trace": str(trace), "seconds": 0}
            time.sleep(0.05)
            sent[f"{number}/one"] = time.time()
            server.client.runs.wait(thread, "ledger", input=given)
    executions = read_trace(trace)
    times = [1000 * (executions[entry][0].began - moment) for entry, moment in sent.items()][20:]
    print(f"submit to start: median {median(times):.0f} ms, 95th {quantiles(times, n=20)[-1]:.0f} ms")
    return median(times) < START_TARGET_MS


def takeover(postgres, folder, _):
    """From kill -9 until another worker has begun the step that was cut off."""
    trace, times = folder / "takeover", []
    trace.touch()
    with Fleet(postgres.create_database(), *TARGETS) as fleet:
        server, workers = fleet.server(), fleet.workers(3)
        for number in range(5):
            given, entry = {"name": str(number), "trace": str(trace), "seconds": 600}, f"{number}/one"
            run = server.client.runs.create(server.new_thread(), "ledger", input=given)
            [first] = eventually(lambda entry=entry: read_trace(trace)[entry])
            time.sleep(0.2 * number)  # At different points between two heartbeats.
            killed = time.time()
            next(worker for worker in workers if worker.pid == first.pid).kill()
            [second] = eventually(lambda entry=entry: read_trace(trace)[entry][1:], 60)
            times.append(second.began - killed)
            server.client.runs.cancel(run["thread_id"], run["run_id"], wait=True)
            workers.append(fleet.worker())
    print(f"takeover: median {median(times):.1f} s, longest {max(times):.1f} s")
    return max(times) < TAKEOVER_TARGET_SECONDS


def runs_a_second(postgres, workers, runs, concurrency):
    """The workers meet a full queue. The clock runs from the first ending to the last."""
    url = postgres.create_database()
    with Fleet(url, *TARGETS) as fleet:
        server = fleet.server()
        for number in range(runs):
            thread = f"thread{number % 100}"
            server.client.runs.create(thread, "agent", input={"messages": "hi"}, if_not_exists="create")
        fleet.workers(workers, "--concurrency", concurrency)
        ended = "SELECT updated_at FROM treadle_runs WHERE status = 'success' ORDER BY 1"
        deadline = time.monotonic() + 120
        while len(times := postgres.execute(ended, url.rpartition("/")[2])) < runs:
            assert time.monotonic() < deadline, "the runs did not end"
            time.sleep(1)
    return (runs - 1) / (times[-1][0] - times[0][0])


def scaling(postgres, *_):
    one, four = (runs_a_second(postgres, workers, 150 * workers, concurrency=2) for workers in (1, 4))
    print(f"throughput: 1 worker {one:.1f} runs/s, 4 workers {four:.1f} runs/s, {four / one:.2f} times")
    return four / one >= SCALING_TARGET


def _cpu_seconds(pid):
    """Of a process and of its children, living or not."""
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if pid in (int(stat.parent.name), int(fields[1])):
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def cost_of_a_turn(postgres, text, modes, threads, turns, *options):
    """Writing transactions, bytes of WAL, and the CPU seconds of PostgreSQL, the worker and the server.

    It counts the ids that PostgreSQL gives out, to whatever process. That includes transactions that only
    notify, all housekeeping, and one savepoint in each turn.
    """
    position = """SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
        pg_current_wal_insert_lsn() - '0/0'"""
    with Fleet(postgres.create_database(), *TARGETS) as fleet, ThreadPoolExecutor(threads) as clients:
        server, worker = fleet.server(*options), fleet.worker()
        names, runs = [server.new_thread() for _ in range(threads)], server.client.runs

        def talk(thread, count):
            for _ in range(count):
                *_, last = runs.stream(thread, "agent", input={"messages": text}, stream_mode=modes)
                assert last.data == {"status": "success"}

        def meters():
            pids = postgres._process.pid, worker.pid, server.process.pid
            return [*map(float, postgres.execute(position)[0]), *map(_cpu_seconds, pids)]

        list(clients.map(talk, names, [1] * threads))
        before = meters()
        list(clients.map(talk, names, [turns] * threads))
        return [(after - earlier) / threads / turns for earlier, after in zip(before, meters(), strict=True)]


def writes(*_):
    """What a turn of one model call costs, from its request to its reply, in a busy fleet and an idle one."""
    is_met, tokens = True, ["messages-tuple"]
    for kind, target, *setup in (
        ("whole turn among 32", WRITES_TARGET, "hi", [], 32, 15),
        ("streamed turn among 32", WRITES_TARGET, "talk", tokens, 32, 15),
        ("streamed turn alone", WRITES_TARGET, "talk", tokens, 1, 30),
        ("turn alone, streamed over 10 s", None, "talk on", tokens, 1, 3),
        ("streamed turn alone, with --relay off", None, "talk", tokens, 1, 10, "--relay", "off"),
    ):
        # A server of its own, or the count would include the vacuuming of the others' databases.
        with PostgresServer(fsync=True) as postgres:
            count, wal, *cpu = cost_of_a_turn(postgres, *setup)
        is_met = is_met and (target is None or count <= target)
        print(f"a {kind}: {count:.1f} writing transactions (target: {target or 'none'})")
        print(f"    WAL: {wal / 1000:.1f} kB")
        for name, seconds in zip(("PostgreSQL", "the worker", "the server"), cpu, strict=True):
            print(f"    CPU of {name}: {1000 * seconds:.1f} ms")
    return is_met


def _show(title, report):
    for name, value in report._asdict().items():
        shown = dict(value) if isinstance(value, dict) else round(value)
        print(f"{title}, {name.replace('_', ' ')}: {shown}")
    return report.is_clean


def under_chaos(postgres, folder, seed):
    return _show("chaos", chaos(postgres, folder, threads=200, turns=10, seed=seed))


def deploy(postgres, folder, seed):
    setups = {
        "one server on SQLite": (str(folder / "deploy.db"), 0),
        "one server on PostgreSQL": (postgres.create_database(), 0),
        "a fleet": (postgres.create_database(), 2),
    }
    are_clean = []
    for name, (db, workers) in setups.items():
        trace = folder / f"deploy{len(are_clean)}"
        report = rolling_deploy(db, trace, workers=workers, threads=30, turns=10, seed=seed)
        are_clean.append(_show(f"deploy of {name}", report))
    return all(are_clean)


PARTS = {
    "start": start,
    "takeover": takeover,
    "scaling": scaling,
    "writes": writes,
    "chaos": under_chaos,
    "deploy": deploy,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    sys.stdout.reconfigure(line_buffering=True)
    with PostgresServer(fsync=True) as postgres, tempfile.TemporaryDirectory() as folder:
        names = arguments.parts or PARTS
        missed = [name for name in names if not PARTS[name](postgres, Path(folder), arguments.seed)]
    return f"Missed: {', '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main())
