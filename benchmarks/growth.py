"""Workloads that could cost more than their job, each at its usual size and at ten times that.

    python -m benchmarks.growth [NAME...] [--write]

It fails if CPU time, peak memory or stored bytes grow faster than they may. A step that returns a whole
collection has work for every item, so its time is set against LangGraph's instead.
"""

import argparse
import asyncio
import gc
import operator
import sys
import tempfile
import threading
import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import BaseModel

from benchmarks import page, timing
from benchmarks.figures import Row, duration, faster, number, size, tables
from benchmarks.libraries import LANGGRAPH, TREADLE
from treadle import END, START, Send, SqliteSaver, StateGraph, create_agent, task
from treadle.testing import ScriptedModel, assert_replays, export_thread

THREAD = {"configurable": {"thread_id": "t"}, "recursion_limit": 100_000}
SCALE = 10
SLACK = 1.5
"""Caches, the garbage collector and a machine's noise move a ratio by up to this."""
ROUNDS = 3
CPU, MEMORY, STORED, THREADS, QUERY_MEMORY = FIGURES = (
    "CPU time",
    "Peak memory",
    "Stored",
    "Threads",
    "Peak memory of the query's process",
)
SHOWN = {CPU: duration, THREADS: str}


@dataclass(frozen=True)
class Workload:
    title: str
    prepare: Callable
    """From a size, a saver and a folder, it makes the function to measure. That may return more figures."""
    size: int
    grows: tuple[str, ...] = (CPU, MEMORY, STORED)
    """The figures that may grow as the job does."""
    stays: tuple[str, ...] = ()
    """The figures that may not grow at all."""
    is_raced: bool = False
    """Whether its time is set against LangGraph's. Then `prepare` also takes a library."""


def loop(hint, write, steps, saver, lib=TREADLE):
    """A graph that writes `write(state)` to the key "items" at each step."""
    builder = lib.StateGraph(TypedDict("State", {"n": int, "items": hint}))
    builder.add_node("step", lambda state: {"n": state["n"] + 1, "items": write(state)})
    builder.add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["n"] < steps else END)
    return builder.compile(saver)


def running(graph, given, config=THREAD):
    def work():
        graph.invoke(given, config)

    return work


def appending(make):
    def prepare(steps, saver, folder):
        graph = loop(Annotated[list, operator.add], lambda state: [make(state["n"])], steps, saver)
        return running(graph, {"n": 0})

    return prepare


def finding(place):
    return {"page_content": f"Passage {place}. " * 20, "metadata": {"source": "notes.md", "tags": ["a", "b"]}}


def document(place):
    from langchain_core.documents import Document

    return Document(**finding(place))


@dataclass
class Report:
    findings: list


def appending_within(steps, saver, folder):
    def write(state):
        state["items"].findings.append(finding(state["n"]))
        return state["items"]

    return running(loop(Report, write, steps, saver), {"n": 0, "items": Report([])})


@dataclass
class DataclassState:
    n: int
    items: Annotated[list, operator.add]


class PydanticState(BaseModel):
    n: int
    items: Annotated[list, operator.add]


def appending_to(schema):
    def prepare(steps, saver, folder):
        builder = StateGraph(schema).add_edge(START, "step")
        builder.add_node("step", lambda state: {"n": state.n + 1, "items": [finding(len(state.items))]})
        builder.add_conditional_edges("step", lambda state: "step" if state.n < steps else END)
        return running(builder.compile(saver), {"n": 0, "items": []})

    return prepare


def rewriting(shown, kind, write):
    """Each step returns all of a collection, with one more item."""

    def prepare(steps, saver, folder, lib=TREADLE):
        graph = loop(kind, lambda state: write(state["items"], state["n"]), steps, saver, lib)
        return running(graph, {"n": 0, "items": kind()})

    title = f"Returning {shown} at each of {{}} steps"
    return Workload(title, prepare, 100, grows=(MEMORY, STORED), is_raced=True)


def queued(items, place):
    items.append(finding(place))
    return items


def editing(hint, hold, key):
    """Twenty steps each change one field of a record, which is held at `key` beside another record."""

    def write(state):
        state["items"][key]["status"] = state["n"]
        return state["items"]

    def prepare(kilobytes, saver, folder):
        def record(id):
            return {"id": id, "status": None, "rows": [f"{id} {n}".ljust(100) for n in range(10 * kilobytes)]}

        loop(hint, lambda state: hold(record(0), record(1)), 1, saver).invoke({"n": 0}, THREAD)
        # A run reads the thread's last record, which should be an edit's and not the one that holds it all.
        loop(hint, write, 1, saver).invoke({"n": 0}, THREAD)
        return running(loop(hint, write, 20, saver), {"n": 0})

    return prepare


