"""A long thread loads by shortcuts, and is the same with them as without."""

import operator
import random
import sqlite3
import tracemalloc
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated

import pytest

from tests.support.collector import collecting_as_usual
from tests.support.logs import THREAD, count_fetched
from treadle import AIMessage, MessagesState, RemoveMessage, SqliteSaver, StateGraph, flows
from treadle.storage.log import appender
from treadle.storage.log.copies import fork_thread
from treadle.storage.log.entries import SHORTCUT
from treadle.storage.log.export import RecordList
from treadle.storage.log.reader import Log
from treadle.storage.log.rollback import roll_back


class State(MessagesState, total=False):
    turns: int
    topic: str
    notes: Annotated[list, operator.add]
    facts: Annotated[dict, operator.or_]
    window: list


@dataclass(frozen=True)
class Box:
    """A field of its has the name under which a record holds such objects."""

    size: int
    shared: str


def chat(saver, change=lambda state: {}):
    def reply(state):
        return {"messages": [AIMessage(f"{len(state['messages'])} " * 100)], **change(state)}

    return StateGraph(State).add_node("reply", reply).add_entry("reply").compile(saver)


def cold(graph, config=THREAD):
    graph.checkpointer.thread_cache.forget(config["configurable"]["thread_id"])
    return graph.get_state(config)


def count_parsed(monkeypatch):
    parsed, parse = [], Log._parse
    monkeypatch.setattr(Log, "_parse", lambda log, record: parsed.append(record.seq) or parse(log, record))
    return parsed


def test_a_long_chat_loads_without_most_of_its_checkpoints(tmp_path, monkeypatch, drive):
    with SqliteSaver(tmp_path / "db") as saver:
        graph = chat(saver, lambda state: {"turns": state.get("turns", 0) + 1})
        for turn in range(300):
            state = graph.invoke({"messages": f"{turn} " * 100}, THREAD)
        records = saver.read("t")
        assert (
            sum(len(each.body) for each in records if each.scope == SHORTCUT)
            < sum(len(each.body) for each in records) / 30
        )
        parsed = count_parsed(monkeypatch)
        saver.thread_cache.forget("t")
        after = drive(graph).invoke({"messages": "Again"}, THREAD)
    assert after["messages"][:-2] == state["messages"] and after["turns"] == 301
    assert len(parsed) < len(records) / 5


def test_a_walk_takes_no_shortcut_past_the_state_that_the_process_has(tmp_path, monkeypatch):
    with SqliteSaver(tmp_path / "db") as ours, SqliteSaver(tmp_path / "db") as theirs:
        for turn in range(140):
            state = chat(ours if turn < 100 else theirs).invoke({"messages": f"{turn} " * 100}, THREAD)
        fetched, read_some = [], ours.read_some
        monkeypatch.setattr(ours, "read_some", lambda id, seqs: fetched.extend(seqs) or read_some(id, seqs))
        assert chat(ours).get_state(THREAD).values == state
        assert len(fetched) <= 80


def random_change(rng):
    def change(state):
        messages = state["messages"]
        changes = [
            {"turns": len(messages)},
            {"topic": rng.choice(["a", "b" * 90, "b" * 90 + "c"])},
            {"notes": [rng.choice([1, "x" * 80, {"n": [len(messages)]}])]},
            {"facts": {rng.choice("abc"): len(messages)}},
            {"window": messages[-6:]},
            {"notes": [Box(1, shared="x" * 80)]},
            {"messages": [rng.choice(messages).replace(content="edited " * 60)]},
            {"messages": [RemoveMessage(rng.choice(messages).id)]},
        ]
        return rng.choice(changes) if rng.random() < 0.4 else {}

    return change


@pytest.mark.parametrize("seed", range(2))
def test_any_history_reads_the_same_with_and_without_shortcuts(saver, seed, monkeypatch):
    monkeypatch.setattr(appender, "_STRETCH", 4000)
    monkeypatch.setattr("treadle.storage.log.shortcuts._LEAST_GAIN", 1)
    monkeypatch.setattr("treadle.storage.log.reader._LONG_WALK", 1)
    monkeypatch.setattr(type(saver), "blocking", True)
    rng = random.Random(seed)
    graph, seen = chat(saver, random_change(rng)), []
    for turn in range(70):
        start = rng.choice(seen[-9:])[0] if seen and rng.random() < 0.08 else THREAD
        config = {"configurable": {**start["configurable"], "idempotency_key": f"key {turn}"}}
        values = graph.invoke({"messages": f"{turn} " * 150}, config)
        if turn and rng.random() < 0.08:
            flows.run(roll_back(saver, "t", f"key {turn}"))
            values = seen[-1][1]
        if turn == 25 + seed:
            saver.prune("t", keep_last=4)
            seen.clear()
        state = cold(graph)
        assert state.values == values
        seen.append((state.config, values))
    assert all(cold(graph, config).values == values for config, values in seen)

    records, salt = saver.read("t")[::-1], saver.get_thread("t").salt
    plain = Log(RecordList([each for each in records if each.scope != SHORTCUT]), "t", salt)
    for entry in list(plain.checkpoints(""))[::7]:
        assert Log(RecordList(records), "t", salt).state(entry.seq) == plain.state(entry.seq)
    used = [each for each in records if each.scope == SHORTCUT and b"held" in each.body]
    assert len(used) > 3
    flows.run(fork_thread(saver, "t", "copy"))
    assert cold(graph, {"configurable": {"thread_id": "copy"}}).values == values


