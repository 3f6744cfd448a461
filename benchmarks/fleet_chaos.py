"""Runs through a fleet whose workers are killed, frozen and restarted, and whose PostgreSQL crashes once."""

import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from threading import Event
from typing import NamedTuple

from benchmarks.fleet_graphs import STEPS, TARGETS
from tests.support.fleet import Fleet

# The database itself notes every ending, in order, whoever writes it.
AUDIT = """
    CREATE TABLE endings (place serial, thread_id text, run_id text, status text);
    CREATE FUNCTION note_ending() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO endings (thread_id, run_id, status) VALUES (NEW.thread_id, NEW.run_id, NEW.status);
        RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER UPDATE ON treadle_runs FOR EACH ROW
        WHEN (NEW.status NOT IN ('pending', 'running')) EXECUTE FUNCTION note_ending()"""
ENDINGS = "SELECT thread_id, run_id, status FROM endings ORDER BY place"


class Execution(NamedTuple):
    mark: str
    pid: int
    began: float


class Report(NamedTuple):
    accepted: int
    endings: Counter
    """By status. A run that ended twice is there twice."""
    threads_out_of_order: int
    """Those whose runs did not end once each, in the order of their acceptance."""
    threads_with_wrong_state: int
    recorded_steps_run_again: int
    unrecorded_steps_run_again: int
    faults: Counter
    seconds: float

    @property
    def is_clean(self):
        wrongs = self.threads_out_of_order + self.threads_with_wrong_state + self.recorded_steps_run_again
        return self.endings == {"success": self.accepted} and not wrongs


def read_trace(path):
    executions = defaultdict(list)
    for entry, mark, pid, began in map(str.split, path.read_text().splitlines()):
        executions[entry].append(Execution(mark, int(pid), float(began)))
    return executions


class _Saboteur:
    def __init__(self, fleet, workers, options, freeze, seed):
        self.faults = Counter()
        self._fleet, self._options, self._freeze = fleet, options, freeze
        self._workers = fleet.workers(workers, *options)
        self._frozen = {}
        self._random = random.Random(seed)
        self._kinds = cycle(self._random.sample(["killed", "frozen", "drained"], 3))

    def strike(self):
        worker = self._random.choice([worker for worker in self._workers if worker not in self._frozen])
        kind = next(self._kinds)
        if kind == "frozen":
            if len(self._frozen) + 2 >= len(self._workers):
                return
            worker.signal(signal.SIGSTOP)
            self._frozen[worker] = time.monotonic() + self._random.uniform(0.5, 1.5) * self._freeze
        else:
            worker.signal(signal.SIGKILL if kind == "killed" else signal.SIGTERM)
            self._workers[self._workers.index(worker)] = self._fleet.worker(*self._options)
        self.faults[kind] += 1

    def thaw(self):
        for worker in [worker for worker, until in self._frozen.items() if until < time.monotonic()]:
            del self._frozen[worker]
            worker.signal(signal.SIGCONT)
        return not self._frozen


def chaos(postgres, folder, *, threads, turns, strikes=None, pause=2.0, freeze=6.0, seed=1, limit=600):
    """A fault comes after each `pause`, `strikes` times or until the end. It gives up after `limit`."""
    url, trace = postgres.create_database(), folder / "chaos"
    trace.touch()
    has_struck = Event()
    accepted = {f"thread{number}": [] for number in range(threads)}

    def sql(statement):
        return postgres.execute(statement, url.rpartition("/")[2])

    with Fleet(url, *TARGETS) as fleet, ThreadPoolExecutor(4) as clients:
        servers = [fleet.server(), fleet.server()]
        sql(AUDIT)
        saboteur = _Saboteur(fleet, 4, ("--concurrency", 4), freeze, seed)

        def submit(thread):
            if strikes and thread == f"thread{threads - 1}":  # On a slow machine, the work must outlast them.
                has_struck.wait(limit)
            for turn in range(turns):
                given = {"name": f"{thread}/{turn}", "trace": str(trace), "seconds": 0.1}
                runs = servers[turn % 2].client.runs
                run = runs.create(thread, "ledger", input=given, if_not_exists="create")
                accepted[thread].append(run["run_id"])

        began = time.monotonic()
        submitting = clients.map(submit, accepted)
        next_strike, has_crashed = began + pause, False
        while time.monotonic() < began + limit:
            time.sleep(0.2)  # Each look takes a new connection.
            [(ended,)] = sql("SELECT count(DISTINCT run_id) FROM endings")
            if saboteur.thaw() and ended == threads * turns:
                break
            if not has_crashed and ended >= threads * turns / 4:
                postgres.restart(crash=True)
                has_crashed = saboteur.faults["PostgreSQL crashed"] = 1
            has_more = strikes is None or saboteur.faults.total() - has_crashed < strikes
            if not has_more:
                has_struck.set()
            elif ended < threads * turns and time.monotonic() >= next_strike:
                saboteur.strike()
                next_strike = time.monotonic() + pause
        seconds = time.monotonic() - began
        list(submitting)
        time.sleep(1)  # For a worker that has just thawed to do any harm that it can.
        logs = {name: servers[0].client.threads.get_state(name)["values"].get("log", []) for name in accepted}

    expected = {
        thread: [f"{thread}/{turn}/{step}" for turn in range(turns) for step in STEPS] for thread in accepted
    }
    return judge(accepted, sql(ENDINGS), logs, expected, read_trace(trace), saboteur.faults, seconds)


def judge(accepted, endings, logs, expected, executions, faults, seconds):
    """`accepted`, `logs` and `expected` give each thread's runs, its ledger, and the entries due there."""
    ended_in = defaultdict(list)
    for thread, run_id, _ in endings:
        ended_in[thread].append(run_id)
    recorded = dict(pair for log in logs.values() for pair in log)
    later = sum(
        len(executions[entry]) - 1 - [execution.mark for execution in executions[entry]].index(mark)
        for entry, mark in recorded.items()
    )
    return Report(
        accepted=sum(map(len, accepted.values())),
        endings=Counter(status for *_, status in endings),
        threads_out_of_order=sum(ended_in[thread] != runs for thread, runs in accepted.items()),
        threads_with_wrong_state=sum(
            [entry for entry, _ in log] != expected[thread] for thread, log in logs.items()
        ),
        recorded_steps_run_again=later,
        unrecorded_steps_run_again=sum(map(len, executions.values())) - len(executions) - later,
        faults=faults,
        seconds=seconds,
    )