def replacing(steps, saver, folder):
    return running(loop(str, lambda state: f"{state['n']:04}" * 250_000, steps, saver), {"n": 0})


def mapping(count, saver, folder):
    builder = StateGraph(TypedDict("State", {"items": list, "done": Annotated[list, operator.add]}))
    builder.add_node("work", lambda state: {"done": [len(state["items"][state["i"]])]})
    builder.add_conditional_edges(
        START, lambda state: [Send("work", {**state, "i": i}) for i in range(count)]
    )
    return running(builder.compile(saver), {"items": [*map(finding, range(count))]})


def mapping_of(schema):
    async def work(state):
        await asyncio.sleep(0)  # So all the tasks hold their states at once.
        return {"items": [len(state.items[state.n])]}

    def sent(state, place):
        own = copy(state)
        own.n = place
        return Send("work", own)

    def prepare(count, saver, folder):
        builder = StateGraph(schema).add_node(work)
        builder.add_conditional_edges(START, lambda state: [sent(state, place) for place in range(count)])
        graph, given = builder.compile(saver), {"n": 0, "items": [*map(finding, range(count))]}

        def run():
            asyncio.run(graph.ainvoke(given, THREAD))

        return run

    return prepare


def tasks(count, saver, folder):
    @task
    def own_thread():
        time.sleep(0.001)
        return threading.get_ident()

    def threads_used(state):
        return len({future.result() for future in [own_thread() for _ in range(count)]})

    graph = loop(int, threads_used, 1, saver)
    return lambda: {THREADS: graph.invoke({"n": 0}, THREAD | {"max_concurrency": 4})["items"]}


def replaying(turns, saver, folder):
    agent = create_agent(ScriptedModel(lambda request: "A reply. " * 20), checkpointer=saver)
    for turn in range(turns):
        agent.invoke({"messages": f"Question {turn}"}, THREAD)
    exported = export_thread(saver, "t")

    def work():
        assert_replays(agent, exported)

    return work


def querying(columns, saver, folder):
    (folder / "table.csv").write_text("n\n1\n")
    return lambda: {QUERY_MEMORY: int(timing.python("-c", QUERY, folder, columns))}


# It has a process of its own, since Linux only tells the largest of all the children that a process has had.
QUERY = """
import resource, sys
from treadle_tools import Tables

cells = ", ".join(f"hex(zeroblob(400000 + n + {place}))" for place in range(int(sys.argv[2])))
try:
    Tables(sys.argv[1]).query_data("table.csv", f"SELECT {cells} FROM data")
except Exception as error:
    if "memory" not in str(error):
        raise
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

WORKLOADS = {
    "dicts": Workload("Appending a dict at each of {} steps", appending(finding), 100),
    "documents": Workload("Appending a `Document` at each of {} steps", appending(document), 100),
    "within": Workload("Appending to a dataclass's list at each of {} steps", appending_within, 100),
    "dataclass": Workload(
        "Appending to a dataclass state at each of {} steps", appending_to(DataclassState), 100
    ),
    "pydantic": Workload(
        "Appending to a pydantic state at each of {} steps", appending_to(PydanticState), 100
    ),
    "unpacked": rewriting("`[*items, new]`", list, lambda items, n: [*items, finding(n)]),
    "added": rewriting("`items + [new]`", list, lambda items, n: items + [finding(n)]),  # noqa: RUF005
    "prepended": rewriting("`[new, *items]`", list, lambda items, n: [finding(n), *items]),
    "merged": rewriting("`{{**items, key: new}}`", dict, lambda items, n: {**items, str(n): finding(n)}),
    "deque": rewriting("a longer `deque`", deque, queued),
    "set": rewriting("a larger set of texts", set, lambda items, n: items | {str(n)}),
    "record-in-dict": Workload(
        "Changing a field of a {} kB record in a dict, 20 times",
        editing(dict, lambda one, other: {"one": one, "other": other}, "other"),
        100,
        grows=(CPU, MEMORY),
        stays=(STORED,),
    ),
    "record-in-list": Workload(
        "Changing a field of a {} kB record in a list, 20 times",
        editing(list, lambda one, other: [one, other], 1),
        100,
        grows=(CPU, MEMORY),
        stays=(STORED,),
    ),
    "strings": Workload(
        "Replacing a 1 MB string at each of {} steps", replacing, 20, grows=(CPU, STORED), stays=(MEMORY,)
    ),
    "sends": Workload("Sending the whole state to each of {} items", mapping, 200),
    "dataclass-sends": Workload(
        "Sending a dataclass state to each of {} items", mapping_of(DataclassState), 100
    ),
    "pydantic-sends": Workload(
        "Sending a pydantic state to each of {} items", mapping_of(PydanticState), 100
    ),
    "tasks": Workload("{} sync `@task`s, with `max_concurrency` at 4", tasks, 100, stays=(THREADS,)),
    "replay": Workload("Replaying a chat of {} turns", replaying, 100, grows=(CPU, MEMORY)),
    "query": Workload(
        "`query_data` on {} columns of 0.8 MB each", querying, 100, grows=(), stays=(QUERY_MEMORY,)
    ),
}


def stored_bytes(saver):
    return sum(len(record.body) for record in saver.read("t"))


def trial(workload, count, is_traced):
    """The figures of one run. Tracing memory slows Python, so a traced run's time is not among them."""
    with tempfile.TemporaryDirectory() as folder, SqliteSaver(Path(folder, "threads.db")) as saver:
        work = workload.prepare(count, saver, Path(folder))
        before = stored_bytes(saver)
        gc.collect()
        gc.freeze()  # To walk the modules, and what was prepared, is not the job's cost.
        if is_traced:
            tracemalloc.start()
        try:
            start = time.process_time()
            figures = work() or {}
            seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.unfreeze()
        return (
            figures
            | {STORED: stored_bytes(saver) - before}
            | ({MEMORY: peak} if is_traced else {CPU: seconds})
        )


