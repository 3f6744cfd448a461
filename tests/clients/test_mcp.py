"""MCP, through the official Python and TypeScript clients, each with a session and without."""

import asyncio
import json
import subprocess
import sys
from functools import partial
from typing import TypedDict

import pytest
from mcp import Client, MCPError, types
from pydantic import BaseModel

from tests.server.graphs import GRAPHS, Job, begin, finish
from tests.support.server import eventually, serving
from treadle import START, StateGraph, create_agent, get_stream_writer, interrupt
from treadle.testing import ScriptedModel

YES, NO = {"action": "accept", "content": {"approve": True}}, {"action": "decline"}
TRACE = []


class Seat(BaseModel):
    row: int
    window: bool = False


class Booking(TypedDict, total=False):
    seat: int
    meals: list[str]


def book(state):
    seat = interrupt("Which seat?", response_schema=Seat)
    return {"seat": seat.row, "meals": interrupt("Which meals?", response_schema=list[str])}


async def wait(state):
    try:
        get_stream_writer()("waiting")
        await asyncio.sleep(60)
    finally:
        TRACE.append("stopped")


def line(schema, *nodes):
    return StateGraph(schema).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def shout(text):
    return text.upper()


SERVED = {
    **{name: GRAPHS[name] for name in ("chat", "job", "counter", "questions")},
    "booking": line(Booking, book).compile(description="Books a flight."),
    "gated": line(Job, begin, finish).compile(interrupt_before=["finish"]),
    "waits": line(Job, wait).compile(),
    "bare text": line(str, shout).compile(),
    "typed": create_agent(ScriptedModel(lambda request: '{"row": 7}'), [], response_format=Seat),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(SERVED, db=tmp_path_factory.mktemp("mcp") / "treadle.db") as served:
        yield served


def data(model):
    return model.model_dump(by_alias=True, exclude_none=True)


async def call_in_python(url, modern, name, args, answers=None, stopAt=None):
    """As `call` in mcp.js does."""
    seen = {"progress": [], "forms": [], "errors": []}

    async def fill(context, form):
        seen["forms"].append(data(form))
        return types.ElicitResult(**answers.pop(0))

    async def hear(progress, total, message):
        seen["progress"].append(message)
        if message == stopAt:
            calling.cancel()

    options = {"mode": "auto" if modern else "legacy", "elicitation_callback": fill if answers else None}
    async with Client(url, **options) as client:
        assert (client.protocol_version >= "2026") == modern
        seen["tools"] = data(await client.list_tools())["tools"]
        calling = asyncio.create_task(client.call_tool(name, args, progress_callback=hear))
        try:
            seen["result"] = data(await calling)
        except MCPError as error:
            seen["error"] = str(error)
        except asyncio.CancelledError:
            await asyncio.to_thread(eventually, lambda: TRACE)
    return seen


@pytest.fixture(params=["python", "python-modern", "typescript", "typescript-modern"])
def call(request, server):
    options = {"url": f"{server.url}/mcp", "modern": request.param.endswith("modern")}
    if request.param.startswith("typescript"):
        send = partial(request.getfixturevalue("node").call, "mcp.js", "call")
    else:

        def send(**given):
            return asyncio.run(call_in_python(**given))

    def calling(name, args, **more):
        seen = send(**options, name=name, args=args, **more)
        assert seen["errors"] == []
        result = seen.get("result", {"content": [{"text": None}]})
        return {**seen, **result, "text": result["content"][0]["text"]}

    return calling


def test_each_graph_is_a_tool_and_an_agent_takes_one_string(call):
    seen = call("chat", {"message": "weather"})
    tools = {tool["name"]: tool for tool in seen["tools"]}
    assert list(tools) == [name.replace(" ", "_") for name in SERVED]
    assert list(tools["chat"]["inputSchema"]["properties"]) == ["message"]
    assert tools["counter"]["inputSchema"]["required"] == ["count"]
    assert tools["booking"]["description"] == "Books a flight."
    assert (seen["text"], seen["isError"]) == ("The tool said rain in Oslo", False)
    assert seen["progress"] == ["Running model", "Running tools", "Calling weather", "Running model"]


def test_other_graphs_take_their_input_and_give_their_output(call):
    seen = call("job", {"name": "a"})
    assert (
        seen["structuredContent"] == json.loads(seen["text"]) == {"name": "a", "log": ["a begun", "a done"]}
    )
    assert call("bare_text", {"input": "hi"})["text"] == "HI"
    assert call("typed", {"message": "hi"})["structuredContent"] == {"row": 7, "window": False}


def test_mistakes_and_failures_say_what_is_wrong(call):
    assert "Did you mean 'chat'" in call("chta", {})["error"]
    for name, args, problem in [
        ("counter", {"count": "many"}, "$.count"),
        ("job", {"nmae": "a"}, "nmae"),
        ("chat", {"message": "fail"}, "the model is down"),
    ]:
        seen = call(name, args)
        assert seen["isError"] and problem in seen["text"]


def test_a_cancelled_call_stops_its_run(call):
    TRACE.clear()
    assert "result" not in call("waits", {}, stopAt="waiting")
    eventually(lambda: TRACE == ["stopped"])


def test_the_user_approves_or_rejects_in_a_form(call):
    seen = call("chat", {"message": "refund"}, answers=[YES])
    assert [form["message"] for form in seen["forms"]] == ['Run refund with {"city":"Oslo"}?']
    assert seen["text"] == "The tool said refunded Oslo"
    assert "rejected" in call("chat", {"message": "refund"}, answers=[NO])["text"]
    assert call("gated", {"name": "a"}, answers=[YES])["structuredContent"]["log"] == ["a begun", "a done"]


def test_nothing_runs_behind_a_form_that_is_declined_or_dismissed(call, server, tmp_path):
    for name, args, form in [
        ("gated", {"name": "a", "folder": str(tmp_path)}, NO),
        ("chat", {"message": "refund"}, {"action": "cancel"}),
    ]:
        assert "did not answer" in call(name, args, answers=[form])["text"]
        [thread] = server.client.threads.search(limit=1)
        assert thread["status"] == "idle" and "refunded" not in str(thread["values"])
    assert (tmp_path / "trace").read_text() == "a begin\n"


def test_questions_are_forms_that_fit_their_schemas(call):
    answers = [{"action": "accept", "content": content} for content in ({"row": 3}, {"answer": '["fish"]'})]
    seen = call("booking", {}, answers=answers)
    assert list(seen["forms"][0]["requestedSchema"]["properties"]) == ["row", "window"]
    assert seen["structuredContent"] == {"seat": 3, "meals": ["fish"]}
    seen = call("questions", {}, answers=[NO])
    assert seen["isError"] and "did not answer" in seen["text"]


def test_a_client_without_forms_is_told_which_thread_waits(call, server):
    seen = call("chat", {"message": "refund"})
    assert seen["isError"] and "Run refund with" in seen["text"]
    thread = seen["text"].partition("thread ")[2].partition(",")[0]
    output = server.client.runs.wait(thread, "chat", command={"resume": True})
    assert output["messages"][-1]["content"] == "The tool said refunded Oslo"


@pytest.mark.parametrize("body", [b"{", b"[]", b"{}", b'{"id": "x/y", "result": 1}', b'{"method": 1}'])
def test_what_is_no_message_gets_json_rpcs_error(server, body):
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    response = server.http.post("/mcp", content=body, headers=headers)
    assert response.is_client_error and response.json()["error"]["message"]


def test_only_a_server_loads_the_protocols_packages():
    program = """
import sys, treadle
treadle.create_agent
assert not {"ag_ui", "mcp", "fastapi"} & set(sys.modules)
import treadle.server
assert "mcp" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
