"""Many conversations at once on one event loop. Run as a module, it measures one library."""

import asyncio
import json
import sys
import time
from functools import partial
from statistics import quantiles

from benchmarks import programs, timing
from benchmarks.figures import ABSENT, Row, duration, number, size
from benchmarks.libraries import LIBRARIES, TREADLE

CONVERSATIONS = 1000
TURNS = 2
MODEL_SECONDS = 0.2
TICK_SECONDS = 0.005
MAX_MEMORY_SHARE = 0.5
FIGURES = {
    "rate": ("turns a second", number),
    "p99": ("p99 of a turn", duration),
    "memory": ("peak memory", size),
    "stall": ("longest stall of the event loop", duration),
}


async def watch_loop(stalls):
    while True:
        start = time.perf_counter()
        await asyncio.sleep(TICK_SECONDS)
        stalls.append(time.perf_counter() - start - TICK_SECONDS)


async def crowd(lib, db, conversations, delay=MODEL_SECONDS):
    model = lib.scripted_model(lambda messages: lib.AIMessage(programs.text(len(messages))), delay)

    async def reply(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def converse(number, latencies):
        for length in range(0, 2 * TURNS, 2):
            question, start = programs.said(lib, length, length + 1), time.perf_counter()
            state = await graph.ainvoke(question, programs.thread(number))
            latencies.append(time.perf_counter() - start)
        return programs.outcome(state)

    builder = lib.StateGraph(lib.MessagesState)
    builder.add_node("reply", reply)
    builder.add_edge(lib.START, "reply")
    async with lib.async_saver(db) as saver:
        graph = builder.compile(checkpointer=saver)
        await converse("warm-up", [])
        latencies, stalls = [], [0]
        watcher = asyncio.create_task(watch_loop(stalls))
        start = time.perf_counter()
        outcomes = await asyncio.gather(*(converse(number, latencies) for number in range(conversations)))
        elapsed = time.perf_counter() - start
        watcher.cancel()
    return {
        "rate": len(latencies) / elapsed,
        "p99": quantiles(latencies, n=100, method="inclusive")[-1],
        "stall": max(stalls),
        "outcome": outcomes,
    }


def compare(plan, database, new_db):
    def run(lib):
        return timing.child(__name__, lib.name, new_db())

    figures = timing.in_processes(plan, run, rounds=1 if plan.quick else 3, seconds=30)
    for key, (title, show) in FIGURES.items():
        values = timing.column(figures, key)
        ours, theirs = values["Treadle"], values.get("LangGraph")
        gain = theirs and (ours / theirs if key == "rate" else theirs / ours)
        target = 1 / MAX_MEMORY_SHARE if key == "memory" else None
        cells = {
            "Figure": f"{database}: {title}",
            "Treadle": show(ours),
            "LangGraph": show(theirs),
            "Times better": number(gain),
            "Target": f"{target:g}" if target else ABSENT,
        }
        yield Row("crowd", cells, gain and target and gain >= target, behind=bool(gain and gain < 1))


def new_file(plan):
    return str(plan.folder() / "threads.db")


def measure_sqlite(plan):
    return compare(plan, "SQLite", partial(new_file, plan))


def measure_postgres(plan):
    from tests.support.postgres import PostgresServer

    with PostgresServer(fsync=True) as server:
        yield from compare(plan, "PostgreSQL", server.create_database)


def profile(new_db):
    def trials():
        while True:
            yield partial(asyncio.run, crowd(TREADLE, new_db(), CONVERSATIONS))

    return timing.profile(trials(), seconds=0)


def profile_sqlite(plan):
    return profile(partial(new_file, plan))


def profile_postgres(plan):
    from tests.support.postgres import PostgresServer

    with PostgresServer(fsync=True) as server:
        return profile(server.create_database)


if __name__ == "__main__":
    library, db = sys.argv[1:]
    measured = asyncio.run(crowd(LIBRARIES[library], db, CONVERSATIONS))
    # Not ru_maxrss, which starts from the parent's peak.
    print(json.dumps({**measured, "memory": 1024 * timing.process_counter("status", "VmHWM")}))
