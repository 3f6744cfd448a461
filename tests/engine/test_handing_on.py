"""A run takes the last run's checkpoint only where loading the thread would give the same."""

import gc
import weakref
from dataclasses import dataclass
from typing import Annotated

from tests.support.logs import THREAD, Logged, chain
from treadle import InMemorySaver, SqliteSaver, StateGraph, UntrackedValue
from treadle.engine.thread.loading import Loader


def test_a_turn_after_a_turn_loads_nothing(saver, drive, monkeypatch):
    graph, loads, load = drive(chain(a=None).compile(saver)), [], Loader.load
    monkeypatch.setattr(Loader, "load", lambda *args: loads.append(1) or load(*args))
    for _ in range(3):
        result = graph.invoke({"log": ["in"]}, THREAD)
    assert (result["log"], loads) == (["in", "a"] * 3, [])


def test_another_savers_turn_is_seen(tmp_path):
    with SqliteSaver(tmp_path / "db") as one, SqliteSaver(tmp_path / "db") as other:
        first, second = chain(a=None).compile(one), chain(b=None).compile(other)
        for graph in (first, second, first):
            result = graph.invoke({"log": []}, THREAD)
    assert result["log"] == [*"aba"]


def test_a_named_checkpoint_is_the_one_that_is_used(saver):
    graph = chain(a=None).compile(saver)
    graph.invoke({"log": ["1"]}, THREAD)
    earlier = graph.get_state(THREAD).config
    graph.invoke({"log": ["2"]}, THREAD)
    assert graph.invoke({"log": ["3"]}, earlier)["log"] == [*"1a3a"]


def test_another_graph_runs_its_migrations(saver):
    chain(a=None).compile(saver).invoke({"log": []}, THREAD)
    newer = chain(a=None).compile(saver, migrations=[lambda values: {"log": ["migrated"]}])
    assert newer.invoke({"log": []}, THREAD)["log"] == ["migrated", "a"]


def test_an_untracked_value_does_not_reach_the_next_turn(saver):
    class State(Logged, total=False):
        secret: Annotated[str, UntrackedValue]

    def note(state):
        return {"log": [state.get("secret")], "secret": "kept"}

    graph = StateGraph(State).add_node(note).add_entry("note").compile(saver)
    graph.invoke({}, THREAD)
    assert graph.invoke({}, THREAD)["log"] == [None, None]


def test_a_finished_run_keeps_neither_its_context_nor_its_graph_alive():
    @dataclass
    class Held:
        pass

    saver, context, in_node = InMemorySaver(), Held(), Held()
    references = weakref.ref(context), weakref.ref(in_node)
    graph = chain(a=lambda state, held=in_node: None).compile(saver)
    gc.disable()
    try:
        graph.invoke({"log": []}, THREAD, context=context)
        del context
        assert references[0]() is None
    finally:
        gc.enable()
    del graph, in_node
    gc.collect()
    assert references[1]() is None
