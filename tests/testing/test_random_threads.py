"""Random graphs, used at random: each thread replays with no alarm, and a fork of it ends as it does."""

import os
from contextlib import suppress

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import treadle
from tests.support.random_graphs import build, graph_specs
from treadle import Command, GraphRecursionError, InMemorySaver, InvalidUpdateError, flows
from treadle.storage.log.copies import fork_thread
from treadle.testing import export_thread, replay

MOVES = ["go on", "go on", "go on", "turn", "edit", "branch", "prune"]


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}, "recursion_limit": 40}


def go_on(graph, thread_id):
    """Answers one question. Every answer is the same, so a copy that is asked again ends alike."""
    asked = graph.get_state(on(thread_id)).interrupts
    graph.invoke(Command(resume={asked[0].id: "!"}) if asked else None, on(thread_id))


def ending(graph, thread_id):
    with suppress(InvalidUpdateError, GraphRecursionError):
        while graph.get_state(on(thread_id)).tasks:
            go_on(graph, thread_id)
    return graph.get_state(on(thread_id)).values


@seed(5)
@settings(
    max_examples=int(os.environ.get("TREADLE_CASES", 30)),
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(graph_specs(), st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 30)), max_size=6))
def test_random_threads(spec, moves):
    saver = InMemorySaver()
    graph = build(treadle, spec, saver)
    for move, number in [("turn", 0), *moves]:
        with suppress(InvalidUpdateError, GraphRecursionError):
            if move == "turn":
                graph.invoke({"log": ["in"], "seen": ["in"]}, on("t"))
            elif move == "go on":
                go_on(graph, "t")
            elif move == "edit":
                graph.update_state(on("t"), {"log": ["edit"]})
            elif move == "branch":
                history = list(graph.get_state_history(on("t")))
                graph.invoke(None, on("t") | history[number % len(history)].config)
            else:
                saver.prune("t", keep_last=number + 3)
    flows.run(fork_thread(saver, "t", "copy"))
    assert ending(graph, "copy") == ending(graph, "t")
    for thread_id in ("t", "copy"):
        with suppress(treadle.ConfigError):  # Pruning left no step.
            assert replay(graph, export_thread(saver, thread_id)).difference is None
