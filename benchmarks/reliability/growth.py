"""How disk and memory grow with use."""

import gc
import os
import resource
import sys
from pathlib import Path

import psycopg

from benchmarks.reliability.processes import chat, on, outcome_of, saver_on, turns_of
from treadle import START, MessagesState, StateGraph
from treadle.storage.log import cache
from treadle.storage.sql.database import is_postgres

MESSAGE_BYTES = 500


def _message():
    return os.urandom(MESSAGE_BYTES // 2).hex()


def _bytes_on_disk(db):
    if not is_postgres(db):
        return sum(path.stat().st_size for path in Path(db).parent.glob(f"{Path(db).name}*"))
    with psycopg.connect(db) as connection:
        sizes = "SELECT pg_total_relation_size('treadle_records') + pg_total_relation_size('treadle_threads')"
        return connection.execute(sizes).fetchone()[0]


def _long_chat(pipe, db, turns, nested):
    with saver_on(db) as saver:
        graph = chat(saver)
        if nested:
            builder = StateGraph(MessagesState).add_node("agent", chat()).add_edge(START, "agent")
            graph = builder.compile(checkpointer=saver)
        for _ in range(turns):
            graph.invoke({"messages": _message()}, on("long"))
    pipe.send("closed")


def storage_ratio(db, turns, *, nested):
    """Bytes on disk for each byte of text, with all history kept."""
    outcome_of(_long_chat, db, turns, nested)
    size = _bytes_on_disk(db)
    with saver_on(db) as saver:
        assert len(turns_of(chat(saver), "long")) == turns
    return size / (2 * MESSAGE_BYTES * turns)


def _serve(pipe, db, threads, cached):
    if cached:
        cache._MOST_THREADS = cached
    samples = []
    with saver_on(db) as saver:
        graph = chat(saver)
        for number in range(1, threads + 1):
            graph.invoke({"messages": _message()}, on(f"user-{number}"))
            if number in (threads // 2, threads * 3 // 4, threads):
                gc.collect()
                samples.append((sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    pipe.send(samples)


def many_threads(db, threads, cached=None):
    """A small run shrinks the cache of recent threads to `cached`, so that it fills."""
    (blocks, peak), (between, _), (later_blocks, later_peak) = outcome_of(_serve, db, threads, cached)
    # A leak shows in both quarters. The pool's opening one more connection shows in only one.
    leak = min(between - blocks, later_blocks - between) / (threads / 4)
    assert leak < 1, f"each thread leaves {leak:.1f} objects behind"
    return (
        f"Peak memory was {peak / 1024:.1f} MB after {threads // 2} threads and {later_peak / 1024:.1f} MB "
        f"after {threads}. Live Python allocations changed by {later_blocks - blocks:+}."
    )
