"""The graphs that the server's tests serve. They signal through files, so they work in any process."""

import asyncio
import operator
import sys
import time
from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import BaseModel

from treadle import (
    START,
    AIMessage,
    MessagesState,
    StateGraph,
    create_agent,
    get_stream_writer,
    interrupt,
    tool,
)
from treadle.testing import ScriptedModel

USAGE = {"input_tokens": 100, "output_tokens": 10}


def reply(request):
    last = request.messages[-1]
    if last.type == "tool":
        return AIMessage(f"The tool said {last.text}", usage=USAGE, model="openai:gpt-4o")
    if last.text in ("weather", "refund"):
        return AIMessage(
            "One moment.", tool_calls=[{"name": last.text, "args": {"city": "Oslo"}}], usage=USAGE
        )
    if last.text.startswith("wait /"):
        return AIMessage(tool_calls=[{"name": "weather", "args": {"city": last.text[5:]}}])
    if last.text == "fail":
        return RuntimeError("the model is down")
    return AIMessage(f"You said {last.text}", usage=USAGE, model="openai:gpt-4o")


@tool
def weather(city: str) -> str:
    """Today's weather."""
    while city.startswith("/") and not Path(city, "go").exists():
        time.sleep(0.01)
    return ScriptedModel([AIMessage(f"rain in {city}", usage=USAGE)]).invoke("Look outside.").text


@tool(needs_approval=True)
def refund(city: str) -> str:
    """Refund a trip."""
    return f"refunded {city}"


chat = create_agent(ScriptedModel(reply), [weather, refund])


class Job(TypedDict, total=False):
    name: str
    folder: str
    log: Annotated[list[str], operator.add]


def _note(state, what):
    if "folder" in state:
        with Path(state["folder"], "trace").open("a") as trace:
            print(state["name"], what, file=trace)


def begin(state):
    _note(state, "begin")
    get_stream_writer()("begun")
    return {"log": [f"{state['name']} begun"]}


async def hold(state):
    """Given a folder, it waits until a file with the job's name is there."""
    _note(state, "hold")
    while "folder" in state and not Path(state["folder"], state["name"]).exists():
        await asyncio.sleep(0.01)
    get_stream_writer()("released")


def finish(state):
    _note(state, "finish")
    if state["name"] == "exit":
        sys.exit(3)
    return {"log": [f"{state['name']} done"]}


def _line(schema, *nodes):
    return StateGraph(schema).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()


job = _line(Job, begin, hold, finish)


def block(state):
    """Like `hold`, but on a thread, which cannot be cancelled."""
    _note(state, "hold")
    while not Path(state["folder"], state["name"]).exists():
        time.sleep(0.01)
    _note(state, "finish")
    return {"log": [state["name"]]}


stuck = _line(Job, block)


def ask(state):
    return {"log": [interrupt("first?"), interrupt("second?", response_schema={"type": "string"})]}


questions = _line(Job, ask)
nested = StateGraph(MessagesState).add_node("inner", chat).add_edge(START, "inner").compile()


class Count(BaseModel):
    count: int
    size: int = 1


async def emit(state):
    write = get_stream_writer()
    for number in range(state.count):
        write({"number": number, "padding": "x" * state.size})
        await asyncio.sleep(0)


counter = _line(Count, emit)


def remember(state, store, config):
    store.put(("notes",), state["name"], {"owner": config["configurable"].get("owner")})
    return {"log": sorted(item.key for item in store.search(("notes",)))}


memory = _line(Job, remember)


def canned(state):
    return {"messages": AIMessage("No model wrote this.")}


plain = _line(MessagesState, canned)

GRAPHS = {
    name: globals()[name]
    for name in ("chat", "job", "questions", "nested", "counter", "memory", "plain", "stuck")
}
MODELS = {"loud": ScriptedModel(lambda request: request.messages[-1].text.upper())}
