"""A lone job's ending shares the next checkpoint's record, and reads as if it had its own."""

import operator
import time
from typing import Annotated, TypedDict

import pytest

from tests.support.logs import THREAD, Logged, chain
from treadle import (
    AIMessage,
    Command,
    InMemorySaver,
    Overwrite,
    Send,
    StateGraph,
    StorageError,
    add_messages,
    interrupt,
    task,
)
from treadle.storage.log.reader import Log


def results_by_id(graph, config=THREAD):
    """Each checkpoint is read on its own, so no reader has seen the one after it."""
    return [
        [each.result for each in graph.get_state(state.config).tasks]
        for state in graph.get_state_history(config)
        if state.metadata["step"] >= 0
    ][::-1]


def test_a_step_is_one_record(saver, drive):
    graph = chain(a=None, b=None, c=None).compile(saver)
    drive(graph).invoke({"log": []}, THREAD)
    assert len(saver.read("t")) == len(list(graph.get_state_history(THREAD))) == 5
    assert results_by_id(graph) == [[{"log": ["a"]}], [{"log": ["b"]}], [{"log": ["c"]}], []]


class Kinds(TypedDict, total=False):
    text: str
    record: dict
    whole: list
    added: Annotated[list, operator.add]
    merged: Annotated[dict, operator.or_]
    reversed: Annotated[list, lambda old, new: old + new[::-1]]
    messages: Annotated[list, add_messages]


LONG = "word " * 40
WRITES = [
    {"text": LONG, "record": {"a": LONG, "b": 1}, "whole": [{"n": 1}], "added": [{"n": 1}, LONG]},
    {
        "text": LONG + "more",
        "record": {"a": LONG, "b": 2},
        "whole": [{"n": 1}, {"n": 2}],
        "added": [{"n": 1}],
    },
    {"whole": [], "record": {"$": "more", "v": [1]}},
    {"added": [2], "text": "in another order"},
    {"added": []},
    {"added": Overwrite([1]), "text": "short"},
    {"text": "short"},
    {"merged": {"a": 1}},
    {"merged": {"b": 2}},
    {"reversed": [1, 2]},
    {"reversed": [3, 4]},
    {"messages": [AIMessage("one", id="1")]},
    {"messages": AIMessage("two", id="2")},
    {"messages": [AIMessage("again", id="1")]},
    {"messages": [AIMessage("first", id="3"), AIMessage("last", id="3")]},
]


def writing(writes, saver):
    builder = StateGraph(Kinds)
    builder.add_sequence([(f"n{place}", lambda state, each=each: each) for place, each in enumerate(writes)])
    return builder.add_entry("n0").compile(saver)


def test_history_gives_each_write_as_it_was_made(saver):
    graph = writing(WRITES, saver)
    graph.invoke({}, THREAD)
    saver.thread_cache.forget("t")
    assert results_by_id(graph) == [*([each] for each in WRITES), []]
    assert [[*each] for [each] in results_by_id(graph)[:-1]] == [[*each] for each in WRITES]
    saver.prune("t", keep_last=len(WRITES))
    assert results_by_id(graph) == [*([each] for each in WRITES[1:]), []]


def test_a_long_list_reads_the_same_after_appends_edits_and_a_fork(saver):
    notes = [AIMessage(str(n), id=str(n)) for n in range(400)]
    writes = [{"messages": notes[:300], "added": [*range(300)]}]
    writes += [{"messages": [each], "added": [place]} for place, each in enumerate(notes[300:])]
    writes.insert(80, {"messages": [AIMessage("edited", id="7")], "added": [{"kept": notes[:9]}]})
    graph = writing(writes, saver)
    live = list(graph.stream({}, THREAD, stream_mode="values"))
    halfway = list(graph.get_state_history(THREAD))[50].config
    assert graph.invoke(None, halfway) == live[-1]
    saver.thread_cache.forget("t")
    assert [each.values for each in graph.get_state_history(THREAD)][51:-2] == live[::-1]


def test_a_write_that_the_delta_implies_is_stored_once(saver):
    writing([{"added": [{"note": "seldom"}], "record": {"note": "rare"}}], saver).invoke({}, THREAD)
    stored = b"".join(record.body for record in saver.read("t"))
    assert (stored.count(b"seldom"), stored.count(b"rare")) == (1, 1)