@pytest.mark.parametrize("key", ["@shortcut", "@pruned", "@thread:letters taken", "@turn:a", "@key:!@pruned"])
def test_an_idempotency_key_may_look_like_one_of_the_logs_own_marks(tmp_path, key):
    config = {"configurable": {"thread_id": "t", "idempotency_key": key}}
    with SqliteSaver(tmp_path / "db") as saver:
        graph = chat(saver)
        for turn in range(40):
            graph.invoke({"messages": f"{turn} " * 200}, config if turn == 35 else THREAD)
        state = cold(graph).values
        saver.prune("t", keep_last=1)
        assert graph.invoke({"messages": "35 " * 200}, config) == state


@collecting_as_usual()
def test_making_a_shortcut_keeps_none_of_the_large_values_that_it_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "_STRETCH", 4000)
    monkeypatch.setattr(appender, "_SNAPSHOT_RATIO", 1000)  # A whole state would end the stretch early.
    builder = StateGraph(State).add_entry("step")
    builder.add_node(
        "step", lambda state: {"turns": state["turns"] + 1, "topic": f"{state['turns']:04}" * 2**16}
    )
    builder.add_conditional_edges("step", lambda state: "step" if state["turns"] < 60 else "__end__")
    with SqliteSaver(tmp_path / "db") as saver:
        tracemalloc.start()
        try:
            builder.compile(saver).invoke({"turns": 0}, THREAD)
            assert tracemalloc.get_traced_memory()[1] < 12 * 2**20
        finally:
            tracemalloc.stop()
        assert saver.read("t", scope=SHORTCUT)


def small_stretches(monkeypatch):
    monkeypatch.setattr(appender, "_STRETCH", 4000)
    monkeypatch.setattr("treadle.storage.log.shortcuts._LEAST_GAIN", 1)


def test_a_whole_history_is_read_in_a_few_passes(monkeypatch):
    small_stretches(monkeypatch)
    with SqliteSaver(":memory:") as saver:
        graph = chat(saver)
        for _ in range(200):
            graph.invoke({"messages": "Hi"}, THREAD)
        stored, fetched = len(saver.read("t")), count_fetched(saver, monkeypatch)
        saver.thread_cache.forget("t")
        assert len(list(graph.get_state_history(THREAD))) == 600
        assert len(fetched) < 3 * stored


def test_ctrl_c_while_a_shortcut_is_worked_out_loses_no_step(monkeypatch):
    def press(*args):
        raise KeyboardInterrupt

    small_stretches(monkeypatch)
    monkeypatch.setattr("treadle.storage.log.shortcuts._shortcut", press)
    with SqliteSaver(":memory:") as saver:
        graph = chat(saver)
        with pytest.raises(KeyboardInterrupt):
            for _ in range(50):
                graph.invoke({"messages": "Hi"}, THREAD)
        state = cold(graph)
        assert state.next == () and state.values["messages"][-1].type == "ai"


@pytest.mark.parametrize("body", ["{cut", '{"input":"","after":0}'])
def test_a_thread_opens_whatever_has_become_of_its_shortcuts(tmp_path, monkeypatch, body):
    small_stretches(monkeypatch)
    with SqliteSaver(tmp_path / "db") as saver:
        graph = chat(saver)
        for _ in range(20):
            state = graph.invoke({"messages": "Hi"}, THREAD)
        with closing(sqlite3.connect(tmp_path / "db")) as db, db:
            assert db.execute(
                "UPDATE treadle_records SET body = ? WHERE scope = ?", (body, SHORTCUT)
            ).rowcount
        assert cold(graph).values == state


def test_a_shortcut_over_a_fork_reads_none_of_the_branch_that_was_left(monkeypatch):
    small_stretches(monkeypatch)
    with SqliteSaver(":memory:") as saver:
        graph = chat(saver)
        graph.invoke({"messages": "Hi"}, THREAD)
        early = graph.get_state(THREAD).config
        for _ in range(80):
            graph.invoke({"messages": "Hi"}, THREAD)
        graph.invoke({"messages": "Hi"}, early)
        before, fetched = len(saver.read("t", scope=SHORTCUT)), count_fetched(saver, monkeypatch)
        for _ in range(10):
            graph.invoke({"messages": "Hi"}, THREAD)
        assert len(fetched) < 120
        assert len(saver.read("t", scope=SHORTCUT)) > before