def measure(workload):
    """A row for each figure. Noise only adds to a figure, so the least of several runs is kept."""
    counts = workload.size, SCALE * workload.size
    trial(workload, workload.size, False)
    runs = [[trial(workload, count, turn == 0) for count in counts] for turn in range(ROUNDS + 1)]
    limits = dict.fromkeys(workload.grows, SCALE * SLACK) | dict.fromkeys(workload.stays, SLACK)
    for figure in filter(limits.__contains__, FIGURES):
        small, large = (min(run[figure] for run in side if figure in run) for side in zip(*runs, strict=True))
        show = SHOWN.get(figure, size)
        cells = {
            "Workload": workload.title.format(f"{workload.size:,}"),
            "Figure": figure,
            "At its size": show(small),
            "At ten times": show(large),
            "Growth": number(large / small),
            "At most": f"{limits[figure]:g}",
        }
        yield Row("costs", cells, large / small <= limits[figure])


def seconds_taken(workload, count, lib, is_stored):
    with tempfile.TemporaryDirectory() as folder, lib.sqlite_saver(Path(folder, "threads.db")) as saver:
        work = workload.prepare(count, saver if is_stored else None, Path(folder), lib)
        gc.collect()
        gc.freeze()
        try:
            start = time.process_time()
            work()
            return time.process_time() - start
        finally:
            gc.unfreeze()


def race(workload):
    """A row of CPU time for each size, with a saver and with none."""
    for is_stored, count in product((True, False), (workload.size, SCALE * workload.size)):
        libraries = TREADLE, LANGGRAPH
        runs = [[seconds_taken(workload, count, lib, is_stored) for lib in libraries] for _ in range(ROUNDS)]
        seconds = {lib.name: min(side) for lib, side in zip(libraries, zip(*runs, strict=True), strict=True)}
        title = f"{workload.title.format(f'{count:,}')}, {'on SQLite' if is_stored else 'with no saver'}"
        yield faster("rewrites", title, seconds, target=1)


def verdict(rows):
    missed = [f"- {row.cells['Workload']}: {row.cells['Figure']}" for row in rows if not row.met]
    if not missed:
        return "Nothing here grows faster than its job."
    return "\n".join(["These grow faster than their job:", "", *missed])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/performance.md")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if options.write and options.names:
        parser.error("--write needs every workload, so name none")
    chosen = [WORKLOADS[name] for name in options.names or WORKLOADS]
    rows = [row for workload in chosen for row in measure(workload)]
    races = [row for workload in chosen if workload.is_raced for row in race(workload)]
    parts = {"costs": f"{tables(rows)['costs']}\n\n{verdict(rows)}", **tables(races)}
    print(*parts.values(), sep="\n\n")
    if options.write:
        text = page.with_parts(page.PAGE.read_text(encoding="utf-8"), parts)
        page.PAGE.write_text(text, encoding="utf-8")
    return 0 if all(row.met for row in rows + races) else 1


if __name__ == "__main__":
    sys.exit(main())
