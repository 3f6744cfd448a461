import asyncio
import dataclasses
import threading
import time

import pytest

from tests.support.logs import THREAD, chain, side_by_side
from treadle import (
    AIMessage,
    Command,
    CustomEvent,
    InMemorySaver,
    MessagesState,
    StateGraph,
    get_stream_writer,
    interrupt,
)
from treadle.flows.outbox import CAPACITY
from treadle.testing import ScriptedModel

REJECT = {"configurable": {"thread_id": "t", "on_busy": "reject"}}


def read(drive, graph, on_chunk, *args, **kwargs):
    """Call back for each chunk as it comes, and stop reading when that returns True."""

    async def main():
        chunks = graph.astream(*args, **kwargs)
        async for chunk in chunks:
            if await asyncio.to_thread(on_chunk, chunk):
                break
        await chunks.aclose()

    if type(drive).__name__ == "AsyncDriver":
        asyncio.run(main())
    else:
        any(map(on_chunk, graph.stream(*args, **kwargs)))


def test_chunks_arrive_while_the_node_still_runs(drive):
    heard = threading.Event()

    def work(state, writer):
        writer("working")
        writer(heard.wait(20))

    chunks = []
    graph = chain(outer=chain(work=work).compile()).compile()
    read(
        drive,
        graph,
        lambda chunk: chunks.append(chunk) or heard.set(),
        {},
        stream_mode="custom",
        subgraphs=True,
    )
    assert [(path[0].split(":")[0], data) for path, data in chunks] == [("outer", "working"), ("outer", True)]
    assert drive(graph).stream({}, stream_mode="custom") == []


def test_a_sibling_is_reported_as_soon_as_it_ends(drive):
    heard, chunks = threading.Event(), []
    graph = side_by_side(slow=lambda state: {"log": [heard.wait(20)]}, quick=None).compile()
    read(drive, graph, lambda chunk: chunks.append(chunk) or heard.set(), {})
    assert chunks == [{"quick": {"log": ["quick"]}}, {"slow": {"log": [True]}}]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_reader_holds_the_writer_back(drive, is_async):
    written, leads = [], []

    def flood(state):
        for number in range(CAPACITY * 4):
            written.append(number)
            get_stream_writer()(number)

    async def aflood(state, writer):
        for number in range(CAPACITY * 4):
            written.append(number)
            writer(number)
            await asyncio.sleep(0)

    def slowly(number):
        time.sleep(0.05 if number == 0 else 0)
        leads.append(len(written) - number)

    read(drive, chain(a=aflood if is_async else flood).compile(), slowly, {}, stream_mode="custom")
    assert len(leads) == CAPACITY * 4 and max(leads) <= CAPACITY + 2


@pytest.mark.parametrize("modes", [["updates"], ["updates", "custom"]])
def test_a_reader_that_stops_stops_the_run_and_frees_the_thread(drive, saver, modes):
    graph = chain(a=None, b=None).compile(saver)
    read(drive, graph, lambda chunk: True, {}, THREAD, stream_mode=modes)
    assert graph.get_state(THREAD).next == ("b",)
    assert graph.invoke(None, REJECT) == {"log": ["a", "b"]}


def test_a_question_can_be_answered_from_inside_the_reading_loop(drive, saver):
    graph, results = chain(a=lambda state: {"log": [interrupt("q")]}).compile(saver), []
    read(drive, graph, lambda chunk: results.append(graph.invoke(Command(resume="a"), REJECT)), {}, THREAD)
    assert results == [{"log": ["a"]}]


def test_a_lone_node_runs_on_the_readers_thread():
    graph = chain(a=lambda state: {"note": threading.get_ident()}).compile()
    assert list(graph.stream({})) == [{"a": {"note": threading.get_ident()}}]


def test_chunks_before_an_error_are_delivered(drive):
    chunks = []
    with pytest.raises(ZeroDivisionError):
        read(drive, chain(a=None, b=lambda state: 1 / 0).compile(InMemorySaver()), chunks.append, {}, THREAD)
    assert chunks == [{"a": {"log": ["a"]}}]


def test_messages_are_streamed_once_as_tokens_or_whole(drive):
    model = ScriptedModel(["one two"])
    nodes = [
        ("llm", lambda state: {"messages": model.invoke(state["messages"])}),
        ("canned", lambda state: {"messages": [*state["messages"], AIMessage("whole")]}),
    ]
    graph = drive(StateGraph(MessagesState).add_sequence(nodes).add_entry("llm").compile())
    chunks = [
        (meta["langgraph_node"], chunk.text)
        for chunk, meta in graph.stream({"messages": "hi"}, stream_mode="messages")
    ]
    assert "".join(text for node, text in chunks if node == "llm") == "one two"
    assert len(chunks) > 2 and chunks[-1] == ("canned", "whole")


def test_events_come_from_every_depth_with_path_and_agent(drive):
    def ask(state, writer):
        writer("hello")
        interrupt("q")

    graph = drive(chain(outer=chain(ask=ask).compile(name="helper")).compile(InMemorySaver(), name="boss"))
    events = graph.events({}, THREAD)
    assert [(type(event).__name__.removesuffix("Event"), event.path, event.agent) for event in events] == [
        ("NodeStart", ("outer",), "boss"),
        *((kind, ("outer", "ask"), "helper") for kind in ("NodeStart", "Custom", "Interrupt", "NodeEnd")),
        ("NodeEnd", ("outer",), "boss"),
        ("Done", (), "boss"),
    ]
    assert (events[-1].interrupts, events[-1].next) == ((events[3].interrupt,), ("outer",))
    with pytest.raises(dataclasses.FrozenInstanceError):
        next(event for event in events if isinstance(event, CustomEvent)).data = 1


def test_a_node_can_read_a_subgraphs_stream(drive):
    child = chain(x=None, y=None).compile()
    graph = drive(chain(call=lambda state: {"log": list(child.stream({}))}).compile(InMemorySaver()))
    assert graph.invoke({}, THREAD)["log"] == [{"x": {"log": ["x"]}}, {"y": {"log": ["y"]}}]


def test_invoke_with_another_mode_returns_the_chunks(drive):
    assert drive(chain(a=None).compile()).invoke({}, stream_mode="updates") == [{"a": {"log": ["a"]}}]


def test_a_question_is_shown_only_once_its_siblings_are_done_and_the_thread_is_free(drive, saver):
    paid, results = [], []
    child = chain(ask=lambda state: {"log": [interrupt("q")]}).compile()
    graph = side_by_side(child=child, pay=lambda state: time.sleep(0.02) or paid.append(1)).compile(saver)

    def answer(chunk):
        if "__interrupt__" in chunk[1]:
            results.append(graph.invoke(Command(resume="a"), REJECT))
        return results

    read(drive, graph, answer, {}, THREAD, subgraphs=True)
    assert (results, paid) == ([{"log": ["a"]}], [1])
