import pytest

from tests.support.fake_provider import Reply
from treadle import (
    START,
    InMemorySaver,
    MessagesState,
    SqliteSaver,
    StateGraph,
    StreamRestartEvent,
    TokenEvent,
    Usage,
    UsageEvent,
)
from treadle.testing import ScriptedModel

THREAD = {"configurable": {"thread_id": "1"}}


def chat(model, saver=None):
    builder = StateGraph(MessagesState)
    builder.add_node("llm", lambda state: {"messages": model.invoke(state["messages"])})
    return builder.add_edge(START, "llm").compile(checkpointer=saver)


def test_invoke_streams_only_for_a_listener_and_nothing_comes_twice(fake, model):
    graph = chat(model, InMemorySaver())
    graph.invoke({"messages": "Hi"}, THREAD)
    chunks = [chunk for chunk, _ in graph.stream({"messages": "a b"}, THREAD, stream_mode="messages")]
    assert [request.body.get("stream") for request in fake.requests] == [None, True]
    assert [chunk.text for chunk in chunks] == ["You ", "said: ", "a ", "b", ""]
    assert {chunk.id for chunk in chunks} == {graph.get_state(THREAD).values["messages"][-1].id}


def test_listeners_are_told_when_a_stream_restarts(fake, model):
    fake.script(Reply("Wrong", ends_early=True), Reply("Right", reasoning="Hmm"))
    kinds = TokenEvent | StreamRestartEvent | UsageEvent
    wrong, restart, thought, right, used = (
        e for e in chat(model).events({"messages": "Hi"}) if isinstance(e, kinds)
    )
    assert restart.message_id == wrong.message_id != right.message_id
    assert (thought.reasoning, right.reasoning, right.text) == (True, False, "Right")
    assert (used.model, used.usage, used.node) == (model.name, Usage(10, 5), "llm")


@pytest.mark.parametrize(("tags", "expected"), [([], ["a ", "b"]), (["nostream"], [])])
def test_the_nostream_tag(tags, expected):
    graph = chat(ScriptedModel(["a b"]).with_config(tags=tags))
    assert [e.text for e in graph.events({"messages": "Hi"}) if isinstance(e, TokenEvent)] == expected


def test_replies_come_back_from_storage_as_they_were(fake, model, tmp_path):
    fake.script(Reply("Hi", [("f", '{"a": 1}')], reasoning="Hmm"))
    message = ("user", ["See", {"type": "image", "base64": "AAAA"}])
    with SqliteSaver(tmp_path / "db") as saver:
        state = chat(model, saver).invoke({"messages": message}, THREAD)
    with SqliteSaver(tmp_path / "db") as saver:
        assert chat(model, saver).get_state(THREAD).values == state