def test_a_write_is_kept_when_the_whole_state_takes_the_place_of_its_delta():
    writes, saver = (
        [{"record": {f"key {n}": "x" * 60 for n in range(at, at + 9)}} for at in range(0, 900, 9)],
        InMemorySaver(),
    )
    graph = writing(writes, saver)
    graph.invoke({}, THREAD)
    assert any(b'"values"' in record.body for record in saver.read("t"))
    assert results_by_id(graph) == [*([each] for each in writes), []]


@pytest.mark.parametrize("calls", [1, 3, 4, 70])
def test_an_ending_is_found_beyond_any_number_of_other_records(saver, calls):
    @task
    def double(number):
        return 2 * number

    graph = chain(a=lambda state: {"log": [sum(double(n).result() for n in range(calls))]}, b=None, c=None)
    graph = graph.compile(saver)
    graph.invoke({"log": []}, THREAD)
    assert results_by_id(graph)[0] == [{"log": [calls * (calls - 1)]}]


def test_a_step_that_was_dropped_takes_no_later_ending_for_its_own(saver):
    graph = chain(a=None, b=None).compile(saver, interrupt_before=["b"])
    graph.invoke({"log": []}, THREAD)
    dropped = graph.get_state(THREAD).config
    graph.invoke({"log": []}, THREAD, interrupt_before=[])
    assert [each.result for each in graph.get_state(dropped).tasks] == [None]


def test_subgraphs_that_run_side_by_side_hand_over_all_their_writes_after_a_pause(saver, drive):
    inner = chain(a=None, b=None, ask=lambda state: {"log": [interrupt("?")]}).compile()
    builder = StateGraph(Logged).add_node("inner", inner)
    builder.add_conditional_edges("__start__", lambda state: [Send("inner", {"log": []})] * 3)
    graph = builder.compile(saver)
    asked = drive(graph).invoke({"log": []}, THREAD)["__interrupt__"]
    saver.thread_cache.forget("t")
    assert (
        drive(graph).invoke(Command(resume={each.id: "!" for each in asked}), THREAD)["log"] == [*"ab!"] * 3
    )


def test_an_ending_that_an_edit_and_a_prune_leave_behind_is_kept(saver):
    graph = chain(a=None, ask=lambda state: {"log": [interrupt("?")]}).compile(saver)
    graph.invoke({"log": []}, THREAD)
    graph.invoke(Command(resume="!", update={"note": "edited"}), THREAD)
    assert saver.prune("t", keep_last=3) == 1
    assert results_by_id(graph) == [[{"log": ["a"]}], [{"log": ["!"]}], []]


def test_a_job_whose_checkpoint_cannot_be_stored_runs_again(saver):
    class State(Logged):
        spoilt: Annotated[list, lambda old, new: [object()] if "bad" in new else new]

    words = iter(["bad", "good"])
    graph = StateGraph(State).add_node("a", lambda state: {"spoilt": [next(words)]}).add_entry("a")
    graph = graph.compile(saver)
    with pytest.raises(StorageError, match="spoilt"):
        graph.invoke({"log": []}, THREAD)
    assert graph.get_state(THREAD).next == ("a",)
    assert graph.invoke(None, THREAD)["spoilt"] == ["good"]


def test_many_subgraphs_can_read_the_log_at_once_as_they_resume(monkeypatch):
    class Yielding(dict):
        """Other threads get their turn in the middle of each change to the reader's states."""

        def pop(self, *args):
            found = super().pop(*args)
            time.sleep(0.0001)
            return found

        def __delitem__(self, key):
            time.sleep(0.0001)
            super().__delitem__(key)

    def begin(log, *args, init=Log.__init__):
        init(log, *args)
        log._states = Yielding()

    monkeypatch.setattr(Log, "__init__", begin)
    inner = chain(a=None, b=None, c=None, ask=lambda state: {"log": [interrupt("?")]}).compile()
    builder = StateGraph(Logged).add_node("inner", inner)
    builder.add_conditional_edges("__start__", lambda state: [Send("inner", {"log": []})] * 24)
    graph = builder.compile(InMemorySaver())
    answers = {each.id: "!" for each in graph.invoke({"log": []}, THREAD)["__interrupt__"]}
    assert graph.invoke(Command(resume=answers), THREAD)["log"] == [*"abc!"] * 24
