"""What a chat turn writes and encodes, which must not grow with the history."""

import cProfile
import pstats
from statistics import mean

from benchmarks import programs, timing
from benchmarks.figures import Row, number, size
from benchmarks.libraries import LANGGRAPH, TREADLE
from treadle.storage.codec import trees as codec

HISTORY = 2000
TURNS = 100
# Where a page of the database happens to end moves the bytes a little.
MAX_GROWTH = 1.1


def cost_of_a_turn(lib, history, turns, folder):
    """Means, so that work done only once in many turns is counted."""
    profiler, written = cProfile.Profile(), []
    with lib.sqlite_saver(folder / "threads.db") as saver:
        graph = programs.chat_graph(lib, saver)
        graph.invoke(programs.said(lib, 0, history - 1), programs.thread(0))
        for length in range(history, history + 2 * turns, 2):
            question = programs.said(lib, length, length + 1)
            before = timing.process_counter("io", "wchar")
            profiler.runcall(graph.invoke, question, programs.thread(0))
            written.append(timing.process_counter("io", "wchar") - before)
    functions = pstats.Stats(profiler).stats.items()
    calls = sum(calls for (file, *_), (_, calls, *_) in functions if file == codec.__file__)
    return mean(written), calls / turns


def measure(plan):
    small, large = (
        cost_of_a_turn(TREADLE, length, TURNS, plan.folder()) for length in (HISTORY, 10 * HISTORY)
    )
    names = ("Treadle: bytes written", "Treadle: calls in the encoder's module")
    for name, show, before, after in zip(names, (size, number), small, large, strict=True):
        yield row(name, show, before, after, MAX_GROWTH)
    if LANGGRAPH in plan.libraries:
        small, large = (
            cost_of_a_turn(LANGGRAPH, length, 1, plan.folder()) for length in (HISTORY, 10 * HISTORY)
        )
        yield row("LangGraph: bytes written", size, small[0], large[0])


def row(name, show, before, after, limit=None):
    cells = {
        "In one chat turn": name,
        f"{HISTORY:,} messages": show(before),
        f"{10 * HISTORY:,} messages": show(after),
        "Growth": number(after / before),
        "At most": str(limit or "-"),
    }
    return Row("writes", cells, limit and after / before <= limit)
