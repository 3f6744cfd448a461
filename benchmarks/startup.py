"""What a new process pays: imports, the command line's help, and the first turn on a long thread."""

import json
import os
import shutil
import sys
import time
from functools import partial
from itertools import repeat
from pathlib import Path

from benchmarks import programs, timing
from benchmarks.figures import Row, duration, faster
from benchmarks.libraries import LIBRARIES, TREADLE

HISTORY = 2000
HELP_SECONDS = 0.3
IMPORT = """
import time
start = time.perf_counter()
from {module} import MessagesState, StateGraph
StateGraph(MessagesState)
print(time.perf_counter() - start)
"""


def measure_import(plan):
    def load(lib):
        return {"seconds": float(timing.python("-c", IMPORT.format(module=lib.module_of("StateGraph"))))}

    timing.in_processes(plan, load, rounds=1)
    seconds = timing.column(timing.in_processes(plan, load, plan.rounds), "seconds")
    title = "Importing `StateGraph` and `MessagesState`, and making a builder"
    yield faster("speed", title, seconds, 15, label="Import")


def measure_help(plan):
    def trials():
        yield from repeat(partial(timing.python, Path(sys.executable).with_name("treadle"), "--help"))

    [seconds] = timing.race({"Treadle": trials()}, plan).values()
    cells = faster("startup", "`treadle --help`, the whole process", {"Treadle": seconds}).cells
    yield Row("startup", {**cells, "Target": f"under {duration(HELP_SECONDS)}"}, seconds < HELP_SECONDS)


def write_thread(lib, history, folder):
    """Treadle reads back a log, so its thread is made turn by turn. LangGraph reads one checkpoint."""
    with lib.sqlite_saver(folder / "threads.db") as saver:
        graph = programs.chat_graph(lib, saver)
        if lib is TREADLE:
            for length in range(0, history, 2):
                graph.invoke(programs.said(lib, length, length + 1), programs.thread(0))
        else:
            graph.invoke(programs.said(lib, 0, history - 1), programs.thread(0))
    return folder


def first_turn(lib, history, folder):
    for name in ("StateGraph", "MessagesState", "SqliteSaver", "AIMessage"):
        getattr(lib, name)
    question = programs.said(lib, history, history + 1)
    start = time.perf_counter()
    with lib.sqlite_saver(folder / "threads.db") as saver:
        state = programs.chat_graph(lib, saver).invoke(question, programs.thread(0))
        return {"turn": time.perf_counter() - start, "outcome": programs.outcome(state)}


def measure_cold(plan, history=HISTORY):
    written = {lib: write_thread(lib, history, plan.folder()) for lib in plan.libraries}

    def run(lib):
        folder = synced_copy(written[lib], plan)
        start = time.perf_counter()
        figures = timing.child(__name__, lib.name, history, folder)
        return {**figures, "process": time.perf_counter() - start}

    timing.in_processes(plan, run, rounds=1)
    figures = timing.in_processes(plan, run, plan.rounds)
    title = f"The first turn on a thread of {history:,} messages, imports not counted"
    yield faster("startup", title, timing.column(figures, "turn"), 4, label="Cold first turn")
    yield faster("startup", "That whole process, imports counted", timing.column(figures, "process"))


def synced_copy(source, plan):
    """Otherwise the turn's own sync would pay for writing the copy out."""
    folder = plan.folder()
    with open(shutil.copy(source / "threads.db", folder), "rb") as copy:
        os.fsync(copy)
    return folder


def profile_cold(plan):
    def trials():
        written = write_thread(TREADLE, HISTORY, plan.folder())
        while True:
            yield partial(first_turn, TREADLE, HISTORY, synced_copy(written, plan))

    return timing.profile(trials())


if __name__ == "__main__":
    library, history, folder = sys.argv[1:]
    print(json.dumps(first_turn(LIBRARIES[library], int(history), Path(folder))))
