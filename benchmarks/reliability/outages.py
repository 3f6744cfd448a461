"""A database that has no room left, goes away, or hands over to another."""

import os
import resource
import time
from itertools import count

import psycopg

from benchmarks.reliability.processes import Worker, chat, on, outcome_of, saver_on, turns_of
from tests.support.postgres import PostgresServer
from treadle import StorageError, ThreadBusyError

UNLIMITED = resource.RLIM_INFINITY
POSTGRES_LIMIT = 17 * 2**20  # It must hold a whole segment of the write-ahead log.
SQLITE_LIMIT = 2**20


def _chat_until_full(pipe, db, limit, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, UNLIMITED))
    graph, acknowledged = chat(saver_on(db)), []
    for _ in range(200):
        text = os.urandom(size // 2).hex()
        try:
            graph.invoke({"messages": text}, on("full"))
        except StorageError as error:
            pipe.send((acknowledged, str(error)))
            return
        acknowledged.append(text)
    raise AssertionError("the disk never filled")


def _restart_with_limit(server, limit):
    """The server inherits the limit from this process."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        server.restart()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def full_disk(db, server=None):
    """The kernel refuses to let a file grow: the writer's for SQLite, or else those of the `server`."""
    if server is None:
        acknowledged, error = outcome_of(_chat_until_full, db, SQLITE_LIMIT, 20_000)
    else:
        _restart_with_limit(server, POSTGRES_LIMIT)
        acknowledged, error = outcome_of(_chat_until_full, db, UNLIMITED, 1_000_000)
        server.restart()
    with saver_on(db) as saver:
        graph = chat(saver)
        graph.invoke(None, on("full"))
        graph.invoke({"messages": "with room again"}, on("full"))
        said = turns_of(graph, "full")
    assert acknowledged and said[: len(acknowledged)] == acknowledged
    assert len(said) - len(acknowledged) in (1, 2) and said[-1] == "with room again"
    return f"All {len(acknowledged)} acknowledged turns survived, and the thread went on. The error: {error}"


def _chat_through_outages(pipe, db):
    """As a careful client would, it sends a turn that failed again, under the same idempotency key."""
    graph, errors = chat(saver_on(db)), []
    for turn in count():
        config = {"configurable": {"thread_id": "restart", "idempotency_key": turn}}
        while True:
            try:
                graph.invoke({"messages": f"turn {turn}"}, config)
                break
            except (StorageError, ThreadBusyError) as error:
                errors.append(str(error))
        if pipe.poll():
            order = pipe.recv()
            pipe.send((turn + 1, errors))
            if order == "stop":
                return


def restarts(db, server, outages):
    """`outages` gives, for each, whether the server crashes and for how many seconds it stays down."""
    with Worker(_chat_through_outages, db) as worker:
        for crash, seconds in outages:
            worker.pipe.send("report")
            worker.hear()
            time.sleep(0.05)
            server.stop(crash=crash)
            time.sleep(seconds)
            server.start()
        worker.pipe.send("stop")
        turns, errors = worker.hear()
    with saver_on(db) as saver:
        assert turns_of(chat(saver), "restart") == [f"turn {turn}" for turn in range(turns)]
    seen = (
        f"{len(errors)} reached the caller as an error: {errors[0]}" if errors else "None reached the caller."
    )
    return f"{len(outages)} outages in {turns} turns: each turn is there once. {seen}"


def failover(db, server, turns):
    """The first host of a URL comes back read-only, and only later does the second, its copy, take writes."""
    name, sent = db.rpartition("/")[2], [f"turn {turn}" for turn in range(2 * turns)]
    with PostgresServer() as second:
        second.execute(f"CREATE DATABASE {name}")
        with saver_on(db.replace(f":{server.port}/", f":{server.port},127.0.0.1:{second.port}/")) as saver:
            graph = chat(saver)
            for text in sent[:turns]:
                graph.invoke({"messages": text}, on("failover"))
            with psycopg.connect(second.url(name)) as copy:
                copy.execute(server.dump(db))
            second.stop()
            server.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
            server.restart()
            assert turns_of(graph, "failover") == sent[:turns]  # This connects the pool to the old primary.
            second.start()
            for text in sent[turns:]:
                graph.invoke({"messages": text}, on("failover"))
        with saver_on(second.url(name)) as saver:
            assert turns_of(chat(saver), "failover") == sent
    return f"All {len(sent)} turns are on the new primary, and no error reached the caller."
