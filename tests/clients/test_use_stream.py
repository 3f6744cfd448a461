"""The real `useStream` hooks, under jsdom. The scenarios are in use_stream.js."""

import re
from contextlib import closing

import pytest
from langchain_core.tools import tool

from tests.support.langchain import Scripted, calling
from tests.support.node import SCRIPTS, Node
from tests.support.server import serving
from treadle.langchain import START, MessagesState, StateGraph, ToolNode, interrupt, tools_condition

HOOKS = ["sdk-1.8", "sdk-current", "@langchain/react"]
SCENARIOS = re.findall(r"export const (\w+)", (SCRIPTS / "use_stream.js").read_text())


@pytest.fixture(scope="module")
def node():
    """A process of their own, because other clients would take its window for a browser's."""
    with closing(Node()) as running:
        yield running


@pytest.mark.parametrize("kind", ["open", "fleet"])
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_chat_ui(node, deployment, kind, hook, scenario, tmp_path):
    options = {"hook": hook, "url": deployment(kind).url, "apiKey": "ada", "isEndUser": kind != "open"}
    # agent-chat-ui fetches the history. By default the hooks do not, and rely on the stream alone.
    options["settings"] = {"fetchStateHistory": False} if kind == "open" else {}
    node.call("use_stream.js", scenario, gate=str(tmp_path / "gate"), **options)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_dropped_connection(node, deployment, hook, tmp_path):
    options = {"hook": hook, "url": deployment("owners").url, "apiKey": "ada", "gate": str(tmp_path / "gate")}
    node.call("use_stream.js", "survivesADroppedConnection", **options)


@tool
def pay() -> str:
    """Pay twice."""
    answer = interrupt({"action_requests": [{"name": "pay", "args": {}}] * 2, "review_configs": []})
    return " ".join(decision["type"] for decision in answer["decisions"])


def test_a_ported_graph(node, tmp_path):
    def model(state):
        reply = "All done here." if state["messages"][-1].type == "tool" else calling(("pay", {}))
        return {"messages": Scripted(replies=[reply]).invoke(state["messages"])}

    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([pay]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
        "tools", "model"
    )
    with serving({"chat": builder.compile()}, db=tmp_path / "treadle.db") as server:
        for hook in HOOKS:
            node.call("use_stream.js", "talksToAPortedGraph", hook=hook, url=server.url)
        parts = server.client.runs.stream(None, "chat", input={"messages": "pay"}, stream_mode="events")
        events = {part.data["event"]: part.data for part in parts if part.event == "events"}
    assert events["on_chat_model_end"]["data"]["output"]["tool_calls"][0]["name"] == "pay"
    assert events["on_tool_start"]["name"] == "pay"
