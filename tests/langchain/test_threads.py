"""What reads a ported graph's threads: the command line, replay and the server."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.globals import get_llm_cache
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from tests.support.langchain import THREAD, Scripted, calling, one_node, tool_loop
from tests.support.server import serving
from treadle.langchain import InMemorySaver, MessagesState, SqliteSaver, StateGraph
from treadle.testing import export_thread, replay

ran = []


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    ran.append((a, b))
    return a + b


def adder(**options):
    final = AIMessage([{"type": "text", "text": "It is 3."}], response_metadata={"finish_reason": "stop"})
    model = Scripted(replies=[calling(("add", {"a": 1, "b": 2})), final])
    return tool_loop(model, [add], **options), model


def test_the_command_line_shows_a_thread_with_no_langchain_installed(tmp_path):
    with SqliteSaver(db := tmp_path / "threads.db") as saver:
        adder(checkpointer=saver)[0].invoke({"messages": "1+2?"}, THREAD)
    program = "import sys; sys.modules['langchain_core'] = None; from treadle.cli import main; main()"
    shown = subprocess.check_output(
        [sys.executable, "-c", program, "threads", "show", "1", "--db", db], text=True
    )
    assert all(text in shown for text in (": 1+2?", '-> add({"a": 1, "b": 2})', "(add): 3", ": It is 3."))


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
def test_replay_calls_no_model_and_no_tool_and_sees_a_changed_prompt(stream_mode, drive):
    graph, _ = adder(checkpointer=(saver := InMemorySaver()))
    for said in ("1+2?", "Sure?"):
        drive(graph).stream({"messages": said}, THREAD, stream_mode=stream_mode)
    thread, (today, model) = export_thread(saver, "1"), adder()
    ran.clear()
    assert (replay(today, thread).difference, model.asked, ran) == (None, [], [])
    assert "system prompt has changed" in replay(adder(prompt="Be brief.")[0], thread).difference.detail


@pytest.mark.parametrize(
    ("method", "cache", "is_answered"),
    [
        ("invoke", False, False),
        ("invoke", InMemoryCache(), False),
        ("ainvoke", False, False),
        ("stream", None, False),
        ("astream", None, False),
        ("ainvoke", None, True),
    ],
)
def test_replay_never_reaches_the_provider(method, cache, is_answered):
    model = Scripted(replies=["Hi."], cache=cache)

    def blocking(state):
        [*getattr(model, method)("x")]

    async def awaited(state):
        await model.ainvoke("x") if method == "ainvoke" else [each async for each in model.astream("x")]

    node = awaited if method.startswith("a") else blocking
    one_node(node, checkpointer=(saver := InMemorySaver())).invoke({"messages": []}, THREAD)
    difference = replay(one_node(node), export_thread(saver, "1")).difference
    assert difference is None if is_answered else "so it was not made" in difference.detail
    assert len(model.asked) == 1
    assert get_llm_cache() is None


def test_the_server_streams_and_shows_langchains_messages(tmp_path):
    with serving({"adder": adder()[0]}, db=tmp_path / "threads.db") as server:
        thread = server.new_thread()
        given = {"messages": [{"type": "human", "content": "1+2?"}]}
        parts = list(
            server.client.runs.stream(
                thread, "adder", input=given, stream_mode=["messages", "messages-tuple"]
            )
        )
        messages = server.client.threads.get_state(thread)["values"]["messages"]
        timeline = server.http.get(f"/inspector/threads/{thread}/timeline").raise_for_status().text
    tokens = [part.data[0] for part in parts if part.event == "messages"]
    assert "".join(each["content"] for each in tokens if each["type"] == "AIMessageChunk") == "It is 3."
    growing = [part.data[0]["content"] for part in parts if part.event == "messages/partial"]
    assert growing[-4:] == ["It", "It is", "It is 3.", "It is 3."]
    assert [each["type"] for each in messages] == ["human", "ai", "tool", "ai"]
    assert messages[1]["tool_calls"][0]["args"] == {"a": 1, "b": 2}
    assert "scripted:scripted" in json.dumps(timeline)


@dataclass
class Settings:
    tone: str = "plain"
    owner: str = "nobody"


def test_a_served_graph_always_has_a_context_and_sees_settings_in_both_places(tmp_path):
    def say(state, config, runtime):
        given = config["configurable"]
        return {"messages": f"{runtime.context.tone} {given.get('tone')} {given.get('owner')}"}

    graph = StateGraph(MessagesState, Settings).add_node(say).add_entry("say").compile()
    stored = graph.with_storage(saver := InMemorySaver())
    assert list(stored.events({"messages": []}, THREAD))[-1].values["messages"][0].text == "plain None None"
    assert replay(graph, export_thread(saver, "1")).difference is None
    with serving({"say": graph}, db=tmp_path / "threads.db") as server:
        for options, said in [
            ({}, "plain None None"),
            ({"context": {"tone": "dry", "owner": "ana"}}, "dry dry None"),
            ({"config": {"configurable": {"tone": "warm"}}}, "warm warm None"),
        ]:
            result = server.client.runs.wait(None, "say", input={"messages": []}, **options)
            assert result["messages"][0]["content"] == said
